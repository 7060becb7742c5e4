"""Reads tensors, or parts of them, touching only the chunks that they lie in."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from torchcask.archive.storages import Span, Storages
from torchcask.archive.store import Store
from torchcask.errors import UsageError
from torchcask.records.interface import BLOCK, CHUNK, whole_chunks
from torchcask.records.memory import allocate
from torchcask.records.ranges import in_batches, joined
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import View, span
from torchcask.tensors.decoding import view_of
from torchcask.tensors.loading import Placement, load_tensors, storage_of


class Selection(NamedTuple):
    row: int  # of the manifest's tensors
    index: Any = ...


class _Pending(NamedTuple):
    spans: list[Span]
    finish: Callable[[], torch.Tensor]  # to be called once the spans are filled


def read_tensors(store: Store, selections: Iterable[Selection]) -> Iterator[torch.Tensor]:
    """Each selected part, on the CPU. Small ones are read together."""
    return _read(store.storages, (_plan(store, selection) for selection in selections))


def read_views(storages: Storages, views: Iterable[View]) -> Iterator[torch.Tensor]:
    """`read_tensors`, for views that no manifest lists."""
    return _read(storages, (_plan_view(storages, view) for view in views))


def _read(storages: Storages, plans: Iterable[_Pending]) -> Iterator[torch.Tensor]:
    for group in in_batches(plans, lambda plan: sum(len(s.buffer) for s in plan.spans), BLOCK):
        storages.fill(each for pending in group for each in pending.spans)
        yield from [pending.finish() for pending in group]


def _read_whole(store: Store, selection: Selection) -> torch.Tensor:
    tensor = load_tensors(store, [selection.row], Placement("cpu"))[selection.row].detach()
    return tensor if selection.index is ... else tensor[selection.index]


def _plan(store: Store, selection: Selection) -> _Pending:
    manifest = store.manifest
    form = manifest.tensors[selection.row].form
    if not isinstance(form, View) or manifest.storages[form.storage].device == "meta":
        return _Pending([], functools.partial(_read_whole, store, selection))
    return _plan_view(store.storages, select(form, selection.index))


def _plan_view(storages: Storages, view: View) -> _Pending:
    item_size = ITEM_SIZES[view.dtype]
    begin = view.offset * item_size
    size = span(view.shape, view.stride) * item_size
    if not size:
        nothing = torch.UntypedStorage(0, device="cpu")
        return _Pending([], functools.partial(view_of, nothing, replace(view, offset=0)))
    chunks = whole_chunks(begin, size)
    base = chunks.start
    end = min(chunks.stop, storages.size(view.storage))
    runs = _chunk_runs(view) if storages.is_seekable(view.storage) else [chunks]
    # Pages that nothing is read into cost nothing.
    memory = allocate(end - base, is_sparse=len(runs) > 1)

    def finish() -> torch.Tensor:
        found = view_of(storage_of(memory), replace(view, offset=(begin - base) // item_size))
        # A copy lets go of the rest of the chunks, but would multiply an expanded tensor.
        return _copy_of(found) if math.prod(view.shape) * item_size < len(memory) else found

    spans = [
        Span(view.storage, run.start, memory[run.start - base : run.stop - base]) for run in runs
    ]
    return _Pending(spans, finish)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() > 1:
        return tensor.clone()
    # torch can neither copy nor negate some dtypes of one byte, such as uint4.
    return tensor if tensor.is_neg() else tensor.view(torch.uint8).clone().view(tensor.dtype)


def select(view: View, index: Any) -> View:
    """Applies integers, slices, None and `...` as torch would."""
    dimensions = zip(view.shape, view.stride, strict=True)
    offset = view.offset
    shape = []
    stride = []
    for item in _without_ellipsis(index, view):
        if item is None:
            shape.append(1)
            stride.append(1)
            continue
        size, step = next(dimensions)
        chosen = _choose(item, size)
        if isinstance(chosen, range):
            shape.append(len(chosen))
            stride.append(step * chosen.step)
            offset += step * chosen.start
        else:
            offset += step * chosen
    return replace(view, shape=tuple(shape), stride=tuple(stride), offset=offset)


def _without_ellipsis(index: Any, view: View) -> list[Any]:
    """An index for each dimension, and any None among them."""
    items = list(index) if isinstance(index, tuple) else [index]
    used = sum(item is not None and item is not ... for item in items)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if used > len(view.shape) or len(ellipses) > 1:
        raise UsageError(f"{index!r} is too many indices for the shape {view.shape}. Give fewer.")
    position = ellipses[0] if ellipses else len(items)
    items[position : position + 1] = [slice(None)] * (len(view.shape) - used)
    return items


def _choose(item: Any, size: int) -> int | range:
    try:
        chosen: int | range = range(size)[item]
        if not isinstance(item, bool) and (isinstance(chosen, int) or chosen.step > 0):
            return chosen
    except (TypeError, ValueError, IndexError):
        pass
    raise UsageError(
        f"{item!r} does not index a dimension of size {size}. Use an integer within it, or a "
        "slice with a positive step."
    )


def _chunk_runs(view: View) -> list[range]:
    """The ranges of bytes, in whole chunks, that hold the view's elements."""
    item_size = ITEM_SIZES[view.dtype]
    starts = {view.offset * item_size}
    reach = item_size  # from each start
    for step, size in sorted(zip(view.stride, view.shape, strict=True)):
        distance = step * item_size
        skips_no_chunk = distance - reach < CHUNK
        if len(starts) == 1 and skips_no_chunk:
            reach += (size - 1) * distance
        else:
            starts = {start + number * distance for start in starts for number in range(size)}
    return joined(whole_chunks(start, reach) for start in starts)
