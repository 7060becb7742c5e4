"""The manifest's tables, and memory for the storages, to live tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torchcask.errors import CaskError, InvalidError, UnsupportedError, placed
from torchcask.schema import manifest as m
from torchcask.schema.arguments import decode_float
from torchcask.schema.manifest_verifier import describe_tensor
from torchcask.values.arguments import decode_context, decode_dtype, decode_option, missing_class
from torchcask.values.classes import find_class

# The quantized dtypes that torch can rebuild, and the integers that each is stored as.
QUANTIZED_INTEGERS = {"qint8": torch.int8, "quint8": torch.uint8, "qint32": torch.int32}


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
        form = manifest.tensors[row].form
        if isinstance(form, m.Subclass):
            try:
                subclass_of(form)
                decode_context(form.context)
            except CaskError:
                with placed(describe_tensor(manifest, row)):
                    raise


def build_tensors(
    manifest: m.Manifest,
    rows: Iterable[int],
    storages: Mapping[int, torch.UntypedStorage],
    built: dict[int, torch.Tensor],
) -> None:
    """Adds the rows to `built`, where their parts must be. A view needs no data to be built."""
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
        except Exception as error:  # A check of torch's has failed, or one of the subclass's own.
            fault = f"{describe_tensor(manifest, row)} cannot be rebuilt ({error})"
            raise InvalidError(fault) from error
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
        inner = dict(zip(form.names, parts, strict=True))
        context = decode_context(form.context)
        tensor = subclass_of(form).__tensor_unflatten__(
            inner, context, torch.Size(form.shape), form.stride
        )
    elif isinstance(form, m.Sparse):
        from torchcask.values.sparse import from_parts

        tensor = from_parts(parts, form.shape, decode_option(form.layout), form.coalesced)
    else:
        tensor = quantized_of(form, parts)
    if tensor.shape != form.shape or tensor.dtype != decode_dtype(form.dtype):
        raise ValueError(f"its parts make a {tensor.dtype} of shape {tuple(tensor.shape)}")
    return tensor


def quantized_of(form: m.Quantized, parts: list[torch.Tensor]) -> torch.Tensor:
    """A view of its integers, with their strides."""
    integers = parts[0]
    if integers.is_meta:
        raise UnsupportedError(
            "torch has no quantized tensors on the device meta. Load it on another device; or, "
            "for the shapes alone, use torchcask.open."
        )
    if integers.dtype != QUANTIZED_INTEGERS.get(form.dtype):
        raise ValueError(f"its integers are {integers.dtype}")
    options: dict[str, Any] = {"dtype": decode_dtype(form.dtype), "device": integers.device}
    if form.scale is not None:
        scale = decode_float(form.scale)
        empty = torch._empty_affine_quantized(
            [0], scale=scale, zero_point=form.zero_point, **options
        )
    else:
        _, scales, zero_points = parts
        axis = form.axis or 0
        if axis < 0 or not scales.shape == zero_points.shape == (integers.shape[axis],):
            raise ValueError("it has not one scale and zero point for each channel")
        empty = torch._empty_per_channel_affine_quantized(
            [0], scales=scales, zero_points=zero_points, axis=axis, **options
        )
    storage = integers.untyped_storage()
    return empty.set_(storage, integers.storage_offset(), integers.shape, integers.stride())
