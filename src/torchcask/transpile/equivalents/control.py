"""Exceptions, futures, and the choice of a submodule while the script runs."""

import builtins
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

# The exceptions that a script's `raise` comes out as. Any other is a RuntimeError.
_EXCEPTIONS: dict[str, type[Exception]] = {
    name: getattr(builtins, name)
    for name in """
        ArithmeticError AssertionError AttributeError Exception FloatingPointError IndexError
        KeyError LookupError NotImplementedError OverflowError RuntimeError TypeError ValueError
        ZeroDivisionError
    """.split()  # noqa: SIM905
}
_ASSERTION = "AssertionError: "


def _raise(message: str, class_name: str | None = None) -> NoReturn:
    """`class_name` is such as `builtins.ValueError`. An `assert` has none."""
    if not class_name:
        if message.startswith(_ASSERTION):
            raise AssertionError(message.removeprefix(_ASSERTION))
        raise RuntimeError(message)
    cls = _EXCEPTIONS.get(class_name.removeprefix("builtins."))
    raise cls(message) if cls else RuntimeError(f"{class_name}: {message}")


class Deferred:
    """An `Await`, whose function runs when it is first waited for; or a finished `Future`."""

    def __init__(self, function: Callable[..., Any] | None, *arguments: Any) -> None:
        """Without a function, the one argument is the result."""
        self._function = function
        self._values = arguments

    def wait(self) -> Any:
        if self._function is not None:
            self._values = (self._function(*self._values),)
            self._function = None
        return self._values[0]


def finished(result: Any) -> Deferred:
    return Deferred(None, result)


def _child_at(container: nn.Module, index: int) -> Any:
    return list(container._modules.values())[index]


EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "prim::RaiseException": _raise,
    "aten::wait": lambda future: future.wait(),
    "prim::awaitable_wait": lambda future: future.wait(),
    "prim::awaitable_nowait": finished,
    "prim::ModuleContainerIndex.list": _child_at,
    "prim::ModuleContainerIndex.dict": lambda container, key: container._modules[key],
}
