"""Changes of a loaded module's devices and dtypes. Ties and shared memory survive them."""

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
    """Works out what `fn` does to the program, and refuses it before any weight has changed."""

    def __init__(self, plan: Plan, tensors: list[Tensor], fn: Convert) -> None:
        self._fn = fn
        self._before = tensors
        state = [t for w, t in zip(plan.slots.weights, tensors, strict=True) if not w.is_constant]
        home = _home(plan, state)
        dtypes = {}
        for old in _floats(plan):
            probe = torch.empty(0, dtype=decode_dtype(plan.dtypes.get(old, old)), device=home)
            if (new := encode_dtype(fn(probe).dtype)) != old:
                dtypes[old] = new
        target = fn(torch.empty(0, dtype=torch.bool, device=home))
        if target.dtype != torch.bool or not set(dtypes.values()) <= set(CASTABLE):
            raise UsageError(f"a program can be cast only to one of {', '.join(CASTABLE)}.")
        # Not float64, which MPS does not have.
        probes = (torch.empty(0, dtype=d, device=home) for d in (torch.float16, torch.float32))
        self._is_cast = len({fn(probe).dtype for probe in probes}) == 1
        self._device = target.device if target.device != home else None
        devices = plan.devices
        if self._device:
            devices = moving_to(str(self._device), plan.manifest, plan.programs)
        self.plan = plan.moved(devices, dtypes)
        self._done: dict[int, Tensor] = {}
        if self.plan is not plan:
            with torch.no_grad():
                self._done = moved_constants(self.plan, tensors)
                self._done |= converted_together(state, self._convert)

    def _convert(self, tensor: Tensor) -> Tensor:
        name = str(tensor.dtype).removeprefix("torch.")
        if name in CASTABLE or not (tensor.is_floating_point() or tensor.is_complex()):
            return self._fn(tensor)
        # `to(float64)` would drop a complex tensor's imaginary part, where `double()` does not.
        if self._is_cast:
            return tensor.to(self._device) if self._device else tensor
        return self._fn(tensor)

    def convert(self, tensor: Tensor) -> Tensor:
        return self._done[id(tensor)] if id(tensor) in self._done else self._convert(tensor)

    def finish(self, module: nn.Module) -> None:
        """Puts in the constants, which `nn.Module` does not know, and ties what it has parted."""
        slots = self.plan.slots
        chosen = {id(old): self._done.get(id(old), old) for old in self._before}
        now = list(zip(slots.weights, self._before, slots.present(module), strict=True))
        for roles in (("buffer", "transient"), ("parameter",)):  # of a tie, the parameter wins
            chosen |= {id(old): new for weight, old, new in now if weight.role in roles}
        slots.set(module, [chosen[id(old)] for old in self._before])


def _home(plan: Plan, state: list[Tensor]) -> torch.device:
    """The device that the model computes on: its parameters' and buffers', or else its graph's."""
    if state:
        return next((tensor.device for tensor in state if not tensor.is_meta), state[0].device)
    named = {device for program in plan.programs for device in program.devices()}
    stored = min(named - {"cpu"}, default="cpu")
    return torch.device(plan.devices.get(stored, stored))


def _floats(plan: Plan) -> list[str]:
    """The dtypes that the model computes in: its parameters' and buffers', or else its inputs'."""
    manifest = plan.manifest
    state = (weight for weight in manifest.weights if not weight.is_constant)
    found = {manifest.tensors[weight.tensor].form.dtype for weight in state}
    if found.isdisjoint(CASTABLE):
        types = (tensor_type(each.type) for program in plan.programs for each in program.inputs)
        found = {each.dtype for each in types if each}
    return sorted(found.intersection(CASTABLE))
