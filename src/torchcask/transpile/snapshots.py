"""The plain attributes of a script's modules, in a form that shows whether a call changed them."""

from typing import Any

import torch
from torch import nn

from torchcask.transpile.objects import ScriptedObject


class _Identity:
    """Equal only for one tensor. It holds that, so that no other gets its address."""

    def __init__(self, tensor: object) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._tensor is self._tensor


def attribute_values(root: nn.Module) -> dict[str, object]:
    """By attribute path."""
    values = {}
    for path, module in root.named_modules():
        fields: Any = module._torchcask.fields
        for name in fields.keys() & vars(module).keys():
            values[f"{path}.{name}".lstrip(".")] = _snapshot(vars(module)[name])
    return values


def _snapshot(value: object) -> object:
    if isinstance(value, torch.Tensor | torch.ScriptObject):
        return _Identity(value)
    if isinstance(value, ScriptedObject):
        return _snapshot(vars(value))
    if isinstance(value, dict):
        return _snapshot(list(value.items()))
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    return repr(value)
