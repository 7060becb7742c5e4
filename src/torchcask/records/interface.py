"""The one Reader and the one Writer that every layout provides, and their shared index."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64, xxh3_64_digest

from torchcask.errors import DamagedError, InvalidError, VersionError
from torchcask.limits import MAX_METADATA_BYTES, MAX_METADATA_ITEMS, check_limit
from torchcask.version import FORMAT_VERSION

CHUNK = 256 << 10
ALIGNMENT = 64
# The most that is handled at once. A multiple of CHUNK.
BLOCK = 8 << 20
# Linux allows a process some 65,000 mappings, so a smaller file than this is read.
SMALLEST_MAPPING = 1 << 20
FETCH_AGAIN = "The file changed after it was saved; fetch it again."

Progress = Callable[[int], object]  # told each further number of bytes


class Record(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    name: str
    size: int
    place: int | str  # an offset in the file, or a path in the zip or directory
    checksums: bytes  # eight bytes for each chunk


class Piece(NamedTuple):
    """Memory for part of a record: from the start of a chunk to the end of one."""

    record: Record
    start: int
    buffer: memoryview


class Writer(ABC):
    """Takes records one after another. What it is given, it stores unchanged."""

    def __init__(self) -> None:
        self.records: list[Record] = []

    def write(
        self,
        name: str,
        size: int,
        blocks: Iterable[bytes | memoryview],
        progress: Progress | None = None,
    ) -> None:
        sums = bytearray()
        place = self._store(name, size, _summed(blocks, size, sums, progress))
        self.records.append(Record(name, size, place, bytes(sums)))

    @abstractmethod
    def _store(self, name: str, size: int, blocks: Iterator[memoryview]) -> int | str:
        """Writes out all of a record's bytes, and returns their place."""

    @abstractmethod
    def finish(self) -> None:
        """Writes the index."""


def _summed(
    blocks: Iterable[bytes | memoryview], size: int, sums: bytearray, progress: Progress | None
) -> Iterator[memoryview]:
    """Passes the blocks on, and adds the checksum of each chunk to `sums`."""
    running, done = xxh3_64(), 0
    for given in blocks:
        rest = block = memoryview(given)
        while rest:
            room = CHUNK - done % CHUNK
            part, rest = rest[:room], rest[room:]
            running.update(part)
            done += len(part)
            if done % CHUNK == 0 or done == size:
                sums += running.digest()
                running.reset()
        yield block
        if progress:
            progress(len(block))
    if done != size:
        raise InvalidError(f"a record of {size:,} bytes was given {done:,}")


class Reader(ABC):
    """Gives records back. Only `fetch` and `locate` do so unchecked."""

    layout: str
    # How many fetches are worth having under way at once, if not one for each core.
    concurrency: int | None = None
    is_remote = False  # so that each read is a request

    def __init__(self, records: Sequence[Record], version: int) -> None:
        self.version = version  # of the format that the file was written in
        self.records = {record.name: record for record in records}
        self._runs: dict[str, list[Record]] = {}  # the neighbours of each record
        self._fetched: dict[str, dict[str, memoryview]] = {}  # the latest run in each folder

    @abstractmethod
    def fetch(self, pieces: Sequence[Piece]) -> None:
        """Fills the pieces. Safe to call from several threads."""

    @abstractmethod
    def close(self) -> None: ...

    def locate(self, record: Record) -> tuple[memoryview, int] | None:
        """A copy-on-write mapping and the record's aligned offset in it, if there can be one."""
        return None

    def is_seekable(self, record: Record) -> bool:
        """Whether the record's pieces are cheap to fetch in any order."""
        return True

    def holding(self, pieces: Sequence[Piece]) -> contextlib.AbstractContextManager[None]:
        """In the block, a remote reader has the pieces at hand, and what frames them."""
        return contextlib.nullcontext()

    def verify_padding(self, record: Record) -> None:  # noqa: B027
        """Checks what lies between this record and the next."""

    def verify_framing(self) -> None:  # noqa: B027
        """Checks that there is nothing but the records."""

    def record(self, name: str) -> Record:
        if name not in self.records:
            raise InvalidError("is missing").in_record(name)
        return self.records[name]

    def check(self, pieces: Sequence[Piece]) -> None:
        for record, start, buffer in pieces:
            for at in range(start, start + len(buffer), CHUNK):
                first = at // CHUNK * 8
                if (
                    xxh3_64_digest(buffer[at - start : at - start + CHUNK])
                    != record.checksums[first : first + 8]
                ):
                    raise DamagedError(
                        f"fails its checksum (its bytes {at:,} to "
                        f"{min(at + CHUNK, record.size):,}). {FETCH_AGAIN}"
                    ).in_record(record.name)

    def fill(self, pieces: Sequence[Piece]) -> None:
        self.fetch(pieces)
        self.check(pieces)

    def read_metadata(self, name: str) -> bytearray:
        record = self.record(name)
        check_limit(f"the size of record {name!r}", record.size, MAX_METADATA_BYTES)
        data = bytearray(record.size)
        self.read_into(Piece(record, 0, memoryview(data)))
        return data

    def stream(self, name: str) -> Iterator[memoryview]:
        """A record's blocks, each valid until the next is asked for."""
        record = self.record(name)
        buffer = memoryview(bytearray(min(BLOCK, record.size)))
        for start in range(0, record.size, BLOCK):
            block = buffer[: record.size - start]
            self.read_into(Piece(record, start, block))
            yield block

    def read_into(self, piece: Piece) -> None:
        """`fill`, for a caller that goes through the records one by one.

        A remote reader gets a small record together with its neighbours of the same kind.
        """
        record, start, buffer = piece
        run = self._run_of(record) if self.is_remote else [record]
        if len(run) == 1:
            return self.fill([piece])
        folder = _folder(record)
        fetched = self._fetched.get(folder, {})
        if record.name not in fetched:
            fetched = {each.name: memoryview(bytearray(each.size)) for each in run}
            self.fetch([Piece(self.record(name), 0, data) for name, data in fetched.items()])
            self._fetched[folder] = fetched
        buffer[:] = fetched[record.name][start : start + len(buffer)]
        self.check([piece])

    def _run_of(self, record: Record) -> list[Record]:
        if not self._runs:
            folders: dict[str, list[Record]] = {}
            for each in self.records.values():
                folders.setdefault(_folder(each), []).append(each)
            found = (run for records in folders.values() for run in runs(records))
            self._runs = {each.name: run for run in found for each in run}
        return self._runs[record.name]


def _folder(record: Record) -> str:
    return record.name.partition("/")[0]


def runs(records: Iterable[Record]) -> Iterator[list[Record]]:
    """The records in order, in groups of at most one block. A larger record is a group alone."""
    run: list[Record] = []
    size = 0
    for record in records:
        if run and size + record.size > BLOCK:
            yield run
            run = []
            size = 0
        run.append(record)
        size += record.size
    if run:
        yield run


def check_json_size(what: str, data: bytes | bytearray) -> None:
    """Bounds what decoding would build, without building it."""
    check_limit(f"the size of {what}", len(data), MAX_METADATA_BYTES)
    if len(data) > MAX_METADATA_ITEMS:  # shorter text cannot hold too many
        items = data.count(b",") + data.count(b"[") + data.count(b"{")
        check_limit(f"the number of values in {what}", items, MAX_METADATA_ITEMS)


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise VersionError(
            f"it says that it is of format {version}, and this torchcask reads up to "
            f"{FORMAT_VERSION}. Upgrade torchcask; if that is the latest, the file is damaged."
        )
    if version < 1:
        raise DamagedError(f"its format version is damaged. {FETCH_AGAIN}")


# No name can leave its folder, or mean anything special on any file system.
_NAME = re.compile(r"\w[\w.-]{0,99}(/\w[\w.-]{0,99}){0,7}", re.ASCII)


def encode_index(records: Sequence[Record]) -> bytes:
    data = msgspec.json.encode(records)
    check_json_size("the index", data)
    return data


def decode_index(data: bytes | bytearray, place: type[int] | type[str]) -> list[Record]:
    check_json_size("the index", data)
    try:
        records = msgspec.json.decode(data, type=list[Record])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidError(f"its index is unreadable: {error}") from None
    for record in records:
        if not _NAME.fullmatch(record.name) or type(record.place) is not place:
            raise InvalidError(f"its index has a bad name or place for {record.name[:200]!r}")
        if isinstance(record.place, str) and not _NAME.fullmatch(record.place):
            raise InvalidError(f"its index has the bad path {record.place[:200]!r}")
        if record.size < 0 or len(record.checksums) != 8 * -(-record.size // CHUNK):
            raise InvalidError(f"its index has not one checksum per chunk of {record.name!r}")
    places = [record.place for record in records if record.size]
    if len({r.name for r in records}) < len(records) or len(set(places)) < len(places):
        raise InvalidError("its index lists a name or a place twice")
    return records
