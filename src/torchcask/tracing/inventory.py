"""The modules of the model that is being saved, and how each will be stored."""

from collections import defaultdict
from typing import NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from torchcask.errors import UnsupportedError
from torchcask.limits import MAX_PATH_DEPTH, MAX_SUBMODULES, check_limit
from torchcask.modules.builtins import is_hooked
from torchcask.modules.classes import Blueprint, StoredModule
from torchcask.modules.layers import LAYER_NAMES
from torchcask.tracing.sandbox import Sandbox
from torchcask.values.names import check_name

# What a subclass of a layer may define, and still compute as the layer does.
_HARMLESS = frozenset((
    "__init__", "__doc__", "__module__", "__annotations__", "__repr__", "__constants__", "__dict__",
    "__weakref__", "extra_repr", "reset_parameters", "train", "_load_from_state_dict", "_version",
))  # fmt: skip

# A module's id, and the name of one of its attributes.
Attribute = tuple[int, str]


class Place(NamedTuple):
    """One place in the tree. A shared module has several."""

    path: str
    parent: int | None  # a row of the places
    name: str
    module: nn.Module


class Rules:
    """What the traces have shown about how to trace. When these grow, tracing starts again."""

    def __init__(self) -> None:
        # The ids of the modules whose code is part of their callers', as values reach them unseen.
        self.inlined: set[int] = set()
        # Of those that are traced, although their class is torch.nn's or a loaded one.
        self.traced: set[int] = set()
        # Of those that are called otherwise than their `forward` declares.
        self.without_signature: set[int] = set()
        # The attributes that carry values from one module, or one call, to the next.
        self.state: set[Attribute] = set()
        # Of those that are not told of the trace, as they would turn to operators that a file may
        # not call; and of those among them that cannot be traced so.
        self.untold: set[int] = set()
        self.told: set[int] = set()
        # The methods whose results depend on the order of a dict that they are given.
        self.ordered_dicts: set[str] = set()

    def count(self) -> int:
        return sum(map(len, vars(self).values()))


class Inventory:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.rules = Rules()
        # Whether a first attempt has failed, so that traces now take fewer liberties for freedom.
        self.is_cautious = False
        self.places: list[Place] = []
        self._visit(Place("", None, "", root), ())
        self.sandbox = Sandbox(root)
        self.paths: dict[int, str] = {}  # by the module's id; the first of a shared one
        self.parents: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
        for place in self.places:
            self.paths.setdefault(id(place.module), place.path)
            if place.parent is not None:
                self.parents[id(place.module)].append(
                    (self.places[place.parent].module, place.name)
                )
        self.modules = list({id(place.module): place.module for place in self.places}.values())
        self.rules.traced.update(id(each) for each in self.modules if not _brings_code(each))

    def become_cautious(self) -> None:
        """What the failed attempt seemed to show may have come from its liberties."""
        self.is_cautious = True
        self.rules.inlined.clear()

    def _visit(self, place: Place, ancestors: tuple[int, ...]) -> None:
        module = place.module
        check_limit("the number of submodules", len(self.places), MAX_SUBMODULES)
        check_limit("the depth of a submodule", len(ancestors), MAX_PATH_DEPTH)
        _refuse_unstorable(place, ancestors)
        row = len(self.places)
        self.places.append(place)
        for name, child in module._modules.items():
            if child is not None:
                path = f"{place.path}.{name}" if place.path else name
                check_name(path, "submodule")
                self._visit(Place(path, row, name, child), (*ancestors, id(module)))

    def is_traced(self, module: nn.Module) -> bool:
        """If not, torch.nn has its code, or it is a loaded module that keeps what it has."""
        return id(module) in self.rules.traced

    def describe(self, module: nn.Module) -> str:
        return _describe(self.paths.get(id(module), ""), module)


def _describe(path: str, module: nn.Module) -> str:
    cls = type(module).__name__
    return f"submodule {path!r} ({cls})" if path else f"the model ({cls})"


def _refuse_unstorable(place: Place, ancestors: tuple[int, ...]) -> None:
    module = place.module
    has_hooked_weight = any(each._backward_hooks for each in module.parameters(recurse=False))
    fault = None
    if id(module) in ancestors:
        fault = "contains itself. Refer to an ancestor by a weak reference"
    elif type(module).__module__.startswith("torch.jit."):
        fault = "is TorchScript. Use the module that it was made from, or script the whole model"
    elif module._backward_hooks or module._backward_pre_hooks or has_hooked_weight:
        fault = "has a backward hook, and a file holds no Python code. Remove it"
    if fault:
        raise UnsupportedError(f"{_describe(place.path, module)} {fault}.")


def class_of(module: nn.Module) -> type[nn.Module]:
    """A load parametrizes the module again, if it finds the parametrizations."""
    cls: type[nn.Module] = parametrize.type_before_parametrizations(module)
    return cls


def layer_base(cls: type[nn.Module]) -> type[nn.Module]:
    """The nearest of torch.nn's classes that it derives from."""
    return next(base for base in cls.__mro__ if base in LAYER_NAMES)


def blueprint_of(module: nn.Module) -> Blueprint | None:
    """That of a module which `load` made."""
    if isinstance(module, StoredModule) and class_of(module) is module._torchcask.cls:
        return module._torchcask
    return None


def _brings_code(module: nn.Module) -> bool:
    """Whether it computes just as a layer of torch.nn, or a loaded class, does."""
    cls = class_of(module)
    shadowing = {name for name in vars(module) if callable(getattr(cls, name, None))}
    if is_hooked(module) or shadowing - _HARMLESS:
        return False
    if blueprint_of(module):
        return True
    base = layer_base(cls)
    if base is nn.Module and cls is not nn.Module:
        return False
    own = [vars(each) for each in cls.__mro__ if each not in base.__mro__]
    members = {name: value for each in own for name, value in each.items()}
    return not any(
        name not in _HARMLESS and (hasattr(base, name) or isinstance(value, property))
        for name, value in members.items()
    )
