"""Symbolic sizes: sympy expressions and their ShapeEnv, to the schema and back."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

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
from torchcask.export.native import Bounds, SymNumber, SympyExpr, SympySymbol
from torchcask.limits import MAX_NESTING, check_limit
from torchcask.schema.arguments import Float, decode_float, decode_number, encode_float
from torchcask.schema.details import Symbol
from torchcask.schema.expressions import MATH_FUNCTIONS, UNDEFINED, Call, Expression, evaluator
from torchcask.schema.program import Range

# fmt: off
# The name of each function's class in `torch.utils._sympy.functions`.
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
# The class of each function, if this version of torch has it.
_CLASSES: dict[str, Any] = {
    "add": sympy.Add, "mul": sympy.Mul, "pow": sympy.Pow, "abs": sympy.Abs,
    "fraction": sympy.Rational, "eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le,
    "gt": sympy.Gt, "ge": sympy.Ge, "not": sympy.Not, "and": sympy.And, "or": sympy.Or,
    **{
        name: getattr(functions, class_name)
        for name, class_name in _TORCH_NAMES.items()
        if hasattr(functions, class_name)
    },
}
# The stored name of each class. Where sympy and torch both have a function, either is saved.
FUNCTION_NAMES = {cls: name for name, cls in _CLASSES.items()} | {
    sympy.Min: "min", sympy.Max: "max", sympy.Mod: "mod", sympy.floor: "floor",
    sympy.ceiling: "ceil",
}
# fmt: on
# The functions that sympy evaluates on decoding. The rest are stored simplified, and slow to redo.
_EVALUATED = ("add", "mul", "pow", "fraction", "and", "or")
# By the prefix of the names of unbacked symbols, the ShapeEnv's counter that numbers them.
_UNBACKED_COUNTERS = {"u": "unbacked_symint_counter", "zuf": "unbacked_symfloat_counter"}

Number = int | Float | None


class _NumberTypes(NamedTuple):
    plain: type
    symbolic: type


_NUMBER_TYPES = {
    "int": _NumberTypes(int, torch.SymInt),
    "float": _NumberTypes(float, torch.SymFloat),
    "bool": _NumberTypes(bool, torch.SymBool),
}


def _encode_number(value: SympyExpr) -> Number:
    """Encodes a bound or a hint. One that is infinite, or no number, gives None."""
    if isinstance(value, int | sympy.Integer):
        return int(value)
    if isinstance(value, float | sympy.Float) and math.isfinite(value):
        return encode_float(float(value))
    return None


def _decode_bounds(lower: Number, upper: Number, is_float: bool) -> Bounds:
    infinity = sympy.oo if is_float else int_oo
    low = -infinity if lower is None else decode_number(lower)
    high = infinity if upper is None else decode_number(upper)
    return ValueRanges(low, high)


def sign_of(assumptions: Mapping[Any, object]) -> Literal["positive", "nonnegative", "any"]:
    """The sign that a sympy symbol's assumptions give it."""
    if assumptions.get("positive"):
        return "positive"
    if assumptions.get("nonnegative"):
        return "nonnegative"
    return "any"


class SymbolEncoder:
    """Encodes the symbolic sizes of one program, and collects their symbols."""

    def __init__(self) -> None:
        self.shape_env: ShapeEnv | None = None
        self._symbols: dict[str, SympySymbol] = {}
        self._encoded: dict[SympyExpr, Expression] = {}

    def value(self, value: SymNumber) -> Expression:
        """Encodes a size or a number, symbolic or not."""
        if isinstance(value, int):
            return value
        if not isinstance(value.node, SymNode):
            raise UnsupportedError(f"the size {value} is ragged. Export on padded tensors.")
        self.shape_env = self.shape_env or value.node.shape_env
        # Reading `expr` is slow, as it substitutes every replacement. `_expr` is from before that.
        raw = value.node._expr
        if raw not in self._encoded:
            self._encoded[raw] = self.expression(value.node.expr)
        return self._encoded[raw]

    def expression(self, expr: SympyExpr, depth: int = 0) -> Expression:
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
            return self._piecewise(expr, depth)
        if type(expr) not in FUNCTION_NAMES:
            raise UnsupportedError(f"the size {expr} uses an unknown function. Upgrade torchcask.")
        args = tuple(self.expression(arg, depth + 1) for arg in expr.args)
        return Call(FUNCTION_NAMES[type(expr)], args)

    def _piecewise(self, expr: SympyExpr, depth: int) -> Expression:
        """Encodes the cases as nested calls of `where`. The last case is the default."""
        cases = []
        for value, condition in expr.args:
            cases.append((self.expression(value, depth + 1), self.expression(condition, depth + 1)))
        result, _ = cases.pop()
        for value, condition in reversed(cases):
            result = Call("where", (condition, value, result))
        return result

    def ranges(self, constraints: Mapping[SympyExpr, Bounds]) -> tuple[Range, ...]:
        return tuple(
            Range(self.expression(expr), _encode_number(bounds.lower), _encode_number(bounds.upper))
            for expr, bounds in constraints.items()
        )

    def symbols(self, constraints: Mapping[SympyExpr, Bounds]) -> dict[str, Symbol]:
        """Every symbol in the expressions that have been encoded so far."""
        env = self.shape_env or ShapeEnv()
        symbols = {}
        for name, symbol in sorted(self._symbols.items()):
            bounds = env.var_to_range.get(symbol, constraints.get(symbol))
            symbols[name] = Symbol(
                kind="int" if symbol.is_integer else "float",
                sign=sign_of(symbol.assumptions0),
                lower=_encode_number(bounds.lower) if bounds else None,
                upper=_encode_number(bounds.upper) if bounds else None,
                hint=_encode_number(compat.symbol_hints(env).get(symbol)),
                is_size=symbol in compat.size_like(env),
            )
        return symbols


class SymbolDecoder:
    """Decodes the symbolic sizes of one program into a new ShapeEnv.

    Attributes:
        shape_env: The ShapeEnv, which knows every symbol.
        symbols: The symbols by name.
        expression: Gives the sympy expression for a stored one.
        size: Gives the int or SymInt for a stored size.
    """

    def __init__(self, symbols: Mapping[str, Symbol]) -> None:
        self.shape_env = ShapeEnv(assume_static_by_default=True)
        self.symbols: dict[str, SympySymbol] = {}
        self.expression = functools.cache(self._expression)
        self.size = functools.cache(self._size)
        self._hints: dict[str, int | float] = {}
        # When a later trace narrows a symbol's range, torch looks up where the symbol came from.
        stack = CapturedTraceback.extract(skip=1)
        origin = SLoc("a stored program", None)
        for name, stored in symbols.items():
            symbol = self._declare(name, stored)
            self.shape_env.var_to_stack[symbol] = stack
            self.shape_env.var_to_range_sloc[symbol] = ValueRangesSLoc(origin, origin)
        self._reserve_unbacked_names()

    def _declare(self, name: str, stored: Symbol) -> SympySymbol:
        is_float = stored.kind == "float"
        assumptions = {"real": True} if is_float else {"integer": True}
        if stored.sign != "any":
            assumptions[stored.sign] = True
        symbol = sympy.Symbol(name, **assumptions)
        self.symbols[name] = symbol
        self.shape_env.var_to_range[symbol] = _decode_bounds(stored.lower, stored.upper, is_float)
        if stored.is_size:
            compat.size_like(self.shape_env).add(symbol)
        if stored.hint is not None:
            hint = decode_number(stored.hint)
            self._hints[name] = hint
            compat.symbol_hints(self.shape_env)[symbol] = sympy.sympify(hint)
        return symbol

    def _reserve_unbacked_names(self) -> None:
        """Keeps a later trace from giving a new symbol the name of a stored one."""
        for prefix, counter in _UNBACKED_COUNTERS.items():
            next_free = 0
            for name in self.symbols:
                match = re.fullmatch(rf"{prefix}(\d+)", name)
                if match:
                    next_free = max(next_free, int(match[1]) + 1)
            compat.skip_unbacked_names(self.shape_env, counter, next_free)

    def _size(self, size: Expression) -> SymNumber:
        return size if isinstance(size, int) else self.value(size, "int")

    def value(self, expression: Expression, kind: str) -> SymNumber:
        """A SymInt, SymFloat or SymBool, as `kind` says."""
        types = _NUMBER_TYPES[kind]
        try:
            hint = types.plain(evaluator(expression)(self._hints, ()))
        except OverflowError:
            raise InvalidError("a size is too large to work out") from None
        except UNDEFINED:  # as when it depends on data, whose symbols have no hint
            hint = None
        node = SymNode(self.expression(expression), self.shape_env, types.plain, hint)
        return types.symbolic(node)

    def _expression(self, expression: Expression) -> SympyExpr:
        if isinstance(expression, str):
            return self.symbols[expression]
        if isinstance(expression, Float):
            return sympy.Float(decode_float(expression))
        if not isinstance(expression, Call):
            return sympy.sympify(expression, strict=True)
        name = expression.function
        args = [self.expression(arg) for arg in expression.args]
        if name not in _CLASSES:
            raise VersionError(f"this torch has no size function {name!r}. Upgrade torch.")
        if name == "where":
            condition, yes, no = args
            if not yes.is_integer:  # torch's `Where` is for integers
                return sympy.Piecewise((yes, condition), (no, True))
        if name in _EVALUATED:
            return _CLASSES[name](*args)
        return _CLASSES[name](*args, evaluate=False)

    def ranges(self, ranges: tuple[Range, ...]) -> dict[SympyExpr, Bounds]:
        constraints = {}
        for each in ranges:
            expr = self.expression(each.expression)
            constraints[expr] = _decode_bounds(each.lower, each.upper, is_float=not expr.is_integer)
        return constraints
