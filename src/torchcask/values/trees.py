"""Converts pytree structures from torch's TreeSpec to the schema and back."""

import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple
from typing import Any, TypeGuard

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch.utils import _pytree as pytree

from torchcask import compat
from torchcask.errors import InvalidError, UnknownClassError, UnsupportedError
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema.arguments import Argument, Global, Text
from torchcask.schema.program import Tree, TreeKind
from torchcask.values.arguments import (
    decode_argument,
    decode_context,
    encode_argument,
    encode_context,
)
from torchcask.values.classes import (
    StandIn,
    field_names,
    name_of,
    stand_in,
    tuple_class,
)

CLASSES: dict[TreeKind, Any] = {
    "tuple": tuple,
    "list": list,
    "size": torch.Size,
    "deque": deque,
    "dict": dict,
    "ordered_dict": OrderedDict,
    "default_dict": defaultdict,
    "namedtuple": namedtuple,  # torch registers all namedtuples under this function
}
_KINDS = {cls: kind for kind, cls in CLASSES.items()}
# The factories that a stored defaultdict may have. A file cannot name any other callable.
_FACTORIES = {name_of(cls): cls for cls in (list, dict, set, tuple, int, float, str, bool)}


class NodeType(Struct, frozen=True):
    """The type and the context under which torch's pytree knows a container."""

    cls: Any  # a class, or the function `namedtuple`
    context: Any


def encode_tree(spec: pytree.TreeSpec, depth: int = 0) -> Tree:
    if spec.is_leaf():
        return Tree()
    check_limit("the nesting of inputs or outputs", depth, MAX_NESTING)
    children = tuple(encode_tree(child, depth + 1) for child in compat.children_of(spec))
    kind = _KINDS.get(spec.type, "class")
    context = spec.context
    match kind:
        case "dict" | "ordered_dict":
            return Tree(kind, children, keys=_encode_keys(context))
        case "default_dict":
            factory, keys = context
            if factory is not None and factory not in _FACTORIES.values():
                raise UnsupportedError(f"a defaultdict calls {factory!r}. Use a plain dict.")
            factory_name = name_of(factory) if factory else None
            return Tree(kind, children, keys=_encode_keys(keys), cls=factory_name)
        case "namedtuple":
            fields = tuple(map(Text, context._fields))
            return Tree(kind, children, keys=fields, cls=name_of(context))
        case "class" if issubclass(spec.type, StandIn):
            stored: Tree = spec.type._tree
            return replace(stored, children=children)
        case "class":
            return _encode_class(spec, children)
    return Tree(kind, children, context=encode_argument(context))


def _encode_keys(keys: list[Any]) -> tuple[Argument, ...]:
    return tuple(map(encode_argument, keys))


def _encode_class(spec: pytree.TreeSpec, children: tuple[Tree, ...]) -> Tree:
    cls = spec.type
    if issubclass(cls, torch.nn.Module):
        raise UnsupportedError(f"a {cls.__name__} module is an input. Make it a submodule instead.")
    names = _names_of_children(spec, len(children))
    absent: tuple[str, ...] = ()
    if names and dataclasses.is_dataclass(cls):
        absent = tuple(field.name for field in dataclasses.fields(cls) if field.name not in names)
    return Tree(
        kind="class",
        children=children,
        keys=tuple(map(Text, names)),
        cls=name_of(spec.type),
        registered_as=_serialized_name(spec.type),
        context=encode_context(spec.context),
        absent=absent,
    )


def _serialized_name(cls: type) -> str | None:
    """The `serialized_type_name` that the class was registered with, if it was given one."""
    registered = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    if registered is None:
        return None
    if registered.serialized_type_name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        return None
    return registered.serialized_type_name or None


def _names_of_children(spec: pytree.TreeSpec, count: int) -> list[str]:
    """The field names for a stand-in of the class to use, or an empty list if none are found."""
    # Most classes keep the names as their context, or as its first item.
    context = spec.context
    first_item = context[0] if isinstance(context, list | tuple) and context else None
    for candidate in (context, first_item, getattr(spec.type, "__match_args__", None)):
        if _are_names(candidate, count):
            return list(candidate)
    # Otherwise, the class may report them when it flattens an instance that holds placeholders.
    node: Any = pytree.SUPPORTED_NODES[spec.type]
    try:
        instance = node.unflatten_fn([None] * count, context)
        keyed_children, _ = node.flatten_with_keys_fn(instance)
        names = [key.name if hasattr(key, "name") else key.key for key, _ in keyed_children]
    except Exception:  # The class has no keys for its children, or it rejects the placeholders.
        return []
    if all(type(name) is str for name in names) and len(set(names)) == count:
        return names
    return []


def _are_names(candidate: object, count: int) -> TypeGuard[list[str] | tuple[str, ...]]:
    """Whether `candidate` is a sequence of `count` distinct strings."""
    if not isinstance(candidate, list | tuple):
        return False
    if not all(type(name) is str for name in candidate):
        return False
    return len(candidate) == len(set(candidate)) == count


def decode_tree(tree: Tree) -> pytree.TreeSpec:
    if tree.kind == "leaf":
        return pytree.tree_structure(0)
    node = node_type(tree)
    return pytree.TreeSpec(node.cls, node.context, [decode_tree(child) for child in tree.children])


def node_type(tree: Tree) -> NodeType:
    """The root container of `tree` in this process. A class that is missing gets a stand-in."""
    keys = _decode_keys(tree)
    match tree.kind:
        case "dict" | "ordered_dict":
            return NodeType(CLASSES[tree.kind], keys)
        case "default_dict":
            factory = _FACTORIES.get(tree.cls) if tree.cls else None
            return NodeType(defaultdict, [factory, keys])
        case "namedtuple":
            fields = tuple(map(str, field_names(tree)))
            return NodeType(namedtuple, tuple_class(tree.cls or Global("", ""), fields))
        case "class":
            return _registered_class(tree) or _stand_in_class(tree)
    return NodeType(CLASSES[tree.kind], decode_argument(tree.context))


def _decode_keys(tree: Tree) -> list[Any]:
    keys = [decode_argument(key) for key in tree.keys]
    try:
        are_distinct = len(set(keys)) == len(keys)
    except TypeError:
        are_distinct = False
    if not are_distinct:
        raise InvalidError("a container's keys are not distinct, hashable values")
    return keys


def is_named(cls: Any, tree: Tree) -> bool:
    """Whether `cls` is the class that `tree` was saved from, by its own or its serialized name."""
    if not isinstance(cls, type) or cls in _KINDS or issubclass(cls, StandIn):
        return False
    registered = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    if registered is not None and registered.serialized_type_name == tree.registered_as:
        return True
    return name_of(cls) == tree.cls


def _registered_class(tree: Tree) -> NodeType | None:
    """None if the class is not registered, or if its context needs a class that is not imported."""
    candidates = [cls for cls in list(pytree.SUPPORTED_NODES) if is_named(cls, tree)]
    if not candidates:
        return None
    # Classes from `make_dataclass` can share a name, but not a serialized name. Where that does not
    # decide, the latest registration wins.
    cls = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(tree.registered_as or "")
    if tree.registered_as is None or cls not in candidates:
        cls = candidates[-1]
    try:
        return NodeType(cls, decode_context(tree.context))
    except UnknownClassError:
        return None


def _stand_in_class(tree: Tree) -> NodeType:
    # Nodes that differ only below their children share one stand-in.
    shallow = replace(tree, children=(Tree(),) * len(tree.children))
    return NodeType(stand_in(shallow), None)
