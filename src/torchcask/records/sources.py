"""Where a file's bytes come from: a path, a file object or a pipe."""

import contextlib
import io
import os
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple

from torchcask.errors import DamagedError, UsageError
from torchcask.records.memory import map_file

# The bytes at the start of a file that tell what it is.
HEAD = 256
# IOV_MAX on Linux and macOS.
_MOST_BUFFERS = 1024


class Part(NamedTuple):
    """Some bytes of a remote object."""

    start: int
    data: bytes
    total: int  # the size of the whole object

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def covers(self, start: int, end: int) -> bool:
        return self.start <= start and end <= self.end


class Source(ABC):
    """Bytes that several threads can read at any offset."""

    size: int
    concurrency: int | None = None
    is_remote = False

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fills the buffers, one after another, with the bytes from `offset` on."""

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(offset, [memoryview(data)])
        return data

    def holding(self, ranges: Iterable[range]) -> contextlib.AbstractContextManager[None]:
        """Announces this thread's reads in the block, so that a remote source can join them."""
        return contextlib.nullcontext()

    def keep(self, wanted: range) -> None:  # noqa: B027
        """Has a remote source fetch these bytes for later reads, in place of those that it kept."""

    def has(self, wanted: range) -> bool:
        """Whether these bytes can be read without a request."""
        return True

    def mapping(self) -> memoryview | None:
        return None

    def close(self) -> None:  # noqa: B027
        pass


def ended_early(offset: int) -> DamagedError:
    return DamagedError(
        f"it ends before byte {offset:,}. It was cut short, or replaced while it was being read; "
        "fetch it again."
    )


class FileSource(Source):
    """A regular file, which it owns."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._mapping: memoryview | None = None
        self.size = os.fstat(file.fileno()).st_size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        pending = [buffer for buffer in reversed(buffers) if len(buffer)]
        while pending:
            count = os.preadv(self._file.fileno(), pending[: -_MOST_BUFFERS - 1 : -1], offset)
            if not count:
                raise ended_early(offset)
            offset += count
            while pending and count >= len(pending[-1]):
                count -= len(pending.pop())
            if count:
                pending[-1] = pending[-1][count:]

    def mapping(self) -> memoryview | None:
        if self._mapping is None:
            if (size := os.fstat(self._file.fileno()).st_size) < self.size:
                raise ended_early(size)
            self._mapping = map_file(self._file.fileno(), self.size)
        return self._mapping

    def close(self) -> None:
        self._mapping = None  # it lives on while tensors use it
        self._file.close()


class ObjectSource(Source):
    """A caller's seekable file object, from where it stood to its end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()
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
                    buffer, offset = buffer[len(data) :], offset + len(data)


def from_path(path: str) -> Source:
    file = open(path, "rb", buffering=0)  # noqa: SIM115
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return FileSource(file)
    with file:
        return _spooled(file)


def from_object(file: IO[bytes]) -> Source:
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise UsageError("the file object is closed or in text mode. Open it with mode 'rb'.")
    if not (hasattr(file, "seekable") and file.seekable()):
        return _spooled(file)
    # Others that have a descriptor, such as a gzip file, do not give its bytes.
    if type(file) in (io.FileIO, io.BufferedReader) and file.tell() == 0:
        raw = getattr(file, "raw", file)
        if type(raw) is io.FileIO:
            return FileSource(io.FileIO(os.dup(raw.fileno())))
    position = file.tell()
    if not (source := ObjectSource(file)).size and position:
        raise UsageError("the file object is at its end. Rewind it with seek(0).")
    return source


def _spooled(stream: IO[bytes]) -> Source:
    """The index is at the end, so a stream goes to a nameless temporary file first."""
    import shutil
    import tempfile

    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(stream, spool, 1 << 20)
        spool.flush()
        return FileSource(io.FileIO(os.dup(spool.fileno())))


class Window(io.RawIOBase):
    """Part of a source as a file object, for libraries that want one."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self._source, self._start, self._size, self._at = source, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if at < 0:
            raise OSError("a seek before the start of the file")
        self._at = at
        return at

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._at, 0)
        count = left if size is None or size < 0 else min(size, left)
        data = self._source.read(self._start + self._at, count) if count else b""
        self._at += count
        return bytes(data)
