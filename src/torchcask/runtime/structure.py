"""Flattens a call's input pytrees while checking their structure, and builds its output pytree."""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from msgspec import Struct
from torch.utils import _pytree as pytree

from torchcask.errors import InputError
from torchcask.schema.program import Tree
from torchcask.values.classes import StandIn, field, field_names
from torchcask.values.trees import NodeType, is_named, node_type

# Appends the leaves of a value to a list.
Flatten = Callable[[Any, list[Any]], None]
# Builds a value from the next leaves of an iterator.
Build = Callable[[Iterator[Any]], Any]
# Returns the children of a container, or None if it is not the expected kind of container.
_Split = Callable[[Any], Collection[Any] | None]


class Splitter(Struct, frozen=True):
    split: _Split
    expected: str  # describes the container in error messages


def keys_of(tree: Tree) -> list[Any]:
    """The key, field name or index of each child."""
    if tree.kind in ("dict", "ordered_dict"):
        return list(node_type(tree).context)
    if tree.kind == "default_dict":
        _factory, keys = node_type(tree).context
        return list(keys)
    return field_names(tree)


def flattener(tree: Tree, path: str) -> Flatten:
    """A function that flattens values of this structure. Its errors call the value `path`."""
    if tree.kind == "leaf":
        return lambda value, flat: flat.append(value)
    child_flatteners = [
        flattener(child, path + step)
        for child, step in zip(tree.children, tree.steps(), strict=True)
    ]
    splitter = splitter_of(tree)
    split = splitter.split
    expected = splitter.expected

    def flatten(value: Any, flat: list[Any]) -> None:
        children = split(value)
        if children is None or len(children) != len(child_flatteners):
            raise InputError(f"input {path} is {describe_value(value)}; it must be {expected}.")
        for flatten_child, child in zip(child_flatteners, children, strict=True):
            flatten_child(child, flat)

    return flatten


def describe_value(value: object) -> str:
    name = type(value).__name__
    if isinstance(value, dict):
        return f"a {name} with the keys {list(value)!r:.200}"
    if isinstance(value, list | tuple | deque):
        return f"a {name} of {len(value)}"
    return f"a {name}"


def splitter_of(tree: Tree) -> Splitter:
    node = node_type(tree)
    names = field_names(tree)
    match tree.kind:
        case "tuple" | "size":
            return Splitter(_split_tuple, f"a tuple of {len(names)}")
        case "list" | "deque":
            return Splitter(_sequence_split(node.cls), f"a {node.cls.__name__} of {len(names)}")
        case "namedtuple":
            expected = f"a namedtuple with the fields {names}"
            return Splitter(_namedtuple_split(tuple(names)), expected)
        case "class":
            expected = f"a {tree.cls and tree.cls.name} with the fields {names}"
            return Splitter(_class_split(tree, node, names), expected)
    keys = keys_of(tree)
    return Splitter(_dict_split(node.cls, keys), f"a {node.cls.__name__} with the keys {keys}")


def _split_tuple(value: Any) -> Collection[Any] | None:
    # The type must be exact, since a namedtuple is another kind of pytree node.
    return value if type(value) in (tuple, torch.Size) else None


def _sequence_split(cls: type[Collection[Any]]) -> _Split:
    return lambda value: value if isinstance(value, cls) else None


def _namedtuple_split(fields: tuple[str | int, ...]) -> _Split:
    def split(value: Any) -> Collection[Any] | None:
        if isinstance(value, tuple) and getattr(value, "_fields", None) == fields:
            return value
        return None

    return split


def _dict_split(cls: type[dict[Any, Any]], keys: list[Any]) -> _Split:
    def split(value: Any) -> Collection[Any] | None:
        if not isinstance(value, cls) or len(value) != len(keys):
            return None
        if cls is OrderedDict and list(value) != keys:
            return None
        if not all(key in value for key in keys):
            return None
        return [value[key] for key in keys]

    return split


def _class_split(tree: Tree, node: NodeType, names: list[str | int]) -> _Split:
    """For a registered class. `node.cls` is a stand-in if the class was not imported at load."""
    cls = node.cls
    context = node.context

    def split(value: Any) -> Collection[Any] | None:
        kind = type(value)
        if issubclass(kind, StandIn):
            return _fields_by_name(value, tree, names)
        if kind is not cls and not is_named(kind, tree):
            return _fields_by_name(value, tree, names) if issubclass(cls, StandIn) else None
        if kind not in pytree.SUPPORTED_NODES:
            return _fields_by_name(value, tree, names)
        children, found_context = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
        # A class that was imported after the load has a context that could not be decoded then.
        expected_context = context if kind is cls else node_type(tree).context
        return children if found_context == expected_context else None

    return split


def _fields_by_name(value: Any, tree: Tree, names: list[str | int]) -> list[Any] | None:
    """Without the real class, any dict or object will do that has these fields and no others."""
    try:
        if isinstance(value, dict):
            others = [dict.__getitem__(value, key) for key in value if key not in names]
        else:
            others = [getattr(value, name, None) for name in tree.absent]
        if any(other is not None for other in others):
            return None
        return [field(value, name) for name in names]
    except (AttributeError, LookupError, TypeError):
        return None


def builder(tree: Tree) -> Build:
    """A function that builds a value of this structure from its leaves."""
    if tree.kind == "leaf":
        return next
    child_builders = [builder(child) for child in tree.children]
    construct = constructor(tree)
    return lambda flat: construct([build_child(flat) for build_child in child_builders])


def constructor(tree: Tree) -> Callable[[list[Any]], Any]:
    """A function that makes this container from a list of its children."""
    node = node_type(tree)
    cls = node.cls
    context = node.context
    if tree.kind in ("tuple", "list", "size"):
        return cls  # type: ignore[no-any-return]
    if tree.kind == "namedtuple":
        # The context of a namedtuple is its class.
        return lambda children: context(*children)
    unflatten = pytree.SUPPORTED_NODES[cls].unflatten_fn
    return lambda children: unflatten(children, context)
