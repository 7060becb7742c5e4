"""The storages of a sharded checkpoint, each put together from its tiles as it is read."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torchcask.archive.shards import ShardFile, ShardSet, StoredTile
from torchcask.archive.storages import Span, Storages
from torchcask.archive.tiles import TileLayout
from torchcask.records.bulk import warn_of_not_mapping
from torchcask.records.crew import Crew, Task
from torchcask.records.interface import BLOCK, CHUNK, Progress, Reader, fingerprint, whole_chunks
from torchcask.records.memory import allocate_many
from torchcask.records.ranges import in_batches
from torchcask.schema.manifest import Manifest


class _Step(NamedTuple):
    """Whole chunks of a shard's storage, and the span that wants some of their bytes."""

    tile: StoredTile
    layout: TileLayout
    chunks: range
    wanted: range  # of the same storage
    span: Span

    def place_in_span(self) -> memoryview | None:
        """The memory to read the chunks into, if they can go there as they are."""
        if self.chunks != self.wanted or not self.layout.is_run:
            return None
        start = self.layout.first + self.wanted.start - self.tile.start - self.span.start
        return self.span.buffer[start : start + len(self.wanted)]

    def scatter(self, chunks: memoryview) -> None:
        data = chunks[self.wanted.start - self.chunks.start :][: len(self.wanted)]
        start = self.wanted.start - self.tile.start
        self.layout.scatter(data, start, self.span.buffer, self.span.start)


class ShardedStorages(Storages):
    """The storages that the index holds itself are read as in any file.

    A span of a tiled storage may start and end anywhere.
    """

    def __init__(self, index: Reader, manifest: Manifest) -> None:
        super().__init__(index, manifest)
        self.shards = ShardSet(index, manifest)

    @contextlib.contextmanager
    def loading(self, storages: Iterable[int], mapped: bool) -> Iterator[dict[int, memoryview]]:
        rows = list(storages)
        tiled = [row for row in rows if row in self.shards]
        # The shards must bear the sizes out, before that much memory is taken.
        self.shards.open(tile.shard for row in tiled for tile in self.shards.tiling(row).tiles)
        buffers = dict(zip(tiled, allocate_many([self.size(row) for row in tiled]), strict=True))
        if mapped:
            warn_of_not_mapping(map(len, buffers.values()))
        tasks = self._tile_tasks([Span(row, 0, buffer) for row, buffer in buffers.items()])
        own = [row for row in rows if row not in buffers]
        with super().loading(own, mapped=False) as in_index, Crew(tasks, self.concurrency):
            yield in_index | buffers

    def tasks(self, spans: Iterable[Span]) -> list[Task]:
        wanted = list(spans)
        own = super().tasks(span for span in wanted if span.storage not in self.shards)
        return own + self._tile_tasks([span for span in wanted if span.storage in self.shards])

    def fill_next(self, span: Span) -> None:
        self.fill([span])

    def is_seekable(self, storage: int) -> bool:
        return storage in self.shards or super().is_seekable(storage)

    def digest(self, storage: int) -> str:
        """It has to read the storage."""
        return self.computed_digest(storage)

    def fingerprint(self) -> str:
        """The index's own, which covers those of the shards."""
        return fingerprint(self._reader.records.values())

    def open_all(self) -> list[Reader]:
        return [self._reader, *(file.reader for file in self.shards.open_all())]

    def verify(self, progress: Progress) -> None:
        self.shards.verify(progress)

    def _tile_tasks(self, spans: Sequence[Span]) -> list[Task]:
        """Each reads about a block of one shard, so that neighbours there come together."""
        by_file: dict[ShardFile, list[_Step]] = {}
        for span in spans:
            for step in self._steps(span):
                by_file.setdefault(step.tile.file, []).append(step)
        tasks: list[Task] = []
        for file, steps in by_file.items():
            steps.sort(key=lambda step: (step.tile.view.storage, step.chunks.start))
            batches = in_batches(steps, lambda step: len(step.chunks), BLOCK)
            tasks += [functools.partial(_read, file, batch) for batch in batches]
        return tasks

    def _steps(self, span: Span) -> Iterator[_Step]:
        span_end = span.start + len(span.buffer)
        for number, layout in enumerate(self.shards.layouts(span.storage)):
            if layout.end <= span.start or span_end <= layout.first:
                continue
            begin = layout.count_before(span.start)
            end = layout.count_before(span_end)
            if begin == end:
                continue
            tile = self.shards.tile(span.storage, number)
            size = tile.file.storages.size(tile.view.storage)
            for wanted in _cut(range(tile.start + begin, tile.start + end), size):
                whole = whole_chunks(wanted.start, len(wanted))
                chunks = range(whole.start, min(whole.stop, size))
                yield _Step(tile, layout, chunks, wanted, span)


def _cut(wanted: range, size: int) -> Iterator[range]:
    """Blocks of whole chunks of a storage of `size` bytes, and any part of one at either end."""
    first_whole = min(wanted.start + -wanted.start % CHUNK, wanted.stop)
    last_whole = size if wanted.stop == size else wanted.stop - wanted.stop % CHUNK
    last_whole = max(last_whole, first_whole)
    cuts = sorted({wanted.start, *range(first_whole, last_whole, BLOCK), last_whole, wanted.stop})
    return map(range, cuts, cuts[1:])


def _read(file: ShardFile, steps: list[_Step]) -> None:
    places = [step.place_in_span() for step in steps]
    spans = [
        Span(
            step.tile.view.storage,
            step.chunks.start,
            place or memoryview(bytearray(len(step.chunks))),
        )
        for step, place in zip(steps, places, strict=True)
    ]
    with file.reporting():
        file.storages.fill(spans)
    for step, place, span in zip(steps, places, spans, strict=True):
        if place is None:
            step.scatter(span.buffer)
