"""Lists, dicts, tuples, optionals and enums."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torchcask.transpile.equivalents.numbers import add, narrowed


def _is_equal(a: Any, b: Any) -> bool:
    """Python's containers take an object to equal itself, and the interpreter's do not."""
    return bool(a == b)


def _are_equal(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(_is_equal(*pair) for pair in zip(a, b, strict=True))


def _index(items: list[Any], wanted: Any) -> int:
    for index, item in enumerate(items):
        if _is_equal(item, wanted):
            return index
    raise ValueError(f"{wanted} is not in list")


def _contains(items: list[Any] | dict[Any, Any], wanted: Any) -> bool:
    if isinstance(items, dict):
        return wanted in items
    return any(_is_equal(item, wanted) for item in items)


def take_slice(items: Any, start: int | None, stop: int | None, step: int) -> Any:
    """Older scripts have the largest integer for a bound that was left out."""
    bounds = [None if type(each) is int and each == 2**63 - 1 else each for each in (start, stop)]
    return items[bounds[0] : bounds[1] : step]


def _set_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _extend(items: list[Any], more: list[Any]) -> list[Any]:
    items.extend(more)
    return items


def _repeat(items: list[Any], count: int) -> list[Any]:
    items[:] = items * count
    return items


def _sum(numbers: list[Any], start: Any = 0) -> Any:
    """From 3.12 on, Python's own `sum` rounds floats otherwise."""
    for number in numbers:
        start = add(start, number)
    return start


def _pop_first(mapping: dict[Any, Any]) -> tuple[Any, Any]:
    if not mapping:
        raise KeyError("popitem(): dictionary is empty")
    key = next(iter(mapping))
    return key, mapping.pop(key)


def _unwrap(optional: Any) -> Any:
    if optional is None:
        raise ValueError("Unwrapping null optional")
    return optional


def _same(value: Any) -> Any:
    return value


_ITEM_TYPES = ("int", "float", "bool", "str", "Tensor")

EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **{f"aten::eq.{kind}_list": _are_equal for kind in _ITEM_TYPES},
    **{f"aten::ne.{kind}_list": lambda a, b: not _are_equal(a, b) for kind in _ITEM_TYPES},
    **{f"aten::index.list_{kind}": _index for kind in _ITEM_TYPES},
    **{
        f"aten::count.{kind}": lambda items, wanted: sum(_is_equal(each, wanted) for each in items)
        for kind in _ITEM_TYPES
    },
    "aten::len": len,
    "aten::__getitem__": operator.getitem,
    "aten::select.t": operator.getitem,
    "prim::TupleIndex": operator.getitem,
    "aten::_set_item": _set_item,
    "aten::Delete": operator.delitem,
    "aten::__contains__": _contains,
    "aten::slice.t": take_slice,
    "aten::append": _append,
    "aten::extend": _extend,
    "aten::add_.t": _extend,
    "aten::mul_.t": _repeat,
    "aten::insert": lambda items, index, item: items.insert(index, item),
    "aten::remove": lambda items, wanted: items.pop(_index(items, wanted)),
    "aten::reverse": lambda items: items.reverse(),
    "aten::sort": lambda items, reverse: items.sort(reverse=reverse),
    "aten::sorted": sorted,
    "aten::list.t": list,
    "aten::Size": _same,
    "prim::rangelist": lambda count: list(range(count)),
    "aten::all": all,
    "aten::any": any,
    "aten::sum": lambda numbers: narrowed(_sum(numbers)),
    "aten::sum.float": lambda numbers: _sum(numbers, 0.0),
    "aten::sum.complex": lambda numbers: _sum(numbers, 0j),
    "aten::clear": lambda container: container.clear(),
    "aten::copy": lambda container: container.copy(),
    "aten::pop": lambda container, *arguments: container.pop(*arguments),
    "aten::dict": dict,
    "aten::keys": lambda mapping: list(mapping.keys()),
    "aten::values": lambda mapping: list(mapping.values()),
    "aten::items": lambda mapping: list(mapping.items()),
    "aten::get": lambda mapping, key, default=None: mapping.get(key, default),
    "aten::setdefault": lambda mapping, key, default: mapping.setdefault(key, default),
    "aten::update": lambda mapping, other: mapping.update(other),
    "aten::popitem": _pop_first,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::_unwrap_optional": _unwrap,
    "prim::unchecked_cast": _same,
    "prim::unchecked_unwrap_optional": _same,
    "prim::IfThenElse": lambda condition, one, other: one if condition else other,
    "prim::EnumName": lambda member: member.name,
    "prim::EnumValue": lambda member: member.value,
    "aten::_infer_size": lambda a, b: list(torch.broadcast_shapes(a, b)),
    "aten::broadcast_shapes": lambda a, b: list(torch.broadcast_shapes(a, b)),
    "prim::BroadcastSizes": lambda *shapes: list(torch.broadcast_shapes(*shapes)),
    "aten::_size_if_not_equal": lambda size, other: None if size == other else size,
}
