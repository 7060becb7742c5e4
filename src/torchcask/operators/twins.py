"""Checked twins, which run in the place of the operators that skip a bounds check."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchcask.errors import InputError

# The eager kernels of these check their indices, and only the compiler's do not. So an
# ExportedProgram keeps them, and the loaded module, which may be compiled, calls the twin.
SAME_SCHEMA_TWINS = {
    "aten::_unsafe_index.Tensor": "aten::index.Tensor",
    "aten::_unsafe_index_put": "aten::index_put",
}


def _as_strided(tensor: torch.Tensor, size: list[int], stride: list[int]) -> torch.Tensor:
    return tensor.as_strided(size, stride)


def _as_strided_copy(tensor: torch.Tensor, size: list[int], stride: list[int]) -> torch.Tensor:
    return torch.as_strided_copy(tensor, size, stride)


@functools.cache
def _checking_indices(op: Any) -> Callable[..., torch.Tensor]:
    def construct(*args: Any, **kwargs: Any) -> torch.Tensor:
        from torchcask.values.sparse import verify_sparse

        tensor: torch.Tensor = op(*args, **kwargs)
        if type(tensor) is torch.Tensor:  # and not a tracer's
            verify_sparse(tensor, InputError)
        return tensor

    return construct


def checked_twin(name: str, op: Any) -> Callable[..., Any] | None:
    if name == "aten::_reshape_alias":
        return _as_strided
    if name == "aten::_reshape_alias_copy":
        return _as_strided_copy
    # Also the constructors without `unsafe` in their name check only if a global flag is set.
    if name.startswith(("aten::_sparse_", "aten::sparse_")) and "_tensor" in name:
        return _checking_indices(op)
    return None
