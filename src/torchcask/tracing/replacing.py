"""Replaces attributes of torch and of Python for a while. One thread does so at a time."""

import contextlib
import importlib._bootstrap
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchcask import compat

LOCK = threading.RLock()
_MISSING = object()


class _Replacement(NamedTuple):
    owner: Any
    name: str
    before: object
    value: object

    def apply(self) -> None:
        setattr(self.owner, self.name, self.value)

    def undo(self) -> None:
        if self.before is _MISSING:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.before)


_IN_FORCE: list[_Replacement] = []


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    replacement = _Replacement(owner, name, vars(owner).get(name, _MISSING), value)
    with LOCK:
        replacement.apply()
        _IN_FORCE.append(replacement)
        try:
            yield
        finally:
            _IN_FORCE.pop()
            replacement.undo()


@contextlib.contextmanager
def sparing_imports() -> Iterator[None]:
    """Undoes all replacements during an import, which could keep one in a table for good."""
    bootstrap: Any = importlib._bootstrap  # Every import of a new module goes through it.
    find_and_load = bootstrap._find_and_load
    thread = threading.get_ident()

    def find_and_load_unpatched(*args: Any) -> Any:
        undone = list(_IN_FORCE) if threading.get_ident() == thread else []
        for replacement in reversed(undone):
            replacement.undo()
        try:
            return find_and_load(*args)
        finally:
            for replacement in undone:
                replacement.apply()

    with replaced(bootstrap, "_find_and_load", find_and_load_unpatched):
        yield


@contextlib.contextmanager
def as_in_export(is_so: bool = True) -> Iterator[None]:
    """Libraries then leave out their checks of values, their caches and their shortcuts."""
    with compat.export_session(), contextlib.ExitStack() as stack:
        for name, value in compat.export_flags(is_so).items():
            stack.enter_context(replaced(torch.compiler, name, value))
        yield
