"""The manifest's tables, and memory for the storages, to live tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torchcask.errors import CaskError, InvalidError, placed
from torchcask.schema import manifest as m
from torchcask.schema.arguments import decode_float
from torchcask.values.arguments import decode_context, decode_dtype, decode_option, missing_class
from torchcask.values.classes import find_class


def describe(manifest: m.Manifest, row: int) -> str:
    name = next((weight.name for weight in manifest.weights if weight.tensor == row), None)
    return f"weight {name!r}" if name else f"tensor {row}"


def subclass_of(form: m.Subclass) -> Any:
    cls = find_class(form.cls, torch.Tensor)
    if cls is None:
        raise missing_class(form.cls)
    if not hasattr(cls, "__tensor_unflatten__"):
        raise InvalidError(f"the class {form.cls.name!r} has no __tensor_unflatten__")
    return cls


def check_classes(manifest: m.Manifest, rows: Iterable[int]) -> None:
    """Names a missing class before any weight is read."""
    for row in rows:
        if isinstance(form := manifest.tensors[row].form, m.Subclass):
            try:
                subclass_of(form)
                decode_context(form.context)
            except CaskError:
                with placed(describe(manifest, row)):
                    raise


def build_tensors(
    manifest: m.Manifest,
    rows: Iterable[int],
    storages: Mapping[int, torch.UntypedStorage],
    built: dict[int, torch.Tensor],
) -> None:
    """Adds the rows to `built`, where their parts must be. Only views can do without their data."""
    for row in rows:
        stored = manifest.tensors[row]
        form = stored.form
        try:
            if isinstance(form, m.View):
                tensor = view_of(storages[form.storage], form)
            else:
                tensor = _composite(form, [built[part] for part in form.parts])
            if stored.parameter:
                tensor = torch.nn.Parameter(tensor, stored.requires_grad)
            elif stored.requires_grad:
                tensor = tensor.detach().requires_grad_()
        except CaskError:
            raise
        except Exception as error:  # torch's checks, or a subclass's own
            raise InvalidError(f"{describe(manifest, row)} cannot be rebuilt ({error})") from error
        built[row] = tensor


def view_of(storage: torch.UntypedStorage, view: m.View) -> torch.Tensor:
    tensor = torch.empty(0, dtype=decode_dtype(view.dtype), device=storage.device)
    tensor.set_(storage, view.offset, view.shape, view.stride)
    if view.conjugate:
        tensor = tensor.conj()
    return torch._neg_view(tensor) if view.negative else tensor


def _composite(
    form: m.Sparse | m.Quantized | m.Subclass, parts: list[torch.Tensor]
) -> torch.Tensor:
    tensor: torch.Tensor
    if isinstance(form, m.Subclass):
        inner, context = dict(zip(form.names, parts, strict=True)), decode_context(form.context)
        tensor = subclass_of(form).__tensor_unflatten__(
            inner, context, torch.Size(form.shape), form.stride
        )
    elif isinstance(form, m.Sparse):
        from torchcask.values.sparse import from_parts

        tensor = from_parts(parts, form.shape, decode_option(form.layout), form.coalesced)
    elif form.scale is not None:
        scale = decode_float(form.scale)
        tensor = torch._make_per_tensor_quantized_tensor(parts[0], scale, form.zero_point)
    else:
        axis = form.axis or 0
        if axis < 0 or not parts[1].shape == parts[2].shape == (parts[0].shape[axis],):
            raise ValueError("it has not one scale and zero point for each channel")
        tensor = torch._make_per_channel_quantized_tensor(parts[0], parts[1], parts[2], axis)
    if tensor.shape != form.shape or tensor.dtype != decode_dtype(form.dtype):
        raise ValueError(f"its parts make a {tensor.dtype} of shape {tuple(tensor.shape)}")
    return tensor
