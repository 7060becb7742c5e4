"""The record of one call of one module, and what is known of the values that it meets."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from torchcask.modules.records import State
from torchcask.runtime.sharing import is_plain
from torchcask.schema import model as m
from torchcask.schema.arguments import Argument
from torchcask.schema.program import Tree


class Mark:
    """What is known of one tensor, device or proxy.

    Attributes:
        frame: Where it was computed. None for a weight or a constant.
        is_data: Whether it depends on the values of inputs or weights, or on random numbers.
        is_ragged: Whether its length does.
        is_uniform: Whether it was drawn by `torch.rand`.
        device: The type of a tensor's device.
        original: The mark of the argument for which it is an alias.
    """

    __slots__ = ("device", "frame", "is_data", "is_ragged", "is_uniform", "original")

    def __init__(self, frame: "Frame | None", is_data: bool) -> None:
        self.frame = frame
        self.is_data = is_data
        self.is_ragged = False
        self.is_uniform = False
        self.device = ""
        self.original: Mark | None = None


class Proxy:
    """The base of what the model is given in place of a number or a dtype."""

    value: Any
    mark: Mark


class StandInClass:
    """Takes the place of a class. Calling it calls `make`, with the class and the arguments."""

    def __init__(self, cls: Any, make: Callable[..., Any]) -> None:
        self.cls = cls
        self._make = make

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._make(self.cls, *args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.cls)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cls, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.cls

    def __hash__(self) -> int:
        return hash(self.cls)

    def __or__(self, other: Any) -> Any:
        return self.cls | getattr(other, "cls", other)

    def __ror__(self, other: Any) -> Any:
        return other | self.cls


class Route(NamedTuple):
    """How the code got hold of a submodule or a weight."""

    owner: nn.Module
    name: str


class Marks:
    """It keeps no tensor alive, so that a trace needs no more memory than a call."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, Mark]] = {}  # by id, with a reference to the value

    def find(self, value: Any) -> Mark | None:
        if isinstance(value, Proxy):
            return value.mark
        entry = self._entries.get(id(value))
        return entry[1] if entry and entry[0]() is value else None

    def add(self, value: torch.Tensor | torch.device, mark: Mark) -> Mark:
        if isinstance(value, torch.Tensor):
            with torch._C.DisableTorchFunction():
                mark.device = value.device.type
            self._entries[id(value)] = (weakref.ref(value), mark)
        else:
            self._entries[id(value)] = (lambda: value, mark)
        return mark

    def shares_memory_with_data(self, tensor: torch.Tensor) -> bool:
        """Whether it is an alias of a computed tensor, as `torch.Tensor(x)` is."""
        if not is_plain(tensor):
            return False
        storage = tensor.untyped_storage()._cdata
        computed = (reference() for reference, mark in self._entries.values() if mark.frame)
        return any(
            is_plain(each)
            and torch._C._has_storage(each)
            and each.untyped_storage()._cdata == storage
            for each in computed
        )

    def identity(self, value: Any) -> object:
        """What stays the same while a list, a dict or an object holds this value."""
        mark = self.find(value)
        while mark and mark.original:
            mark = mark.original
        return mark or id(value)


class KnownContainer(NamedTuple):
    """A list or dict that the caller also holds, as it was when it was last looked at."""

    name: str
    container: Any
    tree: Tree
    children: list[Any]


class KnownObject(NamedTuple):
    """An object, in the state that its record has at this point of the code."""

    name: str
    instance: object
    state: State


class Scope:
    """The steps of one block, and the names of the values that it can use."""

    def __init__(self, prefix: str, outer: "Scope | None" = None) -> None:
        self.prefix = prefix
        self.count = 0
        self.steps: list[m.Step] = []
        self.names: dict[Mark, str] = dict(outer.names) if outer else {}
        self.modules: dict[int, str] = dict(outer.modules) if outer else {}  # by id
        self.objects: dict[int, KnownObject] = dict(outer.objects) if outer else {}
        self.containers: list[KnownContainer] = []
        self.guarded: set[tuple[str, m.Pattern]] = set(outer.guarded) if outer else set()
        self.lookups: dict[tuple[str, ...], str] = dict(outer.lookups) if outer else {}


class Frame:
    """One call of a module. That of a module which is not traced records nothing."""

    def __init__(self, module: nn.Module, caller: "Frame | None", is_traced: bool) -> None:
        self.module = module
        self.caller = caller
        self.depth: int = caller.depth + 1 if caller else 0  # 1 for the example's own call
        self.is_traced = is_traced
        self.scope = Scope("v")
        self.scope.modules[id(module)] = m.SELF
        # By the id of a submodule or a weight: each way in which it was read since its last use.
        self._unused_routes: dict[int, list[Route]] = {}
        self._used_routes: dict[int, list[Route]] = {}
        self._named: set[int] = set()  # those that were read otherwise than in a loop over a table
        self.tables: dict[tuple[int, str], nn.Module] = {}  # that the code has looked at
        self.computes_with_found = False  # with something that it has found only there

    def note_read(self, owner: nn.Module, name: str, value: object, is_named: bool) -> None:
        routes = self._unused_routes.setdefault(id(value), [])
        if not any(route.owner is owner and route.name == name for route in routes):
            routes.append(Route(owner, name))
        if is_named:
            self._named.add(id(value))

    def routes_to(self, value: object) -> list[Route]:
        """The code is now using the value, and has it by one of these."""
        if id(value) in self._unused_routes:
            self._used_routes[id(value)] = self._unused_routes.pop(id(value))
        return self._used_routes.get(id(value), [])

    def note_computing(self, value: object) -> None:
        was_read = id(value) in self._unused_routes or id(value) in self._used_routes
        self.computes_with_found |= was_read and id(value) not in self._named

    def new_name(self) -> str:
        scope = self.scope
        scope.count += 1
        return f"{scope.prefix}{scope.count}"

    def emit(
        self,
        function: str,
        args: tuple[Argument, ...] = (),
        kwargs: dict[str, Argument] | None = None,
        blocks: tuple[m.Block, ...] = (),
        tree: Tree | None = None,
    ) -> str:
        """Records a call, and returns the name of its result."""
        name = self.new_name()
        self.scope.steps.append(m.Call(name, function, args, kwargs or None, blocks, tree))
        return name

    @contextlib.contextmanager
    def inner_scope(self) -> Iterator[Scope]:
        outer = self.scope
        self.scope = Scope(f"{self.new_name()}_", outer)
        try:
            yield self.scope
        finally:
            self.scope = outer

    def lineage(self) -> Iterator["Frame"]:
        """This frame and then its callers."""
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.caller
