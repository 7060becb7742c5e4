"""Takes the arguments and results of modules apart, one level at a time."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from torchcask.errors import UnsupportedError
from torchcask.modules.records import state_of
from torchcask.schema.arguments import Argument
from torchcask.schema.program import Tree
from torchcask.values.arguments import encode_argument
from torchcask.values.trees import encode_tree

_SEQUENCES: dict[type, Any] = {tuple: "tuple", list: "list", torch.Size: "size"}
_LEAF = pytree.tree_structure(0)


class Container(NamedTuple):
    tree: Tree  # whose children are all leaves
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]  # makes its like from other children


def split(value: Any) -> Container | None:
    """None for anything but a pytree container that a file can describe."""
    cls = type(value)
    if cls in _SEQUENCES:
        return Container(Tree(_SEQUENCES[cls], (Tree(),) * len(value)), list(value), cls)
    node_type = pytree._get_node_type(value)
    if node_type not in pytree.SUPPORTED_NODES or isinstance(value, torch.nn.Module):
        return None
    node = pytree.SUPPORTED_NODES[node_type]
    children, context = node.flatten_fn(value)
    try:
        tree = encode_tree(pytree.TreeSpec(node_type, context, [_LEAF] * len(children)))
    except UnsupportedError:
        return None
    return Container(tree, list(children), lambda others: node.unflatten_fn(others, context))


def plain_form(value: Any) -> tuple[Argument] | None:
    """The value as a constant, in a tuple of one. None if it holds anything but plain values."""
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) in _SEQUENCES:
            pending += item
        elif type(item) is dict:
            pending += item.values()
        elif item.__class__ is not type(item):  # a proxy
            return None
    try:
        return (encode_argument(value),)
    except UnsupportedError:
        return None


def is_object(value: Any) -> bool:
    """Whether a value that is no container passes between modules as a record."""
    if isinstance(value, torch.Tensor | torch.nn.Module | int | float | torch.dtype):
        return False
    return isinstance(value, slice) or plain_form(value) is None


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that is in the value's containers and objects, each with the path to it."""
    container = split(value)
    if container:
        for step, child in zip(container.tree.steps(), container.children, strict=True):
            yield from leaves(child, path + step)
    elif is_object(value):
        for key, field in state_of(value).fields.items():
            yield f"{path}.{key}", field
    else:
        yield path, value


def map_outer(value: Any, change: Callable[[Any], Any]) -> Any:
    """The value with `change` applied to all in it that is not a container, such as an object."""
    container = split(value)
    if container is None:
        return change(value)
    return container.rebuild([map_outer(child, change) for child in container.children])


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy with other tensors, which `change` is asked for in the order of `leaves`."""

    def change_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return change(leaf)
        if not is_object(leaf):
            return leaf
        fields = state_of(leaf).fields.values()
        memo = {id(each): change(each) for each in fields if isinstance(each, torch.Tensor)}
        return copy.deepcopy(leaf, memo)

    return map_outer(value, change_leaf)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
