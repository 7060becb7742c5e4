"""Reads the `directory` layout: an index, and a file for each record."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from torchcask.errors import AccessError, CaskError, DamagedError, ForeignFileError
from torchcask.limits import MAX_METADATA_BYTES, check_limit
from torchcask.records import platform
from torchcask.records.interface import FETCH_AGAIN, SMALLEST_MAPPING, Piece, Reader, Record
from torchcask.records.listing import LISTING, Listing, decode_listing
from torchcask.records.sources import FileSource, open_regular


def read_listing(folder: str) -> Listing:
    """The index in a folder."""
    with contextlib.closing(open_regular(os.path.join(folder, LISTING))) as source:
        check_limit("the size of the index", source.size, MAX_METADATA_BYTES)
        return decode_listing(source.read(0, source.size))


def read_directory(root: str) -> "DirectoryReader":
    if not os.path.exists(os.path.join(root, LISTING)):
        from torchcask.records.foreign import foreign_folder

        raise foreign_folder(os.listdir(root))
    return DirectoryReader(root)


class _IndexStamp(NamedTuple):
    """Tells one index file from every earlier one, even from one with the same text."""

    inode: int
    modified_ns: int


def _index_stamp(root: str) -> _IndexStamp | None:
    try:
        status = os.stat(os.path.join(root, LISTING))
    except OSError:
        return None
    return _IndexStamp(status.st_ino, status.st_mtime_ns)


class DirectoryReader(Reader):
    """Opens a record's file for each read, so that any number of records can be read."""

    layout = "directory"

    def __init__(self, root: str) -> None:
        # The process may change its working directory between reads.
        self._root = os.path.abspath(root)
        self._stamp = _index_stamp(self._root)
        listing = read_listing(root)
        super().__init__(listing.records, listing.version)

    def record(self, name: str) -> Record:
        record = super().record(name)
        # Opening the file checks its size, before the caller allocates that much memory.
        self._open(record).close()
        return record

    def _open(self, record: Record) -> FileSource:
        """Opens a record's file, and checks its size.

        Links are followed, because model caches are made of them. A link cannot disclose another
        file, whose bytes would fail the record's checksums.
        """
        try:
            source = open_regular(platform.join_path(self._root, str(record.place)))
        except (FileNotFoundError, NotADirectoryError):
            raise self._missing_file(record) from None
        if source.size != record.size:
            with contextlib.closing(source):
                raise _wrong_size(record, source)
        return source

    def _missing_file(self, record: Record) -> CaskError:
        if _index_stamp(self._root) != self._stamp:
            return AccessError(
                "it was saved again after it was opened, and the old weights are gone. Open it "
                "again."
            )
        fault = f"(in {record.place}) is missing. {FETCH_AGAIN}"
        return DamagedError(fault).in_record(record.name)

    def fetch(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            with contextlib.closing(self._open(piece.record)) as source:
                source.read_into(piece.start, [piece.buffer])

    def locate(self, record: Record) -> tuple[memoryview, int] | None:
        with contextlib.closing(self._open(record)) as source:
            mapping = source.mapping() if record.size >= SMALLEST_MAPPING else None
        return None if mapping is None else (mapping, 0)

    def close(self) -> None:
        """Nothing stays open between reads."""


def _wrong_size(record: Record, source: FileSource) -> CaskError:
    head = source.read(0, min(source.size, 64))
    if re.match(rb"version \S*git-lfs", head):
        fault = f"(in {record.place}) is a git-lfs pointer. Run `git lfs pull`."
        return ForeignFileError(fault).in_record(record.name)
    fault = f"(in {record.place}) has the wrong size. {FETCH_AGAIN}"
    return DamagedError(fault).in_record(record.name)
