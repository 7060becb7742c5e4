"""Symbolic sizes: sympy expressions and their ShapeEnv, to the schema and back."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, Literal

import sympy
import torch
from torch._guards import SLoc
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ValueRangesSLoc
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges
from torch.utils._traceback import CapturedTraceback

from torchcask import compat
from torchcask.errors import InvalidError, UnsupportedError, VersionError
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema.arguments import Float, decode_float, encode_float
from torchcask.schema.details import Symbol
from torchcask.schema.expressions import MATH_FUNCTIONS, UNDEFINED, Call, Expression, evaluator
from torchcask.schema.program import Range

# fmt: off
_TORCH_NAMES = {
    "min": "Min", "max": "Max", "identity": "Identity", "natural_pow": "PowByNatural",
    "float_pow": "FloatPow", "div": "FloatTrueDiv", "int_div": "IntTrueDiv", "floordiv": "FloorDiv",
    "exact_div": "CleanDiv", "mod": "PythonMod", "natural_mod": "Mod",
    "modular_index": "ModularIndexing", "lshift": "LShift", "rshift": "RShift",
    "bit_and": "BitwiseFn_bitwise_and", "bit_or": "BitwiseFn_bitwise_or",
    "bit_xor": "BitwiseFn_bitwise_xor", "float": "ToFloat", "floor": "FloorToInt",
    "ceil": "CeilToInt", "trunc": "TruncToInt", "float_trunc": "TruncToFloat",
    "round": "RoundToInt", "round_to": "RoundDecimal", "where": "Where",
    "is_dense": "IsNonOverlappingAndDenseIndicator",
    **{name: f"OpaqueUnaryFn_{name}" for name in MATH_FUNCTIONS},
}
_CLASSES: dict[str, Any] = {
    "add": sympy.Add, "mul": sympy.Mul, "pow": sympy.Pow, "abs": sympy.Abs,
    "fraction": sympy.Rational, "eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le,
    "gt": sympy.Gt, "ge": sympy.Ge, "not": sympy.Not, "and": sympy.And, "or": sympy.Or,
    **{ours: getattr(functions, c) for ours, c in _TORCH_NAMES.items() if hasattr(functions, c)},
}
FUNCTION_NAMES = {cls: name for name, cls in _CLASSES.items()} | {
    sympy.Min: "min", sympy.Max: "max", sympy.Mod: "mod", sympy.floor: "floor",
    sympy.ceiling: "ceil",
}
# fmt: on
Number = int | Float | None


def _encode_number(value: Any) -> Number:
    """A bound or a hint. None if it is infinite, or no number."""
    if isinstance(value, int | sympy.Integer):
        return int(value)
    is_float = isinstance(value, float | sympy.Float) and math.isfinite(value)
    return encode_float(float(value)) if is_float else None


def sign_of(assumptions: Mapping[Any, Any]) -> Literal["positive", "nonnegative", "any"]:
    if assumptions.get("positive"):
        return "positive"
    return "nonnegative" if assumptions.get("nonnegative") else "any"


def _decode_bounds(lower: Number, upper: Number, is_float: bool) -> Any:
    infinity = sympy.oo if is_float else int_oo
    ends = [decode_float(end) if isinstance(end, Float) else end for end in (lower, upper)]
    return ValueRanges(
        *(far if end is None else end for end, far in zip(ends, (-infinity, infinity), strict=True))
    )


class SymbolEncoder:
    def __init__(self) -> None:
        self.shape_env: Any = None
        self._symbols: dict[str, Any] = {}
        self._known: dict[Any, Expression] = {}

    def value(self, value: Any) -> Expression:
        """A size or a number, symbolic or not."""
        if isinstance(value, int):
            return value
        if not isinstance(value.node, SymNode):
            raise UnsupportedError(f"the size {value} is ragged. Export on padded tensors.")
        self.shape_env = self.shape_env or value.node.shape_env
        # Working out `expr` substitutes all replacements, and most sizes have been met before.
        if (raw := value.node._expr) not in self._known:
            self._known[raw] = self.expression(value.node.expr)
        return self._known[raw]

    def expression(self, expr: Any, depth: int = 0) -> Expression:
        check_limit("the nesting of an expression", depth, MAX_NESTING)
        if isinstance(expr, sympy.Symbol):
            self._symbols.setdefault(expr.name, expr)
            return str(expr.name)
        if expr is sympy.true or expr is sympy.false:
            return bool(expr)
        if isinstance(expr, int | sympy.Integer):
            return int(expr)
        if isinstance(expr, sympy.Rational):
            return Call("fraction", (int(expr.p), int(expr.q)))
        if expr.is_Number:
            return encode_float(float(expr))
        if isinstance(expr, sympy.Piecewise):
            *cases, (result, _) = [
                [self.expression(e, depth + 1) for e in case] for case in expr.args
            ]
            for value, condition in reversed(cases):
                result = Call("where", (condition, value, result))
            return result
        if type(expr) not in FUNCTION_NAMES:
            raise UnsupportedError(f"the size {expr} uses an unknown function. Upgrade torchcask.")
        return Call(
            FUNCTION_NAMES[type(expr)], tuple(self.expression(e, depth + 1) for e in expr.args)
        )

    def ranges(self, constraints: Mapping[Any, Any]) -> tuple[Range, ...]:
        return tuple(
            Range(self.expression(expr), _encode_number(r.lower), _encode_number(r.upper))
            for expr, r in constraints.items()
        )

    def symbols(self, constraints: Mapping[Any, Any]) -> dict[str, Symbol]:
        """All that were met so far."""
        env, found = self.shape_env or ShapeEnv(), {}
        for name, symbol in sorted(self._symbols.items()):
            bounds = env.var_to_range.get(symbol, constraints.get(symbol))
            found[name] = Symbol(
                "int" if symbol.is_integer else "float",
                sign_of(symbol.assumptions0),
                _encode_number(bounds and bounds.lower),
                _encode_number(bounds and bounds.upper),
                _encode_number(compat.symbol_hints(env).get(symbol)),
                symbol in compat.size_like(env),
            )
        return found


class SymbolDecoder:
    def __init__(self, symbols: Mapping[str, Symbol]) -> None:
        self.shape_env = env = ShapeEnv(assume_static_by_default=True)
        self.symbols: dict[str, Any] = {}
        self._hints: dict[str, int | float] = {}
        # torch looks these up for each symbol whose range a later trace narrows.
        stack = CapturedTraceback.extract(skip=1)
        origin = SLoc("a stored program", None)
        for name, stored in symbols.items():
            signs = {} if stored.sign == "any" else {stored.sign: True}
            kind = {"integer": True} if stored.kind == "int" else {"real": True}
            symbol = self.symbols[name] = sympy.Symbol(name, **kind, **signs)
            env.var_to_range[symbol] = _decode_bounds(
                stored.lower, stored.upper, stored.kind == "float"
            )
            env.var_to_stack[symbol] = stack
            env.var_to_range_sloc[symbol] = ValueRangesSLoc(origin, origin)
            if stored.is_size:
                compat.size_like(env).add(symbol)
            if stored.hint is not None:
                hint = decode_float(stored.hint) if isinstance(stored.hint, Float) else stored.hint
                self._hints[name] = hint
                compat.symbol_hints(env)[symbol] = sympy.sympify(hint)
        for prefix, counter in (
            ("u", "unbacked_symint_counter"),
            ("zuf", "unbacked_symfloat_counter"),
        ):
            taken = [int(m[1]) for name in symbols if (m := re.fullmatch(rf"{prefix}(\d+)", name))]
            compat.skip_unbacked_names(env, counter, max(taken, default=-1) + 1)
        self.expression = functools.cache(self._expression)
        self.size = functools.cache(self._size)

    def _size(self, size: Expression) -> Any:
        return size if isinstance(size, int) else self.value(size, "int")

    def value(self, expression: Expression, kind: str) -> Any:
        """A SymInt, SymFloat or SymBool."""
        python_type, wrapper = _WRAPPERS[kind]
        try:
            hint = python_type(evaluator(expression)(self._hints, ()))
        except OverflowError:
            raise InvalidError("a size is too large to work out") from None
        except UNDEFINED:
            hint = None
        return wrapper(SymNode(self.expression(expression), self.shape_env, python_type, hint))

    def _expression(self, expression: Expression) -> Any:
        if isinstance(expression, str):
            return self.symbols[expression]
        if isinstance(expression, Float):
            return sympy.Float(decode_float(expression))
        if not isinstance(expression, Call):
            return sympy.sympify(expression, strict=True)
        name, args = expression.function, [self.expression(arg) for arg in expression.args]
        if name not in _CLASSES:
            raise VersionError(f"this torch has no size function {name!r}. Upgrade torch.")
        if name == "where" and not args[1].is_integer:
            return sympy.Piecewise((args[1], args[0]), (args[2], True))
        # The stored form is already simplified, and doing it again is slow.
        is_algebra = name in ("add", "mul", "pow", "fraction", "and", "or")
        return _CLASSES[name](*args) if is_algebra else _CLASSES[name](*args, evaluate=False)

    def ranges(self, ranges: tuple[Range, ...]) -> dict[Any, Any]:
        exprs = [self.expression(each.expression) for each in ranges]
        return {
            expr: _decode_bounds(each.lower, each.upper, not expr.is_integer)
            for expr, each in zip(exprs, ranges, strict=True)
        }


_WRAPPERS: dict[str, tuple[Any, Any]] = {
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
    "bool": (bool, torch.SymBool),
}
