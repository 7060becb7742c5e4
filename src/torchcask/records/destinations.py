"""Where a file's bytes go. A path or URL holds the old file or the whole new one."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from typing import IO

from torchcask.errors import AccessError, UsageError
from torchcask.records.locations import Location, StorageOptions, is_url, resolve

_WRITE_BACK = 16 << 20


class Sink:
    """Writes front to back, and all that it is given, whatever the file object's habits."""

    def __init__(self, file: IO[bytes], on_disk: bool = False) -> None:
        self._file, self._on_disk = file, on_disk and hasattr(os, "posix_fadvise")
        self._size = self._sent = 0

    def write(self, data: bytes | memoryview) -> int:
        rest = memoryview(data)
        while rest:
            # Another's object may keep what it is given, and the caller reuses its buffer.
            count = self._file.write(rest if type(self._file) is io.FileIO else bytes(rest))
            if count == 0 or (count is None and isinstance(self._file, io.RawIOBase)):
                raise AccessError("the stream takes no more bytes. Give a blocking one.")
            rest = rest[len(rest) if count is None else count :]
        self._size += len(data)
        if self._on_disk and self._size - self._sent >= _WRITE_BACK:
            # On dirty pages this only starts the disk writing, so the last sync has less to do.
            length = self._size - self._sent
            os.posix_fadvise(self._file.fileno(), self._sent, length, os.POSIX_FADV_DONTNEED)
            self._sent = self._size
        return len(data)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()


@contextlib.contextmanager
def open_sink(dest: Location, options: StorageOptions = None) -> Iterator[Sink]:
    target = resolve(dest, "write")
    if not isinstance(target, str):
        if isinstance(target, io.TextIOBase) or getattr(target, "closed", False):
            raise UsageError("the file object is closed or in text mode. Open it with mode 'wb'.")
        yield (sink := Sink(target))
        sink.flush()
    elif is_url(target):
        from torchcask.records.uploads import upload

        with upload(target, options) as file:
            yield Sink(file)
    elif os.path.exists(target) and not os.path.isfile(target):
        with open(target, "wb", buffering=0) as file:  # a pipe or a device; a folder fails here
            yield Sink(file)
    else:
        with replacing(target) as file:
            yield Sink(file, on_disk=True)


def partial_name(folder: str) -> str:
    return os.path.join(folder, f".torchcask-{os.urandom(8).hex()}.partial")


def sync_folder(folder: str) -> None:
    with contextlib.suppress(OSError):  # not every file system can, and the data is in place
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path`, or of what it links to, if the block ends well."""
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    partial = partial_name(folder)
    old = os.stat(path) if os.path.lexists(path) else None
    descriptor, nameless = _create(folder, partial, 0o600 if old else 0o666)
    try:
        with io.FileIO(descriptor, "w") as file:
            yield file
            if old:
                inherit_permissions(descriptor, old)
            os.fsync(descriptor)
            if nameless:
                # Python asks the system to follow this link only when given a folder descriptor.
                os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
        # Rename last: a reader sees the old file or the new one, never half of either.
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
    sync_folder(folder)


def _create(folder: str, name: str, mode: int) -> tuple[int, bool]:
    """Where it can be, the file is nameless until it is whole: then not even a kill leaves it."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), True
    return os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode), False


def inherit_permissions(descriptor: int, old: os.stat_result) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):  # FAT, CIFS and many FUSE mounts have no modes
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
