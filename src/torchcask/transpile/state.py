"""Whether a method of a script keeps state other than in place in its buffers and parameters."""

from typing import Any

import torch
from torch import nn

from torchcask.runtime.script_facts import attribute_name
from torchcask.schema.script import Script
from torchcask.transpile.objects import ScriptedObject


class _Identity:
    """Equal only for one tensor, unwritten. It holds that, so that no other gets its address."""

    def __init__(self, tensor: object) -> None:
        self._tensor = tensor
        self._version = tensor._version if isinstance(tensor, torch.Tensor) else 0

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, _Identity) and other._tensor is self._tensor
        return is_same and vars(other)["_version"] == self._version


def assigned_attribute(script: Script, method: str) -> str | None:
    """An attribute of a stored object that the root's method, or one that it calls, may assign."""
    stored_types = {each.type for each in script.objects}
    bodies = {
        (index, each.name): each.body
        for index, stored in enumerate(script.types)
        for each in stored.methods
        if each.body
    }
    pending = [(script.objects[-1].type, method)]
    while pending:
        body = bodies.pop(pending.pop(), None)
        types = body.value_types() if body else []
        for statement in body.walk() if body else ():
            operator = script.operators[statement.operator].name
            name = attribute_name(statement)
            owner = types[statement.inputs[0]] if statement.inputs else -1
            if operator == "prim::SetAttr" and owner in stored_types:
                return name
            if operator != "prim::CallMethod" or name == "__init__":
                continue
            is_interface = script.types[owner].kind.endswith("Interface")
            pending += [(each, name) for each in (stored_types if is_interface else [owner])]
    return None


def attribute_values(root: nn.Module) -> dict[str, object]:
    """The plain attributes by path, in a form that shows a change in place."""
    values = {}
    for path, module in root.named_modules():
        fields: Any = module._torchcask.fields
        for name in fields.keys() & vars(module).keys():
            values[f"{path}.{name}".lstrip(".")] = _snapshot(vars(module)[name])
    return values


def _snapshot(value: object) -> object:
    if isinstance(value, torch.Tensor | torch.ScriptObject):
        return _Identity(value)
    if isinstance(value, ScriptedObject):
        return _snapshot(vars(value))
    if isinstance(value, dict):
        return _snapshot(list(value.items()))
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    return repr(value)
