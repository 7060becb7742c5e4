"""Memory to read records into. Reading is bound by page faults, so the pages matter."""

import contextlib
import mmap
import time
from collections.abc import Iterator
from typing import cast

from torchcask.errors import AccessError

_HUGE_PAGE = 2 << 20
# Of so many blocks, one tries the kind of page that was slower.
_RETRY = 12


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

    They usually do, by half. On a virtual machine whose host has taken free huge pages back, they
    take twice as long. Nothing but trying tells which.
    """

    def __init__(self) -> None:
        self._cost = {True: 0.0, False: 0.0}  # the thread's seconds for a byte, lately
        self._count = 0

    @contextlib.contextmanager
    def filling(self, arena: memoryview, start: int, size: int) -> Iterator[None]:
        self._count += 1
        huge = (self._cost[True] <= self._cost[False]) == bool(self._count % _RETRY)
        if huge:
            low, end = start - start % _HUGE_PAGE, start + size + -(start + size) % _HUGE_PAGE
            with contextlib.suppress(AttributeError, OSError):  # this system has none
                cast(mmap.mmap, arena.obj).madvise(mmap.MADV_HUGEPAGE, low, end - low)
        began = time.thread_time()
        yield
        if size >= 2 * _HUGE_PAGE:
            self._cost[huge] = (time.thread_time() - began) / size
