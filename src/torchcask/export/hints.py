"""Keeps the values of example inputs out of the symbols' hints.

torch needs a hint for each symbol: a value to trace with. For a symbol that is an integer input,
the hint is the example's own value, and a file never holds example data.
"""

import types
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from torchcask.schema.details import Symbol
from torchcask.schema.expressions import UNDEFINED, evaluator, terms
from torchcask.schema.program import Program, SymbolicType, Type, tensor_type

# torch specializes on 0 and 1, so neither can stand for other values.
_LEAST_HINT = 2
_MAX_TRIES = 4096


def without_example_values(symbols: dict[str, Symbol], program: Program) -> dict[str, Symbol]:
    """Replaces each integer input's hint with the least value that passes the guards.

    A hint stays if the search finds no such value. Guards that narrow give the example away anyhow.
    """
    input_types = [each.type for each in program.user_inputs()]
    size_symbols = _symbols_in_shapes(input_types)
    hints = {name: symbol.hint for name, symbol in symbols.items()}
    guards = [evaluator(guard) for guard in program.guards]

    def passes_guards(trial: dict[str, Any]) -> bool:
        try:
            inputs = [_stand_in(input_type, trial) for input_type in input_types]
            return all(guard(trial, inputs) for guard in guards)
        except (*UNDEFINED, AttributeError):
            return False

    for input_type in input_types:
        if not isinstance(input_type, SymbolicType):
            continue
        name = input_type.expression
        if not isinstance(name, str) or name in size_symbols or not isinstance(hints[name], int):
            continue
        for candidate in _candidates(symbols[name]):
            if passes_guards({**hints, name: candidate}):
                hints[name] = candidate
                break
    return {name: replace(symbol, hint=hints[name]) for name, symbol in symbols.items()}


def _symbols_in_shapes(input_types: Sequence[Type | None]) -> set[str]:
    names = set()
    for tensor in map(tensor_type, input_types):
        if tensor is None:
            continue
        for size in tensor.shape:
            names |= {term for term in terms(size) if isinstance(term, str)}
    return names


def _candidates(symbol: Symbol) -> range:
    start = _LEAST_HINT
    if isinstance(symbol.lower, int):
        start = max(start, symbol.lower)
    stop = start + _MAX_TRIES
    if isinstance(symbol.upper, int):
        stop = min(stop, symbol.upper + 1)
    return range(start, stop)


def _stand_in(input_type: Type | None, hints: dict[str, Any]) -> object:
    """What a guard sees of an input of this type, when the symbols have these values."""
    tensor = tensor_type(input_type)
    if tensor is not None:
        shape = [evaluator(size)(hints, ()) for size in tensor.shape]
        stride = [evaluator(step)(hints, ()) for step in tensor.stride]
        offset = evaluator(tensor.offset)(hints, ())
        return types.SimpleNamespace(
            shape=shape, stride=lambda: stride, storage_offset=lambda: offset
        )
    if isinstance(input_type, SymbolicType):
        return evaluator(input_type.expression)(hints, ())
    return None
