"""A checkpoint that holds other classes, read by torch, which runs their code."""

from typing import Any

import torch

from torchcask.errors import UnknownClassError, UnsupportedError
from torchcask.importers.checkpoints.files import Checkpoint, ZipCheckpoint
from torchcask.importers.homes import Homes
from torchcask.records.locations import is_url


def load_trusted(checkpoint: Checkpoint, homes: Homes) -> Any:
    checkpoint.verify()
    address = checkpoint.source.address
    path = address.path if address and not is_url(address.path) else None
    # torch takes a file with that suffix for safetensors, whatever is in it.
    can_map = path and isinstance(checkpoint, ZipCheckpoint) and not path.endswith(".safetensors")
    # For a tensor subclass, torch takes no function as `map_location`.
    has_wrappers = any(each.name == "_rebuild_wrapper_subclass" for each in checkpoint.pickle.names)
    try:
        return torch.load(
            path if path and can_map else checkpoint.as_file(),
            map_location="cpu" if has_wrappers else homes.note,
            weights_only=False,
            mmap=bool(can_map),
        )
    except (ImportError, AttributeError) as error:
        raise UnknownClassError(
            f"it needs a class that is not here ({error!s:.300}). Install its package, or name its "
            "module with --import. For a class of __main__, call torchcask.convert in the script "
            "that defines it."
        ) from None
    except Exception as error:  # whatever the pickle runs
        raise UnsupportedError(
            f"torch cannot load it ({error!r:.300}). Use the package versions that saved it."
        ) from None
