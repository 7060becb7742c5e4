"""Reads one tensor, or part of one, touching only the chunks that it lies in."""

import functools
import math
from typing import Any

import torch
from msgspec.structs import replace

from torchcask.archive.reading import Archive
from torchcask.errors import UsageError
from torchcask.records.bulk import batches
from torchcask.records.crew import run_all
from torchcask.records.interface import CHUNK, Piece
from torchcask.records.memory import allocate
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import View, span, storage_record
from torchcask.tensors.decoding import view_of
from torchcask.tensors.loading import Placement, loading_tensors


def read_tensor(archive: Archive, row: int, index: Any) -> torch.Tensor:
    """The tensor's part that `index` selects, on the CPU."""
    view = archive.manifest.tensors[row].form
    if not isinstance(view, View) or archive.manifest.storages[view.storage].device == "meta":
        with loading_tensors(archive, [row], Placement("cpu")) as built:
            pass
        return built[row].detach() if index is ... else built[row].detach()[index]
    view = _select(view, index)
    item = ITEM_SIZES[view.dtype]
    begin, size = view.offset * item, span(view.shape, view.stride) * item
    if not size:
        return view_of(torch.UntypedStorage(0, device="cpu"), replace(view, offset=0))
    reader = archive.reader
    record = reader.record(storage_record(view.storage))
    base = begin - begin % CHUNK
    # Pages that nothing is read into cost nothing.
    memory = allocate(min(-(-(begin + size) // CHUNK) * CHUNK, record.size) - base)
    runs = _chunk_runs(view) if reader.is_seekable(record) else [(base, base + len(memory))]
    pieces = [Piece(record, low, memory[low - base : high - base]) for low, high in runs]
    run_all(
        [functools.partial(reader.fill, b) for b in batches(reader, pieces)], reader.concurrency
    )
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    found = view_of(storage, replace(view, offset=(begin - base) // item))
    # A copy lets go of the rest of the chunks, but would multiply an expanded tensor.
    return found.clone() if math.prod(view.shape) * item < len(memory) else found


def _select(view: View, index: Any) -> View:
    """Applies integers, slices, None and `...` as torch would."""
    items = list(index) if isinstance(index, tuple) else [index]
    used = sum(item is not None and item is not ... for item in items)
    dots = [at for at, item in enumerate(items) if item is ...] or [len(items)]
    if used > len(view.shape) or len(dots) > 1:
        raise UsageError(f"{index!r} is too many indices for the shape {view.shape}. Give fewer.")
    items[dots[0] : dots[0] + 1] = [slice(None)] * (len(view.shape) - used)
    dims, offset = iter(zip(view.shape, view.stride, strict=True)), view.offset
    shape, stride = [], []
    for item in items:
        size, step = (1, 1) if item is None else next(dims)
        try:
            chosen = range(size)[slice(None) if item is None else item]
            if isinstance(item, bool) or (isinstance(chosen, range) and chosen.step < 0):
                raise TypeError
        except (TypeError, ValueError, IndexError):
            raise UsageError(
                f"{item!r} does not index a dimension of size {size}. Use an integer within it, "
                "or a slice with a positive step."
            ) from None
        if isinstance(chosen, range):
            shape.append(len(chosen))
            stride.append(step * chosen.step)
        offset += step * (chosen.start if isinstance(chosen, range) else chosen)
    return replace(view, shape=tuple(shape), stride=tuple(stride), offset=offset)


def _chunk_runs(view: View) -> list[tuple[int, int]]:
    """The ranges of bytes, in whole chunks, that hold the view's elements."""
    item = ITEM_SIZES[view.dtype]
    starts, reach = {view.offset * item}, item
    for step, size in sorted(zip(view.stride, view.shape, strict=True)):
        if len(starts) == 1 and step * item - reach < CHUNK:  # no whole chunk is stepped over
            reach += (size - 1) * step * item
        else:
            starts = {start + at * step * item for start in starts for at in range(size)}
    runs: list[tuple[int, int]] = []
    for start in sorted(starts):
        low, high = start - start % CHUNK, -(-(start + reach) // CHUNK) * CHUNK
        if runs and low <= runs[-1][1]:
            low = runs.pop()[0]
        runs.append((low, high))
    return runs
