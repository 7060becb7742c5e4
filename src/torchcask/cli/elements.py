"""A stored tensor's elements as NumPy sees them, without torch and a block at a time."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchcask.archive.reading import Archive
from torchcask.errors import about
from torchcask.records.bulk import BulkRead
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import View, storage_record

_BLOCK = 1 << 20
_NATIVE = ("bool", "float16", "float32", "float64", "complex64", "complex128")
# Exponent bits and bias.
_EIGHT_BIT = {
    "float8_e4m3fn": (4, 7),
    "float8_e4m3fnuz": (4, 8),
    "float8_e5m2": (5, 15),
    "float8_e5m2fnuz": (5, 16),
}


def raw_elements(archive: Archive, view: View) -> Any:
    """The view over its checked storage, each element as opaque bytes."""
    item = ITEM_SIZES[view.dtype]
    if not math.prod(view.shape):
        return np.empty(0, f"V{item}")
    with about(archive.name):
        bulk = BulkRead(archive.reader, [storage_record(view.storage)])
        with bulk.crew:
            (buffer,) = bulk.buffers.values()
    strides = [step * item for step in view.stride]
    return np.ndarray(view.shape, f"V{item}", buffer, view.offset * item, strides)


def blocks(elements: Any) -> Iterator[Any]:
    """The elements in order, whatever their strides."""
    if elements.size <= _BLOCK:
        yield np.ascontiguousarray(elements).reshape(-1)
    elif (step := _BLOCK * len(elements) // elements.size) > 1:
        for at in range(0, len(elements), step):
            yield from blocks(elements[at : at + step])
    else:
        for row in elements:
            yield from blocks(row)


def numbers(block: Any, view: View) -> Any:
    """The block's values, or None for a dtype that only packs bits."""
    name = view.dtype
    if name == "bfloat16":
        values = (block.view("<u2").astype("<u4") << 16).view("<f4")
    elif name in _EIGHT_BIT:
        values = _eight_bit_values(name)[block.view("u1")]
    elif name in _NATIVE or name.removeprefix("u") in ("int8", "int16", "int32", "int64"):
        values = block.view(name)
    else:
        return None
    values = values.astype(np.result_type(values, np.float64))
    values = values.conj() if view.conjugate else values
    return -values if view.negative else values


@functools.cache
def _eight_bit_values(name: str) -> Any:
    exponent_bits, bias = _EIGHT_BIT[name]
    codes, steps = np.arange(256), 2 ** (7 - exponent_bits)
    exponent, fraction = np.divmod(codes & 127, steps)
    values = (fraction / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if name.endswith("uz"):
        values[128] = np.nan
    elif name.endswith("fn"):
        values[[127, 255]] = np.nan
    else:
        values[exponent == 31] = np.where(fraction[exponent == 31], np.nan, np.inf)
    return np.where(codes & 128, -values, values)
