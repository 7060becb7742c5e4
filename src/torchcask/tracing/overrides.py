"""Finds out what a model's own `train` or `_apply` does, such as to keep a backbone in eval."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from torchcask.errors import UnsupportedError
from torchcask.runtime.sharing import is_plain
from torchcask.schema.model import KeptMode
from torchcask.tracing.attributes import is_setting
from torchcask.tracing.inventory import Attribute, blueprint_of
from torchcask.tracing.sandbox import Sandbox


class Switch(NamedTuple):
    """What a module's `train` does besides the usual."""

    kept_modes: tuple[KeptMode, ...] = ()
    gradients: tuple[tuple[bool, str, bool], ...] = ()  # as in the schema's `Class`
    # For each mode, the attributes that it sets. None stands for the values of weights.
    changes: tuple[tuple[bool, Attribute | None], ...] = ()


def switch_of(module: nn.Module) -> Switch:
    has_own = "train" in vars(module) or type(module).train is not nn.Module.train
    if not has_own or blueprint_of(module):
        return Switch()
    kept: list[KeptMode] = []
    changes: list[tuple[bool, Attribute | None]] = []
    now = _requiring_gradients(module)
    after: dict[bool, dict[str, bool]] = {}
    sandbox = Sandbox(module)
    for mode in (False, True):
        with sandbox.run() as watch:
            before = _attributes(module)
            buffers = [each.clone() for each in module.buffers()]
            try:
                module.train(mode)
            except UnsupportedError:  # It was loaded from a graph that has its mode baked in.
                if not mode:
                    raise
                return Switch(tuple(kept), changes=(*changes, (True, None)))
            are_buffers_same = all(map(_is_same, buffers, module.buffers()))
            if watch.backups or not are_buffers_same:
                changes.append((mode, None))
            changes += [(mode, key) for key in _differing(before, _attributes(module))]
            after[mode] = _requiring_gradients(module)
            found = module.named_modules()
            kept += [KeptMode(mode, path) for path, each in found if each.training != mode]
    changing = [name for name in now if any(each.get(name) != now[name] for each in after.values())]
    gradients = [(mode, name, after[mode][name]) for mode in after for name in changing]
    return Switch(tuple(kept), tuple(gradients), tuple(changes))


def _is_same(one: object, other: object) -> bool:
    """A table that is computed anew for a mode may well come out the same."""
    if one is other:
        return True
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return not is_plain(one) or torch.equal(one.nan_to_num(), other.nan_to_num())
    return is_setting(one) and is_setting(other) and repr(one) == repr(other)


def _requiring_gradients(module: nn.Module) -> dict[str, bool]:
    return {name: each.requires_grad for name, each in module.named_parameters()}


def _attributes(root: nn.Module) -> dict[Attribute, object]:
    return {
        (id(module), name): value
        for module in root.modules()
        for name, value in (vars(module) | module._parameters | module._modules).items()
        if name != "training"
    }


def _differing(before: dict[Attribute, object], after: dict[Attribute, object]) -> list[Attribute]:
    kept = before.keys() & after.keys()
    changed = [key for key in kept if not _is_same(before[key], after[key])]
    return [*changed, *(before.keys() ^ after.keys())]


def has_own_casts(module: nn.Module) -> bool:
    """Whether `half` and the like cast other tensors than they do in any module."""
    if type(module)._apply.__module__.startswith(("torch.", "torchcask.")):
        return False
    with Sandbox(module).run(), _without_gradients(module):
        attributes = _attribute_dtypes(module)
        module.double()
        weights = (*module.parameters(), *module.buffers())
        are_cast = all(each.dtype == torch.float64 for each in weights if each.is_floating_point())
        return not (are_cast and _attribute_dtypes(module).items() <= attributes.items())


def _attribute_dtypes(module: nn.Module) -> dict[str, torch.dtype]:
    return {name: each.dtype for name, each in vars(module).items() if torch.is_tensor(each)}


@contextlib.contextmanager
def _without_gradients(module: nn.Module) -> Iterator[None]:
    """A cast would change them too."""
    gradients = [(each, each.data, each.grad) for each in module.parameters()]
    for parameter, _, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, data, gradient in gradients:
            parameter.data = data
            parameter.grad = gradient
