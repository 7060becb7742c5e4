"""Brings many records into memory and checks them, on threads, while the caller works on."""

import contextlib
import mmap
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from torchcask.errors import AccessError, CaskWarning
from torchcask.records.interface import (
    ALIGNMENT,
    BLOCK,
    SMALLEST_MAPPING,
    Piece,
    Progress,
    Reader,
    Record,
)

_MOST_THREADS = 16
# Records share blocks of memory, and a block lives while any of its records does. Small ones
# are kept apart: they tend to be the counters and masks that outlive a cast of the weights.
_ARENA = 64 << 20
_SMALL = 64 << 10

Task = TypeVar("Task")


class Crew(Generic[Task]):
    """Threads that work through tasks. Leaving the block waits for them, or stops them."""

    def __init__(self, reader: Reader, work: Callable[[Task], object], tasks: Iterable[Task]):
        self._work, self._tasks = work, deque(tasks)
        self._errors: list[BaseException] = []
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = min(reader.concurrency or cores or 1, _MOST_THREADS, len(self._tasks))
        # The caller is the last worker.
        self._threads = [threading.Thread(target=self._run) for _ in range(count - 1)]

    def _run(self) -> None:
        while not self._errors:
            try:
                task = self._tasks.popleft()
            except IndexError:
                return
            try:
                self._work(task)
            except BaseException as error:
                self._errors.append(error)

    def __enter__(self) -> None:
        for thread in self._threads:
            thread.start()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            self._errors.append(error)
        self._run()
        for thread in self._threads:
            thread.join()
        if self._errors and not error:
            raise self._errors[0]


def allocate(size: int, sparse: bool = False) -> memoryview:
    """Zeroed, page-aligned memory of this process's own. `sparse` if little will be written."""
    try:
        memory = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise AccessError(
            f"there is no memory for {size:,} more bytes. Try mmap=True or device='meta'."
        ) from error
    if size >= 2 << 20 and not sparse:
        with contextlib.suppress(AttributeError, OSError):  # reading is bound by page faults
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:size]


def _padded(record: Record) -> int:
    return record.size + -record.size % ALIGNMENT


def _arenas(records: Sequence[Record]) -> Iterator[list[Record]]:
    yield [record for record in records if record.size < _SMALL]
    arena: list[Record] = []
    size = 0
    for record in records:
        if record.size >= _SMALL:
            if size >= _ARENA:
                yield arena
                arena, size = [], 0
            arena.append(record)
            size += record.size
    yield arena


def _buffers(records: Sequence[Record]) -> dict[str, memoryview]:
    buffers = {}
    for arena in _arenas(records):
        memory, at = allocate(sum(map(_padded, arena))), 0
        for record in arena:
            buffers[record.name] = memory[at : at + record.size]
            at += _padded(record)
    return buffers


def batches(reader: Reader, whole: Iterable[Piece]) -> Iterator[list[Piece]]:
    """The pieces cut up and gathered into batches of about a block."""
    batch: list[Piece] = []
    size = 0
    for piece in whole:
        record, start, buffer = piece
        parts = [piece]
        if len(buffer) > BLOCK and reader.is_seekable(record):
            offsets = range(0, len(buffer), BLOCK)
            parts = [Piece(record, start + at, buffer[at : at + BLOCK]) for at in offsets]
        for part in parts:
            batch.append(part)
            size += len(part.buffer)
            if size >= BLOCK:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def read_records(
    reader: Reader, names: Iterable[str], mapped: bool
) -> tuple[dict[str, memoryview], Crew[tuple[bool, list[Piece]]]]:
    """Aligned memory for each record, and the crew that fills and checks it.

    The memory must not be read until the crew is done.
    """
    records = [reader.record(name) for name in names]
    maps: dict[str, memoryview] = {}
    for record in records if mapped else ():
        if place := reader.locate(record):
            maps[record.name] = place[0][place[1] : place[1] + record.size]
    if mapped and not maps and any(record.size >= SMALLEST_MAPPING for record in records):
        warnings.warn(
            "the weights were read, not mapped: mmap=True needs a local cask, directory or "
            "aligned, uncompressed zip.",
            CaskWarning,
            stacklevel=2,
        )
    buffers = _buffers([record for record in records if record.name not in maps]) | maps
    tasks = [
        (is_mapped, batch)
        for is_mapped in (True, False)
        for batch in batches(
            reader, [Piece(r, 0, buffers[r.name]) for r in records if (r.name in maps) == is_mapped]
        )
    ]

    def work(task: tuple[bool, list[Piece]]) -> None:
        if not task[0]:
            reader.fetch(task[1])
        for piece in task[1]:
            reader.check(piece)

    return buffers, Crew(reader, work, tasks)


def verify_records(reader: Reader, progress: Progress) -> None:
    """Checks every record, and all that lies between them."""

    def work(name: str) -> None:
        for block in reader.stream(name):
            progress(len(block))

    with Crew(reader, work, reader.records):
        reader.verify_framing()
