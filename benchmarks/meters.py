"""Clocks, memory gauges and the page cache. The gauges need Linux."""

import contextlib
import mmap
import os
import time
from pathlib import Path


def resident(field="VmRSS"):
    line = next(
        x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(field)
    )
    return int(line.split()[1]) * 1024


@contextlib.contextmanager
def measured():
    """A dict that gets the block's seconds, and the most memory that it added."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    found, before, start = {}, resident(), time.perf_counter()
    yield found
    found.update(seconds=time.perf_counter() - start, peak=resident("VmHWM") - before)


def sync(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def evict(path):
    """Drops a file from the page cache. A virtual machine's host may still cache it."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path):
    with open(path, "rb", buffering=0) as file:
        block = bytearray(8 << 20)
        while file.readinto(block):
            pass


def back(size):
    """Touches and frees that much memory.

    A virtual machine's host takes back what has been free for seconds, and handing it out again
    takes longer than reading into it. After this, new memory costs what it does on a real machine.
    """
    with mmap.mmap(-1, size, access=mmap.ACCESS_COPY) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for at in range(0, size, mmap.PAGESIZE):
            memory[at] = 1
