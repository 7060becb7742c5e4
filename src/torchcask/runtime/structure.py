"""Takes a call's containers apart, checking them, and puts its results together."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import _pytree as pytree

from torchcask.errors import InputError
from torchcask.schema.program import Tree
from torchcask.values.classes import StandIn, field, field_names
from torchcask.values.trees import CLASSES, is_named, node_type

Flatten = Callable[[Any, list[Any]], None]  # appends a value's leaves
Build = Callable[[Iterator[Any]], Any]  # takes the leaves that it needs


def keys_of(tree: Tree) -> list[Any]:
    """The key, field name or index of each child."""
    if "dict" not in tree.kind:
        return field_names(tree)
    context = node_type(tree)[1]
    return list(context[1] if tree.kind == "default_dict" else context)


def flattener(tree: Tree, path: str) -> Flatten:
    if tree.kind == "leaf":
        return lambda value, flat: flat.append(value)
    pairs = zip(tree.children, tree.steps(), strict=True)
    parts = [flattener(child, path + step) for child, step in pairs]
    split, wanted = _splitter(tree)

    def flatten(value: Any, flat: list[Any]) -> None:
        items = split(value)
        if items is None or len(items) != len(parts):
            raise InputError(f"input {path} is {_sketch(value)}; it must be {wanted}.")
        for part, item in zip(parts, items, strict=True):
            part(item, flat)

    return flatten


def _sketch(value: Any) -> str:
    name = type(value).__name__
    if isinstance(value, dict):
        return f"a {name} with the keys {list(value)!r:.200}"
    return f"a {name} of {len(value)}" if isinstance(value, list | tuple | deque) else f"a {name}"


def _splitter(tree: Tree) -> tuple[Callable[[Any], Any], str]:
    """A function from a container to its items, or to None if it is the wrong one; and its kind."""
    cls, context = node_type(tree)
    names = field_names(tree)
    if tree.kind in ("tuple", "size"):
        kinds = (tuple, CLASSES["size"])
        return lambda v: v if type(v) in kinds else None, f"a tuple of {len(names)}"
    if tree.kind in ("list", "deque"):
        return lambda v: v if isinstance(v, cls) else None, f"a {cls.__name__} of {len(names)}"
    if tree.kind == "namedtuple":
        fields = tuple(names)
        return (
            lambda v: v if isinstance(v, tuple) and getattr(v, "_fields", None) == fields else None,
            f"a namedtuple with the fields {names}",
        )
    if tree.kind == "class":
        wanted = f"a {tree.cls and tree.cls.name} with the fields {names}"
        return lambda value: _fields_of(value, tree, cls, context, names), wanted
    keys = keys_of(tree)

    def values(value: Any) -> list[Any] | None:
        if not isinstance(value, cls) or len(value) != len(keys):
            return None
        if cls is OrderedDict and list(value) != keys:
            return None
        return [value[key] for key in keys] if all(key in value for key in keys) else None

    return values, f"a {cls.__name__} with the keys {keys}"


def _fields_of(value: Any, tree: Tree, cls: Any, context: Any, names: list[str | int]) -> Any:
    kind = type(value)
    if not issubclass(kind, StandIn) and (kind is cls or is_named(kind, tree)):
        if kind not in pytree.SUPPORTED_NODES:
            return _by_name(value, tree, names)
        items, found = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
        # The class may have been imported since the load.
        return items if found == (context if kind is cls else node_type(tree)[1]) else None
    stands_in = issubclass(kind, StandIn) or issubclass(cls, StandIn)
    return _by_name(value, tree, names) if stands_in else None


def _by_name(value: Any, tree: Tree, names: list[str | int]) -> list[Any] | None:
    """Without the class, any dict or object with its fields will do."""
    try:
        if isinstance(value, dict):
            extra = [dict.__getitem__(value, key) for key in value if key not in names]
        else:
            extra = [getattr(value, name, None) for name in tree.absent]
        return None if any(v is not None for v in extra) else [field(value, name) for name in names]
    except (AttributeError, LookupError, TypeError):
        return None


def builder(tree: Tree) -> Build:
    if tree.kind == "leaf":
        return next
    parts = [builder(child) for child in tree.children]
    make = _maker(tree)
    return lambda flat: make([part(flat) for part in parts])


def _maker(tree: Tree) -> Callable[[list[Any]], Any]:
    cls, context = node_type(tree)
    if tree.kind in ("tuple", "list", "size"):
        return cls  # type: ignore[no-any-return]
    if tree.kind == "namedtuple":
        return lambda items: context(*items)
    unflatten = pytree.SUPPORTED_NODES[cls].unflatten_fn
    return lambda items: unflatten(items, context)
