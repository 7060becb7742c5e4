"""Finds the storages that a base already holds, by their bytes."""

import itertools
from collections.abc import Iterable, Iterator

from torchcask.archive.compact.storages import BaseFile
from torchcask.archive.storages import digest_of
from torchcask.errors import InvalidError
from torchcask.limits import most_inflated
from torchcask.records.interface import chunk_checksums
from torchcask.schema.compact import COMPACT_BLOCK, CompactStorage
from torchcask.schema.contents import Contents
from torchcask.schema.manifest import Manifest, storage_record


def in_blocks(given: Iterable[bytes | memoryview], size: int) -> Iterator[bytearray]:
    """A copy of each block of a payload of `size` bytes, however the payload was cut."""
    block = bytearray()
    done = 0
    for piece in given:
        rest = memoryview(piece)
        while rest:
            taken = rest[: COMPACT_BLOCK - len(block)]
            rest = rest[len(taken) :]
            block += taken
            done += len(taken)
            # A payload may check its bytes only at its end, so the last block waits for that.
            if len(block) == COMPACT_BLOCK and done < size:
                yield block
                block = bytearray()
            elif done > size:
                raise InvalidError(f"a storage of {size:,} bytes was given more")
    if done != size:
        raise InvalidError(f"a storage of {size:,} bytes was given {done:,}")
    yield block


def blocks_of(base: BaseFile, row: int) -> Iterator[bytearray]:
    with base.reporting():
        yield from in_blocks(base.storages.stream(row), base.storages.size(row))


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
        digest = digest_of(b"".join(map(chunk_checksums, in_blocks(payload(), size))))
        if digest not in candidates:
            continue
        # A digest only nominates a storage.
        base_row = next(candidates[digest])
        pairs = itertools.zip_longest(in_blocks(payload(), size), blocks_of(base, base_row))
        if all(one == other for one, other in pairs):
            references[row] = CompactStorage(digest, base_row)
            room -= size
    return references
