"""The parts of sparse tensors, and the check that their indices stay inside them."""

from collections.abc import Callable, Sequence

import torch

from torchcask.errors import CaskError


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def from_parts(
    parts: Sequence[torch.Tensor], shape: tuple[int, ...], layout: torch.layout, coalesced: bool
) -> torch.Tensor:
    """Raises RuntimeError for an index outside the shape: torch's kernels would follow it."""
    device = parts[-1].device
    check = device.type != "meta"
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            parts[0], parts[1], shape, device=device, is_coalesced=coalesced, check_invariants=check
        )
    return torch.sparse_compressed_tensor(
        parts[0], parts[1], parts[2], shape, layout=layout, device=device, check_invariants=check
    )


def verify_sparse(tensor: torch.Tensor, error: Callable[[str], CaskError]) -> None:
    try:
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        from_parts(sparse_parts(tensor), tensor.shape, tensor.layout, coalesced)
    except RuntimeError as fault:
        raise error(f"a sparse tensor's indices are invalid ({fault}). Correct them.") from None
