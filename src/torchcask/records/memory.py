"""Memory to read records into. Reading is bound by page faults, so the pages matter."""

import contextlib
import ctypes
import math
import mmap
import sys
import time
from collections.abc import Iterator

from torchcask.errors import AccessError

_HUGE_PAGE = 2 << 20
_USE_HUGE_PAGES, _POPULATE = 14, 23  # Linux's MADV_HUGEPAGE and MADV_POPULATE_WRITE
_LIBC = ctypes.CDLL(None)


def allocate(size: int) -> memoryview:
    """Zeroed, page-aligned memory of this process's own. Untouched pages cost nothing."""
    try:
        return memoryview(mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY))[:size]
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
