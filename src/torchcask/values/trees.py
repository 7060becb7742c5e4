"""Call structures: torch's TreeSpec to the schema and back."""

import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils import _pytree as pytree

from torchcask import compat
from torchcask.errors import InvalidError, UnknownClassError, UnsupportedError
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema.arguments import Global, Text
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
    find_class,
    name_of,
    stand_in,
    stand_in_tuple,
)

CLASSES: dict[TreeKind, Any] = {
    "tuple": tuple,
    "list": list,
    "size": torch.Size,
    "deque": deque,
    "dict": dict,
    "ordered_dict": OrderedDict,
    "default_dict": defaultdict,
    "namedtuple": namedtuple,  # torch files every namedtuple under this function
}
_KINDS = {cls: kind for kind, cls in CLASSES.items()}
_FACTORIES = {name_of(cls): cls for cls in (list, dict, set, tuple, int, float, str, bool)}


def encode_tree(spec: pytree.TreeSpec, depth: int = 0) -> Tree:
    if spec.is_leaf():
        return Tree()
    check_limit("the nesting of inputs or outputs", depth, MAX_NESTING)
    children = tuple(encode_tree(child, depth + 1) for child in compat.children_of(spec))
    kind, context = _KINDS.get(spec.type, "class"), spec.context
    match kind:
        case "dict" | "ordered_dict":
            return Tree(kind, children, tuple(map(encode_argument, context)))
        case "default_dict":
            factory, keys = context
            if factory is not None and factory not in _FACTORIES.values():
                raise UnsupportedError(f"a defaultdict calls {factory!r}. Use a plain dict.")
            return Tree(
                kind, children, tuple(map(encode_argument, keys)), factory and name_of(factory)
            )
        case "namedtuple":
            return Tree(kind, children, tuple(map(Text, context._fields)), name_of(context))
        case "class" if issubclass(spec.type, StandIn):
            stored: Tree = spec.type._tree
            return replace(stored, children=children)
        case "class":
            return _encode_class(spec, children)
    return Tree(kind, children, context=encode_argument(context))


def _encode_class(spec: pytree.TreeSpec, children: tuple[Tree, ...]) -> Tree:
    cls = spec.type
    if issubclass(cls, torch.nn.Module):
        raise UnsupportedError(f"a {cls.__name__} module is an input. Make it a submodule instead.")
    names = _names_of_children(spec, len(children))
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    registered = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    registered_as = registered and registered.serialized_type_name
    return Tree(
        "class",
        children,
        tuple(map(Text, names)),
        name_of(cls),
        None if registered_as == pytree.NO_SERIALIZED_TYPE_NAME_FOUND else registered_as or None,
        encode_context(spec.context),
        tuple(name for name in fields if names and name not in names),
    )


def _names_of_children(spec: pytree.TreeSpec, count: int) -> list[str]:
    """What a stand-in will call them. Most classes keep the names in their context."""
    context = spec.context
    nested = context[0] if isinstance(context, list | tuple) and context else None
    for names in (context, nested, getattr(spec.type, "__match_args__", None)):
        listed = isinstance(names, list | tuple) and all(type(name) is str for name in names)
        if listed and len(names) == len(set(names)) == count:  # type: ignore[arg-type]
            return list(names)  # type: ignore[arg-type]
    node: Any = pytree.SUPPORTED_NODES[spec.type]
    try:
        pairs, _ = node.flatten_with_keys_fn(node.unflatten_fn([None] * count, context))
        names = [key.name if hasattr(key, "name") else key.key for key, _ in pairs]
    except Exception:  # the class has no names for them, or wants real values
        return []
    return names if all(type(name) is str for name in names) and len(set(names)) == count else []


def decode_tree(tree: Tree) -> pytree.TreeSpec:
    if tree.kind == "leaf":
        return pytree.tree_structure(0)
    return pytree.TreeSpec(*node_type(tree), [decode_tree(child) for child in tree.children])


def node_type(tree: Tree) -> tuple[Any, Any]:
    """The type and the context under which torch's pytree knows this container."""
    keys = [decode_argument(key) for key in tree.keys]
    try:
        distinct = len(set(keys)) == len(keys)
    except TypeError:
        distinct = False
    if not distinct:
        raise InvalidError("a container's keys are not distinct, hashable values")
    match tree.kind:
        case "dict" | "ordered_dict":
            return CLASSES[tree.kind], keys
        case "default_dict":
            return defaultdict, [tree.cls and _FACTORIES.get(tree.cls), keys]
        case "namedtuple":
            return namedtuple, _namedtuple(
                tree.cls or Global("", ""), tuple(map(str, field_names(tree)))
            )
        case "class":
            return _registered(tree) or (
                stand_in(replace(tree, children=(Tree(),) * len(tree.children))),
                None,
            )
    return CLASSES[tree.kind], decode_argument(tree.context)


def _namedtuple(name: Global, fields: tuple[str, ...]) -> Any:
    cls = find_class(name, tuple)
    return cls if getattr(cls, "_fields", None) == fields else stand_in_tuple(name, fields)


def is_named(cls: Any, tree: Tree) -> bool:
    """Whether a registered class is the one that `tree` was saved from."""
    if not isinstance(cls, type) or cls in _KINDS or issubclass(cls, StandIn):
        return False
    registered = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    same_name = registered is not None and registered.serialized_type_name == tree.registered_as
    return same_name or name_of(cls) == tree.cls


def _registered(tree: Tree) -> tuple[Any, Any] | None:
    found = [cls for cls in list(pytree.SUPPORTED_NODES) if is_named(cls, tree)]
    if tree.registered_as in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        # Classes that `make_dataclass` made can share a name, but not a registered one.
        preferred = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[tree.registered_as]
        found.sort(key=lambda cls: cls is preferred)
    try:
        return (found[-1], decode_context(tree.context)) if found else None
    except UnknownClassError:
        return None
