"""Where a file's bytes come from: a path, a file object or a pipe."""

import contextlib
import io
import os
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from torchcask.errors import DamagedError, UsageError
from torchcask.records import platform
from torchcask.records.interface import BLOCK, FETCH_AGAIN, scratch_blocks
from torchcask.records.locations import Address, absolute, display_name

# This many bytes at the start of a file tell what kind of file it is.
HEAD = 256
# Duplicates of a descriptor share one position, and a user may load twice from one file object. So
# all duplicates of users' descriptors share this lock.
_DUPLICATES_LOCK = threading.Lock()


class Source(ABC):
    """Bytes that several threads can read at any offset.

    Attributes:
        size: The number of bytes.
        concurrency: How many reads are worth running at once. None means one for each core.
        is_remote: Whether a read may cost a request.
        address: Where the bytes are, if they have a path or a URL.
    """

    size: int
    concurrency: int | None = None
    is_remote = False
    address: Address | None = None

    @property
    def name(self) -> str:
        """What messages call it, if it has an address."""
        return display_name(self.address.path) if self.address else ""

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fills the buffers, one after another, with the bytes from `offset` on."""

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(offset, [memoryview(data)])
        return data

    def stream(self, wanted: range) -> Iterator[memoryview]:
        """Blocks, each valid until the next is asked for. A remote source reads ahead."""
        if len(wanted) < BLOCK and not self.has(wanted):
            self.keep(range(wanted.start, min(wanted.start + BLOCK, self.size)))
        for start, block in scratch_blocks(len(wanted)):
            self.read_into(wanted.start + start, [block])
            yield block

    def holding(self, ranges: Iterable[range]) -> contextlib.AbstractContextManager[None]:
        """Announces what this thread reads in the block, so a remote source can join requests."""
        return contextlib.nullcontext()

    def keep(self, wanted: range) -> None:  # noqa: B027
        """Has a remote source fetch these bytes for later reads, and drop those it kept before."""

    def has(self, wanted: range) -> bool:
        """Whether these bytes can be read without a request."""
        return True

    def mapping(self) -> memoryview | None:
        """A copy-on-write mapping of all the bytes, if they are in a local file."""
        return None

    def close(self) -> None:  # noqa: B027
        """Releases what the source has opened. A user's file object stays open."""


def ended_early(offset: int) -> DamagedError:
    return DamagedError(
        f"it ends before byte {offset:,}. It was cut short, or replaced while it was being read; "
        "fetch it again."
    )


class FileSource(Source):
    """A regular file. Closing the source closes the file."""

    def __init__(self, file: io.FileIO, lock: "platform.Lock | None" = None) -> None:
        """`lock` guards the file's position, if other sources share that."""
        self._file = file
        self._lock = lock or threading.Lock()
        self._mapping: memoryview | None = None
        self.size = os.fstat(file.fileno()).st_size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if self._file.closed:
            raise UsageError(
                "it has been closed. Read it inside its `with` block, or open it again."
            )
        pending = [buffer for buffer in buffers if len(buffer)]
        while pending:
            count = platform.read_at(self._file, offset, pending, self._lock)
            if not count:
                raise ended_early(offset)
            offset += count
            _drop_filled(pending, count)

    def mapping(self) -> memoryview | None:
        if self._mapping is None:
            # Touching a mapped page past the end of the file would kill the process.
            present_size = os.fstat(self._file.fileno()).st_size
            if present_size < self.size:
                raise ended_early(present_size)
            self._mapping = platform.map_file(self._file, self.size, self._lock)
        return self._mapping

    def close(self) -> None:
        # The pages stay mapped for as long as tensors use them.
        self._mapping = None
        self._file.close()


def _drop_filled(buffers: list[memoryview], count: int) -> None:
    """Removes the first `count` bytes from a list of buffers."""
    filled = 0
    for buffer in buffers:
        if count < len(buffer):
            buffers[filled] = buffer[count:]
            break
        count -= len(buffer)
        filled += 1
    del buffers[:filled]


class ReopenedSource(Source):
    """Opens a regular file for each read, so that there can be more of these than descriptors."""

    def __init__(self, path: str) -> None:
        self._path = path
        with contextlib.closing(open_regular(path)) as source:
            self.size = source.size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with contextlib.closing(open_regular(self._path)) as source:
            source.read_into(offset, buffers)


def open_regular(path: str) -> FileSource:
    """For a path that a file names, where a pipe would keep us waiting."""
    file = platform.open_regular_file(path)
    if file is None:
        raise DamagedError(f"{os.path.basename(path)!r} is not a regular file. {FETCH_AGAIN}")
    return FileSource(file)


class ObjectSource(Source):
    """A user's seekable file object, from its present position to its end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = max(file.tell() - self._start, 0)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._lock:
            self._file.seek(self._start + offset)
            for buffer in buffers:
                while buffer:
                    data = self._file.read(len(buffer))
                    if not data:
                        raise ended_early(offset)
                    buffer[: len(data)] = data
                    buffer = buffer[len(data) :]
                    offset += len(data)


class BytesSource(Source):
    """What an `io.BytesIO` holds from its position on. That stays, so many can read one at once."""

    def __init__(self, file: io.BytesIO) -> None:
        # CPython shares these bytes with the object, until that is written to.
        self._data = memoryview(file.getvalue())[file.tell() :]
        self.size = len(self._data)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            data = self._data[offset : offset + len(buffer)]
            if len(data) < len(buffer):
                raise ended_early(self.size)
            buffer[:] = data
            offset += len(data)


class Window(io.RawIOBase):
    """Part of a source as a file object, for the libraries that need one."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self._source = source
        self._start = start
        self.size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("a seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(self.size - self._position, 0)]
        self._source.read_into(self._start + self._position, [wanted])
        self._position += len(wanted)
        return len(wanted)

    def read(self, size: int | None = -1) -> bytes:
        """Unlike that of its base, it takes no more memory than there are bytes."""
        left = max(self.size - self._position, 0)
        data = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(data)
        return bytes(data)


def from_path(path: str) -> Source:
    file = io.FileIO(path)
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        source = FileSource(file)
        source.address = Address(absolute(path))
        return source
    with file:
        return _spooled(file)


def from_object(file: IO[bytes]) -> Source:
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise UsageError("the file object is closed or in text mode. Open it with mode 'rb'.")
    if not (hasattr(file, "seekable") and file.seekable()):
        return _spooled(file)
    position = file.tell()
    if position == 0 and _is_plain_file(file):
        return FileSource(io.FileIO(os.dup(file.fileno())), _DUPLICATES_LOCK)
    source = BytesSource(file) if type(file) is io.BytesIO else ObjectSource(file)
    if position and not source.size:
        raise UsageError("the file object is at its end. Rewind it with seek(0).")
    return source


def _is_plain_file(file: IO[bytes]) -> bool:
    """Whether the object gives its descriptor's bytes unchanged, as a gzip file does not."""
    raw = file.raw if type(file) is io.BufferedReader else file
    return type(raw) is io.FileIO


def _spooled(stream: IO[bytes]) -> Source:
    """A stream is copied first, because the index is at its end."""
    return temporary_copy(iter(lambda: stream.read(1 << 20) or b"", b""))


def temporary_copy(blocks: Iterable[bytes | memoryview]) -> Source:
    """Its file goes when it is closed."""
    import tempfile  # It is rarely needed, and would slow every other load.

    with tempfile.TemporaryFile() as spool:
        spool.writelines(blocks)
        spool.flush()
        return FileSource(io.FileIO(os.dup(spool.fileno())))
