"""What a cast or a move does to constants: the tensors that are neither parameters nor buffers.

A tensor that was a plain attribute keeps its dtype, as it does in any `nn.Module`. A *literal* is a
tensor that `forward` made, as in `torch.tensor([0.5], dtype=x.dtype)`. It is cast with the model.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchcask.errors import UnsupportedError
from torchcask.runtime.plan import Plan
from torchcask.runtime.retarget import is_widening, refusal
from torchcask.runtime.sharing import converted_together, is_plain, storage_as_tensor
from torchcask.schema.manifest import Weight
from torchcask.values.arguments import decode_dtype


class _Target(NamedTuple):
    device: torch.device
    dtype: torch.dtype | None  # None keeps the tensor's dtype


def moved_constants(plan: Plan, tensors: list[Tensor]) -> dict[int, Tensor]:
    """The replacement for each constant that `plan` moves or casts, by the id of the old tensor.

    `tensors` are all of the module's weights, in the manifest's order.
    """
    groups: dict[_Target, list[Tensor]] = {}
    for tensor, target in _changes(plan, tensors):
        groups.setdefault(target, []).append(tensor)
    moved: dict[int, Tensor] = {}
    for target, group in groups.items():
        convert = functools.partial(_convert, target)
        shared = converted_together(group, convert)
        for tensor in group:
            moved[id(tensor)] = shared[id(tensor)] if id(tensor) in shared else convert(tensor)
    return moved


def _convert(target: _Target, tensor: Tensor) -> Tensor:
    return tensor.to(target.device, target.dtype)


def _changes(plan: Plan, tensors: list[Tensor]) -> Iterator[tuple[Tensor, _Target]]:
    """Each constant that must change, with the device and dtype that it must get."""
    manifest = plan.manifest
    # A constant that is tied to a parameter or a buffer changes with that.
    state = {weight.tensor for weight in manifest.weights if not weight.is_constant}
    used = {index for runner in plan.runners.values() for index in runner.used}
    for index, (weight, tensor) in enumerate(zip(manifest.weights, tensors, strict=True)):
        if weight.tensor in state:
            continue
        stored_device = manifest.device_of(weight.tensor)
        device = torch.device(plan.devices.get(stored_device, stored_device))
        if tensor.is_meta and device.type != "meta":
            if index in used:
                raise UnsupportedError(
                    f"the constant {weight.name!r} has no data on the device meta, and is in no "
                    "state dict that could fill it. Load the file on a real device."
                )
            device = tensor.device
        dtype = _new_dtype(plan, weight, tensor) if _is_literal(weight) else None
        if dtype or device != tensor.device:
            yield tensor, _Target(device, dtype)


def _is_literal(weight: Weight) -> bool:
    # Export names a tensor `lifted_tensor_N` if it is not an attribute of the model.
    return weight.role == "embedded" or weight.name.rpartition(".")[2].startswith("lifted_tensor_")


def _new_dtype(plan: Plan, weight: Weight, literal: Tensor) -> torch.dtype | None:
    """The dtype to cast a literal to, or None if it has the right one. Raises if that is lossy."""
    stored = plan.manifest.tensors[weight.tensor].form.dtype
    wanted = plan.dtypes.get(stored, stored)
    if decode_dtype(wanted) == literal.dtype:
        return None
    if not is_widening(stored, wanted):
        raise refusal(stored, wanted, f"the constant {weight.name!r} has {stored} baked in")
    is_half_precision = decode_dtype(stored).itemsize == 2
    if stored != wanted and is_half_precision and not literal.is_meta:
        # A fraction may have been rounded: a wider model has 0.1 where bfloat16 has 0.10009765625.
        values = storage_as_tensor(literal) if is_plain(literal) else literal.to_dense()
        if values.frac().nan_to_num().any():
            raise refusal(stored, wanted, f"the constant {weight.name!r} was rounded to {stored}")
    return decode_dtype(wanted)
