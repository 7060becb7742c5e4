"""The bytes of a file's storages. Nothing above this knows which records hold them, or how."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

from msgspec import Struct

from torchcask.records.bulk import BulkRead, batches
from torchcask.records.crew import run_all
from torchcask.records.interface import Piece, Reader
from torchcask.schema.manifest import storage_record


class Span(Struct, frozen=True):
    """Memory for part of a storage: from the start of a chunk to the end of one."""

    storage: int
    start: int
    buffer: memoryview


class Storages:
    """Reads, maps and streams storages, by their rows in the manifest. All bytes are checked."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # How many reads are worth having under way at once, if not one for each core.
        self.concurrency = reader.concurrency

    @contextlib.contextmanager
    def loading(self, storages: Iterable[int], mapped: bool) -> Iterator[dict[int, memoryview]]:
        """Aligned memory for each. Threads fill it during the block, which must not read it."""
        rows = {storage_record(storage): storage for storage in storages}
        bulk = BulkRead(self._reader, rows, mapped)
        with bulk.crew:
            yield {rows[record]: buffer for record, buffer in bulk.buffers.items()}

    def fill(self, spans: Iterable[Span]) -> None:
        """Neighbours are read together, and more than a block is read on threads."""
        reader = self._reader
        pieces = [self._piece(span) for span in spans]
        tasks = [functools.partial(reader.fill, batch) for batch in batches(reader, pieces)]
        run_all(tasks, self.concurrency)

    def fill_next(self, span: Span) -> None:
        """`fill`, for a caller that goes through the storages in order, one at a time."""
        self._reader.read_into(self._piece(span))

    def stream(self, storage: int) -> Iterator[memoryview]:
        """Its blocks, each valid until the next is asked for."""
        return self._reader.stream(storage_record(storage))

    def size(self, storage: int) -> int:
        return self._reader.records[storage_record(storage)].size

    def is_seekable(self, storage: int) -> bool:
        """Whether its spans are cheap to read in any order."""
        return self._reader.is_seekable(self._reader.record(storage_record(storage)))

    def _piece(self, span: Span) -> Piece:
        return Piece(self._reader.record(storage_record(span.storage)), span.start, span.buffer)
