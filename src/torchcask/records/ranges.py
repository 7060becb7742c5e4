"""Ranges of bytes."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def joined(ranges: Iterable[range], gap: int = 0) -> list[range]:
    """The ranges in order. Those that overlap, or are at most `gap` bytes apart, become one."""
    found: list[range] = []
    for each in sorted(ranges, key=lambda each: each.start):
        if found and each.start - found[-1].stop <= gap:
            last = found.pop()
            found.append(range(last.start, max(last.stop, each.stop)))
        else:
            found.append(each)
    return found


def in_batches(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """The items in order, in groups of at most `most` bytes. A larger item is a group alone."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > most:
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += size
    if batch:
        yield batch
