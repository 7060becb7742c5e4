"""Grows a model's tree of modules, and then puts the weights in."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from torchcask.errors import CaskError, InvalidError
from torchcask.modules.layers import blank_module, finish_layer
from torchcask.operators.functions import find_function
from torchcask.schema import arguments as a
from torchcask.schema.manifest import Module, Role, module_paths
from torchcask.schema.model import Instance, Model
from torchcask.values.arguments import decode_argument
from torchcask.values.names import check_name

# The one setting that is a function: that of torch.nn's transformer layers.
FUNCTION_SETTING = "activation"


class Tree:
    """`classes` has the Python class for each of the model's. The modules have no weights yet."""

    def __init__(
        self, model: Model, table: Sequence[Module], classes: Sequence[type[nn.Module]]
    ) -> None:
        templates = [_Template(each, classes[each.cls]) for each in model.instances]
        shared = dict(model.shared)
        self._modules: list[nn.Module] = []
        for row, stored in enumerate(table):
            if row in shared:
                module = self._modules[shared[row]]
            else:
                module = templates[model.modules[row]].make(bool(stored.training))
            if stored.parent is not None:
                check_name(stored.name, "submodule")
                self._modules[stored.parent]._modules[stored.name] = module
            self._modules.append(module)
        self._by_path = dict(zip(module_paths(table), self._modules, strict=True))

    def finish(self, weights: Iterable[tuple[str, Role, torch.Tensor]]) -> nn.Module:
        """Returns the root."""
        for path, role, tensor in weights:
            owner, _, name = path.rpartition(".")
            _put(self._by_path[owner], name, role, tensor)
        try:
            for module in dict.fromkeys(self._modules):
                finish_layer(module)
        except CaskError:
            raise
        except Exception as error:  # torch's layers trust their settings, and may raise anything.
            fault = f"{type(error).__name__}: {str(error)[:500]}"
            raise InvalidError(f"a {type(module).__name__} cannot be made ({fault})") from error
        return self._modules[0]


def _put(module: nn.Module, name: str, role: Role, tensor: Any) -> None:
    check_name(name, "weight")
    if role == "parameter":
        module._parameters[name] = tensor
    elif role in ("buffer", "transient"):
        module._buffers[name] = tensor
        if role == "transient":
            module._non_persistent_buffers_set.add(name)
    else:
        _check_attribute(type(module), name)
        vars(module)[name] = tensor


def _check_attribute(cls: type, name: str) -> None:
    check_name(name, "attribute")
    if callable(getattr(cls, name, None)):
        raise InvalidError(f"the attribute {name[:200]!r} would replace a method")


class _Template:
    """Makes the modules of one instance, whose settings are decoded once."""

    def __init__(self, instance: Instance, cls: type[nn.Module]) -> None:
        self._instance = instance
        self._cls = cls
        self._settings: dict[str, Any] = {}
        self._mutable: dict[str, a.Argument] = {}  # of which each module needs its own
        for name in (*instance.parameters, *instance.buffers, *instance.children):
            check_name(name, "attribute")
        for name, setting in instance.settings.items():
            _check_attribute(cls, name)
            if isinstance(setting, a.List | a.Dict):
                self._mutable[name] = setting
            else:
                self._settings[name] = _decode_setting(name, setting)

    def make(self, is_training: bool) -> nn.Module:
        instance = self._instance
        module = blank_module(self._cls)
        attributes = vars(module)
        attributes.update(self._settings, training=is_training)
        for name, setting in self._mutable.items():
            attributes[name] = decode_argument(setting)
        if instance.parameters:
            module._parameters.update(dict.fromkeys(instance.parameters))
        if instance.buffers:
            module._buffers.update(dict.fromkeys(instance.buffers))
        if instance.children:
            module._modules.update(dict.fromkeys(instance.children))
        return module


def _decode_setting(name: str, setting: a.Argument) -> Any:
    if name == FUNCTION_SETTING and isinstance(setting, a.Global):
        function = find_function(f"{setting.module}.{setting.name}")
        if function is not None:
            return function
    return decode_argument(setting)
