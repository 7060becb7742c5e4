"""`load_state_dict(assign=True)`, which can change a loaded module's devices and dtypes too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchcask.errors import UnsupportedError, UsageError
from torchcask.runtime.constants import moved_constants
from torchcask.runtime.plan import Plan
from torchcask.runtime.retarget import CASTABLE, moving_to
from torchcask.values.arguments import encode_dtype


def plan_assignment(module: Any, state: Mapping[str, Any], prefix: str) -> Callable[[], Plan]:
    """Checks a `load_state_dict(assign=True)`. Returns what to call once torch has done it."""
    plan: Plan = module._torchcask
    before, weights = plan.slots.get(module), plan.slots.weights
    given: dict[int, tuple[int, Tensor]] = {}  # by the id of the tensor that it replaces
    for at, (weight, old) in enumerate(zip(weights, before, strict=True)):
        new = state.get(prefix + weight.name)
        # torch reports one of another shape, and leaves it out.
        if (
            weight.role in ("parameter", "buffer")
            and isinstance(new, Tensor)
            and new.shape == old.shape
        ):
            other_at, other = given.setdefault(id(old), (at, new))
            if other is not new and not _same_values(other, new):
                raise UsageError(
                    f"{weight.name!r} and {weights[other_at].name!r} are tied, and the state dict "
                    "has different values for them. Give both the same."
                )
    dtypes, casts = _assigned_dtypes(plan, before, given)
    targets = {new.device for at, new in given.values() if new.device != before[at].device}
    if len(targets) > 1:
        raise UsageError("the state dict is on several new devices. Put it on one.")
    device = targets.pop() if targets else None
    rest = {
        id(old): (weight, old)
        for weight, old in zip(weights, before, strict=True)
        if id(old) not in given and not weight.is_constant
    }
    for weight, old in rest.values():
        if old.is_meta and device and weight.role == "transient":
            raise UnsupportedError(
                f"{weight.name!r} is not in a state dict, and would stay without data. Load the "
                "file on a real device."
            )
    moved = plan.moved(
        moving_to(str(device), plan.manifest, plan.programs) if device else plan.devices, dtypes
    )
    constants = moved_constants(moved, before)

    def finish() -> Plan:
        now = plan.slots.present(module)
        chosen = constants | {key: now[at] for key, (at, _) in given.items()}
        for key, (weight, old) in rest.items():
            stays = weight.role == "parameter" or old.is_meta
            chosen[key] = (
                old if stays else old.to(device or old.device, casts.get(old.dtype, old.dtype))
            )
        plan.slots.set(module, [chosen.get(id(old), old) for old in before])
        return moved

    return finish


def _same_values(one: Tensor, other: Tensor) -> bool:
    if (one.dtype, one.device) != (other.dtype, other.device):
        return False
    return one.is_meta or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _assigned_dtypes(
    plan: Plan, before: Sequence[Tensor], given: Mapping[int, tuple[int, Tensor]]
) -> tuple[dict[str, str], dict[torch.dtype, torch.dtype]]:
    """The changes from the stored dtypes, and those from the present ones."""
    found: dict[str, torch.dtype] = {}
    casts = {}
    for weight, old in zip(plan.slots.weights, before, strict=True):
        if weight.role in ("parameter", "buffer"):
            stored = plan.manifest.tensors[weight.tensor].form.dtype
            dtype = casts[old.dtype] = given[id(old)][1].dtype if id(old) in given else old.dtype
            castable = stored in CASTABLE and encode_dtype(dtype) in CASTABLE
            if found.setdefault(stored, dtype) != dtype or not (castable or dtype == old.dtype):
                raise UsageError(
                    f"{weight.name!r} would be {dtype}, unlike what the graph or the other "
                    f"{stored} weights use. Give them one float dtype, or leave out assign=True."
                )
    dtypes = plan.dtypes | {stored: encode_dtype(dtype) for stored, dtype in found.items()}
    return {old: new for old, new in dtypes.items() if old != new}, casts
