"""The changes that a loaded TorchScript module must refuse, as its graphs would not follow them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from torchcask.errors import UnsupportedError
from torchcask.runtime.attributes import CHANGE_THE_SOURCE
from torchcask.runtime.modes import mode_refusal
from torchcask.runtime.options import LoadOptions
from torchcask.runtime.script_facts import Facts
from torchcask.schema.arguments import Argument
from torchcask.schema.manifest import Manifest
from torchcask.schema.script import Script

# The attribute in which each loaded module has its `Restrictions`.
RESTRICTIONS = "_torchcask_restrictions"


class TensorKind(NamedTuple):
    dtype: torch.dtype
    device: torch.device


class Restrictions:
    """Those of one module.

    Attributes:
        type_index: The row of its type.
        facts: What its graphs have baked in.
        kinds: The kind of each of the file's tensors, by row.
        is_on_meta: Whether the graphs have devices or constants on `meta`.
        tied: Its weights that a graph reads under another name, or reads for others too.
    """

    def __init__(
        self, type_index: int, facts: Facts, kinds: Mapping[int, TensorKind], is_on_meta: bool
    ) -> None:
        self.type_index = type_index
        self.facts = facts
        self.kinds = kinds
        self.is_on_meta = is_on_meta
        self.tied: set[str] = set()

    def __deepcopy__(self, _: object) -> "Restrictions":
        return self


def restrictions_of(
    script: Script, manifest: Manifest, tensors: Mapping[int, torch.Tensor], options: LoadOptions
) -> list[Restrictions]:
    """One for each of the script's objects."""
    kinds = {row: TensorKind(tensor.dtype, tensor.device) for row, tensor in tensors.items()}
    has_constants = any(weight.is_constant for weight in manifest.weights)
    is_on_meta = options.device == "meta" and (has_constants or bool(script.devices()))
    facts = {each.type: Facts(script, script.types[each.type]) for each in script.objects}
    found = [
        Restrictions(each.type, facts[each.type], kinds, is_on_meta) for each in script.objects
    ]
    holders: dict[Argument, list[tuple[Restrictions, str]]] = {}
    for restrictions, each in zip(found, script.objects, strict=True):
        for field, value in zip(script.types[each.type].fields, each.values, strict=False):
            if field.role != "attribute" and isinstance(value, str):
                holders.setdefault(value, []).append((restrictions, field.name))
    # Tracing reads a tied weight under only one of its names.
    for tie in holders.values():
        if len(tie) > 1 and not all(name in holder.facts.attributes_read for holder, name in tie):
            for holder, name in tie:
                holder.tied.add(name)
    return found


class RestrictedModule(nn.Module):
    """Checks the changes that reach a whole tree. It is a base for either value of `jit`."""

    def train(self, mode: bool = True) -> Any:
        _check_mode(self, mode)
        return super().train(mode)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if assign:
            _check_assigning_all(self, state_dict.values())
        return super().load_state_dict(state_dict, strict, assign)


def _of(module: nn.Module) -> Restrictions | None:
    """None for a module that the user has put in."""
    return vars(module).get(RESTRICTIONS)


def _check_mode(root: nn.Module, training: bool) -> None:
    """Raises, before any flag has changed, unless the whole tree can take the mode."""
    for path, module in root.named_modules():
        _check_own_mode(module, training, repr(path) if path else "the root module")


def _check_own_mode(module: nn.Module, training: bool, place: str) -> None:
    restrictions = _of(module)
    if restrictions is None or getattr(module, "training", None) == training:
        return
    if training and not restrictions.facts.has_mode:
        raise UnsupportedError(
            f"a TorchScript module cannot train once it is frozen. {CHANGE_THE_SOURCE}"
        )
    layer = restrictions.facts.baked_layers.get(not training)
    if layer:
        raise mode_refusal(f"{layer} in {place}", training, "trace")


def check_conversion(
    modules: Iterable[nn.Module], convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Raises if a cast or a move would leave a frozen weight behind."""
    kinds = {
        restrictions.kinds[row]
        for restrictions in filter(None, map(_of, modules))
        for row in restrictions.facts.frozen_rows
    }
    for kind in (kind for kind in kinds if kind.dtype.is_floating_point):
        converted = convert(torch.empty(0, dtype=kind.dtype, device=kind.device))
        if converted.dtype != kind.dtype:
            raise UnsupportedError(
                f"the module is frozen: its weights are {kind.dtype} constants in its graphs. "
                "Cast the model first, and freeze it again."
            )
        if converted.device != kind.device:
            raise UnsupportedError(
                "the module is frozen: its weights are constants in its graphs. Load it with "
                f"device={str(converted.device)!r}."
            )


def check_assignment(module: nn.Module, name: str, value: object) -> None:
    restrictions = _of(module)
    if restrictions is None:
        return
    if name == "training":
        _check_own_mode(module, bool(value), "this module")
    if name in restrictions.tied or _has_tied_weight(module, name, value):
        raise UnsupportedError(
            f"{name!r} is or has a weight that is tied to another, and the graph cannot tell them "
            "apart. Copy the new values into it, as load_state_dict does without assign=True."
        )
    if restrictions.is_on_meta and isinstance(value, torch.Tensor) and not value.is_meta:
        raise UnsupportedError(
            "the module's graphs are on the device meta, and cannot compute with real weights. "
            "Load the file on a real device."
        )


def _has_tied_weight(parent: nn.Module, name: str, replacement: object) -> bool:
    """Whether a submodule of this name would take a tied weight away with it."""
    old = parent._modules[name] if name in parent._modules else None  # noqa: SIM401
    if old is None or old is replacement:
        return False
    return any(each.tied for each in filter(None, map(_of, old.modules())))


def _check_assigning_all(root: nn.Module, values: Iterable[object]) -> None:
    """For `load_state_dict(assign=True)`, before any weight has changed."""
    for value in values:
        check_assignment(root, "", value)
    for module in root.modules():
        restrictions = _of(module)
        for name in restrictions.tied if restrictions else ():
            check_assignment(module, name, None)
