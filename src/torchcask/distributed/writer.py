"""Saves through `torch.distributed.checkpoint`, each rank writing only its own shard."""

import os
from collections.abc import Mapping
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from torchcask.api.saving import with_extras
from torchcask.archive import committing
from torchcask.archive.attachments import Files
from torchcask.archive.metadata import checked_metadata
from torchcask.distributed.joining import join_shares
from torchcask.distributed.shares import write_share
from torchcask.errors import UsageError, about
from torchcask.records.folders import Folder, folder_at
from torchcask.records.locations import StorageOptions, display_name, fixed_location


class Writer(StorageWriter):
    """A storage writer for `torch.distributed.checkpoint.save` and `async_save`, without pickle.

    Each rank writes one file. The folder keeps its old checkpoint until all are whole.

    Args:
        dest: A folder that all ranks share: a path, or an fsspec URL. Only one save may use it at
            a time.
        metadata: Any dict that JSON can hold. The coordinator's is stored.
        files: Files to attach, by name, as for `torchcask.save`. The coordinator's are stored.
        compress: Compresses each rank's tensors without loss.
        storage_options: Passed to the URL's fsspec back end.

    Raises:
        CaskError: An argument is wrong. In a save, torch wraps every rank's error in its own
            `CheckpointException`.

    Example:
        >>> writer = torchcask.distributed.Writer("checkpoints/step-100")
        >>> torch.distributed.checkpoint.save(state, storage_writer=writer)
    """

    def __init__(
        self,
        dest: str | os.PathLike[str],
        *,
        metadata: Mapping[str, Any] | None = None,
        files: Files | None = None,
        compress: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        # torch may pickle a writer for another process, so it holds only plain values.
        self._metadata = None if metadata is None else checked_metadata(metadata)
        self._files = files
        self._compress = compress
        self._options = storage_options
        self._rank = 0
        self._earlier_shards: set[str] = set()
        self._aim_at(dest)

    def _aim_at(self, dest: str | os.PathLike[str]) -> None:
        self._name = display_name(dest)
        with about(self._name):
            location = fixed_location(dest)
            if not isinstance(location, str):
                raise UsageError("a sharded checkpoint is a folder. Give a path or a URL.")
        self._dest = location

    def _folder(self) -> Folder:
        return folder_at(self._dest, self._options)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._aim_at(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """No rank writes before the coordinator has done this."""
        self._rank = kwargs.get("rank", 0)
        with about(self._name):
            if not kwargs.get("use_collectives", True):
                raise UsageError(
                    "with use_collectives=False, no rank can know that the checkpoint is whole. "
                    "Leave it out."
                )
            if is_coordinator:
                self._earlier_shards = committing.begin(self._folder())

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """A planner may reuse the plan of an earlier save, so nothing of this one goes in it."""
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """The one result stands for all of the rank's items."""
        with about(self._name):
            share = write_share(self._folder(), self._rank, plan, planner, self._compress)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(""), 0, share)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        with about(self._name):
            folder = self._folder()
            index, shards = join_shares([result.storage_data for (result,) in results], metadata)
            index = with_extras(index, self._metadata, self._files, folder.location)
            committing.commit(folder, index, shards, self._earlier_shards)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True
