"""Finds the classes that a file names among those already imported, or makes stand-ins."""

import enum
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torchcask.schema.arguments import Global, Member, Text
from torchcask.schema.program import Tree


def name_of(thing: Any) -> Global:
    """The name under which a file refers to a class or a function."""
    return Global(str(thing.__module__), str(thing.__qualname__))


def find(name: Global) -> object:
    """The object of this name in an imported module, or None.

    It reads each `__dict__` directly, since `getattr` on a lazy module would import more.
    """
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
    # A class that was defined inside a function can be found only among its base's subclasses.
    pending: list[type] = [] if base is object else [base]
    while pending:
        cls = pending.pop()
        if cls.__qualname__ == name.name and cls.__module__ == name.module:
            return cls
        pending += type.__subclasses__(cls)
    return None


def find_enum(name: Global, members: Mapping[str, object]) -> type[enum.Enum] | None:
    """The enum of this name, if it is imported and still has just these members."""
    cls: type[enum.Enum] | None = find_class(name, enum.Enum)
    if cls is None or {each.name: each.value for each in cls} != members:
        return None
    return cls


def tuple_class(name: Global, fields: tuple[str, ...]) -> Any:
    """The namedtuple, if it is imported and still has these fields, or else a stand-in."""
    cls = find_class(name, tuple)
    return cls if getattr(cls, "_fields", None) == fields else stand_in_tuple(name, fields)


def _new_class(name: Global, base: type, members: dict[str, Any]) -> Any:
    """A subclass of `base` that presents itself under the name of the class it stands in for."""
    short_name = name.name.rpartition(".")[2]
    if not short_name.isidentifier():
        short_name = base.__name__
    namespace = members | {"__module__": name.module, "__qualname__": name.name}
    return type(short_name, (base,), namespace)


class StandInMember:
    """A member of an enum that is not imported. It compares equal to the real member."""

    def __init__(self, stored: Member) -> None:
        self.stored = stored
        self.name = stored.name
        self.value = stored.value.text if isinstance(stored.value, Text) else stored.value

    def __eq__(self, other: object) -> bool:
        if isinstance(other, enum.Enum):
            return name_of(type(other)) == self.stored.enum and other.name == self.name
        if isinstance(other, StandInMember):
            return other.stored == self.stored
        return self.value is not None and other == self.value

    def __hash__(self) -> int:
        # This is the real member's hash, so that either finds the other in a dict.
        return hash(self.name if self.value is None else self.value)

    def __repr__(self) -> str:
        return f"<{self.stored.enum.name}.{self.name}>"


class StandInTuple(tuple[Any, ...]):
    """The base of the stand-ins for namedtuple classes that are not imported.

    `collections.namedtuple` is not used, because it puts the field names into code that it runs.
    """

    _fields: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *values: Any, **named: Any) -> "StandInTuple":
        remaining = [named[name] for name in cls._fields[len(values) :]]
        return tuple.__new__(cls, (*values, *remaining))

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
    """The subclass of `StandInTuple` for the namedtuple with this name and these fields."""
    members: dict[str, Any] = {
        field: property(operator.itemgetter(index))
        for index, field in enumerate(fields)
        if not field.startswith("_")
    }
    members["_fields"] = fields
    members["__match_args__"] = fields
    return _new_class(name, StandInTuple, members)


def _restore_tuple(name: Global, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return stand_in_tuple(name, fields)(*values)


class StandIn(OrderedDict[Any, Any]):
    """The base of the stand-ins for pytree classes that are not imported.

    Like the model outputs of transformers, it supports `out.logits`, `out["logits"]` and `out[0]`.
    """

    _tree: ClassVar[Tree]  # the stored node, with a leaf for each child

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
    """The subclass of `StandIn` for this pytree node. Each child of `tree` must be a leaf."""
    keys = field_names(tree)
    fields: dict[str, property | None] = dict.fromkeys(tree.absent)
    for key in keys:
        if isinstance(key, str):
            fields[key] = property(operator.itemgetter(key))
    # The names come from a file, and must not replace special methods or the stand-in's own.
    members: dict[str, Any] = {
        name: member
        for name, member in fields.items()
        if not name.startswith("_") and name != "to_tuple"
    }
    members["_tree"] = tree
    cls = _new_class(tree.cls or Global("", ""), StandIn, members)
    _register_pytree_node(cls, keys)
    return cls


def _register_pytree_node(cls: type[StandIn], keys: list[str | int]) -> None:
    """Lets torch's own tools, such as export and the compiler, see inside a stand-in."""
    from torch.fx._pytree import register_pytree_flatten_spec
    from torch.utils import _pytree as pytree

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


def _restore(tree: Tree, items: list[tuple[Any, Any]]) -> Any:
    return stand_in(tree)(items)


def field_names(tree: Tree) -> list[str | int]:
    """The names of a class's or namedtuple's children, or their indices if they have none."""
    names: list[str | int] = [key.text for key in tree.keys if isinstance(key, Text)]
    return names if len(names) == len(tree.children) else list(range(len(tree.children)))


def field(value: Any, key: str | int) -> Any:
    """The child of a container for one of its `field_names`."""
    if isinstance(value, dict) or isinstance(key, int):
        return value[key]
    return getattr(value, key)
