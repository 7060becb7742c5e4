"""The rules for a shape expression or a guard.

sympy expands products and powers, so a short expression can take very long to work out. The
limits therefore apply to estimates of its expanded form too.
"""

import math
from collections.abc import Sequence

from msgspec import Struct

from torchcask.errors import InvalidError
from torchcask.limits import MAX_EXPRESSION_SIZE, MAX_INTEGER_BITS, MAX_NESTING, check_limit
from torchcask.schema.arguments import Float, decode_number
from torchcask.schema.expressions import FUNCTIONS, Call, Expression

# Estimates stop growing at this many bits, which is far past every limit.
_CAP_BITS = 62


class _Measure(Struct, frozen=True):
    """How large an expression is."""

    size: int = 1  # the number of its calls, symbols and numbers, as it is stored
    summands: int = 1  # the number of its terms, once it is expanded
    bits: float = 0  # the logarithm of a bound on its value, where every symbol is 1


def verify_expression(expression: Expression) -> None:
    if isinstance(expression, Call | Float):
        _measure(expression, 0)


def _measure(expression: Expression, depth: int) -> _Measure:
    if not isinstance(expression, Call):
        return _Measure(bits=_leaf_bits(expression))
    check_limit("the nesting of an expression", depth, MAX_NESTING)
    name = expression.function
    count = len(expression.args)
    if not _takes(name, count):
        raise InvalidError(f"an expression calls {name[:40]!r} with {count} arguments")
    parts = [_measure(arg, depth + 1) for arg in expression.args]
    size = 1 + sum(part.size for part in parts)
    check_limit("the size of an expression", size, MAX_EXPRESSION_SIZE)
    bits = _bits(name, [part.bits for part in parts])
    check_limit("the number of bits in an expression's value", int(bits), MAX_INTEGER_BITS)
    summands = _summands(name, parts)
    check_limit("the size of an expression, multiplied out,", summands, MAX_EXPRESSION_SIZE)
    return _Measure(size, summands, bits)


def _takes(function: str, count: int) -> bool:
    """Whether there is such a function, and it takes `count` arguments."""
    if function not in FUNCTIONS or count == 0:
        return False
    return FUNCTIONS[function].arity in (None, count)


def _leaf_bits(leaf: Expression) -> float:
    number = decode_number(leaf)
    if isinstance(number, int | float) and 0 < abs(number) < math.inf:
        # A tiny number counts like a huge one, since it may be a divisor.
        return abs(math.log2(abs(number)))
    return 0


def _magnitude(bits: float) -> int:
    """The number whose logarithm is `bits`."""
    return round(2 ** min(bits, _CAP_BITS))


def _bits(function: str, args: Sequence[float]) -> float:
    """Estimates the bits in a function's result from the bits in its arguments."""
    largest = max(args)
    match function:
        case "add" | "sub":
            return largest + math.log2(sum(2 ** (each - largest) for each in args))
        case "mul" | "div" | "int_div" | "fraction":
            return sum(args)
        case "pow" | "natural_pow" | "float_pow":
            # A symbol to a high power is large too, once it has a value.
            exponent = _magnitude(args[1])
            check_limit("an exponent", exponent, MAX_INTEGER_BITS)
            return args[0] * exponent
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
    """Estimates the number of terms that a call expands to."""
    match function:
        case "add" | "sub":
            return sum(arg.summands for arg in args)
        case "mul":
            count = math.prod(arg.summands for arg in args)
            return min(count, 1 << _CAP_BITS)
        case "pow" | "natural_pow":
            base, exponent = args
            power = _magnitude(exponent.bits)
            count = math.comb(base.summands + power - 1, power)
            return min(count, 1 << _CAP_BITS)
    return 1
