"""Compares lines in n log n time. `difflib` takes quadratic time or worse on a changed graph."""

import bisect
import difflib
from collections import Counter
from collections.abc import Iterator, Sequence


def changed_lines(old: Sequence[str], new: Sequence[str], context: int) -> Iterator[str]:
    """As a unified diff. Without context, it has no headers either."""
    for group in _Matcher(old, new).get_grouped_opcodes(context):
        _, old_start, _, new_start, _ = group[0]
        _, _, old_end, _, new_end = group[-1]
        if context:
            removed = f"{old_start + 1},{old_end - old_start}"
            added = f"{new_start + 1},{new_end - new_start}"
            yield f"@@ -{removed} +{added} @@"
        for tag, old_start, old_end, new_start, new_end in group:
            if tag == "equal":
                yield from (f" {line}" for line in old[old_start:old_end])
            else:
                yield from (f"-{line}" for line in old[old_start:old_end])
                yield from (f"+{line}" for line in new[new_start:new_end])


class _Matcher(difflib.SequenceMatcher[str]):
    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__()
        self._old = old
        self._new = new

    def get_matching_blocks(self) -> list[difflib.Match]:
        blocks: list[difflib.Match] = []
        for old, new in _matches(self._old, self._new):
            last = blocks[-1] if blocks else None
            if last and (old, new) == (last.a + last.size, last.b + last.size):
                blocks[-1] = last._replace(size=last.size + 1)
            else:
                blocks.append(difflib.Match(old, new, 1))
        return [*blocks, difflib.Match(len(self._old), len(self._new), 0)]


def _matches(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The anchors, and the equal lines that follow and precede each."""
    old_at = 0
    new_at = 0
    for old_anchor, new_anchor in (*_anchors(old, new), (len(old), len(new))):
        while old_at < old_anchor and new_at < new_anchor and old[old_at] == new[new_at]:
            yield old_at, new_at
            old_at += 1
            new_at += 1
        room = min(old_anchor - old_at, new_anchor - new_at)
        before = 0
        while before < room and old[old_anchor - before - 1] == new[new_anchor - before - 1]:
            before += 1
        yield from ((old_anchor - back, new_anchor - back) for back in range(before, 0, -1))
        if old_anchor < len(old):
            yield old_anchor, new_anchor
        old_at = old_anchor + 1
        new_at = new_anchor + 1


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """Of the lines that each side has once, the most that are in the same order on both."""
    in_old = Counter(old)
    in_new = Counter(new)
    positions = {line: at for at, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    pairs = [(at, positions[line]) for at, line in enumerate(old) if line in positions]
    # Patience sorting: the longest increasing run of positions in `new`.
    tops: list[int] = []  # the pair on top of each pile
    previous: list[int | None] = []
    for index, (_, position) in enumerate(pairs):
        pile = bisect.bisect_left(tops, position, key=lambda top: pairs[top][1])
        previous.append(tops[pile - 1] if pile else None)
        tops[pile : pile + 1] = [index]
    found = []
    link = tops[-1] if tops else None
    while link is not None:
        found.append(pairs[link])
        link = previous[link]
    return found[::-1]
