"""Memory to read records into. Reading is bound by page faults, so the pages matter."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import time
import weakref
from collections.abc import Iterator

from torchcask.errors import AccessError

_HUGE_PAGE = 2 << 20
_USE_HUGE_PAGES, _POPULATE = 14, 23  # Linux's MADV_HUGEPAGE and MADV_POPULATE_WRITE
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MAP_FAILED = ctypes.c_void_p(-1).value
# MAP_NORESERVE, which Python names only from 3.13 on. Without it, Linux refuses a private, writable
# mapping that is larger than its memory and swap, though the pages may never be written.
_NO_RESERVE = 0x4000 if sys.platform == "linux" and "ppc" not in os.uname().machine else 0x40


def map_file(descriptor: int, size: int) -> memoryview:
    """A copy-on-write mapping. Python's own keeps a descriptor open for as long as it lives."""
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = _LIBC.mmap(None, size, protection, mmap.MAP_PRIVATE | _NO_RESERVE, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address)
    # Not at exit: other threads and exit handlers may still be using the tensors.
    weakref.finalize(memory, _LIBC.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")


def allocate(size: int, is_sparse: bool = False) -> memoryview:
    """Zeroed, page-aligned memory of this process's own. Untouched pages cost nothing.

    `is_sparse` says that most will stay untouched, so that it may be larger than the machine's.
    """
    flags = mmap.MAP_PRIVATE | (_NO_RESERVE if is_sparse else 0)
    try:
        return memoryview(mmap.mmap(-1, max(size, 1), flags))[:size]
    except (OSError, OverflowError) as error:
        raise AccessError(
            f"there is no memory for {size:,} more bytes. Try mmap=True or device='meta'."
        ) from error


def allocate_arena(size: int) -> memoryview:
    """Linux starts a mapping on a huge page only if it is a whole number of them long."""
    return allocate(size + -size % _HUGE_PAGE if size > _HUGE_PAGE else size)


class PageChooser:
    """Asks for huge pages while they fill faster than small ones.

    They usually take a third of the time. On a virtual machine whose host has taken free huge pages
    back, they take twice as long. Nothing but trying tells which, and it changes during a load.
    """

    def __init__(self) -> None:
        # The thread's seconds for a byte in each kind of page, lately.
        self._huge, self._small = math.inf, 0.0
        self._doubts = self._next_trial = 0  # counted in the blocks that found huge pages slower

    @contextlib.contextmanager
    def filling(self, arena: memoryview, start: int, size: int, is_alone: bool) -> Iterator[None]:
        """`is_alone` says that no other thread is running Python."""
        is_trusted = self._huge < self._small
        is_trial = not is_trusted and self._doubts >= self._next_trial
        self._doubts += not is_trusted
        if is_trial:  # one that fails costs three blocks' time, so they get ever rarer
            self._next_trial = 3 * self._next_trial + 16
        began = time.thread_time()
        if is_trusted or is_trial:
            _advise(arena, start, size, _HUGE_PAGE, _USE_HUGE_PAGES)
        elif is_alone:  # one call is quicker than a fault for each page, but holds up any malloc
            _advise(arena, start, size, mmap.PAGESIZE, _POPULATE)
        yield
        if size >= 2 * _HUGE_PAGE:
            cost = (time.thread_time() - began) / size
            if is_trusted or is_trial:
                self._huge = cost if is_trial else (self._huge + cost) / 2
            else:
                self._small = cost


def _advise(arena: memoryview, start: int, size: int, page: int, advice: int) -> None:
    """Through ctypes, which lets go of the interpreter's lock. Advice that fails does no harm."""
    if sys.platform == "linux" and size:
        base = ctypes.addressof(ctypes.c_char.from_buffer(arena))
        low, high = start - start % page, min(start + size + -(start + size) % page, len(arena))
        _LIBC.madvise(ctypes.c_void_p(base + low), ctypes.c_size_t(high - low), advice)
