"""An open file, as the loaders and the commands read it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar, cast

from torchcask.archive.decoding import Decoder
from torchcask.archive.keeping import storages_in
from torchcask.archive.reporting import reporting
from torchcask.archive.storages import Storages
from torchcask.codecs import ENCODINGS, encoding_of
from torchcask.errors import UsageError, about, no_such_program
from torchcask.kinds import KINDS, Kind
from torchcask.records.bulk import verify_records
from torchcask.records.interface import Progress, Reader
from torchcask.records.kept import KeptReader
from torchcask.records.layouts import open_reader
from torchcask.records.locations import Location, StorageOptions, display_name
from torchcask.schema.contents import (
    AnyDetails,
    AnyProgram,
    Blocks,
    Contents,
    details_section,
    without_table,
)
from torchcask.schema.manifest import RAW, SHARDS, Entry, file_record, storage_record

if TYPE_CHECKING:
    from torchcask.archive.compact.storages import CompactStorages
    from torchcask.archive.shards import ShardSet
    from torchcask.schema.compact import Base
    from torchcask.schema.state import State

S = TypeVar("S", bound="Store")
# The bytes of attached files that a load copies into memory. It leaves the rest in the open file.
_COPIED_FILE_BYTES = 16 << 20


class Store:
    """A file's index and manifest. All else is read, and checked, when it is asked for."""

    def __init__(self, name: str, reader: Reader) -> None:
        """Takes `reader` over."""
        self.name = name
        self.reader = reader
        self.layout = reader.layout
        self.format_version = reader.version
        self.converted_from: str | None = None  # the format of the file that this one stands for
        self._programs: dict[str, AnyProgram] = {}
        self.shards: ShardSet | None = None
        self.closing = contextlib.ExitStack()  # of its bases, if they are its own
        try:
            with about(name):
                self.encoding = encoding_of(reader)
                self.manifest = self._decoder().manifest()
            with self.reporting():
                self._decoder().verify_sizes(self.manifest)
                self.storages = self._open_storages()
        except BaseException:
            reader.close()
            raise
        self._rows = {entry.name: row for row, entry in enumerate(self.manifest.programs)}

    @classmethod
    def open(cls: type[S], src: Location, options: StorageOptions = None) -> S:
        name = display_name(src)
        with about(name):
            return cls(name, open_reader(src, options))

    def _decoder(self) -> Decoder:
        if self.format_version == 1:
            from torchcask.archive.format1 import Format1Decoder

            return Format1Decoder(self.reader, self.encoding)
        return Decoder(self.reader, self.encoding)

    def reporting(self) -> contextlib.AbstractContextManager[None]:
        """An error from the block names this file, and the weight or attached file at fault."""
        return reporting(self.name, self.manifest)

    def _open_storages(self) -> Storages:
        if self.manifest.keeping != SHARDS:
            return storages_in(self.reader, self.manifest)
        from torchcask.archive.sharded_storages import ShardedStorages

        storages = ShardedStorages(self.reader, self.manifest)
        self.shards = storages.shards
        self.layout = "sharded"
        return storages

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of its weights. A file that was saved over this one names it by that."""
        return self.storages.fingerprint()

    @property
    def needed_base(self) -> "Base | None":
        return self.storages.needed_base

    def use_base(self, base: "Store") -> None:
        """`base` is the one that it needs, with its own base."""
        with self.reporting():
            cast("CompactStorages", self.storages).use_base(base)

    def first_program(self) -> str:
        """Its name."""
        if not self._rows:
            raise UsageError(
                "it holds a tree of state, and no program. Give a file of programs, or read this "
                "one with torchcask.load_state."
            )
        return next(iter(self._rows))

    def entry(self, name: str) -> Entry:
        if name not in self._rows:
            self.first_program()
            raise no_such_program(name, self._rows)
        return self.manifest.programs[self._rows[name]]

    def kind(self, name: str) -> Kind:
        return KINDS[self.entry(name).kind]

    def program(self, name: str) -> AnyProgram:
        if name not in self._programs:
            with self.reporting():
                self.entry(name)
                self._programs[name] = self._decoder().program(self._rows[name], self.manifest)
        return self._programs[name]

    def details(self, name: str) -> AnyDetails:
        """A program's value types, module stacks and source locations."""
        program = self.program(name)
        with self.reporting():
            return self._decoder().details(self._rows[name], self.manifest, program)

    def state(self) -> "State | None":
        """The tree of state as plain data, if the file has one."""
        with self.reporting():
            return self._decoder().state(self.manifest) if self.manifest.state else None

    def stream(self, record: str) -> Iterator[memoryview]:
        """A record's checked blocks, each valid until the next is asked for."""
        with self.reporting():
            yield from self.reader.stream(record)

    def stream_storage(self, storage: int) -> Iterator[memoryview]:
        """Like `stream`, however the storage is kept."""
        with self.reporting():
            yield from self.storages.stream(storage)

    def stored_bytes(self) -> int:
        """The size of all records, with those in any shards. It finds a missing shard or base."""
        with self.reporting():
            readers = self.storages.open_all()
        return sum(record.size for reader in readers for record in reader.records.values())

    def verify(self, progress: Progress | None = None) -> None:
        """Checks every byte, and the schema.

        Args:
            progress: Called with the size of each further block that has been checked.

        Raises:
            CaskError: At the first fault, which it names.
        """
        with self.reporting():
            verify_records(self.reader, progress or (lambda _: None))
            self.storages.verify(progress or (lambda _: None))
        for name in self._rows:
            self.details(name)
        self.state()

    def contents(self) -> Contents:
        """Everything, ready to be written again. Its storages are raw, however they are kept."""
        with self.reporting():
            self.storages.open_all()
        manifest = without_table(self.manifest)
        payloads: dict[str, Blocks] = {
            record: functools.partial(self.stream, record) for record in manifest.payload_sizes()
        }
        for row, storage in enumerate(self.manifest.storages):
            if storage.kept != RAW:
                payloads[storage_record(row)] = functools.partial(self.stream_storage, row)
        return Contents(
            manifest=manifest,
            payloads=payloads,
            programs=[self.program(name) for name in self._rows],
            details=[self.details(name) for name in self._rows],
            state=self.state(),
        )

    def keep_for_saving(self, may_stay_open: bool) -> None:
        """Lets go of the file, but not of what a loaded module needs to be saved again.

        The programs that were decoded stay, and so do their details and the attached files.
        """
        suffix = ENCODINGS[self.encoding].suffix
        copied = [details_section(row) + suffix for row in self._rows.values()]
        left = []
        room = _COPIED_FILE_BYTES
        for index, file in enumerate(self.manifest.files):
            if file.size > room and may_stay_open:
                left.append(file_record(index))
            else:
                copied.append(file_record(index))
                room -= file.size
        with self.reporting():
            self.reader = KeptReader(self.reader, copied, left)
        self.storages = Storages(self.reader, self.manifest)
        self.closing.close()

    def close(self) -> None:
        """Lets go of the file. Tensors that were read from it stay valid."""
        self.reader.close()
        self.closing.close()

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __deepcopy__(self: S, _: object) -> S:
        """The copies of a loaded module share their file."""
        return self
