"""Shape expressions and guards as trees, and what they mean. A bare string names a symbol."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Union

from msgspec import Struct

from torchcask.limits import MAX_INTEGER_BITS
from torchcask.schema.arguments import Float, Row, decode_float, decode_number


class Probe(Row, frozen=True, tag="input"):
    """What a guard reads from an input. `index` counts the caller's flattened inputs."""

    index: int
    what: Literal["value", "size", "stride", "storage_offset"]
    dim: int = 0


class Call(Row, frozen=True, tag="call"):
    """One of `FUNCTIONS`, applied to expressions."""

    function: str
    args: "tuple[Expression, ...]"


Expression = Union[bool, int, str, Float, Probe, Call]  # noqa: UP007
# Takes the values of the symbols and the caller's flattened inputs.
Evaluator = Callable[[Mapping[str, Any], Sequence[Any]], Any]


class SizeFunction(Struct, frozen=True):
    """A function that an expression may call."""

    arity: int | None  # None if it takes one argument or more
    apply: Callable[..., Any]


def _power(base: Any, exponent: Any) -> Any:
    are_integers = type(base) is int and type(exponent) is int
    if are_integers and abs(base) > 1 and base.bit_length() * exponent > MAX_INTEGER_BITS:
        raise OverflowError("the power is too large")
    return base**exponent


def _is_dense(*sizes_then_strides: int) -> int:
    """1 if a view with these sizes and strides has neither gaps nor overlaps, and else 0."""
    rank = len(sizes_then_strides) // 2
    strides = sizes_then_strides[rank:]
    expected = 1
    for stride, size in sorted(zip(strides, sizes_then_strides, strict=False)):
        if size != 1 and stride != expected:
            return 0
        expected *= size
    return 1


MATH_FUNCTIONS = [
    "sqrt", "cos", "cosh", "sin", "sinh", "tan", "tanh", "asin", "acos", "atan", "asinh", "exp",
    "log", "log2",
]  # fmt: skip

# Names with one meaning are kept apart because torch reasons about them differently.
FUNCTIONS: dict[str, SizeFunction] = {
    "add": SizeFunction(None, lambda *terms: sum(terms[1:], terms[0])),
    "sub": SizeFunction(2, operator.sub),
    "mul": SizeFunction(None, lambda *factors: math.prod(factors)),
    "neg": SizeFunction(1, operator.neg),
    "abs": SizeFunction(1, abs),
    "min": SizeFunction(None, lambda *values: min(values)),
    "max": SizeFunction(None, lambda *values: max(values)),
    "identity": SizeFunction(1, lambda value: value),
    "pow": SizeFunction(2, _power),
    "natural_pow": SizeFunction(2, _power),
    "float_pow": SizeFunction(2, _power),
    "div": SizeFunction(2, operator.truediv),
    "int_div": SizeFunction(2, operator.truediv),
    "fraction": SizeFunction(2, operator.truediv),
    "floordiv": SizeFunction(2, operator.floordiv),
    "exact_div": SizeFunction(2, operator.floordiv),
    "mod": SizeFunction(2, operator.mod),
    "natural_mod": SizeFunction(2, operator.mod),
    "modular_index": SizeFunction(3, lambda base, divisor, modulus: base // divisor % modulus),
    "lshift": SizeFunction(2, lambda value, bits: value * _power(2, bits)),
    "rshift": SizeFunction(2, operator.rshift),
    "bit_and": SizeFunction(2, operator.and_),
    "bit_or": SizeFunction(2, operator.or_),
    "bit_xor": SizeFunction(2, operator.xor),
    "float": SizeFunction(1, lambda value: value * 1.0),
    "floor": SizeFunction(1, math.floor),
    "ceil": SizeFunction(1, math.ceil),
    "trunc": SizeFunction(1, math.trunc),
    "float_trunc": SizeFunction(1, lambda value: math.trunc(value) * 1.0),
    "round": SizeFunction(1, round),
    "round_to": SizeFunction(2, lambda value, digits: round(value * 1.0, digits)),
    **{name: SizeFunction(1, getattr(math, name)) for name in MATH_FUNCTIONS},
    "eq": SizeFunction(2, operator.eq),
    "ne": SizeFunction(2, operator.ne),
    "lt": SizeFunction(2, operator.lt),
    "le": SizeFunction(2, operator.le),
    "gt": SizeFunction(2, operator.gt),
    "ge": SizeFunction(2, operator.ge),
    "not": SizeFunction(1, operator.not_),
    "and": SizeFunction(None, lambda *terms: all(terms)),
    "or": SizeFunction(None, lambda *terms: any(terms)),
    "where": SizeFunction(3, lambda condition, yes, no: yes if condition else no),
    "is_dense": SizeFunction(None, _is_dense),
}
# What evaluating an expression raises where it has no value, as in a division by zero.
UNDEFINED = (ArithmeticError, ValueError, TypeError, LookupError)


def evaluator(expression: Expression) -> Evaluator:
    """A function from the symbols' values and the flattened inputs to the expression's value."""
    if isinstance(expression, str):
        return lambda symbols, _: symbols[expression]
    if isinstance(expression, Probe):
        return _probe_evaluator(expression)
    if isinstance(expression, Call):
        return _call_evaluator(expression)
    value = decode_number(expression)
    return lambda _symbols, _inputs: value


def _call_evaluator(call: Call) -> Evaluator:
    parts = [evaluator(arg) for arg in call.args]
    # These three short-circuit, because an argument that they skip may divide by zero.
    if call.function == "and":
        return lambda symbols, inputs: all(part(symbols, inputs) for part in parts)
    if call.function == "or":
        return lambda symbols, inputs: any(part(symbols, inputs) for part in parts)
    if call.function == "where":

        def where(symbols: Mapping[str, Any], inputs: Sequence[Any]) -> Any:
            condition, yes, no = parts
            chosen = yes if condition(symbols, inputs) else no
            return chosen(symbols, inputs)

        return where
    apply = FUNCTIONS[call.function].apply
    return lambda symbols, inputs: apply(*[part(symbols, inputs) for part in parts])


def _probe_evaluator(probe: Probe) -> Evaluator:
    index = probe.index
    dim = probe.dim
    if probe.what == "size":
        return lambda _, inputs: inputs[index].shape[dim]
    if probe.what == "stride":
        return lambda _, inputs: inputs[index].stride()[dim]
    if probe.what == "storage_offset":
        return lambda _, inputs: inputs[index].storage_offset()
    return lambda _, inputs: inputs[index]


def terms(expression: Expression) -> Iterator[Expression]:
    """The symbols, probes and numbers in an expression."""
    if isinstance(expression, Call):
        for arg in expression.args:
            yield from terms(arg)
    else:
        yield expression


class Linear(Struct, frozen=True):
    """The expression `factor * symbol + offset`. The factor is never 0."""

    symbol: str
    factor: int
    offset: int


def linear(expression: Expression) -> Linear | None:
    """The expression as a linear function of one symbol, if it is one. Derived sizes are."""
    match expression:
        case str():
            return Linear(expression, factor=1, offset=0)
        case Call("add", (int(number), rest) | (rest, int(number))):
            inner = linear(rest)
            if inner is not None:
                return Linear(inner.symbol, inner.factor, inner.offset + number)
        case Call("mul", (int(number), rest) | (rest, int(number))):
            inner = linear(rest)
            if inner is not None and number != 0:
                return Linear(inner.symbol, inner.factor * number, inner.offset * number)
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
_NEEDS_PARENTHESES = (*_INFIX, "neg", "not", "where")


def spell(
    expression: Expression, inputs: Sequence[str] = (), names: Mapping[str, str] | None = None
) -> str:
    """The expression in Python's notation, given the names of the inputs and of functions."""

    def operand(arg: Expression) -> str:
        text = spell(arg, inputs, names)
        is_compound = isinstance(arg, Call) and arg.function in _NEEDS_PARENTHESES
        if is_compound or text.startswith("-"):
            return f"({text})"
        return text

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
            return f"-{operand(arg)}"
        case Call("not", (arg,)):
            return f"not {operand(arg)}"
        case Call("where", (condition, yes, no)):
            return f"{operand(yes)} if {operand(condition)} else {operand(no)}"
        case Call("add", (int(offset), rest)) if names is None and type(offset) is int:
            # sympy puts the number first, and people expect it last.
            sign = "-" if offset < 0 else "+"
            return f"{operand(rest)} {sign} {abs(offset)}"
        case Call(name, args) if name in _INFIX:
            return f" {_INFIX[name]} ".join(map(operand, args))
        case Call(name, args):
            function = names.get(name, name) if names else name
            listed = ", ".join(spell(arg, inputs, names) for arg in args)
            return f"{function}({listed})"
    return str(expression)
