"""A file's state dict, or the tensors of its tree of state, as safetensors, one at a time."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchcask.archive.store import Store
from torchcask.conversion.losses import all_but_state, describe_ties
from torchcask.errors import listed
from torchcask.importers.safetensors import DTYPES, PAIRED, RESERVED, SIZE_BYTES
from torchcask.records.destinations import Sink
from torchcask.records.memory import allocate_arena
from torchcask.schema import state as s
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import (
    STATE_DICT_ROLES,
    STATE_TREE_ROLES,
    Manifest,
    View,
    Weight,
    contiguous_stride,
)

_CODES = {dtype: code for code, dtype in DTYPES.items()}


class _Kept(NamedTuple):
    weight: Weight
    view: View

    @property
    def size(self) -> int:
        return math.prod(self.view.shape) * ITEM_SIZES[self.view.dtype]


def write_safetensors(store: Store, sink: Sink) -> list[str]:
    """Returns what was lost."""
    manifest = store.manifest
    roles = STATE_DICT_ROLES + STATE_TREE_ROLES
    wanted = [weight for weight in manifest.weights if weight.role in roles]
    state = store.state()
    as_bytes = set() if state is None else _stored_as_bytes(state)
    fitting = (_fitting(weight, manifest) for weight in wanted if weight.tensor not in as_bytes)
    kept = list(filter(None, fitting))
    # Its tensors lie end to end. With the widest first, each is aligned.
    kept.sort(key=lambda each: (-ITEM_SIZES[each.view.dtype], each.view.storage))
    sink.write(_header(kept, manifest.metadata))
    for _, on_storage in itertools.groupby(kept, lambda each: each.view.storage):
        for block in _blocks(store, list(on_storage)):
            sink.write(block)

    losses = all_but_state(manifest)
    if state is not None and not _is_flat(state):
        losses.append("the tree and its plain values: it holds tensors by their dotted paths")
    ties = describe_ties(manifest, [each.weight for each in kept])
    losses += [f"{tie}: each is a copy now" for tie in ties]
    names = {each.weight.name for each in kept}
    unfit = [weight.name for weight in wanted if weight.name not in names]
    if unfit:
        losses.append(f"tensors of a kind that it lacks: {listed(unfit)}")
    return losses


def _fitting(weight: Weight, manifest: Manifest) -> _Kept | None:
    view = manifest.tensors[weight.tensor].form
    if not isinstance(view, View) or manifest.storages[view.storage].device == "meta":
        return None
    has_dtype = view.dtype in _CODES and (_CODES[view.dtype] != PAIRED or view.shape)
    return _Kept(weight, view) if has_dtype and weight.name != RESERVED else None


def _header(kept: Sequence[_Kept], metadata: dict[str, Any]) -> bytes:
    texts = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in metadata.items()
    }
    header: dict[str, Any] = {RESERVED: {"format": "pt", **texts}}
    offset = 0
    for each in kept:
        code = _CODES[each.view.dtype]
        shape = list(each.view.shape)
        if code == PAIRED:
            shape[-1] *= 2
        extent = [offset, offset + each.size]
        header[each.weight.name] = {"dtype": code, "shape": shape, "data_offsets": extent}
        offset += each.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % SIZE_BYTES)
    return len(text).to_bytes(SIZE_BYTES, "little") + text


def _blocks(store: Store, on_storage: Sequence[_Kept]) -> Iterator[memoryview]:
    """The elements of each tensor in C order. Only one that is not stored so needs torch."""
    storage = on_storage[0].view.storage
    size = store.manifest.storages[storage].size
    if all(each.size == size and _is_as_stored(each.view) for each in on_storage):
        for _ in on_storage:
            yield from store.stream_storage(storage)
        return
    import torch

    from torchcask.tensors.loading import Placement, load_tensors
    from torchcask.tensors.slices import Selection, read_tensors

    rows = [each.weight.tensor for each in on_storage if each.size]
    with store.reporting():
        if store.storages.is_seekable(storage):
            tensors = read_tensors(store, map(Selection, rows))
        else:
            tensors = map(load_tensors(store, rows, Placement("cpu")).__getitem__, rows)
        for tensor in tensors:
            # Unlike torch's own memory, this goes back to the system as soon as it is dropped.
            memory = allocate_arena(tensor.nbytes)[: tensor.nbytes]
            torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
            yield memory


def _is_as_stored(view: View) -> bool:
    steps = zip(view.shape, view.stride, contiguous_stride(view.shape), strict=True)
    is_contiguous = all(size == 1 or step == wanted for size, step, wanted in steps)
    return is_contiguous and not (view.conjugate or view.negative)


def _stored_as_bytes(state: s.State) -> set[int]:
    """The tensors whose elements mean nothing without the tree."""
    return {
        leaf.tensor
        for leaf in state.stored_leaves(state.root)
        if isinstance(leaf, s.LongBytes) or (isinstance(leaf, s.ArrayLeaf) and leaf.dtype)
    }


def _is_flat(state: s.State) -> bool:
    """Whether it is a state dict: tensors by name, and nothing else."""
    if not isinstance(state.root, s.Reference):
        return False
    root = state.containers[state.root.row]
    has_names = root.kind in s.DICT_KINDS and all(isinstance(key, str) for key in root.keys)
    return has_names and all(isinstance(item, s.TensorLeaf) for item in root.items)
