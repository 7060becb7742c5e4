"""Objects of the model's own classes, such as a cache, as they pass between loaded modules.

The code that used such an object is stored, so only the tensors and sizes in it are still needed.
Its layout is a digest of all else in it, by which a module tells the states that it has code for.
"""

import enum
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import xxhash

from torchcask.errors import InputError

_DEEPEST = 8
_FIELDS = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.dtype, torch.device)
_PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, range)
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.nn.Module)


class Record:
    """Stands for an object. Its tensors are attributes, as in `posterior.mean`."""

    def __init__(
        self, name: str, layout: str = "", fields: Mapping[str, Any] | None = None
    ) -> None:
        self._name = name
        self._layout = layout
        self._fields = dict(fields or {})

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", {})
        if name not in fields:
            raise AttributeError(
                f"this stands for a {vars(self).get('_name')}, and has only its tensors: {name!r} "
                f"is none of {list(fields)!r:.400}. Its methods were not stored."
            )
        return fields[name]

    def __repr__(self) -> str:
        return f"<{self._name} with {len(self._fields)} values>"


class State(NamedTuple):
    name: str  # of its class
    layout: str
    fields: dict[str, Any]  # by their paths, such as `layers.0.keys`


def state_of(value: object) -> State:
    """What a record would hold for this object."""
    if isinstance(value, Record):
        return State(value._name, value._layout, dict(value._fields))
    fields: dict[str, Any] = {}
    words: list[str] = []
    _visit(value, (), fields, words, set())
    layout = xxhash.xxh3_64_hexdigest(repr(words).encode())
    return State(type(value).__name__, layout, fields)


def _visit(
    value: Any, path: tuple[str, ...], fields: dict[str, Any], words: list[str], seen: set[int]
) -> None:
    words.append(".".join(path))
    if isinstance(value, _FIELDS):
        fields[".".join(path)] = value
    elif isinstance(value, _PLAIN):
        words.append(repr(value))
    elif isinstance(value, _OPAQUE):
        words.append(str(getattr(value, "__qualname__", None)))
    elif isinstance(value, set | frozenset):
        words += sorted(repr(item) for item in value if isinstance(item, _PLAIN))
    elif len(path) < _DEEPEST and id(value) not in seen:
        words.append(type(value).__name__)
        seen.add(id(value))
        for key, item in _items(value):
            _visit(item, (*path, str(key)), fields, words, seen)
        seen.remove(id(value))


def _items(value: Any) -> list[tuple[object, object]]:
    items: list[tuple[object, object]] = []
    if isinstance(value, dict):
        items += dict.items(value)
    elif isinstance(value, list | tuple):
        items += enumerate(value)
    elif isinstance(value, slice):
        items += enumerate((value.start, value.stop, value.step))
    elif hasattr(value, "__array_interface__"):
        items.append(("bytes", value.tobytes()))
    slots = getattr(type(value), "__slots__", ())
    items += [(name, getattr(value, name, None)) for name in slots if not name.startswith("__")]
    return items + list(getattr(value, "__dict__", {}).items())


def has_layout(value: object, layout: str) -> bool:
    found = value._layout if isinstance(value, Record) else state_of(value).layout
    return found == layout


def field(value: object, key: str) -> Any:
    return (value._fields if isinstance(value, Record) else state_of(value).fields)[key]


def update(value: object, layout: str, changes: Mapping[str, Any], removed: list[str]) -> None:
    if not isinstance(value, Record):
        raise InputError(
            f"the model changes the {type(value).__name__} that it is given, and the code of that "
            "class was not stored. Pass the one that an earlier call of the loaded model returned."
        )
    value._layout = layout
    value._fields.update(changes)
    for key in removed:
        del value._fields[key]
