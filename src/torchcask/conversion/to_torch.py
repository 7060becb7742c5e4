"""A file's tree of state, or its state dict, as a file for `torch.load`, one storage at a time."""

import io
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pickle import Pickler
from typing import Any, NamedTuple

import torch

from torchcask.archive.store import Store
from torchcask.conversion.losses import all_but_state, describe_ties
from torchcask.errors import CaskError, UnsupportedError
from torchcask.importers.checkpoints.tensors import STORAGE_CLASSES
from torchcask.records.destinations import Sink
from torchcask.records.memory import allocate
from torchcask.records.zipped import AlignedZip
from torchcask.schema import state as s
from torchcask.schema.manifest import STATE_DICT_ROLES, View
from torchcask.state.decoding import StateDecoder
from torchcask.tensors.decoding import build_tensors
from torchcask.tensors.loading import Placement, load_tensors, storage_of
from torchcask.tensors.regions import host_bytes
from torchcask.values.arguments import encode_dtype

# It is what `torch.save` uses, and all that `weights_only=True` reads.
_PROTOCOL = 2
_ROOT = "archive/"


class _Member(NamedTuple):
    """A storage as one dtype. torch's format cannot share one between several."""

    key: str
    storage: torch.UntypedStorage
    size: int


def write_checkpoint(store: Store, sink: Sink) -> list[str]:
    """Returns what was lost."""
    with store.reporting():
        root, rows = _hollow_state(store)
    pickled = io.BytesIO()
    pickler = _Pickler(pickled, store, rows)
    try:
        pickler.dump(root)
    except CaskError:
        raise
    except Exception as error:  # A tensor subclass may raise anything.
        raise UnsupportedError(
            f"torch cannot pickle it ({error!s:.300}). Keep the cask."
        ) from error
    archive = AlignedZip(sink)
    try:
        archive.add(f"{_ROOT}data.pkl", [pickled.getbuffer()])
        archive.add(f"{_ROOT}byteorder", [b"little"])
        for key, storage, size in pickler.members.values():
            row = rows.get(storage._cdata)
            blocks = [host_bytes(storage).cast("B")] if row is None else store.stream_storage(row)
            archive.add(f"{_ROOT}data/{key}", _first_bytes(blocks, size) if size else ())
        archive.add(f"{_ROOT}version", [b"3\n"])
        archive.close()
    finally:
        archive.abandon()
    losses = all_but_state(store.manifest) + _parted_ties(store)
    # safetensors has this entry in every file of torch's tensors.
    has_metadata = store.manifest.metadata not in ({}, {"format": "pt"})
    return [*losses, "the metadata"] if has_metadata else losses


def _hollow_state(store: Store) -> tuple[Any, dict[int, int]]:
    """The state, and the row of each of its storages by address.

    A plain tensor is pickled without a look at its data, so it gets memory that is never touched.
    """
    manifest = store.manifest
    state = store.state()
    weights = [each for each in manifest.weights if state or each.role in STATE_DICT_ROLES]
    leaves = list(state.stored_leaves(state.root)) if state else []
    rows = {leaf.tensor for leaf in leaves} if state else {each.tensor for each in weights}
    arrays = {leaf.tensor for leaf in leaves if type(leaf) is not s.TensorLeaf}
    needing_data = arrays | {row for row in rows if type(manifest.tensors[row].form) is not View}
    loaded = {view.storage for row in needing_data for view in manifest.views(row)}
    hollow = {
        row: view.storage
        for row in rows - needing_data
        for view in manifest.views(row)
        if view.storage not in loaded and manifest.storages[view.storage].device != "meta"
    }
    tensors = load_tensors(store, rows - hollow.keys(), Placement("cpu"))
    sizes = {storage: manifest.storages[storage].size for storage in hollow.values()}
    memory = allocate(max(sizes.values(), default=0), is_sparse=True)
    storages = {storage: storage_of(memory[:size]) for storage, size in sizes.items()}
    build_tensors(manifest, hollow, storages, tensors)
    by_address = {
        tensor.untyped_storage()._cdata: form.storage
        for row, tensor in tensors.items()
        if isinstance(form := manifest.tensors[row].form, View)
    }
    if state:
        return StateDecoder(state, tensors, tensors).decode(state.root), by_address
    return OrderedDict((each.name, tensors[each.tensor].detach()) for each in weights), by_address


class _Pickler(Pickler):
    """Leaves the storages out, under the ids by which `torch.load` finds them in the zip."""

    def __init__(self, file: io.BytesIO, store: Store, rows: dict[int, int]) -> None:
        super().__init__(file, _PROTOCOL)
        self._manifest = store.manifest
        self._rows = rows
        self.members: dict[tuple[int, torch.dtype], _Member] = {}

    def reducer_override(self, value: Any) -> Any:
        """torch's own way to pickle a memory format fails."""
        is_format = type(value) is torch.memory_format
        return str(value).removeprefix("torch.") if is_format else NotImplemented

    def persistent_id(self, value: Any) -> object:
        if type(value) is torch.TypedStorage:
            storage = value._untyped_storage
            dtype = value.dtype
            cls = getattr(torch, STORAGE_CLASSES[encode_dtype(dtype)])
        elif type(value) is torch.UntypedStorage:
            storage = value
            dtype = torch.uint8
            cls = torch.UntypedStorage
        else:
            return None
        count = storage.nbytes() // dtype.itemsize
        new = _Member(str(len(self.members)), storage, count * dtype.itemsize)
        member = self.members.setdefault((storage._cdata, dtype), new)
        row = self._rows.get(storage._cdata)
        device = "cpu" if row is None else self._manifest.storages[row].device
        return "storage", cls, member.key, device, count


def _first_bytes(blocks: Iterable[memoryview], size: int) -> Iterator[memoryview]:
    for block in blocks:
        yield block[: max(size, 0)]
        size -= len(block)


def _parted_ties(store: Store) -> list[str]:
    """A storage of several dtypes is copied for each, and so is one under an array."""
    manifest = store.manifest
    forms: dict[int, set[object]] = {}  # by storage
    for weight in manifest.weights:
        for view in manifest.views(weight.tensor):
            form = weight.tensor if weight.role == "array" else view.dtype
            forms.setdefault(view.storage, set()).add(form)
    parted = [
        weight
        for weight in manifest.weights
        if any(len(forms[view.storage]) > 1 for view in manifest.views(weight.tensor))
    ]
    return describe_ties(manifest, parted)
