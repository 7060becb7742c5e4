"""Weights that are split over several files, with a JSON index of which holds each."""

import codecs
import re
import warnings
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from torchcask.errors import CaskWarning, DamagedError, ForeignFileError, NotFoundError, listed
from torchcask.limits import MAX_METADATA_BYTES, MAX_SHARDS, check_limit
from torchcask.records.interface import check_json_size
from torchcask.records.layouts import open_beside
from torchcask.records.sources import Source

T = TypeVar("T")
# A name of this form stays in the index's folder, as a path and in a URL.
_FILE_NAME = re.compile(r"[^\W_][\w.+=,() -]{0,254}")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_index(source: Source) -> dict[str, str]:
    """The file of each tensor, by name."""
    check_limit("the size of the index", source.size, MAX_METADATA_BYTES)
    data = source.read(0, source.size).removeprefix(codecs.BOM_UTF8)
    check_json_size("the index", data)
    try:
        files = msgspec.json.decode(data, type=_Index).weight_map
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ForeignFileError(
            f"it is JSON, and no index of sharded weights ({error!s:.200}). Give the file that "
            "ends in .index.json."
        ) from None
    names = dict.fromkeys(files.values())
    check_limit("the number of shards", len(names), MAX_SHARDS)
    unfit = [name[:200] for name in names if not _FILE_NAME.fullmatch(name)]
    if unfit or not names:
        raise ForeignFileError(
            f"it lists no plain file names ({listed(unfit)}). Put the shards beside the index, and "
            "list them by name."
        )
    return files


def open_shards(index: Source, files: Mapping[str, str]) -> dict[str, Source]:
    """None holds a descriptor between reads."""
    shards = {}
    missing = []
    for name in sorted(set(files.values())):
        try:
            shards[name] = open_beside(index.address, name)
        except NotFoundError:
            missing.append(name)
    if missing:
        raise DamagedError(f"its shard {listed(missing)} is missing. Put it beside the index.")
    return shards


def join(files: Mapping[str, str], shards: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    """The tensors of all shards, in the order of the index."""
    whole = {}
    for name, file in files.items():
        if name not in shards[file]:
            raise _foreign(file, f"lacks {name[:200]!r}")
        whole[name] = shards[file][name]
    for file, tensors in shards.items():
        for name in tensors:
            if name in whole and files.get(name) != file:
                raise _foreign(file, f"has {name!r:.200}, and so has another")
            whole[name] = tensors[name]
    if len(whole) > len(files):
        unlisted = listed(name for name in whole if name not in files)
        message = f"the index does not list {unlisted}. All that its shards hold is kept."
        warnings.warn(message, CaskWarning, stacklevel=2)
    return whole


def _foreign(file: str, fault: str) -> DamagedError:
    return DamagedError(
        f"its shard {file!r} {fault}, so it is not the one that the index was made for. Fetch the "
        "index and its shards again."
    )
