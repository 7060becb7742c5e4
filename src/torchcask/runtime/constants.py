"""What a cast or a move does to the tensors that are neither parameters nor buffers.

`nn.Module` leaves a tensor that is a plain attribute as it is. One that `forward` made from a
literal, as in `torch.tensor([0.5], dtype=x.dtype)`, is stored too, and that may follow the model.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchcask.errors import UnsupportedError
from torchcask.runtime.plan import Plan
from torchcask.runtime.retarget import is_widening, refusal
from torchcask.runtime.sharing import converted_together, is_plain, storage_as_tensor
from torchcask.schema.manifest import Weight
from torchcask.values.arguments import decode_dtype


def _is_literal(weight: Weight) -> bool:
    """Export gives these names to the tensors that it finds under no attribute of the model."""
    return weight.role == "embedded" or weight.name.rpartition(".")[2].startswith("lifted_tensor_")


def moved_constants(plan: Plan, tensors: list[Tensor]) -> dict[int, Tensor]:
    """By id, the constants among `tensors` as `plan` needs them."""
    groups: dict[tuple[torch.device, torch.dtype | None], list[Tensor]] = {}
    for tensor, device, dtype in _changes(plan, tensors):
        groups.setdefault((device, dtype), []).append(tensor)
    moved: dict[int, Tensor] = {}
    for (device, dtype), group in groups.items():

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype)  # noqa: B023

        together = converted_together(group, convert)
        moved |= {id(t): together[id(t)] if id(t) in together else convert(t) for t in group}
    return moved


def _changes(
    plan: Plan, tensors: list[Tensor]
) -> Iterator[tuple[Tensor, torch.device, torch.dtype | None]]:
    manifest = plan.manifest
    state = {weight.tensor for weight in manifest.weights if not weight.is_constant}
    used = {index for runner in plan.runners.values() for index in runner.used}
    for index, (weight, tensor) in enumerate(zip(manifest.weights, tensors, strict=True)):
        if weight.tensor in state:
            continue
        home = manifest.device_of(weight.tensor)
        device = torch.device(plan.devices.get(home, home))
        if tensor.is_meta and device.type != "meta":
            if index in used:
                raise UnsupportedError(
                    f"the constant {weight.name!r} has no data on the device meta, and is in no "
                    "state dict that could fill it. Load the file on a real device."
                )
            device = tensor.device
        dtype = None
        if _is_literal(weight):
            stored = manifest.tensors[weight.tensor].form.dtype
            wanted = plan.dtypes.get(stored, stored)
            if decode_dtype(wanted) != tensor.dtype:
                _check_literal(weight, tensor, stored, wanted)
                dtype = decode_dtype(wanted)
        if dtype or device != tensor.device:
            yield tensor, device, dtype


def _check_literal(weight: Weight, tensor: Tensor, stored: str, wanted: str) -> None:
    if not is_widening(stored, wanted):
        raise refusal(stored, wanted, f"the constant {weight.name!r} has {stored} baked in")
    if stored != wanted and decode_dtype(stored).itemsize == 2 and not tensor.is_meta:
        # The wider model would have 0.1 where this has 0.10009765625.
        values = storage_as_tensor(tensor) if is_plain(tensor) else tensor.to_dense()
        if values.frac().nan_to_num().any():
            raise refusal(stored, wanted, f"the constant {weight.name!r} was rounded to {stored}")
