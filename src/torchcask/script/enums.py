"""Finds the members of a TorchScript enum, which its type does not show to Python."""

import functools
import io
import re
import zipfile
from typing import Any

import torch

from torchcask.errors import UnsupportedError
from torchcask.script.native import JitType, NativeModule

# An enum's members by name.
Members = dict[str, int | float | str]

# How torch prints an enum, and each member in its body.
_ENUM = re.compile(r"^class (\w+)\(Enum\):\n((?: .*\n)*)", re.MULTILINE)
_MEMBER = re.compile(r"^  (\w+) = (.*)$", re.MULTILINE)


class Enums:
    """The enums that one module uses."""

    def __init__(self, module: NativeModule) -> None:
        self._module = module

    def members(self, jit_type: JitType) -> Members:
        name = jit_type.annotation_str
        (value_type,) = jit_type.containedTypes()
        cls: Any = torch.jit._state._get_python_class(name)
        # The class that Python has under this name may be another enum.
        if cls and torch._C.EnumType(name, value_type, list(cls)) == jit_type:
            return {member.name: member.value for member in cls}
        return self._printed[name]

    @functools.cached_property
    def _printed(self) -> dict[str, Members]:
        """The enums in the code that torch prints for the module.

        A module that was loaded from a file has no Python classes, so this is the only source.
        """
        enums = {}
        with zipfile.ZipFile(io.BytesIO(self._module.save_to_buffer())) as archive:
            for path in archive.namelist():
                if not path.endswith(".py"):
                    continue
                _, _, file = path.partition("/code/")
                qualifier = file.removesuffix(".py").replace("/", ".")
                for name, body in _ENUM.findall(archive.read(path).decode()):
                    members = {member: _literal(text) for member, text in _MEMBER.findall(body)}
                    enums[f"{qualifier}.{name}"] = members
        return enums


def _literal(text: str) -> int | float | str:
    if text.startswith('"'):
        # torch prints a string between quotes as it is, with no escapes.
        if len(text) < 2 or not text.endswith('"'):
            raise UnsupportedError(
                "an enum's value has a line break. Script it again from its source."
            )
        return text[1:-1]
    if text.lstrip("-").isdigit():
        return int(text)
    return float(text)
