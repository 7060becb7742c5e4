"""The Reader and the Writer that every layout provides, and the index that they share.

A record is a named run of bytes. It is checksummed in chunks, so that part of it can be read and
checked alone.
"""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import msgspec
from xxhash import xxh3_64, xxh3_64_digest, xxh3_128_hexdigest

from torchcask.errors import DamagedError, InvalidError, VersionError
from torchcask.limits import MAX_METADATA_BYTES, MAX_METADATA_ITEMS, check_limit
from torchcask.records.locations import Address
from torchcask.records.ranges import in_batches
from torchcask.version import FORMAT_VERSION

# One checksum covers this many bytes of a record.
CHUNK = 256 << 10
_CHECKSUM_SIZE = 8
# Records start at a multiple of this in memory, and in the files that can be mapped.
ALIGNMENT = 64
# At most this many bytes are handled in one step. It is a multiple of CHUNK.
BLOCK = 8 << 20
# Linux allows a process some 65,000 mappings, so a smaller file than this is read, not mapped.
SMALLEST_MAPPING = 1 << 20
FETCH_AGAIN = "The file changed after it was saved; fetch it again."

# A name or path of this form cannot lead out of its folder.
_NAME = re.compile(r"\w[\w.-]{0,99}(/\w[\w.-]{0,99}){0,7}", re.ASCII)

# This is called with the number of bytes that were done since its last call.
Progress: TypeAlias = Callable[[int], object]


class Record(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """One entry of the index."""

    name: str
    size: int
    place: int | str  # an offset in the file, or a path in the zip or directory
    checksums: bytes  # eight bytes for each chunk


class Piece(NamedTuple):
    """Memory for part of a record, from the start of a chunk to the end of one."""

    record: Record
    start: int  # the offset in the record
    buffer: memoryview


class Writer(ABC):
    """Takes records one after another, and stores their bytes unchanged."""

    def __init__(self) -> None:
        self.records: list[Record] = []

    def write(
        self,
        name: str,
        size: int | None,
        blocks: Iterable[bytes | memoryview],
        progress: Progress | None = None,
    ) -> None:
        """Adds a record. Its blocks may have any lengths. They add up to `size`, if given."""
        tally = _Tally()
        place = self._store(name, tally.passing(blocks, progress))
        if size not in (None, tally.size):
            raise InvalidError(f"a record of {size:,} bytes was given {tally.size:,}")
        self.records.append(Record(name, tally.size, place, bytes(tally.checksums)))

    @abstractmethod
    def _store(self, name: str, blocks: Iterator[memoryview]) -> int | str:
        """Writes all of a record's bytes, and returns their offset or path."""

    @abstractmethod
    def finish(self) -> None:
        """Writes the index."""


class _Tally:
    """The size of a record that is being written, and the checksum of each of its chunks."""

    def __init__(self) -> None:
        self.size = 0
        self.checksums = bytearray()

    def passing(
        self, blocks: Iterable[bytes | memoryview], progress: Progress | None
    ) -> Iterator[memoryview]:
        chunk_hash = xxh3_64()
        for given in blocks:
            block = memoryview(given)
            rest = block
            while rest:
                part = rest[: CHUNK - self.size % CHUNK]
                rest = rest[len(part) :]
                chunk_hash.update(part)
                self.size += len(part)
                if self.size % CHUNK == 0:
                    self.checksums += chunk_hash.digest()
                    chunk_hash.reset()
            yield block
            if progress:
                progress(len(block))
        if self.size % CHUNK:
            self.checksums += chunk_hash.digest()


def chunk_checksums(blocks: Iterable[bytes | memoryview]) -> bytearray:
    """As the index has them, of bytes that start with a chunk."""
    tally = _Tally()
    for _ in tally.passing(blocks, None):
        pass
    return tally.checksums


class Reader(ABC):
    """Reads records. Every method but `fetch` and `locate` checks the bytes that it gives.

    Attributes:
        layout: The layout's name, as `save` takes it.
        concurrency: How many fetches are worth running at once. None means one for each core.
        is_remote: Whether a fetch may cost a request.
        address: Where the file is, if it has a path or a URL.
        version: The version of the format that the file was written in.
        records: The index, by name and in the order of writing.
    """

    layout: str
    concurrency: int | None = None
    is_remote = False
    address: Address | None = None

    def __init__(self, records: Sequence[Record], version: int) -> None:
        self.version = version
        self.records = {record.name: record for record in records}
        # Only a remote reader uses these two. The first gives the run that each record is in.
        self._runs: dict[str, list[Record]] = {}
        # For each top folder, this holds the bytes of the run that was last fetched, by record.
        self._fetched: dict[str, dict[str, memoryview]] = {}

    @abstractmethod
    def fetch(self, pieces: Sequence[Piece]) -> None:
        """Fills the pieces without checking them. Several threads may call it at once."""

    @abstractmethod
    def close(self) -> None:
        """Closes the file. Mappings stay valid."""

    def locate(self, record: Record) -> tuple[memoryview, int] | None:
        """A copy-on-write mapping and the record's aligned offset in it, if it can be mapped."""
        return None

    def is_seekable(self, record: Record) -> bool:
        """Whether the record's pieces are cheap to fetch in any order."""
        return True

    def holding(self, pieces: Sequence[Piece]) -> contextlib.AbstractContextManager[None]:
        """In the block, reading the pieces or the padding around them needs no further request."""
        return contextlib.nullcontext()

    def verify_padding(self, record: Record) -> None:  # noqa: B027
        """Checks the bytes between this record and the next."""

    def verify_framing(self) -> None:  # noqa: B027
        """Checks that the file has no records that its index leaves out."""

    def record(self, name: str) -> Record:
        """The index's entry. A layout may first check that it has as many bytes as that says."""
        if name not in self.records:
            raise InvalidError("is missing").in_record(name)
        return self.records[name]

    def check(self, pieces: Sequence[Piece]) -> None:
        """Raises DamagedError unless every chunk of the pieces matches its checksum."""
        for record, start, buffer in pieces:
            for offset in range(0, len(buffer), CHUNK):
                chunk_start = start + offset
                first = chunk_start // CHUNK * _CHECKSUM_SIZE
                expected = record.checksums[first : first + _CHECKSUM_SIZE]
                if xxh3_64_digest(buffer[offset : offset + CHUNK]) != expected:
                    chunk_end = min(chunk_start + CHUNK, record.size)
                    raise DamagedError(
                        f"fails its checksum (its bytes {chunk_start:,} to {chunk_end:,}). "
                        f"{FETCH_AGAIN}"
                    ).in_record(record.name)

    def fill(self, pieces: Sequence[Piece]) -> None:
        """Fetches the pieces and checks them."""
        self.fetch(pieces)
        self.check(pieces)

    def read_metadata(self, name: str) -> bytearray:
        """A whole record, which must be within the limit for metadata."""
        record = self.record(name)
        check_limit(f"the size of record {name!r}", record.size, MAX_METADATA_BYTES)
        data = bytearray(record.size)
        self.read_into(Piece(record, 0, memoryview(data)))
        return data

    def stream(self, name: str) -> Iterator[memoryview]:
        """A record's blocks, each valid until the next is asked for."""
        record = self.record(name)
        for start, block in scratch_blocks(record.size):
            self.read_into(Piece(record, start, block))
            yield block

    def read_into(self, piece: Piece) -> None:
        """Like `fill`, for a caller that goes through the records one by one.

        To save requests, a remote reader fetches a small record together with its neighbours in
        the same top folder, and keeps them for the next calls.
        """
        record, start, buffer = piece
        run = self._run_of(record) if self.is_remote else [record]
        if len(run) == 1:
            self.fill([piece])
            return
        folder = _top_folder(record)
        fetched = self._fetched.get(folder, {})
        if record.name not in fetched:
            fetched = {each.name: memoryview(bytearray(each.size)) for each in run}
            self.fetch([Piece(self.record(name), 0, data) for name, data in fetched.items()])
            self._fetched[folder] = fetched
        buffer[:] = fetched[record.name][start : start + len(buffer)]
        self.check([piece])

    def _run_of(self, record: Record) -> list[Record]:
        if not self._runs:
            self._runs = _runs_by_name(self.records.values())
        return self._runs[record.name]


def _top_folder(record: Record) -> str:
    folder, _, _ = record.name.partition("/")
    return folder


def _runs_by_name(records: Iterable[Record]) -> dict[str, list[Record]]:
    """The run that each record is in, if those of each top folder are grouped apart."""
    folders: dict[str, list[Record]] = {}
    for record in records:
        folders.setdefault(_top_folder(record), []).append(record)
    by_name = {}
    for in_folder in folders.values():
        for run in runs(in_folder):
            for record in run:
                by_name[record.name] = run
    return by_name


def runs(records: Iterable[Record]) -> Iterator[list[Record]]:
    """The records in order, in groups of at most one block. A larger record is a group alone."""
    return in_batches(records, lambda record: record.size, BLOCK)


def scratch_blocks(size: int) -> Iterator[tuple[int, memoryview]]:
    """The offset of each block of `size` bytes, with memory for it that the next block reuses."""
    buffer = memoryview(bytearray(min(BLOCK, size)))
    for start in range(0, size, BLOCK):
        yield start, buffer[: size - start]


def whole_chunks(start: int, size: int) -> range:
    """The offsets of the chunks that some bytes lie in. The last may pass the record's end."""
    end = start + size
    return range(start - start % CHUNK, end + -end % CHUNK)


def fingerprint(records: Iterable[Record]) -> str:
    """What tells a file's contents from any other's, whatever its layout."""
    rows = [(record.name, record.size, record.checksums) for record in records]
    return xxh3_128_hexdigest(msgspec.json.encode(rows))


def check_json_size(what: str, data: bytes | bytearray) -> None:
    """Refuses JSON that would decode to too many values, without decoding it."""
    check_limit(f"the size of {what}", len(data), MAX_METADATA_BYTES)
    if len(data) > MAX_METADATA_ITEMS:  # Shorter text cannot hold too many.
        items = data.count(b",") + data.count(b"[") + data.count(b"{")
        check_limit(f"the number of values in {what}", items, MAX_METADATA_ITEMS)


def check_version(version: int) -> None:
    """Refuses a version of the format that this torchcask cannot read."""
    if version > FORMAT_VERSION:
        raise VersionError(
            f"it says that it is of format {version}, and this torchcask reads up to "
            f"{FORMAT_VERSION}. Upgrade torchcask; if that is the latest, the file is damaged."
        )
    if version < 1:
        raise DamagedError(f"its format version is damaged. {FETCH_AGAIN}")


def encode_index(records: Sequence[Record]) -> bytes:
    data = msgspec.json.encode(records)
    check_json_size("the index", data)
    return data


def decode_index(data: bytes | bytearray, place: type[int] | type[str]) -> list[Record]:
    """`place` is the type of `Record.place` in this layout: `int` for offsets, `str` for paths."""
    check_json_size("the index", data)
    try:
        records = msgspec.json.decode(data, type=list[Record])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidError(f"its index is unreadable: {error}") from None
    for record in records:
        _check_entry(record, place)
    names = [record.name for record in records]
    # An empty record has the same offset as the one after it.
    places = [record.place for record in records if record.size]
    if len(set(names)) < len(names) or len(set(places)) < len(places):
        raise InvalidError("its index lists a name or a place twice")
    return records


def _check_entry(record: Record, place_type: type[int] | type[str]) -> None:
    if not _NAME.fullmatch(record.name) or type(record.place) is not place_type:
        raise InvalidError(f"its index has a bad name or place for {record.name[:200]!r}")
    if isinstance(record.place, str) and not _NAME.fullmatch(record.place):
        raise InvalidError(f"its index has the bad path {record.place[:200]!r}")
    chunks = (record.size + CHUNK - 1) // CHUNK
    if record.size < 0 or len(record.checksums) != _CHECKSUM_SIZE * chunks:
        raise InvalidError(f"its index has not one checksum per chunk of {record.name!r}")
