"""A trace works out sizes as tensors of one integer. Here they become plain integers again.

That is faster, and it keeps the sizes symbolic for `torch.export` and `torch.compile`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torchcask.schema.arguments import Argument, Text
from torchcask.transpile.equivalents import numbers

FROM_INTEGER = "prim::NumToTensor.Scalar"
TO_INTEGER = frozenset(("aten::Int.Tensor", "aten::IntImplicit", "aten::ScalarImplicit"))
# For each operator, the function of its first two inputs, by the constant that its third must be.
_ARITHMETIC: dict[str, dict[Argument, Callable[[Any, Any], Any]]] = {
    "aten::add.Tensor": {1: numbers.add},
    "aten::add.Scalar": {1: numbers.add},
    "aten::sub.Tensor": {1: numbers.subtract},
    "aten::sub.Scalar": {1: numbers.subtract},
    "aten::rsub.Scalar": {1: lambda a, b: numbers.subtract(b, a)},
    "aten::mul.Tensor": {None: numbers.multiply},
    "aten::mul.Scalar": {None: numbers.multiply},
    "aten::floor_divide": {None: numbers.floor_divide},
    "aten::div.Tensor_mode": {
        Text("floor"): numbers.floor_divide,
        Text("trunc"): numbers.truncating_divide,
    },
    "aten::remainder.Scalar": {None: lambda a, b: a % b},
}
# None of these writes to an input, or returns a view of one.
TAKING_SIZES = TO_INTEGER | frozenset(_ARITHMETIC)


def integer_function(operator: str, inputs: Sequence[Argument]) -> Callable[[Any, Any], Any] | None:
    """The function that gives the operator's result, if its first two inputs are integers."""
    if operator not in _ARITHMETIC or len(inputs) not in (2, 3):
        return None
    setting = inputs[2] if len(inputs) == 3 else None
    is_plain = setting is None or type(setting) is int or isinstance(setting, Text)
    return _ARITHMETIC[operator].get(setting) if is_plain else None
