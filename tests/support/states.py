"""Trees of state, and a snapshot of one that is equal only for the same types and bits."""

import argparse
import collections
import pathlib
import struct
import types

import numpy as np
import torch

from tests.support.snapshots import contents


def exactly(value):
    cls = type(value)
    if isinstance(value, torch.Tensor):
        stride = value.stride() if value.layout == torch.strided else None
        data = repr(value) if value.is_quantized or value.is_meta else contents(value)
        attributes = {} if hasattr(value, "__tensor_flatten__") else vars(value)
        facts = value.dtype, value.shape, stride, value.layout, value.device, value.requires_grad
        return cls, facts, data, exactly(attributes)
    if isinstance(value, np.ndarray | np.generic):
        names = value.dtype.names
        data = [exactly(value[name]) for name in names] if names else value.tobytes()
        return cls, value.dtype, value.shape, data
    if isinstance(value, dict):
        items = [(exactly(key), exactly(item)) for key, item in value.items()]
        attributes = getattr(value, "__dict__", None)
        return cls, items, attributes and exactly(attributes), getattr(value, "default_factory", 0)
    if isinstance(value, list | tuple | collections.deque):
        return cls, list(map(exactly, value)), getattr(value, "maxlen", None)
    if isinstance(value, set | frozenset):
        return cls, sorted(repr(exactly(item)) for item in value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return cls, exactly(vars(value))
    if isinstance(value, complex | float):
        return cls, struct.pack("dd", value.real, value.imag)
    return cls, hex(value) if cls is int else repr(value)


def with_attribute(value, **attributes):
    vars(value).update(attributes)
    return value


def plain_values():
    """One of each kind of value that is not a tensor, by name."""
    padded = np.dtype([("a", "u1"), ("b", "<f8", (2,)), ("c", [("d", "U2")])], align=True)
    return {
        "constants": [None, True, False, ...],
        "integers": [0, -1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 10**5000],
        "floats": [1.0, -0.0, 1e22, 5e-324, 0.1, float("inf"), float("-inf"), float("nan")],
        "nan with a payload": struct.unpack(">d", bytes.fromhex("7ff8000000000123"))[0],
        "complex": [1j, complex("nan-infj")],
        "text": ["", "größe", "\0\n\\", "\U0001f600", "\udc80\\u", "\ud83d\ude00"],
        "bytes": [b"", b"\xff\0", bytearray(b"ab"), bytes(range(256)) * 300, bytearray(70_000)],
        "keys": {0: 0, "0": 1, None: 2, 0.5: 3, (1, ("a",)): 4, b"k": 5, frozenset({1}): 6},
        "more keys": {True: 0, torch.float16: 1, pathlib.Path("p"): 2, 2**70: 3, np.int8(4): 4},
        "empty": [{}, [], (), set(), frozenset(), collections.OrderedDict(), torch.Size()],
        "sets": [{1, "a", (2.5, None)}, frozenset({frozenset("ab"), b""})],
        "state dict": with_attribute(collections.OrderedDict(b=1, a=2), _metadata={"": {"v": 1}}),
        "counter": collections.Counter({30: 1, 80: 2, "none": 0, "owed": -1}),
        "default dict": [collections.defaultdict(list, a=[1]), collections.defaultdict()],
        "deques": [collections.deque([1, 2], 5), collections.deque(), collections.deque(maxlen=0)],
        "steps": [range(1, 10**30, 3), slice(None, -1, 2)],
        "namespaces": [argparse.Namespace(lr=0.1, **{"a-b": [1]}), types.SimpleNamespace(x=None)],
        "paths": [pathlib.Path("a/\udcff"), pathlib.PurePosixPath(), pathlib.PureWindowsPath("C:")],
        "torch": [
            torch.bfloat16, torch.device("cuda", 1), torch.device("cpu"), torch.Size([2, 3]),
            torch.sparse_coo, torch.channels_last, torch.__version__,
        ],
        "arrays": [
            np.arange(6, dtype="u4").reshape(2, 3), np.asfortranarray(np.ones((2, 3))),
            np.arange(5)[::-2], np.zeros((0, 3)), np.array(1.5), np.array([True]),
            np.frombuffer(b"abcd", "<i2"), np.broadcast_to(np.float16(2), (2, 2)),
            np.ones(2, np.longlong), np.ones(2, np.complex64),
        ],
        "arrays that torch lacks": [
            np.array(["ab", "ü"]), np.array([b"x"]), np.arange(3, dtype=">i4"), np.zeros(0, "U3"),
            np.array(["2020-02-29", "NaT"], "M8[D]"), np.ones(2, padded), np.ones(3, padded)["b"],
        ],
        "scalars": [
            np.float64(0.1), np.float32("nan"), np.int8(-3), np.uint64(2**64 - 1), np.bool_(True),
            np.complex128(1j), np.str_("é"), np.str_(""), np.bytes_(b"x"), np.timedelta64(3, "s"),
        ],
        "dtypes": [np.dtype("f4"), np.dtype("U7"), padded],
    }  # fmt: skip
