"""The coordinator's part of a save: the ranks' shares to the contents of the index."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from torchcask.api.loading import load_state
from torchcask.archive.committing import Tiled, as_index
from torchcask.distributed.outlines import Outline, filled, merge
from torchcask.distributed.shares import Share, WrittenTile
from torchcask.errors import UnsupportedError, listed
from torchcask.schema.contents import Contents
from torchcask.schema.shards import Shard, Tile, Tiling, covers
from torchcask.state.encoding import encode_state
from torchcask.tensors.deferred import DeferredStorages


def join_shares(shares: Sequence[Share], metadata: Metadata) -> tuple[Contents, list[Shard]]:
    shards: list[Shard] = []
    values: dict[str, object] = {}
    tiles: dict[str, list[tuple[int, WrittenTile]]] = {}  # by name, each with its shard's row
    for share in shares:
        values |= _decoded(share.values)
        for tile in share.tiles:
            tiles.setdefault(tile.name, []).append((len(shards), tile))
        if share.shard:
            shards.append(share.shard)
    planned: Mapping[str, Any] = metadata.state_dict_metadata
    expected = dict.fromkeys([*planned, *(name for share in shares for name in share.elsewhere)])
    missing = [name for name in expected if name not in values and name not in tiles]
    if missing:
        raise _incomplete(listed(missing))

    deferred = DeferredStorages[Tiled]()
    for name, written in tiles.items():
        shape = tuple(planned[name].size)
        values[name] = deferred.tensor(_tiled(name, shape, written), shape, _dtype(name, written))
    outline: Outline = {}
    for encoded in dict.fromkeys(share.outline for share in shares):
        outline = merge(outline, _decoded(encoded))
    tree = filled(outline, {name: values[name] for name in planned})
    contents = encode_state(tree, deferred.home)
    tiled = {row: found.origin for row, found in deferred.among(contents).items()}
    return as_index(contents, shards, tiled), shards


def _decoded(data: bytes) -> Any:
    return load_state(io.BytesIO(data), device="cpu")


def _tiled(name: str, shape: tuple[int, ...], written: list[tuple[int, WrittenTile]]) -> Tiled:
    tiling = Tiling(shape, tuple(Tile(shard, tile.offset, tile.shape) for shard, tile in written))
    if not covers(tiling):
        raise _incomplete(repr(name))
    return Tiled(tiling, tuple(tile.tensor for _, tile in written))


def _dtype(name: str, written: list[tuple[int, WrittenTile]]) -> torch.dtype:
    dtypes = {tile.dtype for _, tile in written}
    if len(dtypes) > 1:
        raise UnsupportedError(f"the ranks hold {name!r} in different dtypes. Cast it on all.")
    return dtypes.pop()


def _incomplete(names: str) -> UnsupportedError:
    return UnsupportedError(
        f"the ranks of this save do not hold each element of {names} exactly once. Save with a "
        "process group of all the ranks that have a part of it."
    )
