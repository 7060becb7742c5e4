"""Stand-ins, during a trace, for the classes and built-ins that cannot be patched in place."""

import builtins
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchcask.operators.functions import find_function
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.tracing.frames import Proxy, StandInClass
from torchcask.tracing.inventory import Inventory
from torchcask.tracing.proxies import compute
from torchcask.tracing.recorder import recording

_LEGACY_CLASSES = "Bool Byte Double Float Half Int Long"


def stand_ins(inventory: Inventory) -> Iterator[tuple[Any, str, Any]]:
    """Each with the object that is to have it, and its name there."""
    for prefix in _LEGACY_CLASSES.split():
        name = f"{prefix}Tensor"
        yield torch, name, StandInClass(getattr(torch, name), _legacy_tensor)
    replacements: dict[str, Any] = {"isinstance": _isinstance}
    if not inventory.is_cautious:  # `type(size) is int` would be false.
        replacements |= {cls.__name__: StandInClass(cls, _converted) for cls in (int, float)}
    # Only the model's own source files get these, since all of Python uses the built-ins.
    for namespace in _namespaces(inventory):
        for name, value in replacements.items():
            if name not in vars(namespace):
                yield namespace, name, value


def _namespaces(inventory: Inventory) -> list[Any]:
    classes = {cls for module in inventory.modules for cls in type(module).__mro__}
    names = {cls.__module__ for cls in classes if issubclass(cls, nn.Module)}
    forwards = (getattr(vars(cls).get("forward"), "__module__", None) for cls in classes)
    names.update(filter(None, forwards))
    own = (name for name in names if name.partition(".")[0] not in ("torch", "torchcask"))
    return [sys.modules[name] for name in own if name in sys.modules]


def _legacy_tensor(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.FloatTensor(x.size())`, which no torch function mode sees."""
    if not recording() or kwargs or not args or isinstance(args[0], torch.Tensor):
        return cls(*args, **kwargs)
    if isinstance(args[0], int | torch.Size):
        return torch.empty(*args, dtype=cls.dtype, device="cpu")
    return torch.tensor(args[0], dtype=cls.dtype, device="cpu")


def _converted(cls: type, *args: Any, **kwargs: Any) -> Any:
    """`int(height * 0.5)` would have to return a plain number, and so fix the size."""
    if args and isinstance(args[0], Proxy) and not (args[1:] or kwargs):
        name = f"python.{cls.__name__}"
        function = find_function(name)
        assert function
        return compute(name, function, args[0])
    return cls(*args, **kwargs)


def _isinstance(value: Any, classes: Any) -> bool:
    """A submodule may be replaced by one of another class."""
    found = builtins.isinstance(value, classes)
    recorder = recording()
    if recorder and isinstance(value, nn.Module) and value is not recorder.frame.module:
        with recorder.pausing():
            names = [a.Text(cls.__name__) for cls in _flat(classes) if issubclass(cls, nn.Module)]
            is_own = names and id(value) in recorder.inventory.paths
            holder = recorder.module_name(value) if is_own else None
            if holder and len(names) == len(_flat(classes)):
                name = recorder.frame.emit(m.IS_INSTANCE, (holder, *names))
                recorder.guard(name, m.Pattern("truth", found))
    return found


@functools.cache
def _flat(classes: Any) -> tuple[type, ...]:
    parts = classes if isinstance(classes, tuple) else getattr(classes, "__args__", None)
    if parts is None:
        return (classes if isinstance(classes, type) else object,)
    return tuple(cls for part in parts for cls in _flat(part))
