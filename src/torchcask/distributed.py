"""Loads weights through `torch.distributed.checkpoint`, each rank reading only its own shards."""

import os
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as m
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from torchcask.api.browsing import Archive
from torchcask.records.locations import Location, StorageOptions
from torchcask.tensors.slices import Selection, read_tensors
from torchcask.values.arguments import decode_dtype

__all__ = ["Reader"]


class Reader(StorageReader):
    """A storage reader for `torch.distributed.checkpoint`, over a file's tensors.

    Args:
        src: A path, an fsspec URL or a binary file object.
        prefix: Goes before each weight's name. "model." fits `{"model": model.state_dict()}`.
        storage_options: Passed to the URL's fsspec back end.

    Raises:
        CaskError: The file cannot be opened, for the reason that the subclass tells.

    Example:
        >>> reader = torchcask.distributed.Reader("model.cask")
        >>> torch.distributed.checkpoint.load(model.state_dict(), storage_reader=reader)
    """

    def __init__(
        self, src: Location, *, prefix: str = "", storage_options: StorageOptions = None
    ) -> None:
        self._prefix = prefix
        self._options = storage_options
        self._open(src)

    def _open(self, src: Location) -> None:
        self._archive = Archive.open(src, self._options)
        tensors = self._archive.tensors
        self._tensors = {self._prefix + name: tensors[name] for name in tensors}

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
        # They are read in the file's order, so that neighbours come together.
        items = sorted(plan.items, key=lambda item: self._selection(item).row)
        with self._archive.reporting():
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
