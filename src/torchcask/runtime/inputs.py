"""Checks each call against what the program was exported for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchcask.errors import InputError
from torchcask.runtime.structure import Flatten, builder, flattener
from torchcask.schema.arguments import Float, decode_float
from torchcask.schema.expressions import UNDEFINED, Expression, evaluator, linear, spell, terms
from torchcask.schema.program import (
    ConstantType,
    Convention,
    Range,
    SymbolicType,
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


class _Parameter(NamedTuple):
    name: str
    flatten: Flatten
    tree: Tree
    types: Sequence[Type | None]  # of its leaves

    def what_to_pass(self) -> str:
        """A constant cannot be left out: its value at export need not be the model's default."""
        constants = [decode_argument(t.value) for t in self.types if isinstance(t, ConstantType)]
        if len(constants) < len(self.types):
            return ""
        value = builder(self.tree)(iter(constants))
        return f" Pass {self.name}={value!r:.200}, as at export."


class InputChecker:
    """From a call's arguments to the flat inputs of the graph."""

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
            paths = tree.leaf_paths(name)
            own = types[len(self.paths) : len(self.paths) + len(paths)]
            self._parameters.append(_Parameter(name, flattener(tree, name), tree, own))
            self.paths += paths
        self._names = [parameter.name for parameter in self._parameters]
        self._leaves = [
            _leaf_check(kind, path, check_dtypes)
            for kind, path in zip(types, self.paths, strict=True)
        ]
        self._sizes = _size_checks(types, ranges, self.paths)
        self._guards = [(evaluator(guard), index) for index, guard in enumerate(guards)]
        self._guard_trees = guards

    def check(self, flat: Sequence[Any]) -> None:
        for check, value in zip(self._leaves, flat, strict=True):
            check(value)
        symbols: dict[str, Any] = {}
        for check_size in self._sizes:
            check_size(symbols, flat)
        for holds, index in self._guards:
            try:
                passed = bool(holds(symbols, flat))
            except UNDEFINED:
                passed = False
            if not passed:
                raise self._broken(self._guard_trees[index], flat)

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        if len(args) > self._positional:
            raise self._wrong_call(f"{len(args)} positional arguments were given")
        flat: list[Any] = []
        used = 0
        for at, parameter in enumerate(self._parameters):
            if at < len(args):
                parameter.flatten(args[at], flat)
            elif parameter.name in kwargs:
                parameter.flatten(kwargs[parameter.name], flat)
                used += 1
            else:
                self._check_keywords(args, kwargs)  # it may be there, misspelled
                missing = f"the input {parameter.name!r} is missing"
                raise self._wrong_call(missing, parameter.what_to_pass())
        if used != len(kwargs):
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
            # Their order at export says nothing of their order in the model's own signature.
            names.insert(self._positional, "*")
        return InputError(f"{fault}; the program takes ({', '.join(names)}).{advice}")

    def _broken(self, guard: Expression, flat: Sequence[Any]) -> InputError:
        probes = dict.fromkeys(term for term in terms(guard) if not isinstance(term, int | Float))
        found = ", ".join(f"{spell(p, self.paths)} is {evaluator(p)({}, flat)}" for p in probes)
        return InputError(
            f"the program holds only where {spell(guard, self.paths)}, and {found}. Give inputs "
            "that fit, or export it again with such sizes."
        )


def _leaf_check(kind: Type | None, path: str, check_dtype: bool) -> Callable[[Any], None]:
    if tensor := tensor_type(kind):
        dtype, rank = decode_dtype(tensor.dtype), len(tensor.shape)
        shape = f"[{', '.join(map(spell, tensor.shape))}]"

        def check_tensor(value: Any) -> None:
            if not isinstance(value, torch.Tensor):
                raise InputError(f"input {path} is a {type(value).__name__}; it must be a tensor.")
            if check_dtype and value.dtype != dtype:
                raise InputError(f"input {path} has dtype {value.dtype}; it must be {dtype}.")
            if value.dim() != rank:
                raise InputError(f"input {path} has shape {list(value.shape)}; it must be {shape}.")

        return check_tensor
    if isinstance(kind, SymbolicType):
        name, classes = kind.kind, _NUMBERS[kind.kind]

        def check_number(value: Any) -> None:
            if not isinstance(value, classes) or isinstance(value, bool) != (name == "bool"):
                raise InputError(
                    f"input {path} is a {type(value).__name__}; it must be of type {name}."
                )

        return check_number
    constant = decode_argument(kind.value) if isinstance(kind, ConstantType) else _MISSING

    def check_constant(value: Any) -> None:
        if value is not constant and not _same(value, constant):
            raise InputError(
                f"input {path} is {value!r:.80}; it must be {constant!r}, as it was at export. "
                "Export it again for another value."
            )

    return check_constant


def _same(value: Any, constant: Any) -> bool:
    if isinstance(constant, float):  # NaN is itself, and the two zeros differ
        return isinstance(value, float) and float(value).hex() == constant.hex()
    both_or_neither_bool = isinstance(value, bool) == isinstance(constant, bool)
    alike = isinstance(value, type(constant)) and both_or_neither_bool
    return bool(constant == value) if alike or not isinstance(constant, int | str | None) else False


_SizeCheck = Callable[[dict[str, Any], Sequence[Any]], None]


class _Place(NamedTuple):
    """A size or a number among the flat inputs."""

    input: int
    dim: int | None
    path: str

    def __str__(self) -> str:
        return self.path if self.dim is None else f"dimension {self.dim} of {self.path}"


def _size_checks(
    types: Sequence[Type | None], ranges: Sequence[Range], paths: list[str]
) -> list[_SizeCheck]:
    """First the sizes that tell a symbol's value, and then those that follow from the symbols."""
    sizes: list[tuple[Expression, int, int | None]] = []
    for index, kind in enumerate(types):
        if tensor := tensor_type(kind):
            sizes += [(size, index, dim) for dim, size in enumerate(tensor.shape)]
        elif isinstance(kind, SymbolicType):
            sizes.append((kind.expression, index, None))
    sizes.sort(key=lambda size: (not isinstance(size[0], str), linear(size[0]) is None))
    bounds = {each.expression: (each.lower, each.upper) for each in ranges}
    origins: dict[str, _Place] = {}
    checks = []
    for size, index, dim in sizes:
        place = _Place(index, dim, paths[index])
        symbols = [term for term in terms(size) if isinstance(term, str)]
        if all(symbol in origins for symbol in symbols):
            checks.append(_equals(size, place, {symbol: origins[symbol] for symbol in symbols}))
        elif solved := linear(size):
            origins[solved[0]] = place
            checks.append(_binds(*solved, place, spell(size)))
        if size in bounds:
            checks.append(_within(*bounds.pop(size), place))
    return checks


def _equals(size: Expression, place: _Place, origins: dict[str, _Place]) -> _SizeCheck:
    evaluate = evaluator(size)
    index, dim, _ = place

    def check(symbols: dict[str, Any], flat: Sequence[Any]) -> None:
        found = flat[index] if dim is None else flat[index].shape[dim]
        try:
            expected = evaluate(symbols, flat)
        except UNDEFINED:
            expected = None
        if found != expected:
            because = " and ".join(f"{s} comes from {origin}" for s, origin in origins.items())
            reason = because and f" ({spell(size)}, where {because})"
            raise InputError(f"{place} is {found}; it must be {expected}{reason}.")

    return check


def _binds(symbol: str, a: int, b: int, place: _Place, size: str) -> _SizeCheck:
    index, dim, _ = place

    def check(symbols: dict[str, Any], flat: Sequence[Any]) -> None:
        found = flat[index] if dim is None else flat[index].shape[dim]
        if a != 1 and (found - b) % a:
            raise InputError(f"{place} is {found}; it must be {size} for a whole {symbol}.")
        symbols[symbol] = found - b if a == 1 else (found - b) // a

    return check


def _within(lower: int | Float | None, upper: int | Float | None, place: _Place) -> _SizeCheck:
    index, dim, _ = place
    low, high = (decode_float(b) if isinstance(b, Float) else b for b in (lower, upper))
    if dim is not None and low is not None and low <= 2:
        low = None  # torch assumes that sizes start at 2, and means 0 and 1 to work too
    bounds = (("at least", low), ("at most", high))
    allowed = " and ".join(f"{words} {bound}" for words, bound in bounds if bound is not None)

    def check(_: dict[str, Any], flat: Sequence[Any]) -> None:
        found = flat[index] if dim is None else flat[index].shape[dim]
        if (low is not None and found < low) or (high is not None and found > high):
            raise InputError(f"{place} is {found}; it must be {allowed}.")

    return check
