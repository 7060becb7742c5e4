"""Every call to the operating system that differs between Linux, macOS and Windows.

Each function uses the best call that is present, and falls back on one that every system has.
Every load imports this module, so what only saving needs is imported where it is used.
"""

import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import stat
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TypeAlias

from torchcask.errors import AccessError

Lock: TypeAlias = "contextlib.AbstractContextManager[object]"

# This is IOV_MAX on Linux and macOS: the most buffers that one `preadv` takes.
_MOST_BUFFERS = 1024
# macOS refuses a `preadv` of 2 GiB or more, where Linux returns fewer bytes. Python itself limits
# the size of a plain read or write.
_MOST_BYTES = 1 << 30
# `pread` returns new bytes, so a large buffer is filled in steps to bound the extra memory.
_MOST_COPIED_BYTES = 8 << 20

_MAP_FAILED = ctypes.c_void_p(-1).value
# These are Linux's numbers. Python names only the first.
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18
_MADV_POPULATE_WRITE = 23
HUGE_PAGE = 2 << 20

# These are Windows' ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION.
_FILE_IN_USE = (5, 32)
_IN_USE_WAIT_SECONDS = (0.01, 0.05, 0.2, 0.5)


# Reading


def open_regular_file(path: str) -> io.FileIO | None:
    """Opens a file for reading, or returns None if it is a pipe or a device.

    A plain `open` of a pipe would wait for a writer.
    """
    no_waiting = getattr(os, "O_NONBLOCK", 0)
    if not no_waiting and not stat.S_ISREG(os.stat(path).st_mode):
        return None
    # The flags that FileIO gives its opener include O_BINARY, which Windows needs.
    file = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | no_waiting))
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return file
    file.close()
    return None


def read_at(file: io.FileIO, offset: int, buffers: Sequence[memoryview], lock: Lock) -> int:
    """Reads from `offset` into the buffers in turn, and leaves the file's position as it was.

    Args:
        file: A regular file.
        offset: Where in the file to start.
        buffers: One or more buffers, none of them empty.
        lock: Held where the system has to move the position in order to read. All readers of one
            open file, through whichever descriptor, must give the same lock.

    Returns:
        The number of bytes read. It may be less than the buffers hold, and is 0 at the file's end.
    """
    if hasattr(os, "preadv"):  # macOS has it from version 11 on.
        return os.preadv(file.fileno(), _for_one_call(buffers), offset)
    buffer = buffers[0]
    if hasattr(os, "pread"):
        data = os.pread(file.fileno(), min(len(buffer), _MOST_COPIED_BYTES), offset)
        buffer[: len(data)] = data
        return len(data)
    with lock, _restoring_position(file):
        file.seek(offset)
        return file.readinto(buffer) or 0


def _for_one_call(buffers: Sequence[memoryview]) -> Sequence[memoryview]:
    """The start of the buffers that is within every system's limits for `preadv`."""
    first_buffers = buffers[:_MOST_BUFFERS]
    if sum(map(len, first_buffers)) <= _MOST_BYTES:
        return first_buffers
    return [buffers[0][:_MOST_BYTES]]


@contextlib.contextmanager
def _restoring_position(file: io.FileIO) -> Iterator[None]:
    """A duplicated descriptor shares its position with the original, which may be the user's."""
    position = file.tell()
    try:
        yield
    finally:
        file.seek(position)


# Memory


@functools.cache
def _c_library() -> "ctypes.CDLL | None":
    try:
        library = ctypes.CDLL(None, use_errno=True)
    except (TypeError, OSError):  # Windows cannot open the running program as a library.
        return None
    extent = (ctypes.c_void_p, ctypes.c_size_t)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = (*extent, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    library.munmap.argtypes = extent
    library.madvise.argtypes = (*extent, ctypes.c_int)
    return library


def _no_reserve_flag() -> int:
    """MAP_NORESERVE, which Python names only from 3.13 on, or 0 where it is of no use or unknown.

    Without it, Linux refuses a private, writable mapping that is larger than its memory and swap,
    even if the pages are never written. macOS reserves nothing either way.
    """
    if hasattr(mmap, "MAP_NORESERVE"):
        return int(mmap.MAP_NORESERVE)
    if sys.platform != "linux" or not hasattr(os, "uname"):
        return 0
    return 0x40 if "ppc" in os.uname().machine else 0x4000


def map_file(file: io.FileIO, size: int, lock: Lock) -> memoryview:
    """A copy-on-write mapping of the file's first `size` bytes. `lock` is as for `read_at`.

    Python's own mapping keeps a descriptor open for as long as it lives, and a directory may have
    more records than a process may have descriptors. So the C library's is preferred.
    """
    library = _c_library()
    has_flags = all(hasattr(mmap, name) for name in ("MAP_PRIVATE", "PROT_READ", "PROT_WRITE"))
    if library is None or not has_flags:
        # On Windows, making a mapping may rewind the file.
        with lock, _restoring_position(file):
            return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | _no_reserve_flag()
    address = library.mmap(None, size, protection, flags, file.fileno(), 0)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    memory = (ctypes.c_char * size).from_address(address)
    unmap = weakref.finalize(memory, library.munmap, address, size)
    # At exit, other threads and exit handlers may still be using the tensors.
    unmap.atexit = False
    return memoryview(memory).cast("B")


def map_zeros(size: int, is_sparse: bool) -> mmap.mmap:
    """Zeroed pages that no other process shares. No swap is reserved for sparse ones, on Linux."""
    if hasattr(mmap, "MAP_PRIVATE"):
        flags = mmap.MAP_PRIVATE | (_no_reserve_flag() if is_sparse else 0)
        return mmap.mmap(-1, size, flags=flags)
    # Only a forked child could share the pages. Windows has no fork, and would count copy-on-write
    # pages twice against its limit.
    access = mmap.ACCESS_COPY if hasattr(os, "fork") else mmap.ACCESS_WRITE
    return mmap.mmap(-1, size, access=access)


def ask_for_huge_pages(memory: memoryview, start: int, size: int) -> None:
    """Asks Linux to back part of a mapping with huge pages when it is first written."""
    _advise(memory, start, size, HUGE_PAGE, _MADV_HUGEPAGE)


def populate_pages(memory: memoryview, start: int, size: int) -> None:
    """Asks Linux for the pages of part of a mapping now, in place of a fault for each."""
    _advise(memory, start, size, mmap.PAGESIZE, _MADV_POPULATE_WRITE)


def keep_from_children(memory: memoryview) -> None:
    """Asks Linux to give a forked child zeros in place of a mapping's pages."""
    _advise(memory, 0, len(memory), mmap.PAGESIZE, _MADV_WIPEONFORK)


def _advise(memory: memoryview, start: int, size: int, page_size: int, advice: int) -> None:
    """Unlike `mmap.madvise`, a call through ctypes releases the GIL. Failure does no harm."""
    library = _c_library()
    if sys.platform != "linux" or library is None or not size:
        return
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    end = start + size
    aligned_start = start - start % page_size
    aligned_end = min(end + -end % page_size, len(memory))
    library.madvise(address + aligned_start, aligned_end - aligned_start, advice)


# Writing


def create_file(path: str, mode: int) -> io.FileIO:
    """Opens a file that must not exist yet, for writing."""
    return io.FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, mode))


def create_nameless_file(folder: str, mode: int) -> io.FileIO | None:
    """Opens a new file that vanishes unless it is given a name, or returns None if none can be."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # Not every file system has such files.
            return io.FileIO(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "w")
    return None


def give_name(nameless: io.FileIO, path: str) -> None:
    descriptor = nameless.fileno()
    # Python asks the system to follow the link in /proc only if it is given a `src_dir_fd`. The
    # value is ignored, because the path is absolute.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def inherit_permissions(file: io.FileIO, old: os.stat_result) -> None:
    """Gives a new file the group, owner and mode of an old one, as far as that is allowed."""
    if hasattr(os, "fchown"):
        with contextlib.suppress(OSError):  # The user may not be in the group.
            os.fchown(file.fileno(), -1, old.st_gid)
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.fchown(file.fileno(), old.st_uid, -1)
    mode = stat.S_IMODE(old.st_mode)
    with contextlib.suppress(OSError):  # FAT, CIFS and many FUSE mounts have no modes.
        if hasattr(os, "fchmod"):
            os.fchmod(file.fileno(), mode)
        else:
            os.chmod(file.name, mode)


def start_write_back(descriptor: int, offset: int, size: int) -> None:
    """Has the disk start on bytes that were just written, so that the last sync has less to do."""
    if hasattr(os, "posix_fadvise"):
        # Pages that are not yet on the disk are not dropped by this advice, only sent on their way.
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def _fcntl() -> ModuleType | None:
    try:
        import fcntl
    except ImportError:
        return None
    return fcntl


def sync_to_drive(descriptor: int) -> None:
    """Sends a file to its drive. It is sure to outlast a power cut after the next `sync` there.

    On macOS this is far quicker than `sync`, which empties the drive's whole cache.
    """
    os.fsync(descriptor)


def sync(descriptor: int) -> None:
    """Returns once the file would outlast a power cut."""
    fcntl = _fcntl()
    # On macOS, fsync leaves the data in the drive's cache.
    if fcntl is not None and hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # These mean that data was lost, which a second attempt might not report again. Any
            # other error is a file system's refusal, as from SMB.
            if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                raise
    os.fsync(descriptor)


def replace_file(new: str, path: str) -> None:
    """Renames `new` to `path` in one step, whether or not `path` exists.

    Windows refuses while either file is open. A virus scanner or another reader usually closes it
    within moments, so that is waited for.
    """
    waits = list(_IN_USE_WAIT_SECONDS)
    while True:
        try:
            return os.replace(new, path)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _FILE_IN_USE:
                raise
            if not waits:
                raise AccessError(
                    "Windows cannot replace a file that is open, mapped or read-only. Close it and "
                    "delete any model that was loaded from it with mmap=True, or save elsewhere."
                ) from error
        time.sleep(waits.pop(0))


# Folders


@contextlib.contextmanager
def _opened_folder(path: str) -> Iterator[int | None]:
    """The folder's descriptor, or None on Windows, where `os.open` cannot open a folder."""
    if not hasattr(os, "O_DIRECTORY"):
        yield None
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(path: str) -> None:
    """Makes the folder's entries outlast a power cut, where the file system can."""
    with contextlib.suppress(OSError), _opened_folder(path) as descriptor:
        if descriptor is not None:
            sync(descriptor)


@contextlib.contextmanager
def locked_folder(path: str) -> Iterator[bool]:
    """Waits for the folder's lock and holds it, where there are locks.

    Yields whether the folder still exists, since the lock's last holder may have removed it.
    """
    fcntl = _fcntl()
    with _opened_folder(path) as descriptor:
        if descriptor is None:
            yield True
            return
        if fcntl is not None and hasattr(fcntl, "flock"):
            with contextlib.suppress(OSError):  # Not every file system has locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        # Not every file system sets the link count of a removed folder to zero.
        yield os.fstat(descriptor).st_nlink > 0 and os.path.exists(path)


# Paths


def join_path(root: str, relative: str) -> str:
    """The system's path for one that an index gives, with `/` between its parts."""
    return os.path.join(root, *relative.split("/"))


def has_links(path: str) -> bool:
    """Whether any part of an absolute path is a link. Windows ignores the case of its letters."""
    real = os.path.normcase(os.path.realpath(path))
    return real != os.path.normcase(os.path.normpath(path))


def path_from_url(rest: str) -> str:
    """The system's path for the unescaped text that follows `file://`."""
    if not _has_drive("C:"):
        return rest
    if _has_drive(rest.removeprefix("/")):  # file:///C:/models/a.cask
        return rest.removeprefix("/")
    if not rest.startswith("/"):  # file://server/share/a.cask
        return f"//{rest}"
    return rest


def _has_drive(path: str) -> bool:
    drive, _ = os.path.splitdrive(path)
    return bool(drive)


# Processes and threads


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_seconds() -> float:
    """This thread's processor time. Some builds of Python for macOS have only the elapsed time."""
    if hasattr(time, "thread_time"):
        return time.thread_time()
    return time.perf_counter()


def exit_with_failure_later() -> None:
    """Makes the exit status 1, once Python has shut down in order. Windows keeps its status.

    An exit handler of Python's cannot change the status. Ending the process from one would lose
    what other handlers and open files have yet to write.
    """
    library = _c_library()
    if library is not None and hasattr(library, "__cxa_atexit"):
        library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None)


def process_namespace() -> str:
    """What tells apart the containers on a Linux host, each of which has its own process ids."""
    link = "/proc/self/ns/pid"
    return os.readlink(link) if os.path.exists(link) else ""


def is_known_to_have_ended(pid: int) -> bool:
    """Whether no process has this id. It is always False on Windows, which is not asked.

    Raises:
        PermissionError: The process is another user's.
    """
    import signal

    # On Windows, 0 is CTRL_C_EVENT, so `os.kill` would interrupt processes or end one.
    if hasattr(signal, "CTRL_C_EVENT") or not hasattr(os, "kill"):
        return False
    try:
        os.kill(pid, 0)  # Signal 0 is not sent; the call only checks that it could be.
    except ProcessLookupError:
        return True
    return False
