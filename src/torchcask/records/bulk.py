"""Brings many records into memory and checks them, on threads."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence

from torchcask.errors import CaskWarning
from torchcask.records.crew import Crew, Task
from torchcask.records.interface import (
    ALIGNMENT,
    BLOCK,
    SMALLEST_MAPPING,
    Piece,
    Progress,
    Reader,
    Record,
    runs,
    scratch_blocks,
)
from torchcask.records.memory import ARENA_BYTES, PageChooser, allocate_arena
from torchcask.records.ranges import in_batches

# This many bytes are still in the processor's cache after they have been read.
_CACHED_BYTES = 2 << 20
# So much of a file is mapped ahead of its check. More would outlast what the caller has to do.
_MAPPED_AHEAD = 256 << 20
# On a page fault in a file, Linux maps this many bytes around it.
_FAULT_AROUND = 64 << 10
# Padding, or a zip member's header, between two records.
_LONGEST_FRAMING = 4096


def batches(reader: Reader, whole: Iterable[Piece], most: int = BLOCK) -> Iterator[list[Piece]]:
    """The pieces, cut up and gathered into batches of at most `most` bytes.

    A piece of a record that is not seekable stays whole, however large it is.
    """
    parts = (part for piece in whole for part in _cut(reader, piece, most))
    return in_batches(parts, lambda part: len(part.buffer), most)


def _cut(reader: Reader, piece: Piece, most: int) -> list[Piece]:
    record, start, buffer = piece
    if len(buffer) <= most or not reader.is_seekable(record):
        return [piece]
    return [
        Piece(record, start + offset, buffer[offset : offset + most])
        for offset in range(0, len(buffer), most)
    ]


def _total_size(pieces: Iterable[Piece]) -> int:
    return sum(len(piece.buffer) for piece in pieces)


def warn_of_not_mapping(sizes: Iterable[int]) -> None:
    if any(size >= SMALLEST_MAPPING for size in sizes):
        warnings.warn(
            "the weights were read, not mapped: mmap=True needs a local cask, directory or "
            "aligned zip, without compression.",
            CaskWarning,
            stacklevel=3,
        )


class _MappedRun:
    """The first of the wanted records, for as long as they follow one another in one mapping."""

    def __init__(self) -> None:
        self.mapping: memoryview | None = None
        self.start = 0
        self.end = 0

    def add(self, mapping: memoryview, offset: int, size: int) -> None:
        if self.mapping is None:
            self.mapping = mapping
            self.start = offset
            self.end = offset
        if mapping is self.mapping and 0 <= offset - self.end < _LONGEST_FRAMING:
            self.end = offset + size


class BulkRead:
    """Aligned memory for each of some records, and the threads that fill and check it.

    Attributes:
        buffers: The memory of each record, by name. It exists at once, but must not be read before
            the `with` block of `crew` has ended.
        crew: The threads. They start when its `with` block is entered.
    """

    def __init__(self, reader: Reader, names: Iterable[str], mapped: bool = False) -> None:
        """With `mapped`, the records that can be mapped are, and the rest are read."""
        self._reader = reader
        self._pages = PageChooser()
        self.buffers: dict[str, memoryview] = {}
        records = [reader.record(name) for name in names]
        tasks = self._map(records) if mapped else []
        unmapped = [record for record in records if record.name not in self.buffers]
        for group in in_batches(unmapped, lambda record: record.size, ARENA_BYTES):
            tasks += self._read(group)
        self.crew = Crew(tasks, reader.concurrency)

    def _map(self, records: Sequence[Record]) -> list[Task]:
        """Maps the records that allow it, and returns the tasks that check them."""
        reader = self._reader
        pieces = []
        ahead = _MappedRun()
        for record in records:
            located = reader.locate(record)
            if located is None:
                continue
            mapping, offset = located
            buffer = mapping[offset : offset + record.size]
            self.buffers[record.name] = buffer
            pieces.append(Piece(record, 0, buffer))
            ahead.add(mapping, offset, record.size)
        if not pieces:
            warn_of_not_mapping(record.size for record in records)
        checks = [functools.partial(reader.check, batch) for batch in batches(reader, pieces)]
        return [functools.partial(self._map_ahead, ahead), *checks]

    def _map_ahead(self, run: _MappedRun) -> None:
        """Takes the page faults that are half the time of a check, while the caller is still busy.

        Hashing needs the GIL for each chunk, but NumPy reads these bytes in one go without it.
        `madvise` could too, but it would hold up every allocation in the caller's thread.
        """
        import numpy as np  # torch has imported it.

        if run.mapping is not None and not self.crew.is_awaited:
            ahead = run.mapping[run.start : run.end][:_MAPPED_AHEAD]
            np.frombuffer(ahead, np.uint8)[::_FAULT_AROUND].copy()

    def _read(self, records: Sequence[Record]) -> list[Task]:
        """Gives the records one arena, and returns the tasks that fill it."""
        offsets = {}
        end = 0
        for record in records:
            offsets[record.name] = end
            end += record.size + -record.size % ALIGNMENT
        arena = allocate_arena(end)

        pieces = []
        for record in records:
            offset = offsets[record.name]
            buffer = arena[offset : offset + record.size]
            self.buffers[record.name] = buffer
            pieces.append(Piece(record, 0, buffer))

        tasks: list[Task] = []
        for batch in batches(self._reader, pieces):
            first = batch[0]
            offset = offsets[first.record.name] + first.start
            tasks.append(functools.partial(self._fill, batch, arena, offset))
        return tasks

    def _fill(self, batch: list[Piece], arena: memoryview, offset: int) -> None:
        """Fills a batch whose memory starts at `offset` in `arena`."""
        reader = self._reader
        caller_is_idle = self.crew.is_awaited
        with self._pages.filling(arena, offset, _total_size(batch), caller_is_idle):
            if not caller_is_idle:
                # Hashing needs the GIL once for each chunk, and a busy caller gives it up only
                # every 5 ms. Reading needs it once for the batch, so the hashing is put off.
                reader.fetch(batch)
                self.crew.tasks.append(functools.partial(reader.check, batch))
            elif reader.is_remote:
                # Smaller steps would be more requests.
                reader.fill(batch)
            else:
                # In small steps, the bytes are hashed while they are still in the cache.
                for step in batches(reader, batch, _CACHED_BYTES):
                    reader.fill(step)


def verify_records(reader: Reader, progress: Progress) -> None:
    """Checks every record, and all that lies between them."""

    def verify(run: list[Record]) -> None:
        records = [reader.record(record.name) for record in run]
        for pieces in _scratch_pieces(records):
            with reader.holding(pieces):
                reader.fill(pieces)
                for record, start, buffer in pieces:
                    if start + len(buffer) == record.size:
                        reader.verify_padding(record)
            progress(_total_size(pieces))

    tasks = [functools.partial(verify, run) for run in runs(reader.records.values())]
    with Crew(tasks, reader.concurrency):
        reader.verify_framing()


def _scratch_pieces(run: list[Record]) -> Iterator[list[Piece]]:
    """Memory for a run of small records at once, or for each block of a large record in turn."""
    first = run[0]
    if first.size <= BLOCK:
        yield [Piece(record, 0, memoryview(bytearray(record.size))) for record in run]
        return
    for start, block in scratch_blocks(first.size):
        yield [Piece(first, start, block)]
