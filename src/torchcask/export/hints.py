"""torch needs a value for each symbol to trace with. For an integer input, that is example data."""

import types
from typing import Any

from msgspec.structs import replace

from torchcask.schema.details import Symbol
from torchcask.schema.expressions import UNDEFINED, evaluator, terms
from torchcask.schema.program import Program, SymbolicType, tensor_type

_TRIES = 4096


def without_example_values(symbols: dict[str, Symbol], program: Program) -> dict[str, Symbol]:
    """Each integer input's hint becomes the least from 2 on that passes the guards.

    One that the guards pin down more narrowly than that stays: they give it away themselves.
    """
    inputs = [each.type for each in program.user_inputs()]
    sizes = {t for kind in map(tensor_type, inputs) if kind for s in kind.shape for t in terms(s)}
    hints = {name: symbol.hint for name, symbol in symbols.items()}
    guards = list(map(evaluator, program.guards))

    def passes(trial: dict[str, Any]) -> bool:
        try:
            flat = [_described(kind, trial) for kind in inputs]
            return all(guard(trial, flat) for guard in guards)
        except (*UNDEFINED, AttributeError):
            return False

    for kind in inputs:
        name = kind.expression if isinstance(kind, SymbolicType) else None
        if isinstance(name, str) and name not in sizes and isinstance(hints[name], int):
            lower, upper = symbols[name].lower, symbols[name].upper
            start = max(lower, 2) if isinstance(lower, int) else 2
            stop = min(upper + 1, start + _TRIES) if isinstance(upper, int) else start + _TRIES
            hints[name] = next(
                (n for n in range(start, stop) if passes({**hints, name: n})), hints[name]
            )
    return {name: replace(symbol, hint=hints[name]) for name, symbol in symbols.items()}


def _described(kind: Any, hints: dict[str, Any]) -> Any:
    """What a guard sees of an input of this type."""
    if tensor := tensor_type(kind):
        return types.SimpleNamespace(shape=[evaluator(size)(hints, ()) for size in tensor.shape])
    return evaluator(kind.expression)(hints, ()) if isinstance(kind, SymbolicType) else None
