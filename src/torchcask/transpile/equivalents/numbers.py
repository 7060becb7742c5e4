"""Arithmetic as the interpreter does it: on 64-bit integers, and on floats that never raise.

While a module is exported or compiled, a number may be a symbolic size.
"""

import cmath
import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

_SMALLEST = -(2**63)
_LARGEST = 2**63 - 1
_FLOATS = (float, torch.SymFloat)


def wrapped(number: Any) -> Any:
    """An integer that has left the range of 64 bits comes back in at the other end."""
    if type(number) is int and not _SMALLEST <= number <= _LARGEST:
        return (number - _SMALLEST) % 2**64 + _SMALLEST
    return number


def narrowed(number: Any) -> Any:
    """A few operators keep only 32 bits of their result, or of an integer argument."""
    if type(number) is int:
        return (number + 2**31) % 2**32 - 2**31
    return ctypes.c_float(number).value if type(number) is float else number


def add(a: Any, b: Any) -> Any:
    return wrapped(a + b)


def subtract(a: Any, b: Any) -> Any:
    return wrapped(a - b)


def multiply(a: Any, b: Any) -> Any:
    return wrapped(a * b)


def _has_float(a: Any, b: Any) -> bool:
    return isinstance(a, _FLOATS) or isinstance(b, _FLOATS)


def _promoting(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Beside a float, an integer is rounded to a float first. Python would keep it exact."""

    def promoted(a: Any, b: Any) -> Any:
        if _has_float(a, b):
            return function(torch.sym_float(a), torch.sym_float(b))
        return function(a, b)

    return promoted


def _divide(a: Any, b: Any) -> Any:
    if b == 0:
        return math.copysign(math.inf, b) * a
    return torch.sym_float(a) / torch.sym_float(b)


def floor_divide(a: Any, b: Any) -> Any:
    if not _has_float(a, b):
        return wrapped(a // b)
    quotient = _divide(a, b)
    if type(quotient) is float and (quotient == 0 or not math.isfinite(quotient)):
        return quotient
    return torch.sym_float(math.floor(quotient))


def truncating_divide(a: int, b: int) -> Any:
    quotient = abs(a) // abs(b)
    return wrapped(quotient if (a < 0) == (b < 0) else -quotient)


def _truncating_remainder(a: int, b: int) -> int:
    remainder = abs(a) % abs(b)
    return -remainder if a < 0 else remainder


def _remainder(a: Any, b: Any) -> Any:
    if _has_float(a, b):
        return _fmod(b + _fmod(a, b), b)
    if type(b) is int and abs(b) > 2**62:  # The interpreter's sum can then wrap around.
        return _truncating_remainder(wrapped(b + _truncating_remainder(a, b)), b)
    return a % b


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    if b == 0:
        raise ZeroDivisionError("divmod by zero")
    if not _has_float(a, b):
        return floor_divide(a, b), a % b
    remainder = _fmod(a, b)
    if remainder and (a < 0) != (b < 0):
        remainder += b
    return _divide(a - remainder, b), remainder


def _power(base: Any, exponent: Any) -> Any:
    if base == 0 and exponent < 0:
        raise ZeroDivisionError("0.0 cannot be raised to a negative power")
    return _any_power(base, exponent)


def _any_power(base: Any, exponent: Any) -> Any:
    is_odd = float(exponent) % 2 == 1
    try:
        return torch.sym_float(math.pow(base, exponent))  # Export replaces `pow` by `**`.
    except (OverflowError, ValueError) as error:
        if isinstance(error, ValueError) and base != 0:
            return math.nan
        return math.copysign(math.inf, base) if is_odd else math.inf


def to_int(number: Any) -> Any:
    """A float that no integer can hold gives the smallest one, as it does on x86."""
    if type(number) is float and not _SMALLEST <= number <= _LARGEST:
        return _SMALLEST
    return torch.sym_int(number) if isinstance(number, _FLOATS) else number + 0


def _rounding(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def rounded(number: Any) -> Any:
        if type(number) is int:
            number = float(number)
        if type(number) is float and not _SMALLEST <= number <= 2**63:
            raise OverflowError(f"Cannot convert float {number} to integer")
        return wrapped(function(number))

    return rounded


def _round(number: Any) -> Any:
    """To the even neighbour, and still a float."""
    if type(number) is float:
        return math.copysign(round(number), number) if math.isfinite(number) else number
    return torch.sym_float(round(number))


def _c_function(
    name: str, poles: dict[float, float] | None = None, is_odd: bool = False
) -> Callable[..., Any]:
    """The function of `math`, which raises where C's returns an infinity or NaN.

    Args:
        name: Its name, which `cmath` has too if it takes complex numbers.
        poles: The infinity at each argument that has one.
        is_odd: Whether a result that overflows has the sign of the first argument.
    """
    real = getattr(math, name)

    def function(number: Any, *others: Any) -> Any:
        if isinstance(number, complex):
            return getattr(cmath, name)(number)
        try:
            return real(number, *others)
        except OverflowError:
            return math.copysign(math.inf, number) if is_odd else math.inf
        except ValueError:
            return poles.get(number, math.nan) if poles else math.nan

    return function


_fmod = _c_function("fmod")
_natural_log = _c_function("log", poles={0: -math.inf})
_sine = _c_function("sin")
_cosine = _c_function("cos")
_plain_gamma = _c_function("gamma", is_odd=True)


def _log(number: Any, base: Any = None) -> Any:
    if base is None:
        return _natural_log(number)
    if isinstance(number, complex) or isinstance(base, complex):
        return _natural_log(number) / _natural_log(base)
    return _divide(_natural_log(number), _natural_log(base))


def _gamma(number: Any) -> Any:
    return math.copysign(math.inf, number) if number == 0 else _plain_gamma(number)


def _log_gamma(number: Any) -> float:
    try:
        return math.lgamma(number)
    except (ValueError, OverflowError):
        return math.inf


def _angle(number: Any) -> float:
    if isinstance(number, complex):
        return cmath.phase(number)
    return math.pi if math.copysign(1, number) < 0 else 0.0


def _polar(length: Any, angle: Any) -> complex:
    return complex(length * _cosine(angle), length * _sine(angle))


def to_complex(real: Any, imaginary: Any = None) -> complex:
    if imaginary is None:
        return complex(real)
    return complex(*(narrowed(part) if type(part) is int else part for part in (real, imaginary)))


def _factorial(number: int) -> Any:
    # From 66 on, a factorial is a multiple of 2**64.
    return wrapped(math.factorial(min(number, 66)))


def _range_length(start: int, stop: int, step: int) -> Any:
    if step == 0:
        raise ValueError("range() arg 3 must not be zero")
    return wrapped(torch.sym_max(0, -((start - stop) // step)))


def _with_base(letter: str) -> Callable[[int], str]:
    return lambda number: format(number, f"#{letter}")


def _extreme(is_beyond: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """`min` or `max`: of two numbers, of two lists, or of the items of one list."""

    def of_two(a: Any, b: Any) -> Any:
        return a if is_beyond(a, b) else b

    def extreme(a: Any, b: Any = None) -> Any:
        if b is None:
            if not a:
                raise ValueError("an empty list has no min() or max()")
            best = a[0]
            for item in a:
                best = of_two(item, best)
            return best
        if not isinstance(a, list):
            return _promoting(of_two)(a, b)
        for first, second in zip(a, b, strict=False):
            if first != second:
                return a if is_beyond(first, second) else b
        return b if is_beyond(len(b), len(a)) else a

    return extreme


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TOTAL_FUNCTIONS = ("acos", "acosh", "asin", "asinh", "atan", "cos", "cosh", "erf", "erfc", "exp",
    "expm1", "fabs", "sin", "sqrt", "tan", "tanh")  # fmt: skip

EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": _promoting(getattr(operator, name)) for name in _COMPARISONS},
    **{f"aten::{name}.int": getattr(operator, name) for name in _COMPARISONS},
    **{f"aten::{name}": _c_function(name) for name in _TOTAL_FUNCTIONS},
    "aten::eq.float_complex": operator.eq,
    "aten::eq.complex_float": operator.eq,
    "aten::ne.float_complex": operator.ne,
    "aten::ne.complex_float": operator.ne,
    "aten::add": add,
    "aten::sub": subtract,
    "aten::mul": multiply,
    "aten::neg": lambda number: wrapped(-number),
    "prim::abs": lambda number: wrapped(abs(number)),
    "aten::div": _divide,
    "aten::div.complex": operator.truediv,
    "aten::floordiv": floor_divide,
    "aten::__round_to_zero_floordiv": truncating_divide,
    "aten::remainder": _remainder,
    "aten::fmod": _fmod,
    "aten::mathremainder": _c_function("remainder"),
    "aten::divmod": _divmod,
    "aten::pow": _power,
    "aten::pow.Scalar_Scalar": _any_power,
    "aten::pow.int_to_int": lambda base, exponent: to_int(_power(base, exponent)),
    "aten::pow.complex": operator.pow,
    "aten::pow.float_complex": operator.pow,
    "aten::pow.complex_float": operator.pow,
    "aten::floor": _rounding(math.floor),
    "aten::ceil": _rounding(math.ceil),
    "aten::round": _round,
    "prim::min": _extreme(operator.lt),
    "prim::max": _extreme(operator.gt),
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__xor__": operator.xor,
    "aten::__not__": operator.not_,
    # The processor looks only at the last six bits of a shift.
    "aten::__lshift__": lambda number, bits: wrapped(number << (bits % 64)),
    "aten::__rshift__": lambda number, bits: number >> (bits % 64),
    "aten::Bool": bool,
    "aten::Int": to_int,
    "aten::Float": torch.sym_float,
    "aten::Complex": to_complex,
    "aten::atanh": _c_function("atanh", poles={1: math.inf, -1: -math.inf}),
    "aten::sinh": _c_function("sinh", is_odd=True),
    "aten::log": _log,
    "aten::log10": _c_function("log10", poles={0: -math.inf}),
    "aten::log1p": _c_function("log1p", poles={-1: -math.inf}),
    "aten::ldexp": _c_function("ldexp", is_odd=True),
    "aten::gamma": _gamma,
    "aten::lgamma": _log_gamma,
    "aten::atan2": math.atan2,
    "aten::copysign": math.copysign,
    "aten::degrees": math.degrees,
    "aten::radians": math.radians,
    "aten::frexp": math.frexp,
    "aten::modf": math.modf,
    "aten::gcd": lambda a, b: wrapped(math.gcd(a, b)),
    "aten::factorial": _factorial,
    "aten::isfinite": cmath.isfinite,
    "aten::isinf": cmath.isinf,
    "aten::isnan": cmath.isnan,
    "aten::angle": _angle,
    "aten::polar": _polar,
    "aten::bin": _with_base("b"),
    "aten::oct": _with_base("o"),
    "aten::hex": _with_base("x"),
    "aten::__range_length": _range_length,
    "aten::__derive_index": lambda index, start, step: wrapped(start + index * step),
}


def _narrowing(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda number: narrowed(function(number))


# On a number whose type is known only when the script runs, as `tensor.item()` returns one.
_NARROWING = "angle atanh ceil degrees floor gamma lgamma log log10 log1p neg radians round sinh"
for _name in ("prim::abs", *(f"aten::{each}" for each in (*_TOTAL_FUNCTIONS, *_NARROWING.split()))):
    EQUIVALENTS[f"{_name}.Scalar"] = _narrowing(EQUIVALENTS[_name])
