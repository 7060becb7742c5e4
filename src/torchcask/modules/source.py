"""Writes and compiles one Python function, for a model's method or for TorchScript's.

The generated source contains no text from the file. Functions, floats and strings reach it as
globals with generated names, and the parameters get their names after it is compiled.
"""

import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import torch

from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.model import STARS, Parameter
from torchcask.values.arguments import BUILDERS, decode_argument

# Constants are interned by their JSON, since equality does not tell 1 from True.
_key = msgspec.json.Encoder().encode


class FunctionWriter:
    """A subclass adds the body to `lines`. It finds the parameters in `_p0`, `_p1` and so on.

    Args:
        parameters: Those after `self`.
        devices: Leads from each stored device that the load changed to what it is now.
    """

    def __init__(self, parameters: Sequence[Parameter], devices: Mapping[str, str]) -> None:
        self.lines = [_header(parameters)]
        self._parameters = parameters
        self._devices = devices
        # Without `__name__`: the compiler would look for the other globals in the module so named.
        self._globals: dict[str, Any] = {}
        self._variables: dict[str, str] = {}  # by the name of the value
        self._constants: dict[object, str] = {}

    def compiled(
        self, name: str, decode: Callable[[Argument], Any] = decode_argument
    ) -> types.FunctionType:
        """The function. `decode` gives the value of a parameter's default."""
        exec(compile("\n".join(self.lines), "<torchcask model>", "exec"), self._globals)
        function: types.FunctionType = self._globals.pop("method")
        names = {f"_p{index}": each.name for index, each in enumerate(self._parameters)}
        code = function.__code__
        variables = tuple(names.get(name, name) for name in code.co_varnames)
        function.__code__ = code.replace(co_varnames=variables, co_name=name)
        function.__module__ = __name__
        function.__name__ = name
        function.__qualname__ = name
        optional = [each for each in self._parameters if each.default]
        function.__defaults__ = tuple(
            decode(each.default[0]) for each in optional if each.kind != "keyword"
        )
        function.__kwdefaults__ = {
            each.name: decode(each.default[0]) for each in optional if each.kind == "keyword"
        }
        return function

    def variable(self, name: str) -> str:
        if name not in self._variables:
            self._variables[name] = f"_v{len(self._variables)}"
        return self._variables[name]

    def bind(self, name: str, expression: str) -> None:
        """From now on, the value of this name is found in a parameter or a global."""
        self._variables[name] = expression

    def add_global(self, value: object) -> str:
        name = f"_c{len(self._globals)}"
        self._globals[name] = value
        return name

    def shared(self, value: object) -> str:
        """The one global for a function, a class or a tensor."""
        if id(value) not in self._constants:
            self._constants[id(value)] = self.add_global(value)
        return self._constants[id(value)]

    def constant(self, argument: Argument) -> str:
        if isinstance(argument, a.Device):
            argument = a.Device(self._devices.get(argument.name, argument.name))
        key = _key(argument)
        if key not in self._constants:
            self._constants[key] = self.add_global(decode_argument(argument))
        return self._constants[key]

    def expression(self, argument: Any) -> str:
        """For an `Argument`, in which a bare string is the name of a value."""
        kind = type(argument)
        if kind is str:
            return self.variable(argument)
        if argument is None or kind is bool or (kind is int and argument.bit_length() < 64):
            return repr(argument)
        # Each call gets lists and dicts of its own, since the callee may change them.
        if kind is a.Dict:
            return self._dict(zip(argument.items[::2], argument.items[1::2], strict=True))
        if kind not in BUILDERS:
            return self.constant(argument)
        items = "".join(f"{self.expression(item)}, " for item in argument.items)
        if kind is a.List:
            return f"[{items}]"
        if kind is a.Tuple:
            return f"({items})"
        return f"slice({items})" if kind is a.Slice else f"{self.shared(torch.Size)}([{items}])"

    def arguments(
        self, args: Iterable[Argument], kwargs: Mapping[str, Argument] | None
    ) -> list[str]:
        """The parts of a call's argument list. The keywords are constants too."""
        parts = [self.expression(argument) for argument in args]
        if kwargs:
            parts.append(f"**{self._dict((a.Text(name), each) for name, each in kwargs.items())}")
        return parts

    def _dict(self, pairs: Iterable[tuple[Argument, Argument]]) -> str:
        items = (f"{self.expression(key)}: {self.expression(value)}" for key, value in pairs)
        return f"{{{', '.join(items)}}}"


def _header(parameters: Sequence[Parameter]) -> str:
    words = ["self"]
    has_star = False
    for index, each in enumerate(parameters):
        if each.kind == "keyword" and not has_star:
            words.append("*")
        has_star |= each.kind in ("keyword", "rest")
        words.append(f"{STARS.get(each.kind, '')}_p{index}")
    positional_only = sum(each.kind == "positional" for each in parameters)
    if positional_only:
        words.insert(positional_only + 1, "/")
    return f"def method({', '.join(words)}):"
