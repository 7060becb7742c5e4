"""A checkpoint plugin for Lightning's `Trainer` and `Fabric`."""

import contextlib
import importlib
import os
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from torchcask.api.saving import save_state
from torchcask.conversion.sources import open_source_file
from torchcask.errors import ForbiddenError, NotFoundError, about
from torchcask.records.folders import folder_at
from torchcask.records.locations import Address, StorageOptions, display_name, fixed_location
from torchcask.state.decoding import load_state
from torchcask.tensors.loading import Placement, chosen_device

__all__ = ["CheckpointIO"]


class _Removal(NamedTuple):
    address: Address
    after: list[Future[None]]  # the saves that must have succeeded


class CheckpointIO:
    """Has Lightning save its checkpoints with `save_state`: atomic, checked and without pickle.

    It also resumes from Lightning's own checkpoints, without running their code.

    Args:
        background: Training goes on while a checkpoint is written. An old one is removed only once
            those after it are whole.
        storage_options: Passed to the fsspec back end of a URL.

    Raises:
        CaskError: In a save or a load, as for `save_state` and `load_state`.

    Example:
        >>> trainer = lightning.Trainer(plugins=[torchcask.lightning.CheckpointIO()])
    """

    def __init__(self, *, background: bool = False, storage_options: StorageOptions = None) -> None:
        self._background = background
        self._options = storage_options
        self._saves: list[Future[None]] = []
        self._removals: list[_Removal] = []

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        address = self._address(path, storage_options)
        self._removals = [each for each in self._removals if each.address.path != address.path]
        with about(display_name(path)):
            folder_at(*address.folder()).make()
        if self._background:
            future = save_state(checkpoint, path, background=True, storage_options=address.options)
            self._saves.append(future)
            self._settle()
        else:
            save_state(checkpoint, path, storage_options=address.options)

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        """As with Lightning's own plugin, the tensors go to the CPU unless a device is given."""
        self.teardown()
        is_device = isinstance(map_location, str | int | torch.device)
        placement = Placement(chosen_device(map_location) if is_device else "cpu")
        with contextlib.ExitStack() as stack, about(display_name(path)):
            try:
                store = open_source_file(path, False, self._options, stack).store
            except ForbiddenError as error:
                advice = "That is for `torchcask convert FILE NEW.cask`; then resume from NEW.cask."
                raise ForbiddenError(f"{error.args[0]} {advice}") from None
            with store.reporting():
                checkpoint: dict[str, Any] = load_state(store, placement, None)
        return checkpoint

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        self._removals.append(_Removal(self._address(path, None), list(self._saves)))
        self._settle()

    def teardown(self) -> None:
        """Waits for the saves in the background, and raises the error of one that has failed."""
        for future in self._saves:
            future.exception()
        self._settle()

    def _address(self, path: str | os.PathLike[str], options: StorageOptions) -> Address:
        return Address(str(fixed_location(path)), options or self._options)

    def _settle(self) -> None:
        """Removes what is due. After a failed save, the older checkpoints stay."""
        finished = [future for future in self._saves if future.done()]
        self._saves = [future for future in self._saves if future not in finished]
        removals = self._removals
        self._removals = []
        for removal in removals:
            if not all(future.done() for future in removal.after):
                self._removals.append(removal)
            elif not any(future.exception() for future in removal.after):
                _remove(removal.address)
        for future in finished:
            future.result()

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning pickles its plugins for the processes that it spawns. Saves stay behind."""
        return type(self), (), {**vars(self), "_saves": [], "_removals": []}


def _remove(address: Address) -> None:
    with contextlib.suppress(NotFoundError), about(display_name(address.path)):
        folder_at(*address.folder()).remove(address.file_name())


# Lightning is two packages with the same classes, and each asks for a plugin of its own.
for _package in ("lightning.fabric", "lightning_fabric"):
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(f"{_package}.plugins").CheckpointIO.register(CheckpointIO)
