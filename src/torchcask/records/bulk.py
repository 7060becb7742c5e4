"""Brings many records into memory and checks them, on threads."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

from torchcask.errors import CaskWarning
from torchcask.records.crew import Crew
from torchcask.records.interface import (
    ALIGNMENT,
    BLOCK,
    SMALLEST_MAPPING,
    Piece,
    Progress,
    Reader,
    Record,
    runs,
)
from torchcask.records.memory import PageChooser, allocate_arena

# Records share arenas, and an arena lives while any of its records does. Counters and masks tend
# to outlive a cast of the weights, and should not hold on to all of them.
_ARENA = 64 << 20
_CACHED = 2 << 20


def batches(reader: Reader, whole: Iterable[Piece], most: int = BLOCK) -> Iterator[list[Piece]]:
    """The pieces cut up and gathered into batches of at most `most` bytes, where they can be."""
    batch: list[Piece] = []
    size = 0
    for piece in whole:
        record, start, buffer = piece
        parts = [piece]
        if len(buffer) > most and reader.is_seekable(record):
            offsets = range(0, len(buffer), most)
            parts = [Piece(record, start + at, buffer[at : at + most]) for at in offsets]
        for part in parts:
            if batch and size + len(part.buffer) > most:
                yield batch
                batch, size = [], 0
            batch.append(part)
            size += len(part.buffer)
    if batch:
        yield batch


def _arenas(records: Iterable[Record]) -> Iterator[list[Record]]:
    arena: list[Record] = []
    size = 0
    for record in records:
        if size >= _ARENA:
            yield arena
            arena, size = [], 0
        arena.append(record)
        size += record.size
    yield arena


class BulkRead:
    """Aligned memory for each record. It must not be read until the block of `crew` has ended."""

    def __init__(self, reader: Reader, names: Iterable[str], mapped: bool = False) -> None:
        self._reader, self._pages = reader, PageChooser()
        self.buffers: dict[str, memoryview] = {}
        records = [reader.record(name) for name in names]
        tasks = self._map(records) if mapped else []
        for arena in _arenas([record for record in records if record.name not in self.buffers]):
            tasks += self._read(arena)
        self.crew = Crew(tasks, reader.concurrency)

    def _map(self, records: Sequence[Record]) -> list[Callable[[], None]]:
        pieces = []
        for record in records:
            if place := self._reader.locate(record):
                buffer = self.buffers[record.name] = place[0][place[1] : place[1] + record.size]
                pieces.append(Piece(record, 0, buffer))
        if not pieces and any(record.size >= SMALLEST_MAPPING for record in records):
            warnings.warn(
                "the weights were read, not mapped: mmap=True needs a local cask, directory or "
                "aligned, uncompressed zip.",
                CaskWarning,
                stacklevel=2,
            )
        return [
            functools.partial(self._reader.check, batch) for batch in batches(self._reader, pieces)
        ]

    def _read(self, records: Sequence[Record]) -> Iterator[Callable[[], None]]:
        places, end = {}, 0
        for record in records:
            places[record.name], end = end, end + record.size + -record.size % ALIGNMENT
        arena = allocate_arena(end)
        pieces = [Piece(r, 0, arena[places[r.name] : places[r.name] + r.size]) for r in records]
        self.buffers |= {piece.record.name: piece.buffer for piece in pieces}
        for batch in batches(self._reader, pieces):
            start = places[batch[0].record.name] + batch[0].start
            yield functools.partial(self._fill, batch, arena, start)

    def _fill(self, batch: list[Piece], arena: memoryview, start: int) -> None:
        reader, is_alone = self._reader, self.crew.is_awaited
        with self._pages.filling(arena, start, sum(len(each.buffer) for each in batch), is_alone):
            if is_alone:
                # A remote reader wants few requests, and a local one hashes from the cache.
                for part in [batch] if reader.is_remote else batches(reader, batch, _CACHED):
                    reader.fill(part)
            else:
                # Each chunk's hash takes the interpreter's lock, and a busy caller gives that up
                # only every 5 ms. Until it is idle, just read: that takes the lock once a batch.
                reader.fetch(batch)
                self.crew.tasks.append(functools.partial(reader.check, batch))


def verify_records(reader: Reader, progress: Progress) -> None:
    """Checks every record, and all that lies between them."""

    def verify(run: list[Record]) -> None:
        for pieces in _blocks([reader.record(record.name) for record in run]):
            with reader.holding(pieces):
                reader.fill(pieces)
                for record, start, buffer in pieces:
                    if start + len(buffer) == record.size:
                        reader.verify_padding(record)
            progress(sum(len(piece.buffer) for piece in pieces))

    tasks = [functools.partial(verify, run) for run in runs(reader.records.values())]
    with Crew(tasks, reader.concurrency):
        reader.verify_framing()


def _blocks(run: list[Record]) -> Iterator[list[Piece]]:
    """Memory for a run of small records, or for each block of a large one in turn."""
    first = run[0]
    if first.size <= BLOCK:
        yield [Piece(record, 0, memoryview(bytearray(record.size))) for record in run]
        return
    buffer = memoryview(bytearray(BLOCK))
    for start in range(0, first.size, BLOCK):
        yield [Piece(first, start, buffer[: first.size - start])]
