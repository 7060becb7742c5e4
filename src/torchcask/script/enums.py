"""The members of a TorchScript enum. Its type knows them, and does not tell Python."""

import functools
import io
import re
import zipfile
from typing import Any

import torch

from torchcask.errors import UnsupportedError


class Enums:
    def __init__(self, module: Any) -> None:
        self._module = module

    def members(self, jit_type: Any) -> dict[str, Any]:
        name, (values,) = jit_type.annotation_str, jit_type.containedTypes()
        cls: Any = torch.jit._state._get_python_class(name)
        if cls and torch._C.EnumType(name, values, list(cls)) == jit_type:
            return {member.name: member.value for member in cls}
        return self._printed[name]

    @functools.cached_property
    def _printed(self) -> dict[str, dict[str, Any]]:
        """A module from a file has no Python classes. Its printed form declares its enums."""
        found = {}
        with zipfile.ZipFile(io.BytesIO(self._module.save_to_buffer())) as archive:
            for path in filter(lambda path: path.endswith(".py"), archive.namelist()):
                module = path.partition("/code/")[2].removesuffix(".py").replace("/", ".")
                text = archive.read(path).decode()
                for name, body in re.findall(r"^class (\w+)\(Enum\):\n((?: .*\n)*)", text, re.M):
                    pairs = re.findall(r"^  (\w+) = (.*)$", body, re.M)
                    found[f"{module}.{name}"] = {member: _literal(value) for member, value in pairs}
        return found


def _literal(text: str) -> Any:
    """A string is printed between quotes as it is, with no escapes."""
    if not text.startswith('"'):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    if len(text) < 2 or not text.endswith('"'):
        raise UnsupportedError("an enum's value has a line break. Script it again from its source.")
    return text[1:-1]
