"""Follows the model's use of a module's tables of children and weights, as in a loop over them."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import nn

from torchcask.modules.layers import CONTAINERS
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.tracing.recorder import Recorder, recording

TABLES = ("_parameters", "_buffers", "_modules")


class WatchedTable(MutableMapping[str, Any]):
    """Stands for one of a module's `TABLES`."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        self._owner = owner
        self._name = name
        self._table: dict[str, Any] = vars(owner)[name]

    def __getitem__(self, key: str) -> Any:
        value = self._table[key]
        recorder = recording()
        if recorder and value is not None:
            recorder.frame.note_read(self._owner, key, value, isinstance(self._owner, CONTAINERS))
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self._table[key] = value

    def __delitem__(self, key: str) -> None:
        del self._table[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


def watch(recorder: Recorder, module: nn.Module, name: str) -> WatchedTable:
    """A loop is written out, and so holds only for the items that the table has now."""
    if name == "_modules" and isinstance(module, CONTAINERS):
        _guard_keys(recorder, module, name)
    else:
        recorder.frame.tables[id(module), name] = module
    return WatchedTable(module, name)


def guard_loops(recorder: Recorder) -> None:
    """At the end of a call that computed with something that only a loop had found.

    Libraries often walk the whole tree just to learn a dtype, which no change should then stop.
    """
    if recorder.frame.computes_with_found:
        for (_, name), module in list(recorder.frame.tables.items()):
            _guard_keys(recorder, module, name)


def _guard_keys(recorder: Recorder, module: nn.Module, name: str) -> None:
    holder = recorder.module_name(module)
    if holder:
        own = vars(module)
        is_children = name == "_modules"
        keys = own[name] if is_children else (*own["_parameters"], *own["_buffers"])
        listed = recorder.lookup(m.CHILDREN if is_children else m.WEIGHTS, holder)
        recorder.guard(listed, m.Pattern("equal", a.Tuple(tuple(map(a.Text, keys)))))
