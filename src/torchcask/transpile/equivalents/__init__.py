"""Python functions for the operators that only TorchScript's interpreter has.

Each gives what the interpreter does, also where that is not what Python would. A key without an
overload stands for all of an operator's overloads that have no key of their own.
"""

from collections.abc import Callable
from typing import Any

from torchcask.operators.traits import parameters_of
from torchcask.schema.program import Operator
from torchcask.transpile.equivalents import containers, control, numbers, strings, tensors

_ON_PLAIN_VALUES = (
    numbers.EQUIVALENTS | strings.EQUIVALENTS | containers.EQUIVALENTS | control.EQUIVALENTS
)


def find_equivalent(operator: Operator) -> Callable[..., Any] | None:
    """One name, such as `aten::add`, has overloads for tensors, numbers, strings and lists."""
    parameters = parameters_of(operator)
    if parameters and parameters[0].type in ("Tensor", "Tensor?"):
        return tensors.ON_TENSORS.get(operator.name)
    for table in (tensors.MAKING_TENSORS, _ON_PLAIN_VALUES):
        if operator.name in table:
            return table[operator.name]
    return None if is_dispatched(operator) else _ON_PLAIN_VALUES.get(operator.name.split(".")[0])


def is_dispatched(operator: Operator) -> bool:
    """Whether torch's dispatcher has the operator, so that it does not depend on the JIT."""
    name, _, overload = operator.name.partition(".")
    try:
        tensors.C._dispatch_find_schema_or_throw(name, overload)
    except (RuntimeError, TypeError):  # The second is for a name that is not valid Unicode.
        return False
    return True
