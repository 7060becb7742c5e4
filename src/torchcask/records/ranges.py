"""Ranges of bytes."""

from collections.abc import Iterable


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
