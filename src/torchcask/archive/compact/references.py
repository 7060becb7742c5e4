"""Finds the storages that a base already holds, by their bytes."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from torchcask.archive.compact.planes import Words
from torchcask.archive.compact.storages import BaseFile
from torchcask.archive.storages import Span, digest_of
from torchcask.errors import InvalidError
from torchcask.limits import most_inflated
from torchcask.records.interface import BLOCK, chunk_checksums
from torchcask.schema.compact import COMPACT_BLOCK, CompactStorage, block_ranges
from torchcask.schema.contents import Contents
from torchcask.schema.manifest import Manifest, storage_record


def in_blocks(given: Iterable[bytes | memoryview], size: int) -> Iterator[Words]:
    """A copy of each block of a payload of `size` bytes, however the payload was cut."""
    block = np.empty(min(size, COMPACT_BLOCK), np.uint8)
    done = 0
    for piece in given:
        rest = np.frombuffer(piece, np.uint8)
        if done + len(rest) > size:
            raise InvalidError(f"a storage of {size:,} bytes was given more")
        while len(rest):
            room = block[done % COMPACT_BLOCK :][: len(rest)]
            room[:] = rest[: len(room)]  # NumPy lets other threads run meanwhile.
            rest = rest[len(room) :]
            done += len(room)
            # A payload may check its bytes only at its end, so the last block waits for that.
            if done % COMPACT_BLOCK == 0 and done < size:
                yield block
                block = np.empty(min(size - done, COMPACT_BLOCK), np.uint8)
    if done != size:
        raise InvalidError(f"a storage of {size:,} bytes was given {done:,}")
    yield block


def blocks_of(base: BaseFile, row: int) -> Iterator[Words]:
    """Each in memory of its own. A remote base gives several for one request."""
    size = base.storages.size(row)
    step = BLOCK if base.storages.is_remote else COMPACT_BLOCK
    for start in range(0, size, step):
        data = np.empty(min(step, size - start), np.uint8)
        with base.reporting():
            base.storages.fill_next(Span(row, start, data.data))
        yield from (data[each.start : each.stop] for each in block_ranges(len(data)))


def sizes_of(manifest: Manifest) -> dict[int, int]:
    """By row, for the storages that have bytes."""
    storages = enumerate(manifest.storages)
    return {row: each.size for row, each in storages if each.size and each.device != "meta"}


def find_references(contents: Contents, base: BaseFile) -> dict[int, CompactStorage]:
    """By row. Equal storages are paired off in order, so that each can be mapped by itself."""
    base_sizes = sizes_of(base.manifest)
    ours = sizes_of(contents.manifest)
    shared_sizes = set(base_sizes.values()) & set(ours.values())
    by_digest: dict[str, list[int]] = {}
    with base.reporting():
        for row, size in base_sizes.items():
            if size in shared_sizes:
                by_digest.setdefault(base.storages.digest(row), []).append(row)
    candidates = {digest: itertools.cycle(rows) for digest, rows in by_digest.items()}

    references = {}
    room = sum(base_sizes.values()) + most_inflated(0)
    for row, size in ours.items():
        if size not in shared_sizes or size > room:
            continue
        payload = contents.payloads[storage_record(row)]
        digest = digest_of(chunk_checksums(payload()))
        if digest not in candidates:
            continue
        # A digest only nominates a storage.
        base_row = next(candidates[digest])
        pairs = itertools.zip_longest(in_blocks(payload(), size), blocks_of(base, base_row))
        if all(itertools.starmap(np.array_equal, pairs)):
            references[row] = CompactStorage(digest, base_row)
            room -= size
    return references
