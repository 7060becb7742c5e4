"""Remembers the Python side of a model, and puts it back."""

import sys
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn

_DEEPEST = 4  # objects in objects, below a module
_LARGEST_ARRAY = 1 << 20  # in bytes. A larger one is more likely a table than a counter.
_VERY_MANY = 10**9 - 1  # One more is a multiple of most periods.
_PLAIN = frozenset((bool, int, float, str, type(None)))


class Snapshot:
    """The attributes of each module, and the contents of the containers and objects among them."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(root.modules())
        self.tensors: list[torch.Tensor] = []
        # Any run changes these, as it sets modes and swaps buffers.
        own: list[Any] = [(vars(each), each._parameters, each._buffers) for each in self.modules]
        self._tables = [(table, dict(table)) for tables in own for table in tables]
        self._seen = {id(table) for table, _ in self._tables}
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []  # each with a copy
        # The places in dicts, lists and arrays at which a run has changed a number.
        self.counters: dict[tuple[int, object], Any] = {}
        self._empty: list[Any] = []  # Most containers are, being tables of hooks.
        self._copies: list[tuple[Any, list[Any]]] = []
        for table, _ in self._tables:
            self._visit_all(table.values(), 0)

    def _visit_all(self, values: Any, depth: int) -> None:
        for value in values:
            if type(value) in _PLAIN or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, dict | list | set | deque):
                contents = _contents(value) if value else []
                if contents:
                    self._copies.append((value, contents))
                    self._visit_all(contents, depth)
                else:
                    self._empty.append(value)
            elif isinstance(value, torch.Tensor):
                self.tensors.append(value)
                self._visit_all([vars(value)], depth + 1)
            elif isinstance(value, np.ndarray):
                if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                    self._arrays.append((value, value.copy()))
            elif isinstance(value, tuple):
                self._visit_all(value, depth)
            elif depth < _DEEPEST and _holds_model_state(type(value)):
                self._visit_all([getattr(value, "__dict__", None)], depth + 1)

    def restore(self) -> bool:
        """Returns whether a container or an object had changed."""
        for table, saved in self._tables:
            if list(table) != list(saved):
                table.clear()
            table.update(saved)
        changed: list[tuple[Any, list[Any]]] = [(each, []) for each in filter(None, self._empty)]
        for container, before in self._copies:
            if list(map(id, _contents(container))) != list(map(id, before)):
                changed.append((container, before))
        for container, before in changed:
            self._note_counters(container, before)
            _refill(container, before)
        arrays = [pair for pair in self._arrays if pair[0].tobytes() != pair[1].tobytes()]
        for array, copy in arrays:
            self.counters[id(array), ...] = array
            array[...] = copy
        return bool(changed or arrays)

    def _note_counters(self, container: Any, before: list[Any]) -> None:
        now = _contents(container)
        if len(now) == len(before) and isinstance(container, dict | list):
            keys = [*container, *container] if isinstance(container, dict) else range(len(now))
            for key, old, new in zip(keys, before, now, strict=True):
                if type(old) in (int, float) and type(new) in (int, float) and old != new:
                    self.counters[id(container), key] = container

    def age(self) -> None:
        for (_, key), container in self.counters.items():
            container[key] = _VERY_MANY


def _contents(container: Any) -> list[Any]:
    """Of a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        container.update(dict(zip(contents[:half], contents[half:], strict=True)))
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _holds_model_state(cls: type) -> bool:
    """Python's own objects, such as loggers and queues, may be in use on other threads."""
    is_pythons = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    is_users = not is_pythons or cls.__module__ == "__main__"
    return cls is types.SimpleNamespace or (is_users and not issubclass(cls, type))
