"""`load_state_dict(assign=True)`, which can change a loaded module's devices and dtypes too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchcask.errors import UnsupportedError, UsageError
from torchcask.runtime.constants import moved_constants
from torchcask.runtime.plan import Plan
from torchcask.runtime.retarget import CASTABLE, moving_to
from torchcask.schema.manifest import STATE_DICT_ROLES, Weight
from torchcask.values.arguments import encode_dtype


class _Assigned(NamedTuple):
    """A tensor of the state dict, and the first weight that gets it."""

    weight_index: int
    tensor: Tensor


class _Omitted(NamedTuple):
    """A parameter or a buffer for which the state dict has no tensor."""

    weight: Weight
    tensor: Tensor


class _DtypeChanges(NamedTuple):
    from_stored: dict[str, str]
    from_present: dict[torch.dtype, torch.dtype]


def plan_assignment(module: Any, state: Mapping[str, Any], prefix: str) -> Callable[[], Plan]:
    """Checks an assignment to a `LoadedModule`, and changes nothing yet.

    Returns:
        A function to call once torch has assigned the tensors. It restores the ties, converts the
        weights that the state dict lacks, and returns the module's new plan.
    """
    plan: Plan = module._torchcask
    before = plan.slots.get(module)
    # Tied weights are one tensor, so the dicts here are keyed by the id of the old tensor.
    assigned = _assigned_tensors(plan.slots.weights, before, state, prefix)
    omitted = {
        id(old): _Omitted(weight, old)
        for weight, old in zip(plan.slots.weights, before, strict=True)
        if id(old) not in assigned and not weight.is_constant
    }
    dtypes = _dtype_changes(plan, before, assigned)
    device = _new_device(before, assigned)
    devices = plan.devices
    if device:
        _check_buffers_have_data(omitted)
        devices = moving_to(str(device), plan.manifest, plan.programs)
    new_plan = plan.moved(devices, dtypes.from_stored)
    constants = moved_constants(new_plan, before)

    def finish() -> Plan:
        after = plan.slots.present(module)
        replacements = dict(constants)
        for key, each in assigned.items():
            replacements[key] = after[each.weight_index]
        for key, (weight, old) in omitted.items():
            if weight.role == "parameter" or old.is_meta:
                replacements[key] = old
            else:
                dtype = dtypes.from_present.get(old.dtype, old.dtype)
                replacements[key] = old.to(device or old.device, dtype)
        plan.slots.set(module, [replacements.get(id(old), old) for old in before])
        return new_plan

    return finish


def _assigned_tensors(
    weights: Sequence[Weight], before: Sequence[Tensor], state: Mapping[str, Any], prefix: str
) -> dict[int, _Assigned]:
    """The tensors that torch will assign. Raises if tied weights would get different values."""
    assigned: dict[int, _Assigned] = {}
    for index, (weight, old) in enumerate(zip(weights, before, strict=True)):
        new = state.get(prefix + weight.name)
        if weight.role not in STATE_DICT_ROLES or not isinstance(new, Tensor):
            continue
        # torch skips a tensor of another shape, and reports it afterwards.
        if new.shape != old.shape:
            continue
        first = assigned.setdefault(id(old), _Assigned(index, new))
        if first.tensor is not new and not _same_values(first.tensor, new):
            raise UsageError(
                f"{weight.name!r} and {weights[first.weight_index].name!r} are tied, and the state "
                "dict has different values for them. Give both the same."
            )
    return assigned


def _same_values(one: Tensor, other: Tensor) -> bool:
    if one.dtype != other.dtype or one.device != other.device:
        return False
    if one.is_meta:
        return True
    both_nan = one.isnan() & other.isnan()
    return bool(((one == other) | both_nan).all())


def _dtype_changes(
    plan: Plan, before: Sequence[Tensor], assigned: Mapping[int, _Assigned]
) -> _DtypeChanges:
    """Raises unless all weights that were stored with one dtype end up with one dtype again."""
    by_stored: dict[str, torch.dtype] = {}
    by_present: dict[torch.dtype, torch.dtype] = {}
    for weight, old in zip(plan.slots.weights, before, strict=True):
        if weight.role not in STATE_DICT_ROLES:
            continue
        stored = plan.manifest.tensors[weight.tensor].form.dtype
        dtype = assigned[id(old)].tensor.dtype if id(old) in assigned else old.dtype
        by_present[old.dtype] = dtype
        is_castable = stored in CASTABLE and encode_dtype(dtype) in CASTABLE
        agrees_with_others = by_stored.setdefault(stored, dtype) == dtype
        if not agrees_with_others or (dtype != old.dtype and not is_castable):
            raise UsageError(
                f"{weight.name!r} would be {dtype}, unlike what the graph or the other "
                f"{stored} weights use. Give them one float dtype, or leave out assign=True."
            )
    names = plan.dtypes | {stored: encode_dtype(dtype) for stored, dtype in by_stored.items()}
    changed = {stored: new for stored, new in names.items() if stored != new}
    return _DtypeChanges(from_stored=changed, from_present=by_present)


def _new_device(before: Sequence[Tensor], assigned: Mapping[int, _Assigned]) -> torch.device | None:
    """The device that the assignment moves the module to, or None if it moves nothing."""
    devices = {
        each.tensor.device
        for each in assigned.values()
        if each.tensor.device != before[each.weight_index].device
    }
    if len(devices) > 1:
        raise UsageError("the state dict is on several new devices. Put it on one.")
    return devices.pop() if devices else None


def _check_buffers_have_data(omitted: Mapping[int, _Omitted]) -> None:
    """No state dict can fill a non-persistent buffer that is on the device `meta`."""
    for weight, tensor in omitted.values():
        if tensor.is_meta and weight.role == "transient":
            raise UnsupportedError(
                f"{weight.name!r} is not in a state dict, and would stay without data. Load the "
                "file on a real device."
            )
