"""The upgraders for what torch itself has removed or renamed between 2.9 and 2.16.

Arguments that were added with a default, as to `_flash_attention_forward`, need none.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchcask.operators.upgraders import register

F = TypeVar("F", bound=Callable[..., Any])
aten = torch.ops.aten


def _upgrades(schema: str) -> Callable[[F], F]:
    def add(function: F) -> F:
        register(schema.partition("(")[0], function, schema, None)
        return function

    return add


@_upgrades("aten::qr(Tensor self, bool some=True) -> (Tensor Q, Tensor R)")
@_upgrades(
    "aten::qr.Q(Tensor self, bool some=True, *, Tensor(a!) Q, Tensor(b!) R)"
    " -> (Tensor(a!) Q, Tensor(b!) R)"
)
def _qr(matrix: Tensor, some: bool, **out: Tensor) -> Any:
    op = aten.linalg_qr.out if out else aten.linalg_qr.default
    return op(matrix, "reduced" if some else "complete", **out)


@_upgrades("aten::cholesky(Tensor self, bool upper=False) -> Tensor")
@_upgrades("aten::cholesky.out(Tensor self, bool upper=False, *, Tensor(a!) out) -> Tensor(a!)")
def _cholesky(matrix: Tensor, upper: bool, **out: Tensor) -> Any:
    op = aten.linalg_cholesky.out if out else aten.linalg_cholesky.default
    return op(matrix, upper=upper, **out)


def _renamed_argument(name: str, rest: str) -> None:
    """The first argument went from `grad` to `grad_output`. Files go both ways."""

    def by_position(*args: Any, **out: Tensor) -> Any:
        return getattr(getattr(aten, name), "out" if out else "default")(*args, **out)

    for first in ("grad", "grad_output"):
        arguments = f"Tensor {first}, {rest}"
        _upgrades(f"aten::{name}({arguments}) -> Tensor")(by_position)
        _upgrades(f"aten::{name}.out({arguments}, *, Tensor(a!) out) -> Tensor(a!)")(by_position)


_renamed_argument("_cdist_backward", "Tensor x1, Tensor x2, float p, Tensor cdist")
_renamed_argument("_pdist_backward", "Tensor self, float p, Tensor pdist")


@_upgrades(
    "prims::uniform(SymInt[] shape, *, Scalar low, Scalar high, ScalarType dtype, Device device,"
    " Generator? generator=None) -> Tensor"
)
def _uniform(
    shape: list[int], *, low: float, high: float, generator: Any, **options: Any
) -> Tensor:
    """It has since gained a `stride` without a default."""
    return torch.empty(shape, **options).uniform_(low, high, generator=generator)
