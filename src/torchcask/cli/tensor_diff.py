"""How the elements of two stored tensors differ. It holds a few blocks, whatever their sizes."""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from torchcask.archive.storages import Span
from torchcask.archive.store import Store
from torchcask.cli.elements import numbers
from torchcask.records.interface import BLOCK, CHUNK, Progress
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import View, span

_TILE = 1 << 18  # elements that are compared at once
_SCATTERED_TILE = 1 << 10
# A view that overlaps itself can have any number of elements. Past this many for each stored one,
# only the bytes under it are compared.
_MOST_OVERLAP = 64


class Pair(NamedTuple):
    """Two views of one shape, in the old file and in the new."""

    old: View
    new: View


def compare_views(
    old: Store, new: Store, pairs: Sequence[Pair], progress: Progress
) -> Iterator[tuple[Pair, str]]:
    """The pairs that differ, and how. They are gone through in the order of their bytes."""
    ordered = sorted(
        (pair for pair in set(pairs) if math.prod(pair.old.shape)),
        key=lambda pair: (pair.old.storage, pair.old.offset),
    )
    sides = _Side(old), _Side(new)
    try:
        for pair in ordered:
            line = _compare(sides, pair)
            if line:
                yield pair, line
            progress(math.prod(pair.old.shape) * ITEM_SIZES[pair.old.dtype])
    finally:
        for side in sides:
            side.close()


class _Window(NamedTuple):
    storage: int = -1
    start: int = 0
    data: bytes | bytearray = b""

    def rest(self, storage: int, start: int) -> memoryview:
        """What it holds of a storage from `start` on."""
        is_inside = storage == self.storage and start >= self.start
        return memoryview(self.data)[start - self.start :] if is_inside else memoryview(b"")


class _Side:
    """Gives the elements of one file's views, as opaque bytes.

    Tiles that follow a storage's order are read through a window. For those that jump about in it,
    as in a column or a transposed tensor, the storage goes to a temporary file.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._window = _Window()
        self._read = Counter[int]()  # bytes so far, by storage
        self._spool: Any = None
        self._spooled: dict[int, int] = {}  # each storage's offset in the spool

    def elements(self, view: View) -> Any:
        item = ITEM_SIZES[view.dtype]
        start = view.offset * item
        end = start + span(view.shape, view.stride) * item
        size = self._store.manifest.storages[view.storage].size
        is_sparse = size > BLOCK and end - start > 2 * math.prod(view.shape) * item
        is_read_over = self._read[view.storage] > 2 * size
        data = self._window.rest(view.storage, start)
        if len(data) < end - start:
            is_mapped = is_sparse or is_read_over or view.storage in self._spooled
            data = (self._mapped if is_mapped else self._slide)(view.storage, start, end)
        strides = [step * item for step in view.stride]
        found = np.ndarray(view.shape, f"V{item}", data, 0, strides)
        return np.ascontiguousarray(found).reshape(-1)

    def _slide(self, storage: int, start: int, end: int) -> Any:
        size = self._store.manifest.storages[storage].size
        base = start - start % CHUNK
        # What the last window has is kept: a compressed record cannot be read backwards.
        kept = self._window.rest(storage, base)
        data = bytearray(min(max(base + BLOCK, end + -end % CHUNK), size) - base)
        data[: len(kept)] = kept
        with self._store.reporting():
            rest = Span(storage, base + len(kept), memoryview(data)[len(kept) :])
            self._store.storages.fill_next(rest)
        self._read[storage] += len(data) - len(kept)
        self._window = _Window(storage, base, data)
        return self._window.rest(storage, start)

    def _mapped(self, storage: int, start: int, end: int) -> Any:
        """Each mapping is let go with its tile, and so are the pages that were touched."""
        with self._store.reporting():
            self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
            if storage not in self._spooled:
                self._spooled[storage] = self._spool.seek(0, os.SEEK_END)
                self._spool.writelines(self._store.storages.stream(storage))
                self._spool.flush()
            return np.memmap(self._spool, "u1", "r", self._spooled[storage] + start, end - start)

    def close(self) -> None:
        if self._spool:
            self._spool.close()


def _compare(sides: tuple[_Side, _Side], pair: Pair) -> str | None:
    total = math.prod(pair.old.shape)
    # A dimension that both expand only repeats what the others hold.
    steps = zip(pair.old.shape, pair.old.stride, pair.new.stride, strict=True)
    shape = tuple(size if one or other else 1 for size, one, other in steps)
    pair = Pair(replace(pair.old, shape=shape), replace(pair.new, shape=shape))
    spans = [span(shape, view.stride) for view in pair]
    if math.prod(shape) <= _MOST_OVERLAP * max(spans):
        return _tally(sides, pair).describe(total, total // math.prod(shape))
    if pair.old.stride != pair.new.stride:
        return "its elements overlap in another way"
    under = Pair(*(replace(view, shape=(spans[0],), stride=(1,)) for view in pair))
    return "the bytes under its overlapping elements differ" if _tally(sides, under).count else None


def _tiles(pair: Pair) -> Iterator[Pair]:
    """Halves the dimension that reaches furthest in either storage, until a tile is small."""
    shape = pair.old.shape
    count = math.prod(shape)
    reach = max(span(shape, view.stride) * ITEM_SIZES[view.dtype] for view in pair)
    # A mapped tile can cost some pages for each element, up to its reach.
    if count <= _SCATTERED_TILE or (count <= _TILE and reach <= 2 * BLOCK):
        yield pair
        return
    dim = max(
        range(len(shape)),
        key=lambda d: (shape[d] - 1) * max(pair.old.stride[d], pair.new.stride[d]),
    )
    half = shape[dim] // 2
    for first, length in ((0, half), (half, shape[dim] - half)):
        part = (*shape[:dim], length, *shape[dim + 1 :])
        halves = (replace(v, shape=part, offset=v.offset + first * v.stride[dim]) for v in pair)
        yield from _tiles(Pair(*halves))


class _Tally:
    def __init__(self) -> None:
        self.count = 0
        self.largest = 0.0
        self.moved = 0.0  # the square of the norm of the change
        self.size = 0.0  # the square of the norm of the old tensor

    def add(self, pair: Pair, one: Any, other: Any) -> None:
        alike = len({(view.dtype, view.conjugate, view.negative) for view in pair}) == 1
        before = numbers(one, pair.old)
        self.size += 0.0 if before is None else float(np.vdot(before, before).real)
        if alike and one.tobytes() == other.tobytes():
            return
        after = numbers(other, pair.new)
        if before is None or after is None:
            self.count += int((one != other).sum()) if alike else len(one)
            self.largest = math.nan
            return
        differs = (
            one != other if alike else (before != after) & ~(np.isnan(before) & np.isnan(after))
        )
        change = np.abs(after[differs] - before[differs])
        if alike and pair.old.dtype in ("int64", "uint64"):  # Two of these can be one double.
            ends = np.sort([each[differs].view(pair.old.dtype) for each in (one, other)], axis=0)
            change = (ends[1] - ends[0]).view("u8").astype(float)
        self.count += len(change)
        self.moved += float(change @ change)
        self.largest = float(np.maximum(self.largest, change.max(initial=0.0)))

    def describe(self, total: int, repeats: int) -> str | None:
        if not self.count:
            return None
        text = f"{self.count * repeats:,} of {total:,} elements differ"
        if math.isnan(self.largest):
            return text
        text += f", by at most {self.largest:.3g}"
        if self.size > 0 and math.isfinite(self.moved + self.size):
            text += f", {math.sqrt(self.moved / self.size):.3g} of its norm in all"
        return text


def _tally(sides: tuple[_Side, _Side], pair: Pair) -> _Tally:
    tally = _Tally()
    with np.errstate(all="ignore"):
        for tile in _tiles(pair):
            tally.add(tile, sides[0].elements(tile.old), sides[1].elements(tile.new))
    return tally
