"""safetensors files to a state dict. It needs no torch, and streams the tensors' bytes."""

import functools
import importlib.metadata
import json
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from torchcask.errors import DamagedError, UnsupportedError, about
from torchcask.limits import MAX_METADATA_BYTES, MAX_RANK, check_limit
from torchcask.records.interface import FETCH_AGAIN, check_json_size
from torchcask.records.sources import Source, ended_early
from torchcask.schema import manifest as m
from torchcask.schema import state as s
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.contents import Contents
from torchcask.version import __version__

# Ours, by its names.
DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
# Its shapes count the elements of this dtype, and torch's count pairs of them.
PAIRED = "F4"
# It keeps its own metadata under this name.
RESERVED = "__metadata__"
# The file starts with the size of its header.
SIZE_BYTES = 8

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[list[_Count], msgspec.Meta(max_length=MAX_RANK)]
    data_offsets: tuple[_Count, _Count]


class StoredTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: str  # what messages call it
    source: Source
    extent: range


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]  # in the order of their bytes


def read_header(source: Source, file: str) -> Header:
    size = int.from_bytes(source.read(0, SIZE_BYTES), "little")
    start = SIZE_BYTES + size
    if start > source.size:
        raise ended_early(start)
    check_limit("the size of its header", size, MAX_METADATA_BYTES)
    data = source.read(SIZE_BYTES, size)
    check_json_size("its header", data)
    try:
        header = json.loads(data.decode(), object_pairs_hook=_without_repeats)
        metadata = msgspec.convert(header.pop(RESERVED, None), dict[str, str] | None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _damaged(f"its header is unreadable ({error!s:.200})") from None
    tensors = {}
    end = start
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        dtype, shape = _form(name, entry)
        extent = range(end, end + math.prod(shape) * ITEM_SIZES[dtype])
        if entry.data_offsets != (extent.start - start, extent.stop - start):
            raise _damaged(f"the tensor {name[:200]!r} does not fit its place")
        tensors[name] = StoredTensor(dtype, shape, file, source, extent)
        end = extent.stop
    if end != source.size:
        raise _damaged(f"it has {source.size:,} bytes, and its header describes {end:,}")
    return Header(metadata or {}, tensors)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("it has a name twice")
    return found


def _damaged(fault: str) -> DamagedError:
    return DamagedError(f"{fault}. {FETCH_AGAIN}")


def _form(name: str, entry: _Entry) -> tuple[str, tuple[int, ...]]:
    shape = tuple(entry.shape)
    if entry.dtype not in DTYPES or (entry.dtype == PAIRED and (not shape or shape[-1] % 2)):
        raise UnsupportedError(
            f"the tensor {name[:200]!r} is of {entry.dtype[:40]!r}, which torch cannot hold. Store "
            "its bytes as U8."
        )
    if entry.dtype == PAIRED:
        shape = (*shape[:-1], shape[-1] // 2)
    return DTYPES[entry.dtype], shape


def import_safetensors(tensors: Mapping[str, StoredTensor], metadata: dict[str, Any]) -> Contents:
    rows = range(len(tensors))
    stored = list(tensors.values())
    views = [
        m.View(each.dtype, each.shape, row, m.contiguous_stride(each.shape))
        for row, each in enumerate(stored)
    ]
    manifest = m.Manifest(
        torchcask_version=__version__,
        torch_version=importlib.metadata.version("torch"),
        metadata=metadata,
        programs=(),
        weights=tuple(m.Weight(name, "tensor", row) for row, name in enumerate(tensors)),
        tensors=tuple(map(m.Tensor, views)),
        storages=tuple(m.Storage(len(each.extent)) for each in stored),
        state=True,
    )
    payloads = {m.storage_record(row): functools.partial(_blocks, stored[row]) for row in rows}
    root = s.Container("dict", tuple(map(s.TensorLeaf, rows)), tuple(tensors))
    return Contents(manifest, payloads, state=s.State(s.Reference(0), (root,)))


def _blocks(tensor: StoredTensor) -> Iterator[memoryview]:
    with about(tensor.file):
        yield from tensor.source.stream(tensor.extent)
