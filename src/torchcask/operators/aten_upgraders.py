"""The upgraders for the operators that torch has removed or changed between 2.9 and 2.16.

An argument that was added with a default, as to `_flash_attention_forward`, needs no upgrader.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _qr(matrix: Tensor, some: bool, **out: Tensor) -> Any:
    op = aten.linalg_qr.out if out else aten.linalg_qr.default
    return op(matrix, "reduced" if some else "complete", **out)


def _cholesky(matrix: Tensor, upper: bool, **out: Tensor) -> Any:
    op = aten.linalg_cholesky.out if out else aten.linalg_cholesky.default
    return op(matrix, upper=upper, **out)


def _uniform(
    shape: list[int], *, low: float, high: float, generator: torch.Generator | None, **options: Any
) -> Tensor:
    """Later versions of `prims::uniform` have a `stride` without a default."""
    return torch.empty(shape, **options).uniform_(low, high, generator=generator)


def _renamed_gradient(name: str, other_parameters: str) -> dict[str, Callable[..., Any]]:
    """The upgraders for an operator whose first parameter went from `grad` to `grad_output`.

    Both spellings get one, since an older torch may also load a file from a newer one.
    """

    def call_by_position(*args: Any, **out: Tensor) -> Any:
        overloads = getattr(aten, name)
        op = overloads.out if out else overloads.default
        return op(*args, **out)

    schemas = []
    for gradient in ("grad", "grad_output"):
        parameters = f"Tensor {gradient}, {other_parameters}"
        schemas.append(f"aten::{name}({parameters}) -> Tensor")
        schemas.append(f"aten::{name}.out({parameters}, *, Tensor(a!) out) -> Tensor(a!)")
    return dict.fromkeys(schemas, call_by_position)


# Maps a stored schema, spelled exactly as torch prints it, to the function that does its work.
BY_SCHEMA: dict[str, Callable[..., Any]] = {
    "aten::qr(Tensor self, bool some=True) -> (Tensor Q, Tensor R)": _qr,
    (
        "aten::qr.Q(Tensor self, bool some=True, *, Tensor(a!) Q, Tensor(b!) R)"
        " -> (Tensor(a!) Q, Tensor(b!) R)"
    ): _qr,
    "aten::cholesky(Tensor self, bool upper=False) -> Tensor": _cholesky,
    "aten::cholesky.out(Tensor self, bool upper=False, *, Tensor(a!) out) -> Tensor(a!)": _cholesky,
    (
        "prims::uniform(SymInt[] shape, *, Scalar low, Scalar high, ScalarType dtype,"
        " Device device, Generator? generator=None) -> Tensor"
    ): _uniform,
    **_renamed_gradient("_cdist_backward", "Tensor x1, Tensor x2, float p, Tensor cdist"),
    **_renamed_gradient("_pdist_backward", "Tensor self, float p, Tensor pdist"),
}
