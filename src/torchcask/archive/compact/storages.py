"""Reads the storages of a file with the extension `compact`, and only the blocks that it must."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from torchcask.archive.compact.blocks import decode_block
from torchcask.archive.compact.workspaces import Workspace, shared_workspaces
from torchcask.archive.decoding import read_table
from torchcask.archive.storages import Span, Storages
from torchcask.errors import CaskError, DamagedError, UsageError
from torchcask.records.bulk import warn_of_not_mapping
from torchcask.records.crew import Crew, Task
from torchcask.records.interface import (
    FETCH_AGAIN,
    Piece,
    Progress,
    Reader,
    whole_chunks,
)
from torchcask.records.memory import allocate_many
from torchcask.records.ranges import in_batches, joined
from torchcask.schema import compact as c
from torchcask.schema.manifest import Manifest, storage_record
from torchcask.schema.verifier import require, verify_index

# One thread decodes so many bytes in a row. With fewer, two threads would fault one huge page in.
_TASK_BYTES = 2 * c.COMPACT_BLOCK


class BaseFile(Protocol):
    name: str
    manifest: Manifest
    storages: Storages

    def reporting(self) -> contextlib.AbstractContextManager[None]: ...


class _Origin(NamedTuple):
    """The storage that a reference leads to, in the first base that does not pass it on."""

    file: BaseFile
    storage: int


class _Wanted(Struct):
    """A block, and the spans that want some of it."""

    storage: int
    block: c.Block
    offsets: range  # in the storage
    stored: range  # in its record
    spans: list[Span]

    def memory(self) -> memoryview:
        """To decode it into: a span's own, if that has room for all of it."""
        span = self.spans[0]
        start = self.offsets.start - span.start
        if start >= 0 and start + len(self.offsets) <= len(span.buffer):
            return self.spans.pop(0).buffer[start : start + len(self.offsets)]
        return memoryview(bytearray(len(self.offsets)))

    def hand_out(self, decoded: memoryview) -> None:
        for span in self.spans:
            start = max(span.start, self.offsets.start)
            size = min(span.start + len(span.buffer), self.offsets.stop) - start
            part = decoded[start - self.offsets.start :][:size]
            span.buffer[start - span.start :][:size] = part


def missing_base(base: c.Base) -> UsageError:
    return UsageError(
        f"it holds only what differs from its base, {base.name!r}, whose fingerprint is "
        f"{base.fingerprint}. Give that file as base= (--base), with any bases of its own."
    )


class CompactStorages(Storages):
    """A storage that leans on the base can be read once `use_base` has been called."""

    def __init__(self, reader: Reader, manifest: Manifest) -> None:
        super().__init__(reader, manifest)
        table = read_table(reader, manifest, c.Compact)
        self.needed_base = table.base
        self._base: BaseFile | None = None
        self._workspaces = shared_workspaces()
        self._seekable: dict[int, bool] = {}
        self._compact = c.verified_storages(table, manifest)
        # For each storage, the offset of each block in its record, and then the record's size.
        self._starts = {
            row: [0, *itertools.accumulate(block.stored_size for block in storage.blocks)]
            for row, storage in self._compact.items()
        }
        for row, starts in self._starts.items():
            record = reader.records.get(storage_record(row))
            require(record and record.size == starts[-1], "a storage has no record for its blocks")
        self._stored = sum(starts[-1] for starts in self._starts.values())
        self._from_base = sum(
            c.bytes_from_base(storage, self.size(row)) for row, storage in self._compact.items()
        )
        inflated = sum(map(self.size, self._compact)) - self._from_base
        c.check_inflation("its compressed storages", inflated, self._stored)

    def use_base(self, base: BaseFile) -> None:
        """`base` has the fingerprint that `needed_base` gives, and has been given its own base."""
        theirs = base.manifest.storages
        for row, storage in self._compact.items():
            if storage.base is not None:
                verify_index(storage.base, theirs, "storage of the base")
                fits = theirs[storage.base].device != "meta" and self._fits(row, base)
                require(fits, "a storage does not fit the one that it has in the base")
        borrowed = sum(storage.size for storage in theirs if storage.device != "meta")
        c.check_inflation("what it takes from its base", self._from_base, self._stored, borrowed)
        self._base = base
        self.concurrency = self.concurrency or base.storages.concurrency
        self.is_remote = self.is_remote or base.storages.is_remote

    def _fits(self, row: int, base: BaseFile) -> bool:
        storage = self._compact[row]
        assert storage.base is not None
        base_size = base.storages.size(storage.base)
        if not storage.blocks:
            return base_size == self.size(row)
        blocks = zip(storage.blocks, c.block_ranges(self.size(row)), strict=True)
        return all(offsets.start < base_size for block, offsets in blocks if block.uses_base)

    def base(self) -> BaseFile:
        if self._base is None:
            assert self.needed_base is not None
            raise missing_base(self.needed_base)
        return self._base

    def _origin(self, row: int) -> _Origin | None:
        """If the storage is the base's, unchanged."""
        origin = None
        storages: Storages = self
        while isinstance(storages, CompactStorages):
            storage = storages._compact.get(row)
            if storage is None or storage.blocks or storage.base is None:
                break
            origin = _Origin(storages.base(), storage.base)
            storages = origin.file.storages
            row = origin.storage
        return origin

    @contextlib.contextmanager
    def loading(self, storages: Iterable[int], mapped: bool) -> Iterator[dict[int, memoryview]]:
        raw = []
        decoded = []
        # By file, our row for each of its rows. A second use gets a copy, as it must share nothing.
        borrowed: dict[BaseFile, dict[int, int]] = {}
        for row in storages:
            origin = self._origin(row)
            if row not in self._compact:
                raw.append(row)
            elif origin and origin.storage not in borrowed.setdefault(origin.file, {}):
                borrowed[origin.file][origin.storage] = row
            else:
                decoded.append(row)
        self._bear_out(decoded)
        sizes = [self.size(row) for row in decoded]
        buffers = dict(zip(decoded, allocate_many(sizes), strict=True))
        tasks = self.tasks(Span(row, 0, buffer) for row, buffer in buffers.items())
        with contextlib.ExitStack() as stack:
            buffers |= stack.enter_context(super().loading(raw, mapped))
            for file, rows in borrowed.items():
                theirs = stack.enter_context(_loading_from(file, rows, mapped))
                buffers |= {rows[row]: buffer for row, buffer in theirs.items()}
            if mapped and 2 * sum(sizes) > sum(map(len, buffers.values())):
                warn_of_not_mapping(sizes)
            stack.enter_context(Crew(tasks, self.concurrency))
            yield buffers

    def _bear_out(self, rows: Iterable[int]) -> None:
        """The sizes rest on the records and on the base. Both must be there before memory is."""
        for row in rows:
            self._reader.record(storage_record(row))
            if self._compact[row].base is not None:
                self.base()

    def tasks(self, spans: Iterable[Span]) -> list[Task]:
        raw = []
        borrowed: dict[BaseFile, list[Span]] = {}
        wanted: dict[tuple[int, int], _Wanted] = {}  # by storage and block
        for span in spans:
            origin = self._origin(span.storage)
            if span.storage not in self._compact:
                raw.append(span)
            elif origin:
                theirs = Span(origin.storage, span.start, span.buffer)
                borrowed.setdefault(origin.file, []).append(theirs)
            else:
                self._add_blocks(span, wanted)
        tasks = super().tasks(raw)
        for file, in_file in borrowed.items():
            with file.reporting():
                tasks += [
                    functools.partial(_run_in, file, task) for task in file.storages.tasks(in_file)
                ]
        in_order = [wanted[key] for key in sorted(wanted)]
        runs = in_batches(self._indivisible(in_order), _decoded_size, _TASK_BYTES)
        return tasks + [functools.partial(self._decode, [*itertools.chain(*run)]) for run in runs]

    def _add_blocks(self, span: Span, wanted: dict[tuple[int, int], _Wanted]) -> None:
        row = span.storage
        first = span.start - span.start % c.COMPACT_BLOCK
        for start in range(first, span.start + len(span.buffer), c.COMPACT_BLOCK):
            number = start // c.COMPACT_BLOCK
            if (row, number) not in wanted:
                wanted[row, number] = _Wanted(
                    storage=row,
                    block=self._compact[row].blocks[number],
                    offsets=range(start, min(start + c.COMPACT_BLOCK, self.size(row))),
                    stored=range(*self._starts[row][number : number + 2]),
                    spans=[],
                )
            wanted[row, number].spans.append(span)

    def _indivisible(self, blocks: Iterable[_Wanted]) -> Iterator[list[_Wanted]]:
        """Each block alone, except those that one thread must read in order."""
        for row, of_storage in itertools.groupby(blocks, lambda each: each.storage):
            if self.is_seekable(row):
                yield from ([each] for each in of_storage)
            else:
                yield list(of_storage)

    def _decode(self, blocks: list[_Wanted]) -> None:
        # Locally, a block is decoded while it is in the cache. Remotely, that would cost requests.
        step_size = _TASK_BYTES if self.is_remote else c.COMPACT_BLOCK
        for step in in_batches(blocks, lambda each: len(each.offsets), step_size):
            targets = [each.memory() for each in step]
            self._read_base(step, targets)
            with self._workspaces.lend() as workspace:
                stored = self._fetch(step, workspace)
                for each, target in zip(step, targets, strict=True):
                    self._decode_one(each, stored[: len(each.stored)], target, workspace)
                    stored = stored[len(each.stored) :]

    def _read_base(self, blocks: Sequence[_Wanted], targets: Sequence[memoryview]) -> None:
        spans = []
        resized = []  # the base's bytes and their target, where one storage ends before the other
        for each, target in zip(blocks, targets, strict=True):
            base_row = self._compact[each.storage].base
            if base_row is None or not each.block.uses_base:
                continue
            chunks = whole_chunks(each.offsets.start, len(target))
            size = min(chunks.stop, self.base().storages.size(base_row)) - chunks.start
            theirs = target if size == len(target) else memoryview(bytearray(size))
            spans.append(Span(base_row, chunks.start, theirs))
            if theirs is not target:
                resized.append((theirs, target))
        if spans:
            base = self.base()
            with base.reporting():
                for task in base.storages.tasks(spans):
                    task()
        for theirs, target in resized:
            target[:] = fitted(theirs, len(target))

    def _decode_one(
        self, wanted: _Wanted, stored: memoryview, target: memoryview, workspace: Workspace
    ) -> None:
        word_size = self._compact[wanted.storage].word_size
        try:
            with workspace.scope():
                decode_block(wanted.block, stored, word_size, target, workspace)
        except CaskError as error:
            error.in_record(storage_record(wanted.storage))
            raise
        wanted.hand_out(target)

    def _fetch(self, blocks: Sequence[_Wanted], workspace: Workspace) -> memoryview:
        """Their stored bytes, end to end. They are checked when they are decoded."""
        stored = workspace.scratch(sum(len(each.stored) for each in blocks))
        rest = stored
        pieces = []
        for row, of_storage in itertools.groupby(blocks, lambda each: each.storage):
            record = self._reader.record(storage_record(row))
            for run in joined(each.stored for each in of_storage if each.stored):
                pieces.append(Piece(record, run.start, rest[: len(run)]))
                rest = rest[len(run) :]
        self._reader.fetch(pieces)
        return stored

    def fill_next(self, span: Span) -> None:
        origin = self._origin(span.storage)
        if origin:
            with origin.file.reporting():
                origin.file.storages.fill_next(Span(origin.storage, span.start, span.buffer))
        elif span.storage in self._compact:
            self.fill([span])
        else:
            super().fill_next(span)

    def is_seekable(self, storage: int) -> bool:
        # Each file of a chain asks at each read, which would take time quadratic in its length.
        if storage not in self._seekable:
            self._seekable[storage] = self._is_seekable(storage)
        return self._seekable[storage]

    def _is_seekable(self, storage: int) -> bool:
        base_row = self._compact[storage].base if storage in self._compact else None
        if base_row is None:
            return super().is_seekable(storage)
        base = self.base()
        with base.reporting():
            in_base = base.storages.is_seekable(base_row)
        return in_base and (not self._compact[storage].blocks or super().is_seekable(storage))

    def digest(self, storage: int) -> str:
        compact = self._compact.get(storage)
        return compact.digest if compact else super().digest(storage)

    def open_all(self) -> list[Reader]:
        if self.needed_base:
            self.base()
        return super().open_all()

    def verify(self, progress: Progress) -> None:
        """Decodes every compact storage, and so checks all that it takes from the base."""
        for row, storage in self._compact.items():
            if self.computed_digest(row) != storage.digest:
                raise DamagedError(f"fails its digest. {FETCH_AGAIN}").in_record(
                    storage_record(row)
                )


def fitted(base: memoryview, size: int) -> memoryview:
    """A base's bytes for a block of this size. Past their end, they count as zeros."""
    return base[:size] if len(base) >= size else memoryview(bytes(base).ljust(size, b"\0"))


def _decoded_size(blocks: list[_Wanted]) -> int:
    return sum(len(each.offsets) for each in blocks)


def _run_in(file: BaseFile, task: Task) -> None:
    with file.reporting():
        task()


@contextlib.contextmanager
def _loading_from(
    file: BaseFile, rows: Iterable[int], mapped: bool
) -> Iterator[dict[int, memoryview]]:
    """An error of the load names that file. One from the caller's block does not."""
    with contextlib.ExitStack() as stack:
        with file.reporting():
            buffers = stack.enter_context(file.storages.loading(rows, mapped))
        yield buffers
        with file.reporting():
            stack.close()
