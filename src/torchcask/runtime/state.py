"""Where a loaded module keeps its weights: a tree of plain modules, under the original names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from torchcask.errors import ForbiddenError
from torchcask.schema.manifest import Weight

_BLANK = vars(nn.Module())
_CONTAINERS = [
    (name, type(value)) for name, value in _BLANK.items() if isinstance(value, dict | set)
]
_TAKEN = frozenset([*dir(nn.Module), *_BLANK, "_torchcask", "_torchcask_pending"])


class Holder(nn.Module):
    """A submodule of the original. It holds weights; its code is part of the program."""

    def __init__(self, training: bool) -> None:
        # What `nn.Module.__init__` leaves, in a third of its time.
        vars(self).update(_BLANK, training=training)
        vars(self).update([(name, kind()) for name, kind in _CONTAINERS])


def _is_taken(part: str) -> bool:
    return part in _TAKEN or (part.startswith("__") and part.endswith("__"))


def check_name(name: str, what: str) -> None:
    for part in name.split("."):
        if _is_taken(part):
            raise ForbiddenError(
                f"the {what} {name!r} would replace nn.Module's attribute {part!r}. Rename it."
            )


class Slots:
    """The way to each weight. It is walked on every call, so that a replaced weight is seen."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights
        self._modules: list[tuple[int, str]] = []  # each one's parent, and its name there
        self._numbers = {"": 0}
        self._slots = []
        for weight in weights:
            path, _, name = weight.name.rpartition(".")
            self._slots.append((self._number(path), name))
        if any(map(_is_taken, {name for _, name in (*self._modules, *self._slots)})):
            for weight in weights:
                check_name(weight.name, "weight")

    def _number(self, path: str) -> int:
        if path not in self._numbers:
            parent, _, name = path.rpartition(".")
            self._modules.append((self._number(parent), name))
            self._numbers[path] = len(self._modules)
        return self._numbers[path]

    def grow(self, root: nn.Module) -> None:
        modules = [root]
        for parent, name in self._modules:
            modules.append(holder := Holder(root.training))
            modules[parent]._modules[name] = holder

    def modules(self, root: nn.Module) -> list[Any]:
        modules: list[Any] = [root]
        for parent, name in self._modules:
            modules.append(modules[parent]._modules[name])
        return modules

    def get(self, root: nn.Module) -> list[torch.Tensor]:
        modules = self.modules(root)
        return [getattr(modules[number], name) for number, name in self._slots]

    def set(self, root: nn.Module, tensors: Sequence[torch.Tensor]) -> None:
        modules = self.modules(root)
        for weight, (number, name), tensor in zip(self.weights, self._slots, tensors, strict=True):
            module = modules[number]
            if weight.role == "parameter":
                module._parameters[name] = tensor
            elif weight.role in ("buffer", "transient"):
                module._buffers[name] = tensor
                if weight.role == "transient":
                    module._non_persistent_buffers_set.add(name)
            else:
                vars(module)[name] = tensor
