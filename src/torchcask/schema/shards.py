"""The extension `shards`: tensors whose elements lie in other files, and the rules for those."""

import math
import re

from torchcask.errors import InvalidError
from torchcask.limits import MAX_RANK, MAX_SHARDS, check_limit
from torchcask.schema.arguments import Row, Section
from torchcask.schema.manifest import SHARDS, Manifest
from torchcask.schema.verifier import require, verify_index

# A name of this form cannot lead out of the checkpoint's folder.
SHARD_NAME = re.compile(r"shard-[0-9]{1,9}-[0-9a-f]{16}\.cask")


class Shard(Row, frozen=True):
    """A file beside the index, which holds what one rank wrote."""

    name: str
    fingerprint: str


class Tile(Row, frozen=True):
    """A box of a tensor's elements."""

    shard: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]


class Tiling(Row, frozen=True):
    """Boxes that cover a shape, each element once. Tensors that are split alike share one."""

    shape: tuple[int, ...]
    tiles: tuple[Tile, ...]


class TiledStorage(Row, frozen=True):
    """A storage whose bytes are a tiled tensor's elements, in C order."""

    storage: int
    tiling: int
    tensors: tuple[int, ...]  # for each tile, its row in its shard's table of tensors


class Shards(Section, frozen=True):
    shards: tuple[Shard, ...]
    tilings: tuple[Tiling, ...]
    storages: tuple[TiledStorage, ...]


def verify_shards(table: Shards, manifest: Manifest) -> None:
    check_limit("the number of shards", len(table.shards), MAX_SHARDS)
    names = {shard.name for shard in table.shards if SHARD_NAME.fullmatch(shard.name)}
    require(len(names) == len(table.shards), "a shard has a bad name, or is listed twice")
    for tiling in table.tilings:
        check_limit("the rank of a tensor", len(tiling.shape), MAX_RANK)
        for tile in tiling.tiles:
            verify_index(tile.shard, table.shards, "shard")
        require(covers(tiling), "the tiles of a tensor do not cover it exactly")
    tiled_rows = [row for row, storage in enumerate(manifest.storages) if storage.kept == SHARDS]
    listed_rows = [tiled.storage for tiled in table.storages]
    require(listed_rows == tiled_rows, "its table of shards does not list the sharded storages")
    for tiled in table.storages:
        verify_index(tiled.tiling, table.tilings, "tiling")
        tiling = table.tilings[tiled.tiling]
        storage = manifest.storages[tiled.storage]
        item_size, rest = divmod(storage.size, math.prod(tiling.shape))
        if rest or not item_size or len(tiled.tensors) != len(tiling.tiles):
            raise InvalidError(f"storage {tiled.storage} does not fit its tiles")
        require(storage.device != "meta", "a sharded storage is on the device meta")


def covers(tiling: Tiling) -> bool:
    """Whether each element is in exactly one tile, and no tile is empty."""
    if not all(0 < size < 2**63 for size in tiling.shape):
        return False
    if not all(_is_inside(tile, tiling.shape) for tile in tiling.tiles):
        return False
    whole = Tile(0, (0,) * len(tiling.shape), tiling.shape)
    return sum(map(_scrambled_volume, tiling.tiles)) == _scrambled_volume(whole)


def _is_inside(tile: Tile, shape: tuple[int, ...]) -> bool:
    if not len(tile.offset) == len(tile.shape) == len(shape):
        return False
    sides = zip(tile.offset, tile.shape, shape, strict=True)
    return all(0 <= start < start + length <= size for start, length, size in sides)


def _scrambled_volume(tile: Tile) -> int:
    """Its volume, after each coordinate is replaced by a hash of it.

    Plain volumes also add up where an overlap is as large as a gap. These do not, and unlike
    comparing tiles in pairs, they take linear time. Python seeds the hashes of bytes at random.
    """
    volume = 1
    for dim, (start, length) in enumerate(zip(tile.offset, tile.shape, strict=True)):
        volume *= hash(b"%d %d" % (dim, start + length)) - hash(b"%d %d" % (dim, start))
    return volume
