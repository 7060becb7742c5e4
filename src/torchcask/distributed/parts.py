"""Reads the parts of a file's tensors that a rank's plan asks for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import metadata as m
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

from torchcask.archive.shards import ShardFile
from torchcask.archive.storages import Span
from torchcask.archive.store import Store
from torchcask.archive.tiles import TileLayout
from torchcask.errors import InvalidError, UnsupportedError
from torchcask.records.ranges import in_batches
from torchcask.schema.manifest import View, contiguous_stride
from torchcask.schema.shards import Tile, Tiling
from torchcask.tensors.regions import host_bytes
from torchcask.tensors.slices import Selection, read_tensors, read_views, select
from torchcask.values.arguments import decode_dtype

# A planner may make each target only when it is asked, so only this many bytes are asked at once.
_RESOLVED_BYTES = 256 << 20
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _TilePart(NamedTuple):
    item: ReadItem
    whole: View
    tile: int  # its number in the whole's tiling


class _Copy(NamedTuple):
    item: ReadItem
    view: View  # in a shard
    target: torch.Tensor


class TensorParts:
    """To torch, each tile of a sharded tensor is a chunk. Any other tensor is one chunk."""

    def __init__(self, store: Store, rows: Mapping[str, int]) -> None:
        """`rows` leads from each name to the manifest's tensors."""
        self._store = store
        self._rows = rows
        self._chunks: dict[int, list[m.ChunkStorageMetadata]] = {}  # by the id of their tiling
        self._tile_numbers: dict[int, dict[tuple[int, ...], int]] = {}  # the same, by offset

    def _tiling(self, name: str) -> Tiling | None:
        """If the tensor is the whole of a tiled storage."""
        shards = self._store.shards
        view = self._store.manifest.tensors[self._rows[name]].form
        if not (shards and isinstance(view, View) and view.storage in shards):
            return None
        tiling = shards.tiling(view.storage)
        whole = View(view.dtype, tiling.shape, view.storage, contiguous_stride(tiling.shape))
        return tiling if view == whole else None

    def describe(self, name: str) -> m.TensorStorageMetadata | None:
        if name not in self._rows:
            return None
        form = self._store.manifest.tensors[self._rows[name]].form
        tiling = self._tiling(name)
        if tiling is None:
            chunks = [_chunk(Tile(0, (0,) * len(form.shape), form.shape))]
        elif id(tiling) in self._chunks:
            chunks = self._chunks[id(tiling)]
        else:
            chunks = self._chunks[id(tiling)] = list(map(_chunk, tiling.tiles))
        properties = m.TensorProperties(decode_dtype(form.dtype))
        return m.TensorStorageMetadata(properties, torch.Size(form.shape), chunks)

    def _tile_part(self, item: ReadItem) -> _TilePart | None:
        name = item.storage_index.fqn
        tiling = self._tiling(name)
        whole = self._store.manifest.tensors[self._rows[name]].form
        if tiling is None or not isinstance(whole, View):
            return None
        if id(tiling) not in self._tile_numbers:
            numbers = {tile.offset: number for number, tile in enumerate(tiling.tiles)}
            self._tile_numbers[id(tiling)] = numbers
        offset = tuple(item.storage_index.offset or ())
        return _TilePart(item, whole, self._tile_numbers[id(tiling)][offset])

    def open_shards(self, items: Iterable[ReadItem]) -> None:
        shards = self._store.shards
        if shards:
            parts = filter(None, map(self._tile_part, items))
            shards.open(shards.tiling(part.whole.storage).tiles[part.tile].shard for part in parts)

    def read(self, items: Sequence[ReadItem], planner: LoadPlanner) -> None:
        parts = [self._tile_part(item) for item in items]
        others = [item for item, part in zip(items, parts, strict=True) if part is None]
        # They are read in the file's order, so that neighbours come together.
        others.sort(key=lambda item: self._rows[item.storage_index.fqn])
        found = read_tensors(self._store, map(self._selection, others))
        for item, tensor in zip(others, found, strict=True):
            target = planner.resolve_tensor(item)
            is_whole = self._selection(item).index is ...
            _copy(tensor, target, item, is_whole)
            planner.commit_tensor(item, target)
        tiled = sorted(filter(None, parts), key=lambda part: part.whole.storage)
        for batch in in_batches(tiled, _size_of, _RESOLVED_BYTES):
            targets = [planner.resolve_tensor(part.item) for part in batch]
            self._read_tiles(batch, targets)
            for part, target in zip(batch, targets, strict=True):
                planner.commit_tensor(part.item, target)

    def _selection(self, item: ReadItem) -> Selection:
        row = self._rows[item.storage_index.fqn]
        is_whole = item.lengths == self._store.manifest.tensors[row].form.shape
        return Selection(row, ... if is_whole else _index(item))

    def _read_tiles(self, parts: list[_TilePart], targets: list[torch.Tensor]) -> None:
        shards = self._store.shards
        assert shards is not None
        spans = []
        copied: dict[ShardFile, list[_Copy]] = {}
        for part, target in zip(parts, targets, strict=True):
            stored = shards.tile(part.whole.storage, part.tile)
            if stored.view.dtype != part.whole.dtype:
                raise InvalidError(f"a tile of {part.item.storage_index.fqn!r} has another dtype")
            span = _span_into(target, part)
            if span:
                spans.append(span)
                torch.autograd.graph.increment_version(target)
            else:
                view = select(stored.view, _index(part.item))
                copied.setdefault(stored.file, []).append(_Copy(part.item, view, target))
        self._store.storages.fill(spans)
        for file, wanted in copied.items():
            with file.reporting():
                found = read_views(file.storages, [each.view for each in wanted])
                for each, tensor in zip(wanted, found, strict=True):
                    _copy(tensor, each.target, each.item, is_whole=False)


def _copy(tensor: torch.Tensor, target: torch.Tensor, item: ReadItem, is_whole: bool) -> None:
    """A sparse or quantized target takes new indices or scales, which no view of it passes on."""
    is_dense = target.layout == torch.strided and not target.is_quantized
    is_alike = (target.layout, target.is_quantized) == (tensor.layout, tensor.is_quantized)
    fault = "they are of different kinds" if is_whole or is_dense else "it cannot be set in parts"
    if is_alike and (is_dense or is_whole):
        try:
            with torch.no_grad():
                if target.layout not in (torch.strided, torch.sparse_coo):
                    target.resize_as_sparse_(tensor)
                target.copy_(tensor)
            return
        except (RuntimeError, ValueError) as error:
            fault = str(error)[:300]
    raise UnsupportedError(
        f"{item.storage_index.fqn!r} cannot be copied into the tensor that the state has there "
        f"({fault}). Read it with torchcask.load_state."
    )


def _chunk(tile: Tile) -> m.ChunkStorageMetadata:
    return m.ChunkStorageMetadata(torch.Size(tile.offset), torch.Size(tile.shape))


def _size_of(part: _TilePart) -> int:
    return math.prod(part.item.lengths) * decode_dtype(part.whole.dtype).itemsize


def _index(item: ReadItem) -> tuple[slice, ...]:
    ranges = zip(item.storage_offsets, item.lengths, strict=True)
    return tuple(slice(start, start + length) for start, length in ranges)


def _span_into(target: torch.Tensor, part: _TilePart) -> Span | None:
    """The target's own memory, if the part's bytes can be read straight into it."""
    item = part.item
    is_alike = target.dtype == decode_dtype(part.whole.dtype) and target.shape == item.lengths
    is_plain = type(target) in _PLAIN and target.layout == torch.strided and target.is_cpu
    if (
        not (is_alike and is_plain and target.is_contiguous())
        or target.is_conj()
        or target.is_neg()
    ):
        return None
    corner = zip(item.storage_index.offset or (), item.storage_offsets, strict=True)
    box = Tile(0, tuple(map(sum, corner)), tuple(item.lengths))
    layout = TileLayout(box, part.whole.shape, target.element_size())
    start = int(target.storage_offset()) * target.element_size()
    memory = host_bytes(target.untyped_storage()).cast("B")[start : start + layout.size]
    fits = layout.is_run and len(memory) == layout.size > 0
    return Span(part.whole.storage, layout.first, memory) if fits else None
