"""Converts and copies tensors so that those on one storage stay on one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchcask.errors import UnsupportedError

Convert = Callable[[Tensor], Tensor]


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_quantized
    )


def storage_as_tensor(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    flat = torch.empty(0, dtype=dtype or tensor.dtype, device=tensor.device)
    return flat.set_(tensor.untyped_storage())


def _overlaps_itself(tensor: Tensor) -> bool:
    """An expanded tensor does. Written out, it could be any number of times its storage."""
    return tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes()


def converted_together(tensors: Sequence[Tensor], convert: Convert) -> dict[int, Tensor]:
    """By id, the conversions of those that share memory, as views of one converted storage."""
    groups: dict[int, dict[int, Tensor]] = {}
    for tensor in filter(is_plain, tensors):
        groups.setdefault(tensor.untyped_storage()._cdata, {})[id(tensor)] = tensor
    done = {}
    for group in groups.values():
        views = list(group.values())
        if len(views) == 1 and not _overlaps_itself(views[0]):
            continue
        is_mixed = len({view.dtype for view in views}) > 1
        if is_mixed and any(convert(v.detach().new_empty(0)).dtype != v.dtype for v in views):
            raise UnsupportedError(
                "two weights read one storage as different dtypes, and a cast would part them. "
                "Cast the model first, and export it again."
            )
        flat = convert(storage_as_tensor(views[0], torch.uint8 if is_mixed else None))
        for view in views:
            new = torch.empty(0, dtype=view.dtype if is_mixed else flat.dtype, device=flat.device)
            new.set_(flat.untyped_storage(), view.storage_offset(), view.shape, view.stride())
            new = new.conj() if view.is_conj() else new
            done[id(view)] = torch._neg_view(new) if view.is_neg() else new
    return done


def shared_copies(tensors: Sequence[Tensor], memo: Mapping[int, Any]) -> dict[int, Tensor]:
    """By id, copies of those that share memory."""
    tensors = [tensor for tensor in tensors if id(tensor) not in memo]
    copies = converted_together(tensors, Tensor.clone)
    for tensor in {id(t): t for t in tensors if id(t) in copies}.values():
        twin = copies[id(tensor)].detach().requires_grad_(tensor.requires_grad)
        is_parameter = isinstance(tensor, nn.Parameter)
        copies[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
    return copies
