"""Casts a loaded module or moves it to another device, keeping ties and shared memory."""

import torch
from torch import Tensor, nn

from torchcask.errors import UsageError
from torchcask.runtime.constants import moved_constants
from torchcask.runtime.plan import Plan
from torchcask.runtime.retarget import CASTABLE, moving_to
from torchcask.runtime.sharing import Convert, converted_together
from torchcask.schema.program import tensor_type
from torchcask.values.arguments import decode_dtype, encode_dtype


class Move:
    """One call of `to`, `half`, `cuda` or the like on a loaded module.

    torch describes such a call only by `fn`, the function that it applies to each tensor. The
    constructor tries `fn` on empty tensors to learn what it does. If the program cannot follow, it
    raises before any weight has changed.

    Attributes:
        plan: The module's plan after the move.
    """

    def __init__(self, plan: Plan, tensors: list[Tensor], fn: Convert) -> None:
        self._fn = fn
        self._before = tensors
        state = [
            tensor
            for weight, tensor in zip(plan.slots.weights, tensors, strict=True)
            if not weight.is_constant
        ]
        device = _compute_device(plan, state)
        dtypes = _dtype_changes(plan, fn, device)
        probe = fn(torch.empty(0, dtype=torch.bool, device=device))
        if probe.dtype != torch.bool or not set(dtypes.values()) <= set(CASTABLE):
            raise UsageError(f"a program can be cast only to one of {', '.join(CASTABLE)}.")
        self._is_cast = _is_cast(fn, device)
        self._new_device = probe.device if probe.device != device else None

        devices = plan.devices
        if self._new_device:
            devices = moving_to(str(self._new_device), plan.manifest, plan.programs)
        self.plan = plan.moved(devices, dtypes)
        # Constants and tensors that share memory are converted ahead, by the old tensor's id.
        self._converted: dict[int, Tensor] = {}
        if self.plan is not plan:
            with torch.no_grad():
                self._converted = moved_constants(self.plan, tensors)
                self._converted |= converted_together(state, self._convert_alone)

    def convert(self, tensor: Tensor) -> Tensor:
        """The function for `nn.Module._apply` to use instead of `fn`."""
        if id(tensor) in self._converted:
            return self._converted[id(tensor)]
        return self._convert_alone(tensor)

    def _convert_alone(self, tensor: Tensor) -> Tensor:
        is_castable = str(tensor.dtype).removeprefix("torch.") in CASTABLE
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        if self._is_cast and is_inexact and not is_castable:
            # Eight-bit floats and complex tensors keep their dtype. `to(float64)` would otherwise
            # drop an imaginary part, which `double()` does not.
            return tensor.to(self._new_device) if self._new_device else tensor
        return self._fn(tensor)

    def finish(self, module: nn.Module) -> None:
        """Sets the constants, which `_apply` skips, and restores the ties that it has broken."""
        slots = self.plan.slots
        replacements = {id(old): self._converted.get(id(old), old) for old in self._before}
        after = slots.present(module)
        # Parameters come last, so that a buffer that is tied to one gets the parameter's tensor.
        for roles in (("buffer", "transient"), ("parameter",)):
            for weight, old, new in zip(slots.weights, self._before, after, strict=True):
                if weight.role in roles:
                    replacements[id(old)] = new
        slots.set(module, [replacements[id(old)] for old in self._before])


def _compute_device(plan: Plan, state: list[Tensor]) -> torch.device:
    """The device of the parameters and buffers. Without any, it is the one that the graphs name."""
    if state:
        return next((tensor.device for tensor in state if not tensor.is_meta), state[0].device)
    named = {device for program in plan.programs for device in program.devices()}
    stored = min(named - {"cpu"}, default="cpu")
    return torch.device(plan.devices.get(stored, stored))


def _compute_dtypes(plan: Plan) -> list[str]:
    """The stored float dtypes of the parameters and buffers. Without any, those of the inputs."""
    manifest = plan.manifest
    state = (weight for weight in manifest.weights if not weight.is_constant)
    dtypes = {manifest.tensors[weight.tensor].form.dtype for weight in state}
    if dtypes.isdisjoint(CASTABLE):
        types = (tensor_type(each.type) for program in plan.programs for each in program.inputs)
        dtypes = {each.dtype for each in types if each}
    return sorted(dtypes.intersection(CASTABLE))


def _dtype_changes(plan: Plan, fn: Convert, device: torch.device) -> dict[str, str]:
    """How the dtypes will differ from the stored ones once `fn` has been applied."""
    changes = {}
    for stored in _compute_dtypes(plan):
        present = decode_dtype(plan.dtypes.get(stored, stored))
        new = encode_dtype(fn(torch.empty(0, dtype=present, device=device)).dtype)
        if new != stored:
            changes[stored] = new
    return changes


def _is_cast(fn: Convert, device: torch.device) -> bool:
    """Whether `fn` gives all floats one dtype. It is not tried on float64, which MPS lacks."""
    from_half = fn(torch.empty(0, dtype=torch.float16, device=device))
    from_single = fn(torch.empty(0, dtype=torch.float32, device=device))
    return from_half.dtype == from_single.dtype
