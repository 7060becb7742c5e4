"""The rules for an expression. sympy multiplies one out, so they bound what it would become."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torchcask.errors import InvalidError
from torchcask.limits import MAX_EXPRESSION_SIZE, MAX_INTEGER_BITS, MAX_NESTING, check_limit
from torchcask.schema.arguments import Float, decode_float
from torchcask.schema.expressions import FUNCTIONS, Call, Expression


class _Measure(NamedTuple):
    size: int = 1  # calls, symbols and numbers, as it is stored
    summands: int = 1  # once it is multiplied out
    bits: float = 0  # the logarithm of a bound on its numbers, where every symbol is 1


def verify_expression(expression: Expression) -> None:
    if isinstance(expression, Call | Float):
        _measure(expression, 0)


def _measure(expression: Expression, depth: int) -> _Measure:
    if not isinstance(expression, Call):
        number = decode_float(expression) if isinstance(expression, Float) else expression
        is_counted = isinstance(number, int | float) and 0 < abs(number) < math.inf
        return _Measure(bits=abs(math.log2(abs(number))) if is_counted else 0)  # type: ignore[arg-type]
    check_limit("the nesting of an expression", depth, MAX_NESTING)
    name = expression.function
    count = len(expression.args)
    if name not in FUNCTIONS or not count or FUNCTIONS[name][0] not in (None, count):
        raise InvalidError(f"an expression calls {name[:40]!r} with {count} arguments")
    parts = [_measure(arg, depth + 1) for arg in expression.args]
    size = 1 + sum(part.size for part in parts)
    check_limit("the size of an expression", size, MAX_EXPRESSION_SIZE)
    bits = _bits(name, [part.bits for part in parts])
    check_limit("the number of bits in an expression's value", int(bits), MAX_INTEGER_BITS)
    summands = _summands(name, parts)
    check_limit("the size of an expression, multiplied out,", summands, MAX_EXPRESSION_SIZE)
    return _Measure(size, summands, bits)


def _magnitude(bits: float) -> int:
    """Any exponent near the cap is far past the limits."""
    return round(2 ** min(bits, 62))


def _bits(function: str, args: Sequence[float]) -> float:
    largest = max(args)
    match function:
        case "add" | "sub":
            return largest + math.log2(sum(2 ** (each - largest) for each in args))
        case "mul" | "div" | "int_div" | "fraction":
            return sum(args)
        case "pow" | "natural_pow" | "float_pow":
            # A symbol to a high power is large too, once it has a value.
            check_limit("an exponent", _magnitude(args[1]), MAX_INTEGER_BITS)
            return args[0] * _magnitude(args[1])
        case "lshift":
            return args[0] + _magnitude(args[1])
        case "exp" | "cosh" | "sinh":
            return 2 * _magnitude(args[0])
        case "floordiv" | "exact_div" | "rshift":
            return args[0]
        case "log" | "log2":
            return math.log2(1 + args[0])
    return largest


def _summands(function: str, args: Sequence[_Measure]) -> int:
    match function:
        case "add" | "sub":
            return sum(arg.summands for arg in args)
        case "mul":
            return min(math.prod(arg.summands for arg in args), 2**62)
        case "pow" | "natural_pow":
            power = _magnitude(args[1].bits)
            return min(math.comb(args[0].summands + power - 1, power), 2**62)
    return 1
