"""Takes sparse tensors apart and rebuilds them, checking that their indices are in bounds."""

from collections.abc import Callable, Sequence

import torch

from torchcask.errors import CaskError


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that make up a sparse one: its indices, and last its values."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def from_parts(
    parts: Sequence[torch.Tensor], shape: tuple[int, ...], layout: torch.layout, coalesced: bool
) -> torch.Tensor:
    """The inverse of `sparse_parts`.

    Raises:
        RuntimeError: An index is out of bounds. torch's kernels would use it without a check.
    """
    device = parts[-1].device
    has_data = device.type != "meta"
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            parts[0],
            parts[1],
            shape,
            device=device,
            is_coalesced=coalesced,
            check_invariants=has_data,
        )
    return torch.sparse_compressed_tensor(
        parts[0], parts[1], parts[2], shape, layout=layout, device=device, check_invariants=has_data
    )


def verify_sparse(tensor: torch.Tensor, error: Callable[[str], CaskError]) -> None:
    """Raises `error` if the indices of a sparse tensor are invalid."""
    try:
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        from_parts(sparse_parts(tensor), tensor.shape, tensor.layout, coalesced)
    except RuntimeError as fault:
        raise error(f"a sparse tensor's indices are invalid ({fault}). Correct them.") from None
