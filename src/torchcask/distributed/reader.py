"""Loads through `torch.distributed.checkpoint`, each rank reading only its own part."""

import dataclasses
import io
import os
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as m
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from torchcask.archive.bases import GivenBases
from torchcask.archive.store import Store
from torchcask.distributed.entries import entries_of
from torchcask.distributed.parts import TensorParts
from torchcask.errors import AccessError, about
from torchcask.records.interface import fingerprint
from torchcask.records.locations import Bases, Location, StorageOptions, fixed_location
from torchcask.schema.state import TensorLeaf
from torchcask.state.decoding import load_values
from torchcask.tensors.loading import Placement


class _Opened(NamedTuple):
    """What a rank tells the coordinator of its file."""

    name: str | None
    fingerprint: str


class Reader(StorageReader):
    """A storage reader for `torch.distributed.checkpoint.load`, on any ranks and any sharding.

    Args:
        src: The folder that a `Writer` saved, or any torchcask file: a path, an fsspec URL or a
            binary file object.
        prefix: Goes before each name. "model." fits a file of weights to the state
            `{"model": model.state_dict()}`.
        base: As for `torchcask.load`.
        storage_options: As for `torchcask.load`.

    Raises:
        CaskError: `src` cannot be opened, for the reason that the subclass tells. In a load, torch
            wraps every rank's error in its own `CheckpointException`.

    Example:
        >>> reader = torchcask.distributed.Reader("checkpoints/step-100")
        >>> torch.distributed.checkpoint.load(state, storage_reader=reader)
    """

    def __init__(
        self,
        src: Location,
        *,
        prefix: str = "",
        base: Bases = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._prefix = prefix
        self._options = storage_options
        self._bases = GivenBases(base, storage_options)
        self._open(src)

    def _open(self, src: Location) -> None:
        """A wrong name is told at once. Each load opens it again, to see the latest save."""
        self._store = self._linked(src)
        self._src = fixed_location(src) if isinstance(src, str | os.PathLike) else None

    def _linked(self, src: Location) -> Store:
        store = Store.open(src, self._options)
        self._bases.link(store)
        return store

    def _read_entries(self) -> None:
        if self._src is not None:
            self._store = self._linked(self._src)
        self._state = self._store.state()
        with self._store.reporting():
            entries = entries_of(self._store, self._state)
        self._entries = {self._prefix + name: entry for name, entry in entries.items()}
        rows = {
            name: entry.value.tensor
            for name, entry in self._entries.items()
            if type(entry.value) is TensorLeaf
        }
        self._tensors = TensorParts(self._store, rows)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._open(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> m.Metadata:
        self._read_entries()
        described = {
            name: self._tensors.describe(name) or m.BytesStorageMetadata() for name in self._entries
        }
        paths = {
            name: (name,) if self._prefix else entry.path for name, entry in self._entries.items()
        }
        return m.Metadata(described, planner_data=paths)

    def set_up_storage_reader(
        self, metadata: m.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Every rank reads alike."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """A missing base or shard stops every rank here, before any has changed its state."""
        with self._store.reporting():
            if self._store.needed_base:
                self._store.storages.open_all()
            self._tensors.open_shards(_of_type(plan, LoadItemType.TENSOR))
        # Ranks may each load a program of their own, from one path on their own disks.
        name = self._store.name if self._src and self._state else None
        opened = _Opened(name, fingerprint(self._store.reader.records.values()))
        return dataclasses.replace(plan, storage_data=opened)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        seen: dict[str, str] = {}
        for name, found in (plan.storage_data for plan in plans):
            if name and seen.setdefault(name, found) != found:
                with about(name):
                    raise AccessError(
                        "the ranks see different checkpoints there. Load it again when no save is "
                        "under way, from a place that they all share."
                    )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        with self._store.reporting():
            self._tensors.read(_of_type(plan, LoadItemType.TENSOR), planner)
            self._read_values(_of_type(plan, LoadItemType.BYTE_IO), planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_values(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        if self._state is None:
            return
        stored = [self._entries[item.storage_index.fqn].value for item in items]
        values = load_values(self._store, self._state, stored, Placement("cpu"))
        for item, value in zip(items, values, strict=True):
            _deliver(value, item, planner)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Readers go by content, so any name may be ours."""
        return True


def _of_type(plan: LoadPlan, kind: LoadItemType) -> list[ReadItem]:
    return [item for item in plan.items if item.type == kind]


def _deliver(value: object, item: ReadItem, planner: Any) -> None:
    """Puts a plain value into the caller's state. The default planner would want it pickled."""
    name = item.dest_index.fqn
    if type(planner).load_bytes is not DefaultLoadPlanner.load_bytes:
        pickled = io.BytesIO()
        torch.save(value, pickled)
        pickled.seek(0)
        planner.load_bytes(item, pickled)
    elif planner.flatten_state_dict:
        state = planner.original_state_dict
        if not _replace(state, planner.mappings[name], value):
            set_element(state, planner.mappings[name], value)
    else:
        planner.state_dict[name] = value
        planner.original_state_dict[name] = value


def _replace(tree: Any, path: tuple[str | int, ...], value: object) -> bool:
    """Sets the value that is at a path, if one is.

    torch would add a key "0" beside a key 0, and leave the old value there.
    """
    step: Any = path[0]
    if isinstance(step, str) and step not in tree:
        others = [key for key in tree if str(key) == step]
        if not others:
            return False
        step = others[0]
    if len(path) > 1:
        return _replace(tree[step], path[1:], value)
    tree[step] = value
    return True
