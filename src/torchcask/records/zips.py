"""Reads the members of any zip, ours or torch's, without trusting what it says of itself."""

import bz2
import contextlib
import functools
import itertools
import lzma
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple, cast

from torchcask import limits
from torchcask.errors import AccessError, DamagedError, LimitError
from torchcask.limits import check_limit
from torchcask.records.interface import BLOCK, FETCH_AGAIN
from torchcask.records.sources import Source, Window

# Of the header before a member's data, this reads the signature and the sizes of the name and of
# the extra fields. Those two follow it.
LOCAL_HEADER = struct.Struct("<4s22xHH")
_LOCAL_SIGNATURE = b"PK\3\4"
_ENCRYPTED_FLAG = 0x1
_UTF8_NAME_FLAG = 0x800
_DESKTOP_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini")
# `zipfile` reads as much LZMA as it is asked to return, and inflates all of it at once. Small reads
# bound the memory that this takes.
_LZMA_STEP = 4096
# `zipfile` and the decompressors raise all of these for bad bytes.
_BAD_BYTES_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    ValueError,
    RuntimeError,
    OverflowError,
    IndexError,
)


def check_inflation(inflated: int, size: int) -> None:
    """Refuses a zip of `size` bytes whose members would be out of all proportion to it."""
    most = limits.most_inflated(size)
    if inflated > most:
        raise LimitError(
            f"{size:,} bytes would inflate to {inflated:,}, past the limit of {most:,}. If you "
            "trust the zip, unpack it and load the folder; when saving, use the layout 'zip'."
        )


@contextlib.contextmanager
def _reporting_damage(subject: str) -> Iterator[None]:
    """Turns the errors that bad bytes cause in the block into a DamagedError about `subject`."""
    try:
        yield
    except _BAD_BYTES_ERRORS as error:
        if getattr(error, "errno", None):  # The system failed to read; the bytes may be fine.
            raise
        damage = DamagedError(f"is unreadable ({error}). {FETCH_AGAIN}")
        damage.subject = subject
        raise damage from None


def _open_zip(source: Source) -> zipfile.ZipFile:
    """Reads a zip's directory, if that and the members are within the limits."""
    window = cast("IO[bytes]", Window(source, 0, source.size))
    with _reporting_damage("the zip's directory"):
        size = _directory_size(window)
        # A size larger than the file is damage, which ZipFile reports.
        if size <= source.size:
            check_limit("the size of the zip's directory", size, limits.MAX_ZIP_DIRECTORY_BYTES)
        archive = zipfile.ZipFile(window)
    check_inflation(sum(info.file_size for info in archive.filelist), source.size)
    return archive


def _directory_size(file: IO[bytes]) -> int:
    """The size that a zip claims for its directory, or 0 if it has no end record."""
    # `zipfile` has no public way to tell this before it has read the whole directory.
    end_record = zipfile._EndRecData(file)  # type: ignore[attr-defined]
    return int(end_record[zipfile._ECD_SIZE]) if end_record else 0  # type: ignore[attr-defined]


def _is_litter(path: str) -> bool:
    """Whether a member is a folder, a hidden file, or something that a desktop adds."""
    parts = path.split("/")
    name = parts[-1]
    return not name or name.startswith(".") or any(part in _DESKTOP_FILES for part in parts)


class _Inflation(NamedTuple):
    """A compressed member that has been partly read."""

    stream: IO[bytes]
    position: int  # in the inflated bytes


class Members:
    """Reads a zip's members at any offset, and never inflates more than was asked for.

    Attributes:
        source: The zip's bytes.
        infos: The members that are not litter, by path.
        litter: The folders, hidden files and files that a desktop adds, by path.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._zip = _open_zip(source)
        self.infos: dict[str, zipfile.ZipInfo] = {}
        self.litter: dict[str, zipfile.ZipInfo] = {}
        for info in self._zip.filelist:
            # Some Windows tools write backslashes.
            path = info.filename.replace("\\", "/")
            if _is_litter(path):
                self.litter[path] = info
            elif path in self.infos:
                raise DamagedError(f"the zip has two members of one name. {FETCH_AGAIN}")
            else:
                self.infos[path] = info
        self._starts: dict[str, int] = {}
        self._inflations: dict[str, _Inflation] = {}
        self._lock = threading.Lock()

    def count_in(self, folder: str) -> None:
        """Adds the files in `folder` that were taken for litter to `infos`."""
        for path, info in self.litter.items():
            if path.startswith(folder) and not path.endswith("/"):
                self.infos[path] = info

    def read_ahead(self, path: str) -> None:
        """Has a remote source fetch a small member and those after it in one request."""
        if not self.source.is_remote:
            return
        extent = self.extent(path)
        if self.source.has(extent):
            return
        end = extent.start
        while end - extent.start < BLOCK:
            member_size = self._ends.get(end, end) - end
            if not 0 < member_size <= BLOCK:
                break
            end += member_size
        self.source.keep(range(extent.start, end))

    @functools.cached_property
    def _ends(self) -> dict[int, int]:
        """The offset at which each member ends, by the offset of its header."""
        offsets = {info.header_offset for info in self._zip.filelist} | {self._zip.start_dir}
        inside = sorted(offset for offset in offsets if 0 <= offset <= self.source.size)
        return dict(itertools.pairwise(inside))

    def extent(self, path: str) -> range:
        """The offsets in the zip of a member's header and data."""
        offset = self.infos[path].header_offset
        return range(offset, self._ends.get(offset, offset))

    def start(self, path: str) -> int:
        """The offset in the zip of a member's data. The first call checks the member's header."""
        if path not in self._starts:
            self._starts[path] = self._read_start(path)
        return self._starts[path]

    def _read_start(self, path: str) -> int:
        info = self.infos[path]
        if info.flag_bits & _ENCRYPTED_FLAG:
            raise AccessError(f"{path!r} is encrypted. Unpack the zip and load the folder.")
        name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME_FLAG else "cp437")
        header_size = LOCAL_HEADER.size + len(name)
        if not 0 <= info.header_offset <= self.source.size - header_size:
            raise DamagedError(f"{path!r} lies outside the zip. {FETCH_AGAIN}")
        header = self.source.read(info.header_offset, header_size)
        signature, name_size, extra_size = LOCAL_HEADER.unpack_from(header)
        start: int = info.header_offset + LOCAL_HEADER.size + name_size + extra_size
        stored_size = info.compress_size if info.compress_type else info.file_size
        fits = start + stored_size <= self.source.size
        if not (signature == _LOCAL_SIGNATURE and header.endswith(name) and fits):
            raise DamagedError(f"the zip's header for {path!r} is damaged. {FETCH_AGAIN}")
        return start

    def read_into(self, path: str, offset: int, buffer: memoryview) -> None:
        """Fills the buffer with a member's bytes from `offset` on."""
        start = self.start(path)
        if self.infos[path].compress_type == zipfile.ZIP_STORED:
            self.source.read_into(start + offset, [buffer])
            return
        with _reporting_damage(repr(path)):
            self._inflate_into(path, offset, buffer)

    def _inflate_into(self, path: str, offset: int, buffer: memoryview) -> None:
        """Goes on from the member's last read if it can, and otherwise from the member's start."""
        info = self.infos[path]
        step = _LZMA_STEP if info.compress_type == zipfile.ZIP_LZMA else BLOCK
        # While it is out of the table, no other thread can use the same stream.
        inflation = self._inflations.pop(path, None)
        if inflation is None or inflation.position > offset:
            inflation = _Inflation(self._open_member(path), 0)
        stream, position = inflation

        while position < offset:
            position += len(_read_some(stream, min(step, offset - position)))
        while buffer:
            data = _read_some(stream, min(step, len(buffer)))
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]
            position += len(data)
        if position < info.file_size:
            self._inflations[path] = _Inflation(stream, position)

    def _open_member(self, path: str) -> IO[bytes]:
        info = self.infos[path]
        if info.compress_type == zipfile.ZIP_BZIP2:
            # `zipfile` sets no bound on how much bzip2 it inflates in one read.
            window = Window(self.source, self.start(path), info.compress_size)
            return bz2.BZ2File(cast("IO[bytes]", window))
        with self._lock:
            return self._zip.open(info)

    def read_metadata(self, path: str) -> bytearray:
        """A whole member, which must be within the limit for metadata."""
        size = self.infos[path].file_size
        check_limit(f"the size of {path!r}", size, limits.MAX_METADATA_BYTES)
        # This checks that the member fits in the zip, before memory is allocated for it.
        self.start(path)
        data = bytearray(size)
        self.read_into(path, 0, memoryview(data))
        return data


def _read_some(stream: IO[bytes], most: int) -> bytes:
    data = stream.read(most)
    if not data:
        raise EOFError("it ends early")
    return data
