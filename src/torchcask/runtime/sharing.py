"""Converts and copies tensors so that those that share a storage still do afterwards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchcask.errors import UnsupportedError

Convert = Callable[[Tensor], Tensor]


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is no more than a strided view of one storage."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_quantized
    )


def storage_as_tensor(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A one-dimensional view of the tensor's whole storage."""
    flat = torch.empty(0, dtype=dtype or tensor.dtype, device=tensor.device)
    return flat.set_(tensor.untyped_storage())


def _overlaps_itself(tensor: Tensor) -> bool:
    """True of an expanded tensor, whose dense copy could be many times larger than its storage."""
    return tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes()


def converted_together(tensors: Sequence[Tensor], convert: Convert) -> dict[int, Tensor]:
    """Converts each shared storage once, and makes the tensors on it views of the result.

    Returns:
        The new tensors, by the id of the old. A tensor that shares no memory is left out.
    """
    by_storage: dict[int, dict[int, Tensor]] = {}
    for tensor in filter(is_plain, tensors):
        group = by_storage.setdefault(tensor.untyped_storage()._cdata, {})
        group[id(tensor)] = tensor
    converted: dict[int, Tensor] = {}
    for group in by_storage.values():
        views = list(group.values())
        if len(views) > 1 or _overlaps_itself(views[0]):
            converted |= _convert_views(views, convert)
    return converted


def _convert_views(views: list[Tensor], convert: Convert) -> dict[int, Tensor]:
    """Converts the one storage that all of `views` lie in."""
    has_mixed_dtypes = len({view.dtype for view in views}) > 1
    if not has_mixed_dtypes:
        flat = convert(storage_as_tensor(views[0]))
        return {id(view): _same_view(view, flat, flat.dtype) for view in views}
    if any(convert(view.detach().new_empty(0)).dtype != view.dtype for view in views):
        raise UnsupportedError(
            "two weights read one storage as different dtypes, and a cast would part them. "
            "Cast the model first, and export it again."
        )
    flat = convert(storage_as_tensor(views[0], torch.uint8))
    return {id(view): _same_view(view, flat, view.dtype) for view in views}


def _same_view(view: Tensor, flat: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that views the storage of `flat` in the way that `view` views its own."""
    new = torch.empty(0, dtype=dtype, device=flat.device)
    new.set_(flat.untyped_storage(), view.storage_offset(), view.shape, view.stride())
    if view.is_conj():
        new = new.conj()
    if view.is_neg():
        new = torch._neg_view(new)
    return new


def shared_copies(tensors: Sequence[Tensor], memo: Mapping[int, Any]) -> dict[int, Tensor]:
    """New entries for the `memo` of `copy.deepcopy`: copies of the tensors that share memory."""
    originals = {id(tensor): tensor for tensor in tensors if id(tensor) not in memo}
    clones = converted_together(list(originals.values()), Tensor.clone)
    copies = {}
    for key, clone in clones.items():
        original = originals[key]
        copy = clone.detach().requires_grad_(original.requires_grad)
        if isinstance(original, nn.Parameter):
            copy = nn.Parameter(copy, original.requires_grad)
        copies[key] = copy
    return copies
