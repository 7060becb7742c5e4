"""The shards of a checkpoint that several ranks wrote: the files beside its index."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterable
from typing import NamedTuple

from torchcask import limits
from torchcask.archive.decoding import Decoder, read_table
from torchcask.archive.keeping import storages_in
from torchcask.archive.reporting import reporting
from torchcask.archive.tiles import TileLayout
from torchcask.errors import DamagedError, InvalidError, NotFoundError, about
from torchcask.records.bulk import verify_records
from torchcask.records.crew import run_all
from torchcask.records.interface import Progress, Reader, fingerprint
from torchcask.records.layouts import open_beside, read_source
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import (
    COMPACT,
    SHARDS,
    Manifest,
    View,
    contiguous_stride,
)
from torchcask.schema.shards import Shard, Shards, Tile, Tiling, verify_shards

# So many times over may the tiles in a shard use its compressed bytes.
_COMPACT_REUSE = 4


class ShardFile:
    """An open shard, which is the one that the index lists."""

    def __init__(self, name: str, reader: Reader) -> None:
        self.name = name
        self.reader = reader
        decoder = Decoder(reader, "json")
        self.manifest = decoder.manifest()
        decoder.verify_sizes(self.manifest)
        if self.manifest.keeping == SHARDS:
            raise InvalidError("it is a shard, and has shards of its own")
        self.storages = storages_in(reader, self.manifest)

    def reporting(self) -> contextlib.AbstractContextManager[None]:
        return reporting(self.name, self.manifest)


class StoredTile(NamedTuple):
    file: ShardFile
    view: View  # of a storage in that file, in C order

    @property
    def start(self) -> int:
        return self.view.offset * ITEM_SIZES[self.view.dtype]


class _Part(NamedTuple):
    """One tile of a storage, as the index has it."""

    tile: Tile
    tensor: int  # its row in its shard
    item_size: int


class ShardSet:
    """The index's table of shards. Each shard is opened, and checked, when it is first needed.

    No shard holds a descriptor between reads, so there is nothing to close.
    """

    def __init__(self, index: Reader, manifest: Manifest) -> None:
        self._index = index
        self._manifest = manifest
        self.table = read_table(index, manifest, Shards)
        verify_shards(self.table, manifest)
        self._tiled = {tiled.storage: tiled for tiled in self.table.storages}
        self._files: dict[int, ShardFile] = {}
        self._layouts: dict[tuple[int, int], list[TileLayout]] = {}  # by tiling and item size
        self._lock = threading.Lock()

    def __contains__(self, storage: int) -> bool:
        return storage in self._tiled

    def tiling(self, storage: int) -> Tiling:
        return self.table.tilings[self._tiled[storage].tiling]

    def item_size(self, storage: int) -> int:
        return self._manifest.storages[storage].size // math.prod(self.tiling(storage).shape)

    def layouts(self, storage: int) -> list[TileLayout]:
        """Of each of its tiles."""
        item_size = self.item_size(storage)
        key = (self._tiled[storage].tiling, item_size)
        if key not in self._layouts:
            tiling = self.tiling(storage)
            self._layouts[key] = [
                TileLayout(tile, tiling.shape, item_size) for tile in tiling.tiles
            ]
        return self._layouts[key]

    def tile(self, storage: int, number: int) -> StoredTile:
        """Where the elements of one of a storage's tiles are."""
        tile = self.tiling(storage).tiles[number]
        if tile.shard not in self._files:
            self.open([tile.shard])
        file = self._files[tile.shard]
        row = self._tiled[storage].tensors[number]
        return StoredTile(file, _view_of(file, _Part(tile, row, self.item_size(storage))))

    def open(self, shards: Iterable[int]) -> None:
        with self._lock:
            tasks = [
                functools.partial(self._open, row) for row in sorted({*shards} - {*self._files})
            ]
            run_all(tasks, self._index.concurrency)

    def open_all(self) -> list[ShardFile]:
        rows = range(len(self.table.shards))
        self.open(rows)
        return [self._files[row] for row in rows]

    def verify(self, progress: Progress) -> None:
        for file in self.open_all():
            with file.reporting():
                verify_records(file.reader, progress)
                file.storages.verify(progress)
        for storage in self._tiled:
            for number in range(len(self.tiling(storage).tiles)):
                self.tile(storage, number)

    def _open(self, row: int) -> None:
        shard = self.table.shards[row]
        try:
            source = open_beside(self._index.address, shard.name)
        except NotFoundError:
            raise DamagedError(
                f"its shard {shard.name!r} is missing. Copy the whole folder; or, if the "
                "checkpoint was saved again meanwhile, open it again."
            ) from None
        name = source.name
        with about(name):
            file = ShardFile(name, _expected(read_source(source), shard))
        check_reuse(self._used_bytes[row], file.manifest)
        self._files[row] = file

    @functools.cached_property
    def _used_bytes(self) -> list[int]:
        """By shard, the size of its tiles."""
        item_sizes = [0] * len(self.table.tilings)  # summed over the storages of each tiling
        for tiled in self.table.storages:
            item_sizes[tiled.tiling] += self.item_size(tiled.storage)
        used = [0] * len(self.table.shards)
        for tiling, item_size in zip(self.table.tilings, item_sizes, strict=True):
            for tile in tiling.tiles:
                used[tile.shard] += math.prod(tile.shape) * item_size
        return used


def check_reuse(tile_bytes: int, shard: Manifest) -> None:
    """Tied tensors use a shard's bytes several times, and a load copies them each time."""
    # A compressed storage has been inflated once already.
    compact = sum(storage.size for storage in shard.storages if storage.kept == COMPACT)
    most = limits.most_inflated(sum(shard.payload_sizes().values())) + _COMPACT_REUSE * compact
    limits.check_limit("the size of the tiles in a shard", tile_bytes, most)


def _expected(reader: Reader, shard: Shard) -> Reader:
    if fingerprint(reader.records.values()) != shard.fingerprint:
        raise DamagedError(
            "it is not the shard that this checkpoint was saved with, but another rank's or "
            "another save's. Copy the whole folder again."
        )
    return reader


def _view_of(file: ShardFile, part: _Part) -> View:
    manifest = file.manifest
    view = manifest.tensors[part.tensor].form if 0 <= part.tensor < len(manifest.tensors) else None
    if (
        not isinstance(view, View)
        or (view.shape, view.stride) != (part.tile.shape, contiguous_stride(part.tile.shape))
        or ITEM_SIZES[view.dtype] != part.item_size
        or manifest.storages[view.storage].device == "meta"
    ):
        raise InvalidError(f"tensor {part.tensor} of {file.name!r} is not the tile that it lists")
    return view
