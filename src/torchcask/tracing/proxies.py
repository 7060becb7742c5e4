"""What the model is given for a size, a number or a dtype. Each records what is done with it.

To `isinstance`, a proxy is both the plain type and torch's symbolic one: the model's code expects
the first, and torch's argument parser accepts the second.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchcask.schema import model as m
from torchcask.tracing.frames import Mark, Proxy, StandInClass
from torchcask.tracing.peeking import is_making_a_message
from torchcask.tracing.recorder import ACTIVE, Recorder, recording, users_frame
from torchcask.values.arguments import encode_argument

_BINARY = "add and floordiv lshift mod mul or pow rshift sub truediv xor"
_COMPARISONS = "eq ge gt le lt ne"
_UNARY: dict[str, Callable[[Any], Any]] = {
    "abs": abs, "neg": operator.neg, "pos": operator.pos, "ceil": math.ceil, "floor": math.floor,
    "trunc": math.trunc,
}  # fmt: skip
_CONTAINERS = (tuple, list, torch.Size)


def plain(value: Any) -> Any:
    """An argument of one of torch's functions, with each proxy replaced by its value."""
    kind = type(value)
    if kind in _CONTAINERS:
        return kind([plain(item) for item in value])
    if kind is dict:
        return {key: plain(item) for key, item in value.items()}
    if kind is slice:
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    if kind is StandInClass:
        return value.cls
    return value.value if isinstance(value, Proxy) else value


def make_proxy(value: Any, mark: Mark) -> Any:
    cls = next(cls for kind, cls in _PROXY_CLASSES if isinstance(value, kind))
    # The text of a type's name is empty, so that any other use of it fails the check.
    proxy: Proxy = str.__new__(cls) if issubclass(cls, str) else object.__new__(cls)
    proxy.value = value
    proxy.mark = mark
    return proxy


def named(recorder: Recorder, name: str, value: Any, is_data: bool = False) -> Any:
    """What the model gets for a number or dtype that the code has under this name."""
    if isinstance(value, bool) and not is_data:
        recorder.guard(name, m.Pattern("truth", value))
        return value
    proxy = make_proxy(value, Mark(recorder.frame, is_data))
    recorder.frame.scope.names[proxy.mark] = name
    return proxy


def compute(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function to proxies and plain values, and records that under its stored name."""
    result = function(*map(plain, operands))
    recorder = recording()
    if recorder is None:
        return result
    with recorder.pausing():
        if isinstance(result, np.generic):
            result = result.item()
        if isinstance(result, bool):
            _note_comparison(recorder, name, operands)
        value = recorder.frame.emit(name, tuple(map(recorder.argument, operands)))
        return named(recorder, value, result, recorder.is_data(operands))


def _note_comparison(recorder: Recorder, name: str, operands: tuple[Any, ...]) -> None:
    trace = recorder.trace
    if any(isinstance(each, DTypeProxy) for each in operands):
        trace.concerns.add("dtype")
    # Sizes that are found to be equal are being checked, as a rule. Any probe shows if not.
    elif name not in ("python.eq", "python.ne") or operator.ne(*map(plain, operands)):
        trace.concerns.add("size")
        numbers = [each for each in operands if type(each) is int]
        sizes = [each.value for each in operands if type(each) is IntProxy]
        trace.thresholds.update(zip(sizes, numbers, strict=False))


def fix(proxy: Proxy, is_assertion: bool = False) -> Any:
    """The plain value, for which alone the code then holds."""
    recorder = recording()
    if recorder:
        if proxy.mark.is_data and not is_assertion:
            recorder.refuse("lets the values in a tensor decide what Python does next")
        kind: Any = {BoolProxy: "truth", DTypeProxy: "equal", TypeNameProxy: "equal"}.get(
            type(proxy), "fixed"
        )
        with recorder.pausing():
            pattern = m.Pattern(kind, encode_argument(proxy.value))
            recorder.guard(recorder.name_of(proxy), pattern, "dtype" if kind == "equal" else None)
    return proxy.value


class _Node:
    """What torch's helpers for symbolic numbers, and its C++, ask of a number's `node`."""

    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self.hint = proxy.value

    def guard_int(self, *_: object) -> Any:
        return fix(self._proxy)

    maybe_as_int = guard_float = guard_bool = guard_or_false = guard_or_true = int_ = bool_ = (
        guard_int
    )

    def expect_true(self, *_: object) -> Any:
        """For `torch._check`."""
        return fix(self._proxy, is_assertion=True)

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def is_nested_int(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return True

    def has_hint(self) -> bool:
        return True

    def constant_int(self) -> None:
        return None


class _Number(Proxy):
    @property
    def node(self) -> Any:
        return _Node(self)

    def __bool__(self) -> bool:
        return bool(fix(self) if isinstance(self, BoolProxy) else operator.ne(self, 0))

    def __int__(self) -> int:
        return int(fix(self))

    def __float__(self) -> float:
        return float(fix(self))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(fix(self), *args, **kwargs)

    def __hash__(self) -> int:
        # einops caches by sizes, and does without its cache if they are symbolic and unhashable.
        if recording() and sys._getframe(1).f_globals.get("__name__", "").startswith("einops"):
            raise TypeError("a symbolic size is unhashable")
        return hash(fix(self))

    def __round__(self, *digits: int) -> Any:
        return compute("python.round", round, self, *digits)

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __deepcopy__(self, _: object) -> Any:
        return self

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        """Models put sizes into messages that they may never show, and that fixes nothing.

        If such a text does decide something, this one leads astray, and the check then fails.
        """
        recorder = recording()
        if recorder and not recorder.inventory.is_cautious:
            line = users_frame()
            if line is None or is_making_a_message(line):
                return "?"
        return format(fix(self), spec)


def _arithmetic(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    stored = f"{name}_" if name in ("and", "or") else name
    function = getattr(operator, stored)

    def method(self: Proxy, other: Any) -> Any:
        if not isinstance(other, int | float | np.integer | np.floating):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        return compute(f"python.{stored}", function, *operands)

    return method


def _unary(name: str) -> Callable[..., Any]:
    return lambda self: compute(f"python.{name}", _UNARY[name], self)


for _name in _BINARY.split():
    setattr(_Number, f"__{_name}__", _arithmetic(_name))
    setattr(_Number, f"__r{_name}__", _arithmetic(_name, is_reflected=True))
for _name in _COMPARISONS.split():
    setattr(_Number, f"__{_name}__", _arithmetic(_name))
for _name in _UNARY:
    setattr(_Number, f"__{_name}__", _unary(_name))


def _posing_as(cls: type) -> Any:
    return property(lambda _: cls)


class IntProxy(_Number, torch.SymInt):
    __class__ = _posing_as(int)

    def __index__(self) -> int:
        return int(fix(self))


class FloatProxy(_Number, torch.SymFloat):
    __class__ = _posing_as(float)

    def is_integer(self) -> Any:
        return self == math.floor(self)


class BoolProxy(_Number, torch.SymBool):
    """Only for what depends on data. Any other truth value is guarded at once."""

    __class__ = _posing_as(bool)


class DTypeProxy(Proxy):
    __class__ = _posing_as(torch.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch's argument parser accepts any object that has this method."""
        return function(*plain(args), **plain(kwargs or {}))

    def __eq__(self, other: object) -> Any:
        return isinstance(other, torch.dtype) and compute("python.eq", operator.eq, self, other)

    def __hash__(self) -> int:
        return hash(fix(self))

    def __repr__(self) -> str:
        return repr(fix(self))

    def __deepcopy__(self, _: object) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("is_floating_point", "is_complex", "is_signed", "itemsize"):
            return compute(f"get.{name}", operator.attrgetter(name), self)
        return getattr(self.value if name.startswith("_") else fix(self), name)


class TypeNameProxy(Proxy, str):
    """For the result of `x.type()`, which tells the device too."""

    def __eq__(self, other: object) -> Any:
        return fix(self) == plain(other)

    def __ne__(self, other: object) -> Any:
        return fix(self) != plain(other)

    def __hash__(self) -> int:
        return hash(fix(self))

    def __contains__(self, part: object) -> bool:
        return part in fix(self)


class LimitsProxy(Proxy):
    """For the result of `torch.finfo` or `torch.iinfo`."""

    def __getattr__(self, name: str) -> Any:
        return compute(f"get.{name}", operator.attrgetter(name), self)


_PROXY_CLASSES: list[tuple[Any, type[Proxy]]] = [
    (bool, BoolProxy),
    (int, IntProxy),
    (float, FloatProxy),
    (torch.dtype, DTypeProxy),
    (str, TypeNameProxy),
    ((torch.finfo, torch.iinfo), LimitsProxy),
]


def input_number(value: Any) -> Any:
    """A proxy for a number that the model's caller gives. Anything else stands for itself."""
    recorder = ACTIVE.recorder
    if recorder and type(value) in (int, float):
        return make_proxy(value, Mark(recorder.frame, is_data=False))
    return value
