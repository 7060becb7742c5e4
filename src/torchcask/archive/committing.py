"""Saves a sharded checkpoint, so that its folder always holds the old one or the whole new one.

1. The coordinator notes the shards that are there.
2. Each rank writes a shard under a new name. That changes nothing that the old index lists.
3. The coordinator replaces the index. This is the one step that turns the old into the new.
4. It removes the shards that it noted, and with them those of any save that failed.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from torchcask.archive.store import Store
from torchcask.archive.writing import Destination, write_contents
from torchcask.codecs import json
from torchcask.errors import AccessError, CaskError, ForeignFileError, listed
from torchcask.records.crew import run_all
from torchcask.records.folders import Folder
from torchcask.records.listing import LISTING
from torchcask.records.locations import SHARDS_INDEX
from torchcask.schema.contents import Contents, with_table
from torchcask.schema.manifest import SHARDS
from torchcask.schema.shards import SHARD_NAME, Shard, Shards, TiledStorage, Tiling, verify_shards

# So many files are removed at once.
_REQUESTS = 8


class Tiled(NamedTuple):
    tiling: Tiling
    tensors: tuple[int, ...]  # for each tile, its row in its shard


def begin(folder: Folder) -> set[str]:
    """Returns the shards that are there. On a disk, it frees the room that failed saves take."""
    folder.make()
    with folder.locked():
        names = folder.names()
        if LISTING in names:
            raise AccessError("it holds a file in the layout 'directory'. Save to another folder.")
        found = set(filter(SHARD_NAME.fullmatch, names))
        needed = _listed_shards(folder) if SHARDS_INDEX in names else set()
        if folder.is_local and needed is not None:
            _remove(folder, found - needed)
            found &= needed
    return found


def _listed_shards(folder: Folder) -> set[str] | None:
    """None if the index cannot be read."""
    try:
        with Store.open(folder.path(SHARDS_INDEX), folder.options) as store:
            if store.shards:
                return {shard.name for shard in store.shards.table.shards}
    except ForeignFileError:
        pass
    except CaskError:
        return None
    raise AccessError(f"its {SHARDS_INDEX} is no checkpoint's index. Move it, or save elsewhere.")


def write_shard(folder: Folder, rank: int, contents: Contents, compress: bool) -> Shard:
    name = f"shard-{rank:05}-{os.urandom(8).hex()}.cask"
    folder.make()
    dest = Destination(folder.path(name), storage_options=folder.options, compress=compress)
    return Shard(name, write_contents(contents, dest))


def as_index(contents: Contents, shards: Sequence[Shard], tiled: Mapping[int, Tiled]) -> Contents:
    """`contents`, with the storages of these rows left to the shards."""
    tilings: dict[Tiling, int] = {}
    rows = tuple(
        TiledStorage(row, tilings.setdefault(each.tiling, len(tilings)), each.tensors)
        for row, each in sorted(tiled.items())
    )
    table = Shards(tuple(shards), tuple(tilings), rows)
    index = with_table(contents, SHARDS, tiled, json.encode(table, "the table of shards"))
    verify_shards(table, index.manifest)
    return index


def commit(folder: Folder, index: Contents, shards: Sequence[Shard], earlier: set[str]) -> None:
    """`earlier` is what `begin` returned."""
    with folder.locked():
        _require_shards(folder, [shard.name for shard in shards])
        write_contents(
            index, Destination(folder.path(SHARDS_INDEX), storage_options=folder.options)
        )
        # Where nothing can be locked, another job may have committed since. Its shards must stay.
        with contextlib.suppress(CaskError):
            needed = _listed_shards(folder) if earlier else None
            if needed is not None:
                _remove(folder, earlier - needed)


def _require_shards(folder: Folder, names: Sequence[str]) -> None:
    # A listing of a network's folder can be out of date, so a name that it lacks is asked for.
    missing = [name for name in sorted({*names} - {*folder.names()}) if not folder.has(name)]
    if missing:
        raise AccessError(
            f"the coordinator does not see the shard {listed(missing)}, so the last checkpoint "
            "stays. All ranks must share the folder, and only one save may use it at a time."
        )


def _remove(folder: Folder, names: Iterable[str]) -> None:
    """What cannot be removed does no harm, and the next save tries again."""

    def remove(name: str) -> None:
        with contextlib.suppress(CaskError, OSError):
            folder.remove(name)

    tasks: list[Callable[[], None]] = [functools.partial(remove, name) for name in names]
    run_all(tasks, _REQUESTS if folder.is_thread_safe else 1)
