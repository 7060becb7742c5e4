"""The extension `compact`: storages that are compressed or lean on a base, and their rules."""

from collections.abc import Iterator
from typing import Literal

from torchcask.limits import MAX_NAME_LENGTH, check_limit, most_inflated
from torchcask.schema.arguments import Row, Section
from torchcask.schema.manifest import COMPACT, Manifest
from torchcask.schema.verifier import require

# This many bytes of a storage are encoded together. It is a multiple of the size of a chunk.
COMPACT_BLOCK = 2 << 20
# Among a block's planes, these say how words are made of parts. Any other entry is a size.
HALVES = 0
EXPONENT = -1
NIBBLES = -2
SPARSE = -3
# A tree for words of eight bytes and one for words of four have fewer entries.
_MOST_ENTRIES = 64

Method = Literal[
    "whole",  # its words
    "same",  # nothing: the base has the same bytes there
    "difference",  # how far each word is from the base's
    "changes",  # the gaps between the words that differ from the base's, and how far each does
]


class Block(Row, frozen=True):
    method: Method
    checksum: bytes  # of its stored bytes, and then its decoded ones
    planes: tuple[int, ...] = ()  # each tree of them, with a node before its parts
    changes: int = 0

    @property
    def stored_size(self) -> int:
        return sum(entry for entry in self.planes if entry > 0)

    @property
    def uses_base(self) -> bool:
        return self.method != "whole"


class CompactStorage(Row, frozen=True):
    """One without blocks is the base's storage, unchanged."""

    digest: str  # of its decoded bytes
    base: int | None  # a row of the base's storages
    word_size: int = 1  # 1, 2, 4 or 8
    blocks: tuple[Block, ...] = ()


class Base(Row, frozen=True):
    name: str  # that its file had. It is for messages, and is never opened.
    fingerprint: str  # of its weights


class Compact(Section, frozen=True):
    storages: tuple[CompactStorage, ...]  # for those that the manifest keeps so, in its order
    base: Base | None = None


def block_ranges(size: int) -> Iterator[range]:
    """The offsets of each block of a storage."""
    for start in range(0, size, COMPACT_BLOCK):
        yield range(start, min(start + COMPACT_BLOCK, size))


def bytes_from_base(storage: CompactStorage, size: int) -> int:
    if not storage.blocks:
        return size
    blocks = zip(storage.blocks, block_ranges(size), strict=True)
    return sum(len(offsets) for block, offsets in blocks if block.uses_base)


def verified_storages(table: Compact, manifest: Manifest) -> dict[int, CompactStorage]:
    """By their rows in the manifest."""
    rows = [row for row, storage in enumerate(manifest.storages) if storage.kept == COMPACT]
    require(len(rows) == len(table.storages), "its table of compact storages does not list them")
    if table.base:
        length = len(table.base.name) + len(table.base.fingerprint)
        check_limit("the length of the name of its base", length, MAX_NAME_LENGTH)
    storages = dict(zip(rows, table.storages, strict=True))
    for row, storage in storages.items():
        listed = manifest.storages[row]
        require(listed.size and listed.device != "meta", "a compact storage has no bytes")
        require(storage.base is None or table.base, "a storage refers to a base, and it has none")
        if storage.blocks or storage.base is None:
            _verify_blocks(storage, listed.size)
    return storages


def _verify_blocks(storage: CompactStorage, size: int) -> None:
    require(storage.word_size in (1, 2, 4, 8), "a storage has an impossible size of word")
    count = (size + COMPACT_BLOCK - 1) // COMPACT_BLOCK
    fits = len(storage.blocks) == count and size % storage.word_size == 0
    require(fits, "a storage does not fit its blocks")
    for block, offsets in zip(storage.blocks, block_ranges(size), strict=True):
        require(storage.base is not None or not block.uses_base, "a block has no base to use")
        is_small = len(block.planes) <= _MOST_ENTRIES and block.stored_size <= len(offsets)
        has_room = 0 <= block.changes * storage.word_size <= len(offsets)
        require(is_small and has_room, "a block is larger than what it stands for")


def check_inflation(what: str, size: int, stored: int, borrowed: int = 0) -> None:
    """`size` bytes come from `stored` ones, and from `borrowed` ones of a base."""
    check_limit(f"the size of {what}", size, most_inflated(stored) + borrowed)
