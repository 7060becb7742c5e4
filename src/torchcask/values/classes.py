"""Finds the classes that a file names among those already imported, or stands in for them."""

import enum
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, ClassVar

from torchcask.schema.arguments import Global, Member, Text
from torchcask.schema.program import Tree


def name_of(thing: Any) -> Global:
    return Global(str(thing.__module__), str(thing.__qualname__))


def find(name: Global) -> object:
    """Looks only in `__dict__`s: asking a lazy module for an attribute imports more."""
    found: object = sys.modules.get(name.module)
    for part in name.name.split("."):
        try:
            found = object.__getattribute__(found, "__dict__").get(part)
        except AttributeError:
            return None
    return found


def find_class(name: Global, base: type) -> Any:
    """The class of this name that derives from `base`, or None."""
    found = find(name)
    if isinstance(found, type) and issubclass(found, base):
        return found
    # One that was defined in a function is only known to its base.
    pending: list[type] = [] if base is object else [base]
    while pending:
        cls = pending.pop()
        if cls.__qualname__ == name.name and cls.__module__ == name.module:
            return cls
        pending += type.__subclasses__(cls)
    return None


def _new_class(name: Global, base: type, members: dict[str, Any]) -> Any:
    short = name.name.rpartition(".")[2]
    members |= {"__module__": name.module, "__qualname__": name.name}
    return type(short if short.isidentifier() else base.__name__, (base,), members)


class StandInMember:
    """A member of an enum that is not imported. It equals the real one, should that turn up."""

    def __init__(self, stored: Member) -> None:
        self.stored, self.name = stored, stored.name
        self.value = stored.value.text if isinstance(stored.value, Text) else stored.value

    def __eq__(self, other: object) -> bool:
        if isinstance(other, enum.Enum):
            return (name_of(type(other)), other.name) == (self.stored.enum, self.name)
        if isinstance(other, StandInMember):
            return other.stored == self.stored
        return self.value is not None and other == self.value

    def __hash__(self) -> int:
        return hash(self.name if self.value is None else self.value)  # as the real one does

    def __repr__(self) -> str:
        return f"<{self.stored.enum.name}.{self.name}>"


class StandInTuple(tuple[Any, ...]):
    """`collections.namedtuple` would do, but it evaluates the names of the fields."""

    _fields: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *values: Any, **named: Any) -> "StandInTuple":
        return tuple.__new__(cls, (*values, *(named[name] for name in cls._fields[len(values) :])))

    @classmethod
    def _make(cls, values: Iterable[Any]) -> "StandInTuple":
        return cls(*values)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: Any) -> "StandInTuple":
        return self._make((self._asdict() | changes).values())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{type(self).__name__}({fields})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_tuple, (name_of(type(self)), self._fields, tuple(self))


@functools.cache
def stand_in_tuple(name: Global, fields: tuple[str, ...]) -> Any:
    members: dict[str, Any] = {
        field: property(operator.itemgetter(index))
        for index, field in enumerate(fields)
        if not field.startswith("_")
    }
    return _new_class(name, StandInTuple, members | {"_fields": fields, "__match_args__": fields})


def _restore_tuple(name: Global, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return stand_in_tuple(name, fields)(*values)


class StandIn(OrderedDict[Any, Any]):
    """For a container class that is not imported: `out.logits`, `out["logits"]` and `out[0]`."""

    _tree: ClassVar[Tree]  # its children are all leaves

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return self.to_tuple()[key]
        return super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(OrderedDict.values(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._tree, list(OrderedDict.items(self)))


@functools.cache
def stand_in(tree: Tree) -> Any:
    """Registered with torch's pytree, so that torch's own tools see inside it."""
    from torch.fx._pytree import register_pytree_flatten_spec
    from torch.utils import _pytree as pytree

    keys = field_names(tree)
    members: dict[str, Any] = dict.fromkeys(tree.absent)
    members |= {key: property(operator.itemgetter(key)) for key in keys if isinstance(key, str)}
    members = {k: v for k, v in members.items() if not k.startswith("_") and k != "to_tuple"}
    cls = _new_class(tree.cls or Global("", ""), StandIn, members | {"_tree": tree})

    def flatten(value: Any) -> list[Any]:
        return [field(value, key) for key in keys]

    def flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], None]:
        return list(zip(map(pytree.MappingKey, keys), flatten(value), strict=True)), None

    pytree._private_register_pytree_node(
        cls,
        lambda value: (flatten(value), None),
        lambda values, _: cls(zip(keys, values, strict=True)),
        flatten_with_keys_fn=flatten_with_keys,
    )
    register_pytree_flatten_spec(cls, lambda value, _: flatten(value))
    return cls


def _restore(tree: Tree, items: list[tuple[Any, Any]]) -> Any:
    return stand_in(tree)(items)


def field_names(tree: Tree) -> list[str | int]:
    """The names of a class's or namedtuple's children, or their places if they have none."""
    names: list[str | int] = [key.text for key in tree.keys if isinstance(key, Text)]
    return names if len(names) == len(tree.children) else list(range(len(tree.children)))


def field(value: Any, key: str | int) -> Any:
    return value[key] if isinstance(value, dict) or isinstance(key, int) else getattr(value, key)
