"""Where a loaded module keeps its weights: in a tree of modules, under the original names."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from msgspec import Struct
from torch import nn

from torchcask.errors import UnsupportedError
from torchcask.runtime.attributes import CHANGE_THE_SOURCE
from torchcask.runtime.modes import BakedMode
from torchcask.runtime.submodules import Position, Submodule, replaced_submodule
from torchcask.schema.manifest import Manifest, ModuleTree
from torchcask.values.names import check_name, is_taken


class Slot(Struct, frozen=True):
    module: Position
    name: str


class Walk:
    """The way to some of the weights. It is taken on every call, so that a replaced one is seen."""

    def __init__(self, root: Position, slots: Iterable[Slot]) -> None:
        self._root = root
        self._numbers = {root: 0}
        self._steps: list[tuple[int, Position]] = []  # each module, after the number of its parent
        self._slots = [(self._number(slot.module), slot.name) for slot in slots]

    def _number(self, position: Position) -> int:
        if position not in self._numbers:
            assert position.parent is not None
            self._steps.append((self._number(position.parent), position))
            self._numbers[position] = len(self._steps)
        return self._numbers[position]

    def modules(self, root: nn.Module) -> list[Any]:
        """Libraries also write straight into `_modules`, so each step is checked."""
        if len(root._modules) != self._root.children:
            raise _changed_children(root, self._root)
        modules: list[Any] = [root]
        for parent, position in self._steps:
            module = modules[parent]._modules.get(position.name)
            if not isinstance(module, Submodule) or module._torchcask is not position:
                raise replaced_submodule(position.path())
            if len(module._modules) != position.children:
                raise _changed_children(module, position)
            modules.append(module)
        return modules

    def tensors(self, root: nn.Module) -> list[torch.Tensor]:
        modules = self.modules(root)
        found = []
        for number, name in self._slots:
            tensor = modules[number]._parameters.get(name)
            if tensor is None:
                tensor = getattr(modules[number], name, None)
            if tensor is None:
                path = modules[number]._torchcask_position().path(name)
                raise UnsupportedError(f"the weight {path!r} was removed. Load the file again.")
            found.append(tensor)
        return found


def _changed_children(module: nn.Module, position: Position) -> UnsupportedError:
    added = (name for name, child in module._modules.items() if not isinstance(child, Submodule))
    return replaced_submodule(position.path(next(added, "*")))


class Slots:
    """All the modules and weights of a file, in the manifest's order."""

    def __init__(self, manifest: Manifest, mode: BakedMode) -> None:
        self.weights = manifest.weights
        self._modules = manifest.modules
        self._positions: list[Position] = []
        for module in manifest.modules:
            parent = None if module.parent is None else self._positions[module.parent]
            self._positions.append(Position(parent, module, mode))
        self.root = self._positions[0]
        self._owners: list[int] = []  # the row of each weight's module
        self._slots: list[Slot] = []
        self._names_of: dict[int, list[int]] = {}  # by the tensor's row
        self._ties: dict[int, Tie] = {}
        tree = ModuleTree(manifest.modules)
        for index, weight in enumerate(self.weights):
            path, _, name = weight.name.rpartition(".")
            owner = tree.find(path) or 0
            self._positions[owner].weights[name] = weight.role
            self._owners.append(owner)
            self._slots.append(Slot(self._positions[owner], name))
            self._names_of.setdefault(weight.tensor, []).append(index)
        self._check_names()

    def _check_names(self) -> None:
        names = {module.name for module in self._modules} | {slot.name for slot in self._slots}
        if any(map(is_taken, names)):
            for weight in self.weights:
                check_name(weight.name, "weight")
            for module in self._modules:
                check_name(module.name, "submodule")

    def grow(self, root: nn.Module) -> None:
        """Gives the root its submodules, and each module its training flag."""
        default = self.root.mode.is_training
        modules: list[nn.Module] = []
        for stored, position in zip(self._modules, self._positions, strict=True):
            module = root
            if stored.parent is not None:
                module = Submodule(position)
                modules[stored.parent]._modules[stored.name] = module
            vars(module)["training"] = default if stored.training is None else stored.training
            modules.append(module)

    def modules(self, root: nn.Module) -> list[Any]:
        """Every module, in the manifest's order."""
        modules = [root]
        for stored in self._modules[1:]:
            parent: Any = modules[stored.parent or 0]
            modules.append(parent._modules[stored.name])
        return modules

    def walk(self, indices: Iterable[int]) -> Walk:
        return Walk(self.root, [self._slots[index] for index in indices])

    def ties(self, indices: Iterable[int]) -> list["Tie"]:
        """Those that any of these weights is in."""
        rows = dict.fromkeys(self.weights[index].tensor for index in indices)
        tied = [row for row in rows if len(self._names_of[row]) > 1]
        for row in tied:
            if row not in self._ties:
                names = [self.weights[index].name for index in self._names_of[row]]
                self._ties[row] = Tie(names, self.walk(self._names_of[row]))
        return [self._ties[row] for row in tied]

    def get(self, root: nn.Module) -> list[torch.Tensor]:
        """Every weight, for a change to all of them."""
        every = range(len(self.weights))
        for tie in self.ties(every):
            tie.check(root)
        return self.present(root)

    def present(self, root: nn.Module) -> list[torch.Tensor]:
        """Every weight, in the middle of a change that parts the tied ones."""
        return Walk(self.root, self._slots).tensors(root)

    def set(self, root: nn.Module, tensors: Sequence[torch.Tensor]) -> None:
        modules = self.modules(root)
        for index, (weight, tensor) in enumerate(zip(self.weights, tensors, strict=True)):
            module = modules[self._owners[index]]
            name = self._slots[index].name
            if weight.role == "parameter":
                module._parameters[name] = tensor
            elif weight.role in ("buffer", "transient"):
                module._buffers[name] = tensor
                if weight.role == "transient":
                    module._non_persistent_buffers_set.add(name)
            else:
                vars(module)[name] = tensor


class Tie:
    """Several names of one tensor. Export picks one of them for all of that tensor's uses."""

    def __init__(self, names: list[str], walk: Walk) -> None:
        self.names = names
        self.walk = walk

    def check(self, root: nn.Module) -> None:
        tensors = self.walk.tensors(root)
        for name, tensor in zip(self.names, tensors, strict=True):
            if tensor is not tensors[0]:
                raise UnsupportedError(
                    f"{self.names[0]!r} and {name!r} were one tensor, and the graph cannot tell "
                    f"them apart. Assign the same tensor to both. To untie them: "
                    f"{CHANGE_THE_SOURCE}"
                )
