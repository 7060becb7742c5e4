"""Shape expressions and guards as trees, and what they mean. A bare string names a symbol."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Union

from torchcask.limits import MAX_INTEGER_BITS
from torchcask.schema.arguments import Float, Row, decode_float


class Probe(Row, frozen=True, tag="input"):
    """In a guard: a property of one of the caller's inputs, counted as they flatten."""

    index: int
    what: Literal["value", "size", "stride", "storage_offset"]
    dim: int = 0


class Call(Row, frozen=True, tag="call"):
    function: str
    args: "tuple[Expression, ...]"


Expression = Union[bool, int, str, Float, Probe, Call]  # noqa: UP007
Evaluator = Callable[[Mapping[str, Any], Sequence[Any]], Any]


def _power(base: Any, exponent: Any) -> Any:
    whole = type(base) is int and type(exponent) is int
    if whole and abs(base) > 1 and base.bit_length() * exponent > MAX_INTEGER_BITS:
        raise OverflowError("the power is too large")
    return base**exponent


def _is_dense(*sizes_then_strides: int) -> int:
    rank = len(sizes_then_strides) // 2
    expected = 1
    for stride, size in sorted(zip(sizes_then_strides[rank:], sizes_then_strides, strict=False)):
        if size != 1 and stride != expected:
            return 0
        expected *= size
    return 1


MATH_FUNCTIONS = "sqrt cos cosh sin sinh tan tanh asin acos atan asinh exp log log2".split()  # noqa: SIM905

# Name -> (number of arguments, or None for one or more; meaning).
FUNCTIONS: dict[str, tuple[int | None, Callable[..., Any]]] = {
    "add": (None, lambda *terms: sum(terms[1:], terms[0])),
    "sub": (2, operator.sub),
    "mul": (None, lambda *factors: math.prod(factors)),
    "neg": (1, operator.neg),
    "abs": (1, abs),
    "min": (None, lambda *values: min(values)),
    "max": (None, lambda *values: max(values)),
    "identity": (1, lambda value: value),
    **dict.fromkeys(("pow", "natural_pow", "float_pow"), (2, _power)),
    **dict.fromkeys(("div", "int_div", "fraction"), (2, operator.truediv)),
    **dict.fromkeys(("floordiv", "exact_div"), (2, operator.floordiv)),
    **dict.fromkeys(("mod", "natural_mod"), (2, operator.mod)),
    "modular_index": (3, lambda base, divisor, modulus: base // divisor % modulus),
    "lshift": (2, lambda value, bits: value * _power(2, bits)),
    "rshift": (2, operator.rshift),
    "bit_and": (2, operator.and_),
    "bit_or": (2, operator.or_),
    "bit_xor": (2, operator.xor),
    "float": (1, lambda value: value * 1.0),
    "floor": (1, math.floor),
    "ceil": (1, math.ceil),
    "trunc": (1, math.trunc),
    "float_trunc": (1, lambda value: math.trunc(value) * 1.0),
    "round": (1, round),
    "round_to": (2, lambda value, digits: round(value * 1.0, digits)),
    **{name: (1, getattr(math, name)) for name in MATH_FUNCTIONS},
    **{name: (2, getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "not": (1, operator.not_),
    "and": (None, lambda *terms: all(terms)),
    "or": (None, lambda *terms: any(terms)),
    "where": (3, lambda condition, yes, no: yes if condition else no),
    "is_dense": (None, _is_dense),
}
# What evaluating an expression raises where it has no value, as in a division by zero.
UNDEFINED = (ArithmeticError, ValueError, TypeError, LookupError)


def evaluator(expression: Expression) -> Evaluator:
    """A function from the symbols' values and the flat inputs to the expression's value."""
    if isinstance(expression, str):
        return lambda symbols, _: symbols[expression]
    if isinstance(expression, Probe):
        return _probe(expression.index, expression.what, expression.dim)
    if not isinstance(expression, Call):
        value = decode_float(expression) if isinstance(expression, Float) else expression
        return lambda _symbols, _inputs: value
    parts = [evaluator(arg) for arg in expression.args]
    # These three skip what they do not need: the rest may divide by zero.
    if expression.function == "and":
        return lambda s, i: all(part(s, i) for part in parts)
    if expression.function == "or":
        return lambda s, i: any(part(s, i) for part in parts)
    if expression.function == "where":
        return lambda s, i: parts[1 if parts[0](s, i) else 2](s, i)
    function = FUNCTIONS[expression.function][1]
    return lambda s, i: function(*[part(s, i) for part in parts])


def _probe(index: int, what: str, dim: int) -> Evaluator:
    if what == "size":
        return lambda _, inputs: inputs[index].shape[dim]
    if what == "stride":
        return lambda _, inputs: inputs[index].stride()[dim]
    if what == "storage_offset":
        return lambda _, inputs: inputs[index].storage_offset()
    return lambda _, inputs: inputs[index]


def terms(expression: Expression) -> Iterator[Expression]:
    """The symbols, probes and numbers in an expression."""
    if isinstance(expression, Call):
        for arg in expression.args:
            yield from terms(arg)
    else:
        yield expression


def linear(expression: Expression) -> tuple[str, int, int] | None:
    """`(symbol, a, b)` if the expression is `a * symbol + b`, as derived sizes are."""
    match expression:
        case str():
            return expression, 1, 0
        case Call("add" | "mul" as name, (int(n), rest) | (rest, int(n))) if inner := linear(rest):
            symbol, a, b = inner
            return (symbol, a, b + n) if name == "add" else (symbol, a * n, b * n) if n else None
    return None


# fmt: off
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "pow": "**", "natural_pow": "**", "float_pow": "**",
    "div": "/", "int_div": "/", "fraction": "/", "floordiv": "//", "exact_div": "//", "mod": "%",
    "natural_mod": "%", "lshift": "<<", "rshift": ">>", "bit_and": "&", "bit_or": "|",
    "bit_xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "and": "and", "or": "or",
}
# fmt: on


def spell(
    expression: Expression, inputs: Sequence[str] = (), names: Mapping[str, str] | None = None
) -> str:
    """The expression in Python's notation, given the names of the inputs and of functions."""

    def part(arg: Expression) -> str:
        text = spell(arg, inputs, names)
        bare = isinstance(arg, Call) and arg.function in (*_INFIX, "neg", "not", "where")
        return f"({text})" if bare or text.startswith("-") else text

    match expression:
        case Float():
            return repr(decode_float(expression))
        case Probe(index, "value"):
            return inputs[index]
        case Probe(index, "storage_offset"):
            return f"{inputs[index]}.storage_offset()"
        case Probe(index, what, dim):
            return f"{inputs[index]}.{what}()[{dim}]"
        case Call("neg", (arg,)):
            return f"-{part(arg)}"
        case Call("not", (arg,)):
            return f"not {part(arg)}"
        case Call("where", (condition, yes, no)):
            return f"{part(yes)} if {part(condition)} else {part(no)}"
        case Call("add", (int(offset), rest)) if names is None and type(offset) is int:
            return f"{part(rest)} {'-' if offset < 0 else '+'} {abs(offset)}"  # sympy puts it first
        case Call(name, args) if name in _INFIX:
            return f" {_INFIX[name]} ".join(map(part, args))
        case Call(name, args):
            listed = ", ".join(spell(arg, inputs, names) for arg in args)
            return f"{(names or {}).get(name, name)}({listed})"
    return str(expression)
