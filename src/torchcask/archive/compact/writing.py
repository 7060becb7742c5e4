"""Writes storages compressed or against a base, in one pass and with a few blocks in memory."""

import contextlib
import functools
import itertools
import re
from collections.abc import Generator, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from torchcask.archive.compact.blocks import Encoded, WordType, encode_block, unencoded, word_type
from torchcask.archive.compact.partners import find_partners, labels_of
from torchcask.archive.compact.planes import Words
from torchcask.archive.compact.references import blocks_of, find_references, in_blocks, sizes_of
from torchcask.archive.compact.storages import BaseFile, fitted
from torchcask.archive.compact.workspaces import Workspaces, shared_workspaces
from torchcask.archive.storages import digest_of
from torchcask.codecs import json
from torchcask.errors import printable
from torchcask.limits import most_inflated
from torchcask.records.crew import Crew
from torchcask.records.interface import Progress, Writer, chunk_checksums
from torchcask.records.ranges import in_batches
from torchcask.schema import compact as c
from torchcask.schema.contents import Contents, with_table
from torchcask.schema.manifest import COMPACT, storage_record

# A smaller storage would gain less than its row in the table takes.
_SMALLEST = 1024
# Threads encode so many bytes, while the caller writes the last batch and reads the next.
_BATCH_BYTES = 4 * c.COMPACT_BLOCK
_LONGEST_NAME = 255


class _Job(Struct):
    """One block on its way to the file."""

    data: memoryview
    base: memoryview | None
    kind: WordType
    encoded: Encoded | None = None
    checksums: bytes | bytearray = b""  # of its chunks

    def run(self, workspaces: Workspaces) -> None:
        with workspaces.lend() as workspace:
            self.encoded = encode_block(self.data, self.base, self.kind, workspace)
        self.checksums = chunk_checksums([self.data])
        self.base = None


class _Budget(Struct):
    """Keeps a file within what a reader lets it claim. A run of zeros would shrink past that."""

    borrowed: int  # the size of the base's storages
    from_base: int
    inflated: int = 0
    stored: int = 0  # in the blocks of compact storages

    def allows(self, encoded: Encoded, size: int) -> bool:
        most = most_inflated(self.stored + encoded.planes.size)
        if encoded.method == "whole":
            return self.inflated + size <= most
        return self.from_base + size <= most + self.borrowed

    def spend(self, block: c.Block, size: int) -> None:
        self.stored += block.stored_size
        if block.uses_base:
            self.from_base += size
        else:
            self.inflated += size


class CompactWriter:
    """It finds what the base holds when it is made, and so before the file's first byte."""

    def __init__(self, contents: Contents, compress: bool, base: BaseFile | None) -> None:
        self._contents = contents
        self._base = base
        self._sizes = sizes_of(contents.manifest)
        self._compact = find_references(contents, base) if base else {}
        self._budget = _Budget(
            borrowed=sum(sizes_of(base.manifest).values()) if base else 0,
            from_base=sum(self._sizes[row] for row in self._compact),
        )
        changed = {
            row: label
            for row, label in labels_of(contents.manifest).items()
            if compress and row not in self._compact and self._sizes[row] >= _SMALLEST
        }
        # These are the storages to encode.
        self._kinds = {
            row: word_type(changed[row].dtype, self._sizes[row]) for row in sorted(changed)
        }
        self._partners: dict[int, int] = {}
        if base:
            taken = {each.base for each in self._compact.values() if each.base is not None}
            self._partners = find_partners(changed, labels_of(base.manifest), taken)

    def write(self, writer: Writer, progress: Progress | None) -> Contents:
        """Writes every storage. Returns the contents, with a manifest that says how."""
        with contextlib.closing(_finished(self._jobs())) as jobs:
            for row, storage in enumerate(self._contents.manifest.storages):
                record = storage_record(row)
                if row in self._kinds:
                    writer.write(record, None, self._stored_planes(row, jobs, progress))
                elif row in self._compact:
                    writer.write(record, 0, ())
                    if progress:
                        progress(storage.size)
                elif storage.device != "meta":
                    writer.write(record, storage.size, self._contents.payloads[record](), progress)
        if not self._compact:
            return self._contents
        storages = tuple(self._compact[row] for row in sorted(self._compact))
        base = None
        if self._base and any(storage.base is not None for storage in storages):
            base = c.Base(_file_name(self._base.name), self._base.storages.fingerprint())
        data = json.encode(c.Compact(storages, base), "the table of compact storages")
        return with_table(self._contents, COMPACT, self._compact, data)

    def _jobs(self) -> Iterator[_Job]:
        for row, kind in self._kinds.items():
            size = self._sizes[row]
            blocks = in_blocks(self._contents.payloads[storage_record(row)](), size)
            for block, base in zip(blocks, self._base_blocks(row), strict=True):
                yield _Job(block.data, base, kind)

    def _base_blocks(self, row: int) -> Iterator[memoryview | None]:
        """For each block of a storage, its partner's bytes there."""
        partner = self._partners.get(row)
        theirs: Iterator[Words] = iter(())
        if self._base and partner is not None:
            theirs = blocks_of(self._base, partner)
        for offsets in c.block_ranges(self._sizes[row]):
            block = next(theirs, None)
            yield None if block is None else fitted(block.data, len(offsets))

    def _stored_planes(
        self, row: int, jobs: Iterator[_Job], progress: Progress | None
    ) -> Iterator[bytes | memoryview]:
        size = self._sizes[row]
        budget = replace(self._budget)
        blocks = []
        checksums = bytearray()
        for job in itertools.islice(jobs, len(range(0, size, c.COMPACT_BLOCK))):
            assert job.encoded is not None
            is_allowed = budget.allows(job.encoded, len(job.data))
            encoded = job.encoded if is_allowed else unencoded(job.data)
            blocks.append(encoded.block(job.data))
            budget.spend(blocks[-1], len(job.data))
            checksums += job.checksums
            yield from encoded.planes.data
            if progress:
                progress(len(job.data))
        # If nothing has shrunk, the record holds the storage's own bytes, and can be mapped.
        uses_base = any(block.uses_base for block in blocks)
        if uses_base or budget.stored - self._budget.stored < size:
            self._budget = budget
            partner = self._partners[row] if uses_base else None
            word_size = self._kinds[row].size
            self._compact[row] = c.CompactStorage(
                digest_of(checksums), partner, word_size, tuple(blocks)
            )


def _file_name(display_name: str) -> str:
    """Without the folders, which are the saver's own business."""
    return printable(re.split(r"[/\\]", display_name.rstrip("/\\"))[-1])[:_LONGEST_NAME]


def _finished(jobs: Iterable[_Job]) -> Generator[_Job, None, None]:
    """The jobs in order, each after it has run."""
    batches = in_batches(jobs, lambda job: len(job.data), _BATCH_BYTES)
    workspaces = shared_workspaces()
    done: list[_Job] = []
    running = next(batches, [])
    while running:
        # With the largest first, the threads finish at about the same time.
        by_size = sorted(running, key=lambda job: len(job.data), reverse=True)
        with Crew(functools.partial(job.run, workspaces) for job in by_size):
            yield from done
            done = running
            running = next(batches, [])
    yield from done
