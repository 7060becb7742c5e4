"""Which new attributes a loaded module can take without seeming to honour them."""

import inspect
import numbers

import torch
from torch import nn

from torchcask.errors import UnsupportedError
from torchcask.values.names import is_taken

CHANGE_THE_SOURCE = "Change the original model, and export, script or trace it again."


def check_new_attribute(name: str, value: object, is_root: bool) -> None:
    """Refuses what the original model may have read, where its graph has the old value baked in.

    Libraries keep their own notes under private names, and users hang a config or labels on the
    root. Neither is a setting of the model's.
    """
    if isinstance(value, nn.Module):
        raise UnsupportedError(
            f"the submodule {name!r} would never be called: the graph has the code of the "
            f"original ones. {CHANGE_THE_SOURCE}"
        )
    if name.startswith("_") or (is_root and is_taken(name)):
        return
    is_setting = isinstance(value, torch.Tensor | numbers.Number | None) or inspect.isroutine(value)
    if is_setting or not is_root:
        raise UnsupportedError(
            f"setting {name!r} would have no effect: the graph has the model's settings baked in. "
            f"{CHANGE_THE_SOURCE} For a note of your own, start its name with an underscore."
        )
