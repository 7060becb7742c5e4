"""Checked twins: functions that run instead of the operators that skip a bounds check."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchcask.errors import InputError
from torchcask.operators.traits import constructs_sparse_tensor
from torchcask.schema.program import Operator

# The eager kernels of these operators check their indices, but the compiler's kernels do not. So an
# ExportedProgram keeps them, and the loaded module, which may be compiled, calls the twin.
SAME_SCHEMA_TWINS = {
    "aten::_unsafe_index.Tensor": "aten::index.Tensor",
    "aten::_unsafe_index_put": "aten::index_put",
}


def checked_twin(name: str, op: Any) -> Callable[..., Any] | None:
    """The function to call instead of `op`, or None if `op` is safe to call itself."""
    if name == "aten::_reshape_alias":
        return _as_strided
    if name == "aten::_reshape_alias_copy":
        return _as_strided_copy
    if constructs_sparse_tensor(Operator(name)):
        return _with_index_check(op)
    return None


def _as_strided(tensor: torch.Tensor, size: list[int], stride: list[int]) -> torch.Tensor:
    return tensor.as_strided(size, stride)


def _as_strided_copy(tensor: torch.Tensor, size: list[int], stride: list[int]) -> torch.Tensor:
    return torch.as_strided_copy(tensor, size, stride)


# Each distinct twin is defined as a torch operator for good, so one constructor gets one twin.
@functools.cache
def _with_index_check(constructor: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    from torchcask.values.sparse import verify_sparse

    def construct(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = constructor(*args, **kwargs)
        # A tracer's tensors are subclasses, and have no indices to check.
        if type(tensor) is torch.Tensor:
            verify_sparse(tensor, InputError)
        return tensor

    return construct
