"""Memory to read records into. Page faults bound the speed of a read, so the pages matter."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Iterator

from torchcask.errors import AccessError
from torchcask.records import platform
from torchcask.records.interface import ALIGNMENT
from torchcask.records.platform import HUGE_PAGE
from torchcask.records.ranges import in_batches

# An arena is one allocation that several records share, and it lives while any of them does. Its
# size is bounded so that a counter or a mask that outlives the weights does not keep them all.
ARENA_BYTES = 64 << 20
# So many page faults take a tenth of a millisecond.
_SAMPLED_PAGES = 64
# The time to fill fewer bytes says little about their pages.
_SHORTEST_TIMED = 2 * HUGE_PAGE


def allocate(size: int, is_sparse: bool = False) -> memoryview:
    """Zeroed, page-aligned memory that is private to this process. Untouched pages cost nothing.

    `is_sparse` says that most pages will stay untouched, so `size` may exceed the machine's memory.
    """
    try:
        pages = platform.map_zeros(max(size, 1), is_sparse)
    except (OSError, OverflowError) as error:
        raise AccessError(
            f"there is no memory for {size:,} more bytes. Try mmap=True or device='meta'."
        ) from error
    return memoryview(pages)[:size]


def allocate_arena(size: int) -> memoryview:
    """Memory of at least `size` bytes, for several records to share."""
    if size > HUGE_PAGE:
        # Linux aligns a mapping to a huge page only if it is a whole number of them long.
        size += -size % HUGE_PAGE
    return allocate(size)


def allocate_many(sizes: Iterable[int]) -> Iterator[memoryview]:
    """Aligned memory of each size, in arenas of huge pages."""
    for group in in_batches(sizes, lambda size: size, ARENA_BYTES):
        arena = allocate_arena(sum(size + -size % ALIGNMENT for size in group))
        platform.ask_for_huge_pages(arena, 0, len(arena))
        for size in group:
            yield arena[:size]
            arena = arena[size + -size % ALIGNMENT :]


def _fault_cost() -> float:
    """The seconds for a byte that small pages cost before anything is read into them."""
    pages = allocate(_SAMPLED_PAGES * mmap.PAGESIZE)
    began = platform.thread_seconds()
    pages[:: mmap.PAGESIZE] = bytes(_SAMPLED_PAGES)
    return (platform.thread_seconds() - began) / len(pages)


class PageChooser:
    """Asks for huge pages for as long as they fill faster than small ones.

    Huge pages usually take a third of the time. On a virtual machine whose host has reclaimed free
    huge pages, they take twice as long. Only timing them tells which case holds, and it can change
    during a load.
    """

    def __init__(self) -> None:
        # A cost is the processor time that it lately took to fill one byte, in seconds.
        self._huge_cost = math.inf
        self._small_cost = 0.0
        # This counts the blocks that were filled while huge pages were not known to be faster.
        self._doubtful_blocks = 0
        # Huge pages are tried again when that count reaches this one.
        self._next_trial = 0

    @contextlib.contextmanager
    def filling(self, arena: memoryview, start: int, size: int, is_alone: bool) -> Iterator[None]:
        """Chooses the pages for part of an arena, and times the block that fills them.

        `is_alone` says that the thread that asked for the load is only waiting for it.
        """
        huge_is_faster = self._huge_cost < self._small_cost
        is_due = self._doubtful_blocks >= self._next_trial and size >= _SHORTEST_TIMED
        is_trial = is_due and not huge_is_faster
        if not huge_is_faster:
            self._doubtful_blocks += 1
        if is_trial:
            # A trial that fails costs the time of three blocks, so trials get ever rarer.
            self._next_trial = 3 * self._next_trial + 16
        if is_trial and not self._small_cost:
            # If huge pages beat even this, no block has to be spent on timing small ones.
            self._small_cost = _fault_cost()

        began = platform.thread_seconds()
        if huge_is_faster or is_trial:
            platform.ask_for_huge_pages(arena, start, size)
        elif is_alone:
            # This is quicker than a fault for each page, but holds up malloc in other threads.
            platform.populate_pages(arena, start, size)
        yield

        if size < _SHORTEST_TIMED:
            return
        cost = (platform.thread_seconds() - began) / size
        if is_trial:
            self._huge_cost = cost
        elif huge_is_faster:
            self._huge_cost = (self._huge_cost + cost) / 2
        else:
            self._small_cost = cost
