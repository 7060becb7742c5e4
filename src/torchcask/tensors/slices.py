"""Reads tensors, or parts of them, touching only the chunks that they lie in."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from torchcask.archive.reading import Archive
from torchcask.errors import UsageError
from torchcask.records.bulk import batches
from torchcask.records.crew import run_all
from torchcask.records.interface import BLOCK, CHUNK, Piece
from torchcask.records.memory import allocate
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import View, span, storage_record
from torchcask.tensors.decoding import view_of
from torchcask.tensors.loading import Placement, loading_tensors


class Selection(NamedTuple):
    row: int  # of the manifest's tensors
    index: Any = ...


class _Pending(NamedTuple):
    pieces: list[Piece]
    finish: Callable[[], torch.Tensor]  # once the pieces are filled


def read_tensors(archive: Archive, selections: Iterable[Selection]) -> Iterator[torch.Tensor]:
    """Each selected part, on the CPU. Small ones are read together."""
    reader = archive.reader
    group: list[_Pending] = []
    size = 0

    def read_group() -> list[torch.Tensor]:
        pieces = [piece for each in group for piece in each.pieces]
        tasks = [functools.partial(reader.fill, batch) for batch in batches(reader, pieces)]
        run_all(tasks, reader.concurrency)
        return [each.finish() for each in group]

    for selection in selections:
        group.append(_plan(archive, *selection))
        size += sum(len(piece.buffer) for piece in group[-1].pieces)
        if size >= BLOCK:
            yield from read_group()
            group.clear()
            size = 0
    yield from read_group()


def _read_composite(archive: Archive, row: int, index: Any) -> torch.Tensor:
    with loading_tensors(archive, [row], Placement("cpu")) as built:
        pass
    return built[row].detach() if index is ... else built[row].detach()[index]


def _plan(archive: Archive, row: int, index: Any) -> _Pending:
    form = archive.manifest.tensors[row].form
    if not isinstance(form, View) or archive.manifest.storages[form.storage].device == "meta":
        return _Pending([], functools.partial(_read_composite, archive, row, index))
    view = _select(form, index)
    item = ITEM_SIZES[view.dtype]
    begin = view.offset * item
    size = span(view.shape, view.stride) * item
    if not size:
        nothing = torch.UntypedStorage(0, device="cpu")
        return _Pending([], functools.partial(view_of, nothing, replace(view, offset=0)))
    record = archive.reader.record(storage_record(view.storage))
    base = begin - begin % CHUNK
    end = min(-(-(begin + size) // CHUNK) * CHUNK, record.size)
    runs = _chunk_runs(view) if archive.reader.is_seekable(record) else [(base, end)]
    # Pages that nothing is read into cost nothing.
    memory = allocate(end - base, is_sparse=len(runs) > 1)

    def finish() -> torch.Tensor:
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        found = view_of(storage, replace(view, offset=(begin - base) // item))
        # A copy lets go of the rest of the chunks, but would multiply an expanded tensor.
        return found.clone() if math.prod(view.shape) * item < len(memory) else found

    pieces = [Piece(record, low, memory[low - base : high - base]) for low, high in runs]
    return _Pending(pieces, finish)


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
