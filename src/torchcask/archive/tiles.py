"""Where a tile's bytes lie among those of the whole tensor. Both are in C order."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchcask.schema.shards import Tile


class _Axis(NamedTuple):
    size: int
    stride: int  # in the whole, in bytes


class TileLayout:
    """The tile as a strided view of the whole's bytes. A later byte of it is later there too.

    Attributes:
        first: The offset in the whole of its first byte.
        end: The offset after its last.
        size: Its bytes.
    """

    def __init__(self, tile: Tile, shape: Sequence[int], item_size: int) -> None:
        self.first = 0
        self.size = math.prod(tile.shape) * item_size
        axes = [_Axis(item_size, 1)]
        stride = item_size
        for dim in reversed(range(len(shape))):
            self.first += tile.offset[dim] * stride
            inner = axes[-1]
            if inner.size * inner.stride == stride:
                axes[-1] = _Axis(inner.size * tile.shape[dim], inner.stride)
            elif tile.shape[dim] > 1:
                axes.append(_Axis(tile.shape[dim], stride))
            stride *= shape[dim]
        self._axes = axes[::-1]
        self.end = self.first + 1 + sum((axis.size - 1) * axis.stride for axis in axes)

    @property
    def is_run(self) -> bool:
        """Whether it has no gaps in the whole, as a range of rows has none."""
        return len(self._axes) == 1

    def count_before(self, offset: int) -> int:
        """How many of its bytes lie before an offset in the whole."""
        rest = max(offset - self.first, 0)
        count = 0
        step = self.size  # the tile's bytes in one step along the axis
        for size, stride in self._axes:
            step //= size
            index, rest = divmod(rest, stride)
            if index >= size:
                return count + size * step
            count += index * step
        return count

    def scatter(self, data: memoryview, start: int, window: memoryview, window_start: int) -> None:
        """Copies its bytes from `start` on into a window on the whole, which must hold them."""
        import numpy as np

        done = 0
        for offset, axes in _boxes(self._axes, range(start, start + len(data)), self.first):
            shape = [axis.size for axis in axes]
            strides = [axis.stride for axis in axes]
            target = np.ndarray(shape, np.uint8, window, offset - window_start, strides)
            target[...] = np.ndarray(shape, np.uint8, data, done)
            done += target.size


def _boxes(axes: list[_Axis], wanted: range, first: int) -> Iterator[tuple[int, list[_Axis]]]:
    """A range of a view's bytes as smaller views, in order, each with its offset in the whole."""
    outer, *inner = axes
    step = math.prod(axis.size for axis in inner)
    start = wanted.start
    while start < wanted.stop:
        index, within = divmod(start, step)
        offset = first + index * outer.stride
        whole_steps = 0 if within else (wanted.stop - start) // step
        if whole_steps:
            yield offset, [_Axis(whole_steps, outer.stride), *inner]
            start += whole_steps * step
        else:
            end = min(within + wanted.stop - start, step)
            yield from _boxes(inner, range(within, end), offset)
            start += end - within
