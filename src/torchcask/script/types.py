"""TorchScript's types to the schema, with the signatures of their methods."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from torchcask.errors import UnsupportedError, placed
from torchcask.schema.arguments import Argument
from torchcask.schema.script import (
    NATIVE_PREFIX,
    PACKED_CLASSES,
    Field,
    Kind,
    Method,
    Parameter,
    ScriptType,
)
from torchcask.script.enums import Enums
from torchcask.script.native import JitSchema, JitType, NativeModule, NativeObject
from torchcask.values.arguments import encode_argument

# fmt: off
# The stored kind for each of torch's kinds of type that has no name of its own.
KINDS: dict[str, Kind] = {
    "TensorType": "Tensor", "IntType": "int", "SymIntType": "int", "FloatType": "float",
    "ComplexType": "complex", "NumberType": "number", "BoolType": "bool", "StringType": "str",
    "NoneType": "None", "AnyType": "Any", "DeviceObjType": "Device", "GeneratorType": "Generator",
    "StreamObjType": "Stream", "ListType": "List", "DictType": "Dict", "OptionalType": "Optional",
    "UnionType": "Union", "TupleType": "Tuple", "FutureType": "Future", "AwaitType": "Await",
    "AnyListType": "AnyList", "AnyTupleType": "AnyTuple", "AnyEnumType": "AnyEnum",
    "AnyClassType": "AnyClass", "QSchemeType": "QScheme", "SymFloatType": "float",
    "SymBoolType": "bool", "ScalarTypeType": "int", "LayoutType": "int", "MemoryFormatType": "int",
}
# fmt: on


def items_of(jit_type: JitType) -> list[JitType]:
    """The types in a container. torch also lists None for an Optional, and we do not."""
    items: list[JitType] = jit_type.containedTypes()
    return items[:1] if jit_type.kind() == "OptionalType" else items


def is_named_tuple(jit_type: JitType) -> bool:
    return bool(jit_type.kind() == "TupleType" and jit_type.annotation_str.startswith("__torch__"))


def unmangled(name: str) -> str:
    """A type's name without the number that TorchScript adds, which differs between processes."""
    return re.sub(r"\.___torch_mangle_\d+", "", name)


class PendingType(NamedTuple):
    """A class or module type whose methods are still to be encoded."""

    row: int
    instance: NativeObject  # Python can reach a type's methods only through one


class TypeEncoder:
    """Numbers types as they are met.

    Attributes:
        rows: The table of types.
        pending: The types whose rows still lack their methods, which the caller adds.
    """

    def __init__(self, root: NativeModule, value: Callable[[Any], Argument]) -> None:
        """`value` encodes a constant or a default value."""
        self.rows: list[ScriptType] = []
        self.pending: list[PendingType] = []
        self._enums = Enums(root)
        self._encode_value = value
        self._unnamed: dict[tuple[Kind, tuple[int, ...]], int] = {}
        # Two modules that were loaded apart can have different types of one name.
        self._named: dict[str, list[tuple[JitType, int]]] = {}

    def encode(self, jit_type: JitType) -> int:
        """Returns the type's row. That of a module must already have been added by `module`."""
        kind = jit_type.kind()
        if kind in KINDS and not is_named_tuple(jit_type):
            items = tuple(map(self.encode, items_of(jit_type)))
            key = (KINDS[kind], items)
            if key not in self._unnamed:
                self._unnamed[key] = self._add(ScriptType(KINDS[kind], items))
            return self._unnamed[key]
        index = self._find_named(jit_type)
        if index is not None:
            return index
        match kind:
            case "TupleType":
                return self._named_tuple(jit_type)
            case "EnumType":
                return self._enum(jit_type)
            case "InterfaceType":
                return self._interface(jit_type)
            case "ClassType":
                return self._class(jit_type)
        raise UnsupportedError(
            f"the type {jit_type} cannot be stored. Script the module without it."
        )

    def module(self, module: NativeModule, fields: tuple[Field, ...], constants: list[str]) -> int:
        """Returns the row of a module's type. The types of its submodules must come first."""
        jit_type = module._type()
        index = self._find_named(jit_type)
        if index is None:
            values = {name: self._encode_value(module.getattr(name)) for name in constants}
            index = self._add_named(jit_type, ScriptType("Module", fields=fields, constants=values))
            self.pending.append(PendingType(index, module))
        return index

    def function_holder(self, name: str) -> int:
        """Returns the row of a new module type without attributes, named after a function."""
        own_name = name if name.isidentifier() else "function"
        return self._add(ScriptType("Module", name=f"__torch__.{own_name}"))

    def method(self, schema: JitSchema, has_self: bool = True) -> Method:
        """A method's signature, without `self` and without a body."""
        with placed(f"method {schema.name!r}"):
            parameters = []
            for argument in schema.arguments[has_self:]:
                type_index = self.encode(argument.type)
                default = None
                if argument.has_default_value():
                    default = (self._encode_value(argument.default_value),)
                parameter = Parameter(
                    name=argument.name,
                    type=type_index,
                    default=default,
                    keyword_only=argument.kwarg_only,
                    length=argument.N,
                )
                parameters.append(parameter)
            returns = self.encode(schema.returns[0].type)
            return Method(schema.name, tuple(parameters), returns)

    def _add(self, row: ScriptType) -> int:
        self.rows.append(row)
        return len(self.rows) - 1

    def _add_named(self, jit_type: JitType, row: ScriptType) -> int:
        name = jit_type.annotation_str
        index = self._add(replace(row, name=unmangled(name)))
        self._named.setdefault(name, []).append((jit_type, index))
        return index

    def _find_named(self, jit_type: JitType) -> int | None:
        for other, index in self._named.get(jit_type.annotation_str, ()):
            if other is jit_type or other == jit_type:
                return index
        return None

    def _named_tuple(self, jit_type: JitType) -> int:
        # Python sees the names of the fields only in the text `NamedTuple(a : int, b : str)`.
        _, _, text = jit_type.str().partition("(")
        fields = []
        for element in jit_type.elements():
            name, _, text = text.partition(" : ")
            fields.append(Field(name, self.encode(element)))
            text = text[len(element.str()) + len(", ") :]
        return self._add_named(jit_type, ScriptType("NamedTuple", fields=tuple(fields)))

    def _enum(self, jit_type: JitType) -> int:
        members = self._enums.members(jit_type)
        constants = {name: encode_argument(value) for name, value in members.items()}
        value_type = self.encode(jit_type.containedTypes()[0])
        row = ScriptType("Enum", items=(value_type,), constants=constants)
        return self._add_named(jit_type, row)

    def _interface(self, jit_type: JitType) -> int:
        # The row comes before the methods, whose signatures may mention the interface itself.
        index = self._add_named(jit_type, ScriptType("Interface"))
        methods = [self.method(jit_type.getMethod(name)) for name in jit_type.getMethodNames()]
        self.rows[index] = replace(self.rows[index], methods=tuple(methods))
        return index

    def _class(self, jit_type: JitType) -> int:
        class_name = jit_type.annotation_str
        if class_name in PACKED_CLASSES:
            return self._add_named(jit_type, ScriptType("Packed"))
        if class_name.startswith(NATIVE_PREFIX):
            raise UnsupportedError(
                f"{class_name.removeprefix('__torch__.')} is a native class, "
                "whose state is opaque. Keep that state in tensors."
            )
        instance: NativeObject = torch._C._create_object_with_type(jit_type)
        names = _attribute_names(instance)
        types = jit_type.containedTypes()
        if len(names) != len(types):
            raise UnsupportedError(
                f"the class {class_name} has attributes that its __init__ does not "
                "set. Set them all there."
            )
        fields = tuple(map(Field, names, map(self.encode, types)))
        index = self._add_named(jit_type, ScriptType("Class", fields=fields))
        self.pending.append(PendingType(index, instance))
        return index


def _attribute_names(instance: NativeObject) -> list[str]:
    """The names of a class's attributes, which its type does not show to Python.

    The attributes are in the order in which `__init__` first sets them.
    """
    if not instance._has_method("__init__"):
        return []
    graph = instance._get_method("__init__").graph
    this = next(graph.inputs())
    names = []
    for node in graph.findAllNodes("prim::SetAttr"):
        if node.inputsAt(0).unique() == this.unique():
            names.append(node.s("name"))
    return list(dict.fromkeys(names))
