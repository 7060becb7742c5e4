"""A checkpoint plugin for Lightning's `Trainer` and `Fabric`."""

import contextlib
import importlib
import os
from typing import Any

import torch

from torchcask.api.saving import save_state
from torchcask.conversion.sources import open_source_file
from torchcask.errors import ForbiddenError, NotFoundError, about
from torchcask.importers.checkpoints.plain import plain_form
from torchcask.records.folders import folder_at
from torchcask.records.locations import Address, StorageOptions, display_name, fixed_location
from torchcask.state.decoding import load_state
from torchcask.tensors.loading import Placement, chosen_device

__all__ = ["CheckpointIO"]


_HYPERPARAMETERS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)


class CheckpointIO:
    """Has Lightning save its checkpoints with `save_state`: atomic, checked and without pickle.

    It also resumes from Lightning's own checkpoints, without running their code.

    Args:
        storage_options: Passed to the fsspec back end of a URL.

    Raises:
        CaskError: In a save or a load, as for `save_state` and `load_state`.

    Example:
        >>> trainer = lightning.Trainer(plugins=[torchcask.lightning.CheckpointIO()])
    """

    def __init__(self, *, storage_options: StorageOptions = None) -> None:
        self._options = storage_options

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        """The file is whole when it returns. Lightning at once looks for it, and links to it."""
        address = Address(str(fixed_location(path)), storage_options or self._options)
        with about(display_name(path)):
            # A run resumes without these, so their classes are no reason to end it.
            settings = {key: checkpoint[key] for key in _HYPERPARAMETERS if key in checkpoint}
            state = {**checkpoint, **plain_form(settings)}
            folder_at(*address.folder()).make()
        save_state(state, path, storage_options=address.options)

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        """As with Lightning's own plugin, the tensors go to the CPU unless a device is given."""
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
        address = Address(str(fixed_location(path)), self._options)
        with contextlib.suppress(NotFoundError), about(display_name(path)):
            folder_at(*address.folder()).remove(address.file_name())

    def teardown(self) -> None:
        """Nothing is left open."""


# Lightning is two packages with the same classes, and each asks for a plugin of its own.
for _package in ("lightning.fabric", "lightning_fabric"):
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(f"{_package}.plugins").CheckpointIO.register(CheckpointIO)
