"""Names for the objects of sympy and of torch's tracer that have no usable static type."""

from typing import Any, TypeAlias

SympyExpr: TypeAlias = Any  # a sympy expression, or a condition on some
SympySymbol: TypeAlias = Any  # a `sympy.Symbol`
Bounds: TypeAlias = Any  # torch's `ValueRanges`, with a `lower` and an `upper` end
SymNumber: TypeAlias = Any  # an int, or a `SymInt`, `SymFloat` or `SymBool`
FakeValue: TypeAlias = Any  # a node's `val`: a fake tensor, a number, a constant, or a sequence
NodeTarget: TypeAlias = Any  # what a node calls: an operator overload, or any other callable
