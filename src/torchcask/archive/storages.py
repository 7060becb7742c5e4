"""The bytes of a file's storages. Nothing above this knows which records hold them, or how."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from xxhash import xxh3_128_hexdigest

from torchcask.records.bulk import BulkRead, batches
from torchcask.records.crew import Task, run_all
from torchcask.records.interface import Piece, Progress, Reader, chunk_checksums, scratch_blocks
from torchcask.schema.manifest import Manifest, storage_record

if TYPE_CHECKING:
    from torchcask.schema.compact import Base


class Span(Struct, frozen=True):
    """Memory for part of a storage: from the start of a chunk to the end of one."""

    storage: int
    start: int
    buffer: memoryview


def digest_of(checksums: bytes | bytearray) -> str:
    """What tells a storage's bytes from any others, given the checksums of its chunks."""
    return xxh3_128_hexdigest(checksums)


class Storages:
    """Reads, maps and streams storages, by their rows in the manifest. All bytes are checked.

    This class reads those that are kept raw. A subclass adds another way.

    Attributes:
        needed_base: The base that the file was saved over, if it needs one.
    """

    needed_base: "Base | None" = None

    def __init__(self, reader: Reader, manifest: Manifest) -> None:
        self._reader = reader
        self._manifest = manifest
        # How many reads are worth having under way at once, if not one for each core.
        self.concurrency = reader.concurrency
        self.is_remote = reader.is_remote

    @contextlib.contextmanager
    def loading(self, storages: Iterable[int], mapped: bool) -> Iterator[dict[int, memoryview]]:
        """Aligned memory for each. Threads fill it during the block, which must not read it."""
        rows = {storage_record(storage): storage for storage in storages}
        bulk = BulkRead(self._reader, rows, mapped)
        with bulk.crew:
            yield {rows[record]: buffer for record, buffer in bulk.buffers.items()}

    def tasks(self, spans: Iterable[Span]) -> list[Task]:
        """What fills the spans. Each task reads about a block, so neighbours come together."""
        reader = self._reader
        pieces = [self._piece(span) for span in spans]
        return [functools.partial(reader.fill, batch) for batch in batches(reader, pieces)]

    def fill(self, spans: Iterable[Span]) -> None:
        run_all(self.tasks(spans), self.concurrency)

    def fill_next(self, span: Span) -> None:
        """`fill`, for a caller that goes through the storages in order, one at a time."""
        self._reader.read_into(self._piece(span))

    def stream(self, storage: int) -> Iterator[memoryview]:
        """Its blocks, each valid until the next is asked for."""
        for start, block in scratch_blocks(self.size(storage)):
            self.fill_next(Span(storage, start, block))
            yield block

    def size(self, storage: int) -> int:
        return self._manifest.storages[storage].size

    def is_seekable(self, storage: int) -> bool:
        """Whether its spans are cheap to read in any order."""
        return self._reader.is_seekable(self._reader.record(storage_record(storage)))

    def digest(self, storage: int) -> str:
        return digest_of(self._reader.records[storage_record(storage)].checksums)

    def computed_digest(self, storage: int) -> str:
        return digest_of(chunk_checksums(self.stream(storage)))

    def fingerprint(self) -> str:
        """What tells these storages from any others. It is the same however they are kept."""
        rows = [
            (storage.size, "" if storage.device == "meta" else self.digest(row))
            for row, storage in enumerate(self._manifest.storages)
        ]
        return xxh3_128_hexdigest(msgspec.json.encode(rows))

    def open_all(self) -> list[Reader]:
        """The file and any shards. It raises if one of those, or a base, is missing."""
        return [self._reader]

    def verify(self, progress: Progress) -> None:
        """Checks what the file's own records leave open. `progress` counts further records."""

    def _piece(self, span: Span) -> Piece:
        return Piece(self._reader.record(storage_record(span.storage)), span.start, span.buffer)
