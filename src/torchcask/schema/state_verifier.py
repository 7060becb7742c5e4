"""The rules for a tree of state. They run on every save and load."""

import re

import msgspec

from torchcask import limits
from torchcask.errors import InvalidError
from torchcask.limits import check_limit
from torchcask.schema import state as s
from torchcask.schema.manifest import Manifest, View
from torchcask.schema.verifier import require, verify_argument, verify_index

# No code for `O`: NumPy would take the file's bytes for the addresses of objects.
_TYPE_CODE = re.compile(r"[<>|][biufcSUVMm]\d{1,9}(\[\w{1,16}\])?", re.ASCII)
_HEXADECIMAL = re.compile(r"-?[0-9a-f]+")
# A long value counts as one more for each run of this many bytes: comparing it takes that long.
_VALUE_SIZE = 256
_SHORT_TYPES = s.BARE_TYPES - {str}
_KEYED = frozenset((*s.DICT_KINDS, *s.NAMESPACE_KINDS))


def verify_state(state: s.State, manifest: Manifest) -> None:
    # Of each container, with every shared one written out wherever it stands.
    counts: list[int] = []
    depths: list[int] = []
    long_bytes = set()
    for container in (*state.containers, s.Container("list", (state.root,))):
        if len(container.keys) != (len(container.items) if container.kind in _KEYED else 0):
            raise InvalidError(f"a {container.kind} has not one key for each item")
        values = container.values()
        count = len(values)
        depth = 0
        for value in values:
            if type(value) in _SHORT_TYPES:
                continue
            if type(value) is str:
                count += len(value) // _VALUE_SIZE
            elif type(value) is s.Reference:
                verify_index(value.row, len(counts), "earlier container")
                count += counts[value.row]
                depth = max(depth, depths[value.row])
            else:
                _verify_leaf(value, manifest)
                count += len(msgspec.json.encode(value)) // _VALUE_SIZE
                if type(value) is s.LongBytes:
                    long_bytes.add(value)
        check_limit("the nesting of the state", depth, limits.MAX_STATE_DEPTH)
        check_limit("the number of values in the state", count, limits.MAX_METADATA_ITEMS)
        counts.append(count)
        depths.append(depth + 1)
    # Each becomes a copy of its bytes, so many of them on one storage could fill any memory.
    storages = {view.storage for leaf in long_bytes for view in manifest.views(leaf.tensor)}
    require(len(storages) == len(long_bytes), "two byte strings share a storage")


def _verify_leaf(leaf: s.Value, manifest: Manifest) -> None:
    match leaf:
        case s.TensorLeaf():
            verify_index(leaf.tensor, manifest.tensors, "tensor")
        case s.LongBytes():
            _verify_host_tensor(leaf.tensor, manifest, is_bytes=True)
        case s.ArrayLeaf():
            _verify_host_tensor(leaf.tensor, manifest, is_bytes=leaf.dtype is not None)
            _verify_shape(leaf.shape)
            if leaf.dtype:
                _verify_array_type(leaf.dtype)
        case s.ArrayScalar():
            _verify_array_type(leaf.dtype)
        case s.ArrayType():
            _verify_array_type(leaf)
        case s.BigInt():
            require(_HEXADECIMAL.fullmatch(leaf.digits), "an integer is not hexadecimal")
        case s.EscapedText():
            require(leaf.escaped.isascii(), "an escaped string is not ASCII")
        case _:
            verify_argument(leaf)


def _verify_host_tensor(row: int, manifest: Manifest, is_bytes: bool) -> None:
    verify_index(row, manifest.tensors, "tensor")
    view = manifest.tensors[row].form
    is_plain = isinstance(view, View) and manifest.storages[view.storage].device == "cpu"
    require(is_plain, "an array's data is not a plain tensor on the CPU")
    if is_bytes:
        is_run = isinstance(view, View) and view.dtype == "uint8" and view.stride == (1,)
        require(is_run, "an array's data is not a run of bytes")


def _verify_shape(shape: tuple[int, ...]) -> None:
    check_limit("the rank of an array", len(shape), limits.MAX_RANK)
    require(all(0 <= size < 2**63 for size in shape), "an array has an impossible shape")


def _verify_array_type(dtype: s.ArrayType, depth: int = 0) -> None:
    check_limit("the nesting of a NumPy dtype", depth, limits.MAX_NESTING)
    require(_TYPE_CODE.fullmatch(dtype.code), f"{dtype.code[:40]!r} is not a NumPy dtype of data")
    _verify_shape(dtype.shape)
    for field in dtype.fields or ():
        _verify_array_type(field.dtype, depth + 1)
