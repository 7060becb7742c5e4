"""Checks each call against what the program was exported for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec import Struct

from torchcask.errors import InputError
from torchcask.runtime.structure import builder, flattener
from torchcask.schema.arguments import Float, decode_number
from torchcask.schema.expressions import UNDEFINED, Expression, evaluator, linear, spell, terms
from torchcask.schema.program import (
    ConstantType,
    Convention,
    Range,
    SymbolicType,
    TensorType,
    Tree,
    Type,
    tensor_type,
)
from torchcask.values.arguments import decode_argument, decode_dtype

_NUMBERS: dict[str, tuple[type, ...]] = {
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
    "bool": (bool, torch.SymBool),
}
_MISSING = object()

# Each check raises InputError. One of a leaf takes that leaf. One of a size takes the values of the
# symbols so far, to which it may add, and all the flat inputs.
_LeafCheck = Callable[[Any], None]
_SizeCheck = Callable[[dict[str, Any], Sequence[Any]], None]


class _Parameter:
    """One parameter of the model's `forward`."""

    def __init__(self, name: str, tree: Tree, leaf_types: Sequence[Type | None]) -> None:
        self.name = name
        self.flatten = flattener(tree, name)
        self.tree = tree
        self.leaf_types = leaf_types

    def advice_if_missing(self) -> str:
        """Tells the caller what to pass, if the argument was a constant at export.

        It cannot be filled in silently: its value at export need not be the model's default.
        """
        constants = [
            decode_argument(each.value)
            for each in self.leaf_types
            if isinstance(each, ConstantType)
        ]
        if len(constants) < len(self.leaf_types):
            return ""
        value = builder(self.tree)(iter(constants))
        return f" Pass {self.name}={value!r:.200}, as at export."


class InputChecker:
    """Flattens a call's arguments into the graph's inputs, and checks their types and sizes.

    Attributes:
        paths: The name of each flat input in messages, such as `batch['mask']`.
    """

    def __init__(
        self,
        convention: Convention,
        types: Sequence[Type | None],
        ranges: Sequence[Range],
        guards: Sequence[Expression],
        check_dtypes: bool = True,
    ) -> None:
        self._positional = len(convention.inputs.children[0].children)
        self._parameters: list[_Parameter] = []
        self.paths: list[str] = []
        for name, tree in convention.parameters():
            first_leaf = len(self.paths)
            self.paths += tree.leaf_paths(name)
            leaf_types = types[first_leaf : len(self.paths)]
            self._parameters.append(_Parameter(name, tree, leaf_types))
        self._names = [parameter.name for parameter in self._parameters]
        self._leaf_checks = [
            _leaf_check(kind, path, check_dtypes)
            for kind, path in zip(types, self.paths, strict=True)
        ]
        self._size_checks = _size_checks(types, ranges, self.paths)
        self._guards = guards
        self._guard_evaluators = [evaluator(guard) for guard in guards]

    def check(self, flat: Sequence[Any]) -> None:
        """Raises InputError unless the flat inputs meet the types, ranges and guards."""
        for check_leaf, value in zip(self._leaf_checks, flat, strict=True):
            check_leaf(value)
        symbols: dict[str, Any] = {}
        for check_size in self._size_checks:
            check_size(symbols, flat)
        for index, evaluate in enumerate(self._guard_evaluators):
            try:
                holds = bool(evaluate(symbols, flat))
            except UNDEFINED:
                holds = False
            if not holds:
                raise self._failed_guard(self._guards[index], flat)

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The leaves of the arguments, in the order of the graph's inputs."""
        if len(args) > self._positional:
            raise self._wrong_call(f"{len(args)} positional arguments were given")
        flat: list[Any] = []
        keywords_used = 0
        for index, parameter in enumerate(self._parameters):
            if index < len(args):
                parameter.flatten(args[index], flat)
            elif parameter.name in kwargs:
                parameter.flatten(kwargs[parameter.name], flat)
                keywords_used += 1
            else:
                # If the argument was given under a misspelled name, that is the better error.
                self._check_keywords(args, kwargs)
                missing = f"the input {parameter.name!r} is missing"
                raise self._wrong_call(missing, parameter.advice_if_missing())
        if keywords_used != len(kwargs):
            self._check_keywords(args, kwargs)
        return flat

    def _check_keywords(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        expected = set(self._names[len(args) :])
        for name in kwargs:
            if name not in expected:
                fault = "given twice" if name in self._names else "unknown"
                raise self._wrong_call(f"{name!r} is {fault}")

    def _wrong_call(self, fault: str, advice: str = "") -> InputError:
        names = list(self._names)
        if len(names) > self._positional:
            # What export got by keyword must be passed by keyword, since its position in the
            # model's own signature is not stored.
            names.insert(self._positional, "*")
        return InputError(f"{fault}; the program takes ({', '.join(names)}).{advice}")

    def _failed_guard(self, guard: Expression, flat: Sequence[Any]) -> InputError:
        variables = dict.fromkeys(
            term for term in terms(guard) if not isinstance(term, int | Float)
        )
        found = ", ".join(
            f"{spell(variable, self.paths)} is {evaluator(variable)({}, flat)}"
            for variable in variables
        )
        return InputError(
            f"the program holds only where {spell(guard, self.paths)}, and {found}. Give inputs "
            "that fit, or export it again with such sizes."
        )


def _leaf_check(kind: Type | None, path: str, check_dtype: bool) -> _LeafCheck:
    tensor = tensor_type(kind)
    if tensor:
        return _tensor_check(tensor, path, check_dtype)
    if isinstance(kind, SymbolicType):
        return _number_check(kind.kind, path)
    if isinstance(kind, ConstantType):
        return _constant_check(decode_argument(kind.value), path)
    # No value equals this one, so an input of any other type is always refused.
    return _constant_check(_MISSING, path)


def _tensor_check(tensor: TensorType, path: str, check_dtype: bool) -> _LeafCheck:
    dtype = decode_dtype(tensor.dtype)
    rank = len(tensor.shape)
    shape = f"[{', '.join(map(spell, tensor.shape))}]"

    def check(value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            raise InputError(f"input {path} is a {type(value).__name__}; it must be a tensor.")
        if check_dtype and value.dtype != dtype:
            raise InputError(f"input {path} has dtype {value.dtype}; it must be {dtype}.")
        if value.dim() != rank:
            raise InputError(f"input {path} has shape {list(value.shape)}; it must be {shape}.")

    return check


def _number_check(kind: str, path: str) -> _LeafCheck:
    classes = _NUMBERS[kind]
    wants_bool = kind == "bool"

    def check(value: Any) -> None:
        # To `isinstance`, a bool is an int too.
        if not isinstance(value, classes) or isinstance(value, bool) != wants_bool:
            raise InputError(
                f"input {path} is a {type(value).__name__}; it must be of type {kind}."
            )

    return check


def _constant_check(constant: object, path: str) -> _LeafCheck:
    def check(value: Any) -> None:
        if value is not constant and not _is_same_constant(value, constant):
            raise InputError(
                f"input {path} is {value!r:.80}; it must be {constant!r}, as it was at export. "
                "Export it again for another value."
            )

    return check


def _is_same_constant(value: object, constant: object) -> bool:
    if isinstance(constant, float):
        # In hexadecimal, NaN equals itself and 0.0 differs from -0.0.
        return isinstance(value, float) and float(value).hex() == constant.hex()
    if isinstance(constant, int | str | None):
        # Python has 1 == 1.0 == True, but a graph that was traced with one may not suit the others.
        if not isinstance(value, type(constant)):
            return False
        if isinstance(value, bool) != isinstance(constant, bool):
            return False
    return bool(constant == value)


class _InputSize(Struct, frozen=True):
    """One dimension of an input tensor, or an input that is itself a number."""

    expression: Expression  # what it must equal
    input: int  # the index among the flat inputs
    dim: int | None  # None for a number
    path: str

    def __str__(self) -> str:
        return self.path if self.dim is None else f"dimension {self.dim} of {self.path}"


def _input_sizes(types: Sequence[Type | None], paths: list[str]) -> list[_InputSize]:
    sizes = []
    for index, kind in enumerate(types):
        tensor = tensor_type(kind)
        if tensor:
            for dim, expression in enumerate(tensor.shape):
                sizes.append(_InputSize(expression, index, dim, paths[index]))
        elif isinstance(kind, SymbolicType):
            sizes.append(_InputSize(kind.expression, index, None, paths[index]))
    return sizes


def _solving_order(size: _InputSize) -> int:
    """Sorts the sizes that give a symbol its value before those that are computed from symbols."""
    if isinstance(size.expression, str):
        return 0
    return 1 if linear(size.expression) else 2


def _size_checks(
    types: Sequence[Type | None], ranges: Sequence[Range], paths: list[str]
) -> list[_SizeCheck]:
    """The checks of all sizes, in the order in which they must run."""
    unchecked_ranges = {each.expression: each for each in ranges}
    sources: dict[str, _InputSize] = {}  # the size that gives each symbol its value
    checks = []
    for size in sorted(_input_sizes(types, paths), key=_solving_order):
        symbols = [term for term in terms(size.expression) if isinstance(term, str)]
        if all(symbol in sources for symbol in symbols):
            checks.append(_equality_check(size, {symbol: sources[symbol] for symbol in symbols}))
        elif line := linear(size.expression):
            sources[line.symbol] = size
            checks.append(_binding_check(size, line.symbol, line.factor, line.offset))
        if size.expression in unchecked_ranges:
            checks.append(_range_check(size, unchecked_ranges.pop(size.expression)))
    return checks


def _equality_check(size: _InputSize, sources: dict[str, _InputSize]) -> _SizeCheck:
    """Checks a size that is a constant, or whose symbols all have their values by then."""
    evaluate = evaluator(size.expression)
    index = size.input
    dim = size.dim
    name = str(size)
    reason = ""
    if sources:
        origins = " and ".join(f"{symbol} comes from {each}" for symbol, each in sources.items())
        reason = f" ({spell(size.expression)}, where {origins})"

    def check(symbols: dict[str, Any], flat: Sequence[Any]) -> None:
        found = flat[index] if dim is None else flat[index].shape[dim]
        try:
            expected = evaluate(symbols, flat)
        except UNDEFINED:
            expected = None
        if found != expected:
            raise InputError(f"{name} is {found}; it must be {expected}{reason}.")

    return check


def _binding_check(size: _InputSize, symbol: str, scale: int, offset: int) -> _SizeCheck:
    """Solves `size == scale * symbol + offset`, and records the symbol's value."""
    index = size.input
    dim = size.dim
    name = str(size)
    formula = spell(size.expression)

    def check(symbols: dict[str, Any], flat: Sequence[Any]) -> None:
        found = flat[index] if dim is None else flat[index].shape[dim]
        if scale == 1:
            symbols[symbol] = found - offset
        elif (found - offset) % scale:
            raise InputError(f"{name} is {found}; it must be {formula} for a whole {symbol}.")
        else:
            symbols[symbol] = (found - offset) // scale

    return check


def _range_check(size: _InputSize, bounds: Range) -> _SizeCheck:
    index = size.input
    dim = size.dim
    name = str(size)
    low = decode_number(bounds.lower)
    high = decode_number(bounds.upper)
    # Export records a lower bound of 2 for a free dimension, but means 0 and 1 to work too.
    if dim is not None and low is not None and low <= 2:
        low = None
    limits = []
    if low is not None:
        limits.append(f"at least {low}")
    if high is not None:
        limits.append(f"at most {high}")
    allowed = " and ".join(limits)

    def check(_: dict[str, Any], flat: Sequence[Any]) -> None:
        found = flat[index] if dim is None else flat[index].shape[dim]
        if (low is not None and found < low) or (high is not None and found > high):
            raise InputError(f"{name} is {found}; it must be {allowed}.")

    return check
