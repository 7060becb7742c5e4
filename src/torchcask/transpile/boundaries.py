"""What passes between a module and its caller.

A scripted module has the signature that its author wrote. A traced one takes the tensors that it
happened to use, in the order of their first use, and returns those that were used afterwards.
"""

import functools
import re
from collections.abc import Sequence

import msgspec

from torchcask.schema.script import Method, Script, ScriptType

# A trace has `forward1` for a module's second call. Overloads are `forward__0` and so on.
_FORWARD = re.compile(r"forward(__)?[0-9]*")
# The plain attributes that a traced module has.
_TRACED_ATTRIBUTES = ("training", "_is_full_backward_hook")
CONTAINERS = ("ModuleList", "ModuleDict")


def is_forward(name: str) -> bool:
    return _FORWARD.fullmatch(name) is not None


def variants(stored: ScriptType) -> dict[str, str]:
    """For each of the type's `forward`s, the first that does the same."""
    forwards = [method for method in stored.methods if is_forward(method.name)]
    if len(forwards) == 1:
        return {forwards[0].name: forwards[0].name}
    first: dict[bytes, str] = {}
    ordered = sorted(forwards, key=lambda method: method.name != "forward")
    return {each.name: first.setdefault(_meaning(each), each.name) for each in ordered}


def _meaning(method: Method) -> bytes:
    types = [parameter.type for parameter in method.parameters]
    return msgspec.json.encode((types, method.body or method.name))


class Boundary:
    """That of one module type. `children` are those of its submodules' types."""

    def __init__(self, script: Script, stored: ScriptType, children: Sequence["Boundary"]) -> None:
        self._script = script
        self._stored = stored
        self._children = children
        self._forwards = [method for method in stored.methods if is_forward(method.name)]

    @functools.cached_property
    def is_scripted(self) -> bool:
        """Whether it shows something that tracing does not record. A file does not say."""
        script = self._script
        for field in self._stored.fields:
            is_plain = field.role == "attribute" and not script.is_submodule(field)
            is_set = script.types[field.type].kind != "None"
            if is_plain and is_set and field.name not in _TRACED_ATTRIBUTES:
                return True
        for method in self._stored.methods:
            has_blocks = method.body and any(each.blocks for each in method.body.statements)
            has_defaults = any(parameter.default for parameter in method.parameters)
            if has_blocks or has_defaults or method.name == "__len__":
                return True
        return bool(self._stored.constants) or any(each.is_scripted for each in self._children)

    @property
    def is_bypassed(self) -> bool:
        """Whether a trace goes on without its result, as it does after `nn.Identity`."""
        results = [self._script.types[method.returns].kind for method in self._forwards]
        return not self.is_scripted and all(kind == "None" for kind in results)

    def obstacle(self, parent: "Boundary") -> str | None:
        """Why a module of another class cannot take the place of one of this type."""
        if self.is_scripted or parent.is_scripted or self._stored.short_name in CONTAINERS:
            return None
        if self.is_bypassed:
            return "the trace passes no tensor through it"
        if len(set(variants(self._stored).values())) > 1:
            return "the trace has other code for each of its calls"
        for method in self._forwards:
            if len(method.parameters) > 1 or self._script.types[method.returns].kind != "Tensor":
                return "the trace may have changed the order of its inputs or outputs"
        return None
