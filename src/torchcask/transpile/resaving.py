"""Plain modules that were loaded from TorchScript, back to a file's contents.

The code cannot have changed, so it is the stored code. The weights and attributes are read anew.
"""

import enum
from collections.abc import Mapping
from typing import Any, cast

import torch
from msgspec.structs import replace
from torch import nn

from torchcask.archive.store import Store
from torchcask.errors import UnsupportedError, placed
from torchcask.limits import MAX_PATH_DEPTH, check_limit
from torchcask.modules.builtins import is_hooked
from torchcask.operators.linking import opsets
from torchcask.runtime.script_table import ScriptTable, item_path
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.contents import Contents
from torchcask.schema.script import Block, Method, Reference, ScriptType, Shapes, parse_reference
from torchcask.tensors.packed import class_name, is_packed
from torchcask.transpile.module import ScriptedModule
from torchcask.transpile.objects import ScriptedObject
from torchcask.transpile.program import Blueprint, Program
from torchcask.values.arguments import encode_argument

_SAVE_AS_MODEL = "TorchScript cannot hold that: save it as a model, with example=(x,)."


def encode_plain_module(
    module: ScriptedModule, origin: Store, opset_version: Mapping[str, int] | None
) -> Contents:
    program = module._torchcask.program
    encoder = _Encoder(program)
    encoder.module(module, "", module._torchcask)
    table = encoder.table
    root = table.objects.pop()  # The code may add objects, and the root must be the last.
    types = tuple(map(encoder.type, program.script.types))
    script = replace(program.script, types=types, objects=(*table.objects, root))
    if opset_version is not None:
        script = replace(script, opset_version=opsets(opset_version))
    return table.finish(script, cast("Shapes", origin.details(origin.first_program())))


class _Encoder:
    def __init__(self, program: Program) -> None:
        self.table = ScriptTable()
        self._program = program
        # By `id`: the reference to each object, and the attribute path of each list and dict.
        self._seen: dict[int, tuple[str, object]] = {}

    def module(self, module: nn.Module, path: str, declared: Blueprint | None) -> str:
        """`declared` is None for an interface, which any of the file's modules may fill."""
        blueprint = getattr(type(module), "_torchcask", None)
        place = f"the submodule {path!r}" if path else "the module"
        is_stored = isinstance(blueprint, Blueprint) and blueprint.cls is type(module)
        if not (is_stored and self._stands_for(cast("Blueprint", blueprint), declared)):
            raise UnsupportedError(f"{place} is now a {type(module).__name__}. {_SAVE_AS_MODEL}")
        if is_hooked(module):
            raise UnsupportedError(f"{place} has a hook. {_SAVE_AS_MODEL}")
        return self._object(module, path, declared or cast("Blueprint", blueprint))

    def _stands_for(self, blueprint: Blueprint, declared: Blueprint | None) -> bool:
        """Two loads of one file have two programs."""
        is_same_script = blueprint.program is self._program or (
            blueprint.program.script == self._program.script and not self._program.constants
        )
        return is_same_script and (declared is None or declared.index == blueprint.index)

    def _object(self, instance: Any, path: str, blueprint: Blueprint) -> str:
        if id(instance) in self._seen:
            return self._seen[id(instance)][0]
        check_limit("the depth of a submodule", path.count("."), MAX_PATH_DEPTH)
        values: list[Argument] = []
        for name, field in blueprint.fields.items():
            inner = f"{path}.{field.name}" if path else field.name
            if blueprint.stored.kind == "Module" and self._program.script.is_submodule(field):
                declared = self._program.blueprints.get(field.type)
                values.append(self.module(instance._modules.get(name), inner, declared))
                continue
            with placed(f"attribute {inner!r}"):
                if not hasattr(instance, name):
                    raise UnsupportedError(f"it has been deleted. {_SAVE_AS_MODEL}")
                value = getattr(instance, name)
                if not self._fits(value, field.type):
                    wanted = self._program.script.spell(field.type)
                    raise UnsupportedError(f"it is no {wanted} any more. Make it one.")
                if field.role != "attribute" and value is not None:
                    values.append(self.table.tensor(value, inner, field.role))
                else:
                    values.append(self._value(value, inner))
        reference = self.table.add_object(blueprint.index, values)
        self._seen[id(instance)] = (reference, instance)
        return reference

    def _fits(self, value: Any, index: int) -> bool:
        """An undefined tensor is None in Python."""
        is_undefined = value is None and self._program.script.types[index].kind == "Tensor"
        return is_undefined or self._program.types.test(index)(value)

    def _value(self, value: Any, path: str | None) -> Argument:
        if isinstance(value, torch.Tensor):
            return self.table.tensor(value, path)
        if is_packed(value):
            return self.table.packed(value, path, self._packed_type)
        if isinstance(value, enum.Enum):
            return self._member(value)
        if isinstance(value, ScriptedObject) and value._torchcask.program is self._program:
            return self._object(value, path or "", value._torchcask)
        if not isinstance(value, tuple | list | dict):
            return encode_argument(value)
        if not isinstance(value, tuple):
            first_path, _ = self._seen.setdefault(id(value), (path or "", value))
            if first_path != path:
                raise UnsupportedError(f"it is the same list or dict as {first_path!r}. Copy it.")
        if isinstance(value, dict):
            entries = []
            for key, item in value.items():
                entries.append(self._value(key, None))
                entries.append(self._value(item, item_path(path, key)))
            return a.Dict(tuple(entries))
        items = tuple(self._value(item, item_path(path, at)) for at, item in enumerate(value))
        return a.List(items) if isinstance(value, list) else a.Tuple(items)

    def _packed_type(self, packed: Any) -> int:
        for index, stored in enumerate(self._program.script.types):
            if stored.kind == "Packed" and stored.name == class_name(packed):
                return index
        raise UnsupportedError(f"the script has no type for a {class_name(packed)}. Replace it.")

    def _member(self, member: enum.Enum) -> str:
        for index, stored in enumerate(self._program.script.types):
            if stored.kind == "Enum" and isinstance(member, self._program.class_of(index)):
                return str(Reference("member", index, member.name))
        raise UnsupportedError(f"the script has no type for {member!r}. Replace it.")

    # The code's constants get new rows.

    def type(self, stored: ScriptType) -> ScriptType:
        constants = {name: self._constant(each) for name, each in stored.constants.items()}
        return replace(
            stored, constants=constants, methods=tuple(map(self._method, stored.methods))
        )

    def _method(self, method: Method) -> Method:
        parameters = tuple(
            replace(each, default=each.default and (self._constant(each.default[0]),))
            for each in method.parameters
        )
        return replace(method, parameters=parameters, body=method.body and self._block(method.body))

    def _block(self, block: Block) -> Block:
        statements = []
        for each in block.statements:
            attributes = each.attributes and {
                name: self._constant(value) for name, value in each.attributes.items()
            }
            blocks = tuple(map(self._block, each.blocks))
            statements.append(replace(each, attributes=attributes, blocks=blocks))
        return replace(block, statements=tuple(statements))

    def _constant(self, argument: Argument) -> Argument:
        def renumbered(leaf: Argument) -> Argument:
            reference = parse_reference(leaf)
            if reference is None or reference.kind == "member":
                return leaf
            return self._value(self._program.value(leaf), None)

        return a.map_leaves(a.move_devices(argument, self._program.devices), renumbered)
