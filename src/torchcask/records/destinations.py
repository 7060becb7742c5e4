"""Where a file's bytes go. A path or URL always holds the old file or the whole new one."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import IO

from torchcask.errors import AccessError, UsageError
from torchcask.records import platform
from torchcask.records.interface import Progress
from torchcask.records.locations import Location, StorageOptions, is_url, resolve

# The disk is told to start writing each time that this many more bytes are waiting.
_WRITE_BACK_BYTES = 16 << 20


class Sink:
    """Writes a file from front to back, and all of each block even if a write takes only part.

    Attributes:
        progress: Called with the size of each block.
    """

    def __init__(self, file: IO[bytes], on_disk: bool = False) -> None:
        """`on_disk` says that `file` is a regular file that will be synced."""
        self._file = file
        self._on_disk = on_disk
        self.progress: Progress | None = None
        self._size = 0
        self._sent_to_disk = 0

    def write(self, data: bytes | memoryview) -> int:
        rest = memoryview(data)
        while rest:
            count = self._write_some(rest)
            rest = rest[count:]
        self._size += len(data)
        if self.progress:
            self.progress(len(data))
        waiting = self._size - self._sent_to_disk
        if self._on_disk and waiting >= _WRITE_BACK_BYTES:
            platform.start_write_back(self._file.fileno(), self._sent_to_disk, waiting)
            self._sent_to_disk = self._size
        return len(data)

    def _write_some(self, data: memoryview) -> int:
        # The user's file object gets a copy: it may keep what it is given, and buffers are reused.
        count = self._file.write(data if type(self._file) is io.FileIO else bytes(data))
        # A raw stream returns None if it would block. Other objects do so after writing it all.
        if count is None and not isinstance(self._file, io.RawIOBase):
            return len(data)
        if not count:
            raise AccessError("the stream takes no more bytes. Give a blocking one.")
        return count

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()


@contextlib.contextmanager
def open_sink(dest: Location, options: StorageOptions = None) -> Iterator[Sink]:
    """A sink for `dest`. A regular file or a URL changes only if the block raises no error."""
    target = resolve(dest, "write")
    if not isinstance(target, str):
        if isinstance(target, io.TextIOBase) or getattr(target, "closed", False):
            raise UsageError("the file object is closed or in text mode. Open it with mode 'wb'.")
        sink = Sink(target)
        yield sink
        sink.flush()
    elif is_url(target):
        from torchcask.records.uploads import upload

        with upload(target, options) as file:
            yield Sink(file)
    elif os.path.exists(target) and not os.path.isfile(target):
        # A pipe or a device is written directly. A folder fails to open.
        with open(target, "wb", buffering=0) as file:
            yield Sink(file)
    else:
        with replacing(target) as file:
            yield Sink(file, on_disk=True)


def partial_name() -> str:
    """A name for a file that is still being written."""
    return f".torchcask-{os.urandom(8).hex()}.partial"


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file that replaces `path`, or what it links to, if the block raises no error."""
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    partial = os.path.join(folder, partial_name())
    old = os.stat(path) if os.path.lexists(path) else None
    # The old file may be private, so the new one is too until it gets the same permissions.
    mode = 0o600 if old else 0o666
    # A nameless file leaves nothing behind even if the process is killed.
    nameless = platform.create_nameless_file(folder, mode)
    file = nameless or platform.create_file(partial, mode)
    try:
        with file:
            yield file
            if old:
                platform.inherit_permissions(file, old)
            platform.sync(file.fileno())
            if nameless:
                platform.give_name(nameless, partial)
        # Rename last: a reader sees the old file or the new one, never half of either.
        platform.replace_file(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    platform.sync_folder(folder)
