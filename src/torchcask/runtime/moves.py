"""Changes of a loaded module's devices and dtypes. Ties and shared memory survive them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchcask.errors import UnsupportedError, UsageError
from torchcask.runtime.plan import Plan
from torchcask.runtime.retarget import CASTABLE, is_widening, moving_to, refusal
from torchcask.schema.program import tensor_type
from torchcask.values.arguments import decode_dtype, encode_dtype

Convert = Callable[[Tensor], Tensor]


class Move:
    """Works out what `fn` does to the program, and refuses it before any weight has changed."""

    def __init__(self, plan: Plan, tensors: Sequence[Tensor], fn: Convert) -> None:
        self._fn, self._before = fn, tensors
        home = next(
            (t.device for t in tensors if not t.is_meta), tensors[0].device if tensors else None
        )
        if home is None:
            stored = min({d for program in plan.programs for d in program.devices()}, default="cpu")
            home = torch.device(plan.devices.get(stored, stored))
        # The floats that the model computes in: its weights', or else its inputs'.
        floats = {plan.manifest.tensors[w.tensor].form.dtype for w in plan.manifest.weights}
        if floats.isdisjoint(CASTABLE):
            types = (tensor_type(e.type) for program in plan.programs for e in program.inputs)
            floats = {each.dtype for each in types if each}
        dtypes = {}
        for old in sorted(floats.intersection(CASTABLE)):
            probe = torch.empty(0, dtype=decode_dtype(plan.dtypes.get(old, old)), device=home)
            if (new := encode_dtype(fn(probe).dtype)) != old:
                dtypes[old] = new
        target = fn(torch.empty(0, dtype=torch.bool, device=home))
        if target.dtype != torch.bool or not set(dtypes.values()) <= set(CASTABLE):
            raise UsageError(f"a program can be cast only to one of {', '.join(CASTABLE)}.")
        probes = (torch.empty(0, dtype=d, device=home) for d in (torch.float32, torch.float64))
        self._is_cast = len({fn(probe).dtype for probe in probes}) == 1
        self._device = target.device if target.device != home else None
        devices = (
            moving_to(str(target.device), plan.manifest, plan.programs)
            if self._device
            else plan.devices
        )
        _check_constants(plan, tensors, dtypes)
        self._plan = plan.moved(devices, dtypes)
        self._done = _converted_together(tensors, self._convert) if self._plan is not plan else {}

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

    def finish(self, module: nn.Module) -> Plan:
        """Converts what `nn.Module` does not know of, and ties again what it has parted."""
        plan = self._plan
        first: dict[int, Tensor] = {}
        with torch.no_grad():
            for weight, old, new in zip(
                plan.slots.weights, self._before, plan.slots.get(module), strict=True
            ):
                if id(old) not in first or weight.role == "parameter":
                    is_known = weight.role not in ("constant", "embedded")
                    first[id(old)] = first.get(id(old), new) if is_known else self.convert(old)
        plan.slots.set(module, [first[id(old)] for old in self._before])
        return plan


def _check_constants(plan: Plan, tensors: Sequence[Tensor], dtypes: Mapping[str, str]) -> None:
    for weight, tensor in zip(plan.slots.weights, tensors, strict=True):
        old = plan.manifest.tensors[weight.tensor].form.dtype
        is_data = (
            weight.role in ("constant", "embedded") and _is_plain(tensor) and not tensor.is_meta
        )
        narrows = is_data and old in dtypes and not is_widening(old, dtypes[old])
        if narrows and (tensor.to(decode_dtype(dtypes[old])).isinf() != tensor.isinf()).any():
            raise refusal(old, dtypes[old], f"the constant {weight.name!r} would overflow")


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_quantized
    )


def _converted_together(tensors: Sequence[Tensor], convert: Convert) -> dict[int, Tensor]:
    """By id, the conversions of those that share a storage, as views of one converted storage."""
    groups: dict[int, dict[int, Tensor]] = {}
    for tensor in filter(_is_plain, tensors):
        groups.setdefault(tensor.untyped_storage()._cdata, {})[id(tensor)] = tensor
    done = {}
    for group in groups.values():
        if len(group) < 2:
            continue
        views = list(group.values())
        first, same = views[0], len({view.dtype for view in views}) == 1
        if not same and any(
            convert(view.detach().new_empty(0)).dtype != view.dtype for view in views
        ):
            raise UnsupportedError(
                "two weights read one storage as different dtypes, and a cast would part them. "
                "Cast the model first, and export it again."
            )
        flat = torch.empty(0, dtype=first.dtype if same else torch.uint8, device=first.device)
        flat = convert(flat.set_(first.untyped_storage()))
        for view in views:
            new = torch.empty(0, dtype=flat.dtype if same else view.dtype, device=flat.device)
            new.set_(flat.untyped_storage(), view.storage_offset(), view.shape, view.stride())
            new = new.conj() if view.is_conj() else new
            done[id(view)] = torch._neg_view(new) if view.is_neg() else new
    return done


def shared_copies(tensors: Sequence[Tensor], memo: Mapping[int, Any]) -> dict[int, Tensor]:
    """By id, copies of those that share a storage."""
    tensors = [tensor for tensor in tensors if id(tensor) not in memo]
    copies = _converted_together(tensors, Tensor.clone)
    for tensor in {id(t): t for t in tensors if id(t) in copies}.values():
        twin = copies[id(tensor)].detach().requires_grad_(tensor.requires_grad)
        is_parameter = isinstance(tensor, nn.Parameter)
        copies[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
    return copies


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
        id(old): (w, old) for w, old in zip(weights, before, strict=True) if id(old) not in given
    }
    for weight, old in rest.values():
        if old.is_meta and device and weight.role not in ("parameter", "buffer"):
            raise UnsupportedError(
                f"{weight.name!r} is not in a state dict, and would stay without data. Load the "
                "file on a real device."
            )
    _check_constants(plan, before, dtypes)
    moved = plan.moved(
        moving_to(str(device), plan.manifest, plan.programs) if device else plan.devices, dtypes
    )

    def finish() -> Plan:
        now = plan.slots.get(module)
        chosen = {key: now[at] for key, (at, _) in given.items()}
        for key, (weight, old) in rest.items():
            stays = weight.role == "parameter" or old.is_meta
            chosen[key] = (
                old if stays else old.to(device or old.device, casts.get(old.dtype, old.dtype))
            )
        plan.slots.set(module, [chosen[id(old)] for old in before])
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
