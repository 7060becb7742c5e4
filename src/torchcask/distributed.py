"""Loads weights through `torch.distributed.checkpoint`, each rank reading only its own shards."""

import os
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as m
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from torchcask import api
from torchcask.errors import about
from torchcask.records.locations import Location, StorageOptions
from torchcask.tensors.slices import Selection, read_tensors
from torchcask.values.arguments import decode_dtype

__all__ = ["Reader"]


class Reader(StorageReader):
    """For `torch.distributed.checkpoint.load(state_dict, storage_reader=Reader(src))`.

    `prefix` goes before each weight's name: "model." for `{"model": model.state_dict()}`.
    """

    def __init__(
        self, src: Location, *, prefix: str = "", storage_options: StorageOptions = None
    ) -> None:
        self._prefix, self._options = prefix, storage_options
        self._open(src)

    def _open(self, src: Location) -> None:
        self._archive = api.open(src, storage_options=self._options)
        self._tensors = {self._prefix + name: t for name, t in self._archive.tensors.items()}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._open(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> m.Metadata:
        """Each weight is one chunk. The planner works out which part of it a shard is."""
        described: dict[str, Any] = {}
        for name, tensor in self._tensors.items():
            size = torch.Size(tensor.shape)
            whole = m.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            described[name] = m.TensorStorageMetadata(
                m.TensorProperties(decode_dtype(tensor.dtype)), size, [whole]
            )
        return m.Metadata(described)

    def set_up_storage_reader(
        self, metadata: m.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Every rank reads alike."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def _selection(self, item: ReadItem) -> Selection:
        ranges = zip(item.storage_offsets, item.lengths, strict=True)
        index = tuple(slice(start, start + length) for start, length in ranges)
        return Selection(self._tensors[item.storage_index.fqn].index, index)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        # In the file's order, so that neighbours are read together.
        items = sorted(plan.items, key=lambda item: self._selection(item).row)
        with about(self._archive.name):
            parts = read_tensors(self._archive, map(self._selection, items))
            for item, part in zip(items, parts, strict=True):
                target = planner.resolve_tensor(item).detach()
                planner.commit_tensor(item, target.copy_(part))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Readers go by content, so any name may be ours."""
        return True
