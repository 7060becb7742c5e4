"""The `zip` and `zip-deflated` layouts. They still load after being unpacked and zipped again."""

import contextlib
import posixpath
import stat
import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, cast

from torchcask.errors import DamagedError, LimitError
from torchcask.limits import MAX_ZIP_DIRECTORY_BYTES
from torchcask.records.foreign import foreign_zip
from torchcask.records.interface import ALIGNMENT, BLOCK, FETCH_AGAIN, Piece, Reader, Record, Writer
from torchcask.records.listing import FOLDER, LISTING, decode_listing, encode_listing
from torchcask.records.sources import Source
from torchcask.records.zips import LOCAL_HEADER, Members, check_inflation

if TYPE_CHECKING:
    from torchcask.records.destinations import Sink

# Every member says that it is an ordinary Unix file, so that all systems write the same bytes.
_UNIX = 3
_FILE_ATTRIBUTES = (stat.S_IFREG | 0o644) << 16
# Higher levels gain little on weights, and would shrink zeros past the inflation limit.
_DEFLATE_LEVEL = 1
# `zipfile` adds an extra field of this size to the header of a ZIP64 member.
_ZIP64_FIELD_SIZE = 20
# The extra field that aligns a member holds its id, its size and the alignment, and then zeros.
# The id is that of Android's zipalign.
_PADDING_FIELD = struct.Struct("<HHH")
_PADDING_FIELD_ID = 0xD935
# A remote member that is larger than this is not held in memory to be read with others.
_LARGEST_HELD_MEMBER = 2 * BLOCK


class AlignedZip:
    """Writes a zip from front to back. Its members are aligned, unless they are deflated."""

    def __init__(self, sink: "Sink", deflate: bool = False) -> None:
        self._sink = sink
        self._deflate = deflate
        # A sink cannot seek, so `zipfile` writes the same bytes to a file as to a pipe.
        self._zip = zipfile.ZipFile(cast("IO[bytes]", sink), "w")

    def add(self, path: str, blocks: Iterable[bytes | memoryview]) -> None:
        # The date is left at its default of 1980, so that equal programs give equal files.
        info = zipfile.ZipInfo(path)
        info.create_system = _UNIX
        info.external_attr = _FILE_ATTRIBUTES
        if self._deflate:
            info.compress_type = zipfile.ZIP_DEFLATED
            # This has a public name only from Python 3.13 on.
            info._compresslevel = _DEFLATE_LEVEL  # type: ignore[attr-defined]
        else:
            info.extra = self._padding_field(path)
        with self._zip.open(info, "w", force_zip64=True) as member:
            for block in blocks:
                member.write(block)
        # The central directory would repeat the padding.
        info.extra = b""

    def _padding_field(self, path: str) -> bytes:
        """The extra field that makes the next member's data start at an aligned offset."""
        header_size = LOCAL_HEADER.size + len(path) + _ZIP64_FIELD_SIZE + _PADDING_FIELD.size
        zeros = bytes(-(self._sink.tell() + header_size) % ALIGNMENT)
        # A field's size counts the two bytes of the alignment, and the zeros.
        return _PADDING_FIELD.pack(_PADDING_FIELD_ID, 2 + len(zeros), ALIGNMENT) + zeros

    def close(self) -> None:
        self._zip.close()

    def abandon(self) -> None:
        """Keeps `zipfile` from completing an unfinished zip when it is garbage collected."""
        self._zip.fp = None


class ZipWriter(Writer):
    def __init__(self, sink: "Sink", deflate: bool) -> None:
        super().__init__()
        self._sink = sink
        self.zip = AlignedZip(sink, deflate)

    def _store(self, name: str, blocks: Iterator[memoryview]) -> str:
        path = FOLDER + name
        self.zip.add(path, blocks)
        return path

    def finish(self) -> None:
        listing = encode_listing(self.records)
        self.zip.add(LISTING, [listing])
        directory_start = self._sink.tell()
        self.zip.close()
        if self._sink.tell() - directory_start > MAX_ZIP_DIRECTORY_BYTES:
            raise LimitError(
                f"a zip of {len(self.records):,} records has a directory past the limit of "
                f"{MAX_ZIP_DIRECTORY_BYTES:,} bytes. Use the layout 'cask'."
            )
        inflated = len(listing) + sum(record.size for record in self.records)
        check_inflation(inflated, self._sink.tell())


class ZipReader(Reader):
    def __init__(self, source: Source) -> None:
        self.concurrency = source.concurrency
        self.is_remote = source.is_remote
        self._members = Members(source)
        infos = self._members.infos
        listings = [path for path in infos if posixpath.basename(path) == LISTING]
        if len(listings) != 1:
            raise foreign_zip([*infos, *self._members.litter], len(listings))
        listing_path = listings[0]
        # If someone has zipped a directory, its name is in front of every path.
        self._root = listing_path.removesuffix(LISTING)
        listing = decode_listing(self._members.read_metadata(listing_path))
        super().__init__(listing.records, listing.version)
        is_compressed = any(info.compress_type for info in infos.values())
        self.layout = "zip-deflated" if is_compressed else "zip"

    def record(self, name: str) -> Record:
        record = super().record(name)
        info = self._members.infos.get(self._path(record))
        if info is None:
            raise DamagedError(f"is missing from the zip. {FETCH_AGAIN}").in_record(name)
        if info.file_size != record.size:
            raise DamagedError(f"has the wrong size. {FETCH_AGAIN}").in_record(name)
        return record

    def _path(self, record: Record) -> str:
        return f"{self._root}{record.place}"

    def fetch(self, pieces: Sequence[Piece]) -> None:
        with self.holding(pieces):
            for record, start, buffer in pieces:
                try:
                    self._members.read_into(self._path(record), start, buffer)
                except DamagedError as error:
                    # If the message has a subject, it is the member, and the record says more.
                    if error.subject:
                        error.in_record(record.name)
                    raise

    def holding(self, pieces: Sequence[Piece]) -> contextlib.AbstractContextManager[None]:
        return self._members.source.holding(self._extents_to_hold(pieces))

    def _extents_to_hold(self, pieces: Sequence[Piece]) -> Iterator[range]:
        for piece in pieces:
            if len(piece.buffer) == piece.record.size:
                extent = self._members.extent(self._path(piece.record))
                if len(extent) <= _LARGEST_HELD_MEMBER:
                    yield extent

    def is_seekable(self, record: Record) -> bool:
        return self._members.infos[self._path(record)].compress_type == zipfile.ZIP_STORED

    def locate(self, record: Record) -> tuple[memoryview, int] | None:
        start = self._members.start(self._path(record))
        can_be_mapped = self.is_seekable(record) and start % ALIGNMENT == 0
        mapping = self._members.source.mapping() if can_be_mapped else None
        return None if mapping is None else (mapping, start)

    def verify_framing(self) -> None:
        listed = {self._path(record) for record in self.records.values()}
        for path in self._members.infos:
            if path.startswith(self._root + FOLDER) and path not in listed:
                raise DamagedError(f"the zip has the unlisted record {path!r}. {FETCH_AGAIN}")

    def close(self) -> None:
        self._members.source.close()
