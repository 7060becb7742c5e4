"""TorchScript's types to the schema, with the methods of those that have them."""

import re
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from torchcask.errors import UnsupportedError, placed
from torchcask.schema.arguments import Argument
from torchcask.schema.script import Field, Method, Parameter, ScriptType
from torchcask.script.enums import Enums
from torchcask.values.arguments import encode_argument

# fmt: off
KINDS: dict[str, Any] = {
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


def items_of(jit_type: Any) -> list[Any]:
    found: list[Any] = jit_type.containedTypes()
    return found[:1] if jit_type.kind() == "OptionalType" else found


def is_named_tuple(jit_type: Any) -> bool:
    return bool(jit_type.kind() == "TupleType" and jit_type.annotation_str.startswith("__torch__"))


def unmangled(name: str) -> str:
    """TorchScript tells types of one name apart by a number that counts up in each process."""
    return re.sub(r"\.___torch_mangle_\d+", "", name)


class TypeEncoder:
    """Numbers types as they are met. `pending` are the methods whose bodies are still to encode."""

    def __init__(self, root: Any, value: Callable[[Any], Argument]) -> None:
        self.rows: list[ScriptType] = []
        self.pending: list[tuple[int, Any]] = []  # a type, and an object of it to get methods from
        self._enums, self._value = Enums(root), value
        self._plain: dict[tuple[str, tuple[int, ...]], int] = {}
        self._named: dict[str, list[tuple[Any, int]]] = {}

    def _add(self, row: ScriptType) -> int:
        self.rows.append(row)
        return len(self.rows) - 1

    def known(self, jit_type: Any) -> int | None:
        # Two modules that were loaded apart can have different types of one name.
        same_name = self._named.get(jit_type.annotation_str, ())
        return next(
            (index for other, index in same_name if other is jit_type or other == jit_type), None
        )

    def _name(self, jit_type: Any, row: ScriptType) -> int:
        index = self._add(replace(row, name=unmangled(jit_type.annotation_str)))
        self._named.setdefault(jit_type.annotation_str, []).append((jit_type, index))
        return index

    def encode(self, jit_type: Any) -> int:
        kind = jit_type.kind()
        if kind in KINDS and not is_named_tuple(jit_type):
            key = KINDS[kind], tuple(map(self.encode, items_of(jit_type)))
            if key not in self._plain:
                self._plain[key] = self._add(ScriptType(*key))
            return self._plain[key]
        if (index := self.known(jit_type)) is not None:
            return index
        match kind:
            case "TupleType":
                return self._name(
                    jit_type, ScriptType("NamedTuple", fields=self._tuple_fields(jit_type))
                )
            case "EnumType":
                members = {k: encode_argument(v) for k, v in self._enums.members(jit_type).items()}
                return self._name(
                    jit_type,
                    ScriptType(
                        "Enum", (self.encode(jit_type.containedTypes()[0]),), constants=members
                    ),
                )
            case "InterfaceType":
                index = self._name(jit_type, ScriptType("Interface"))
                methods = [
                    self.method(jit_type.getMethod(name)) for name in jit_type.getMethodNames()
                ]
                self.rows[index] = replace(self.rows[index], methods=tuple(methods))
                return index
            case "ClassType" if not jit_type.annotation_str.startswith("__torch__.torch.classes."):
                return self._class(jit_type)
            case "ClassType":
                raise UnsupportedError(
                    f"{jit_type.annotation_str.removeprefix('__torch__.')} is a native class, "
                    "whose state is opaque. Keep that state in tensors."
                )
        raise UnsupportedError(
            f"the type {jit_type} cannot be stored. Script the module without it."
        )

    def module(self, module: Any, fields: tuple[Field, ...], constants: list[str]) -> int:
        """A module's type, once those of its submodules are known."""
        jit_type = module._type()
        if (index := self.known(jit_type)) is None:
            values = {name: self._value(module.getattr(name)) for name in constants}
            index = self._name(jit_type, ScriptType("Module", fields=fields, constants=values))
            self.pending.append((index, module))
        return index

    def _class(self, jit_type: Any) -> int:
        """Python is told only the types of a class's attributes. `__init__` sets them in order."""
        instance: Any = torch._C._create_object_with_type(jit_type)
        names: list[str] = []
        if instance._has_method("__init__"):
            graph = instance._get_method("__init__").graph
            this = next(graph.inputs())
            sets = [
                node
                for node in graph.findAllNodes("prim::SetAttr")
                if node.inputsAt(0).unique() == this.unique()
            ]
            names = list(dict.fromkeys(node.s("name") for node in sets))
        types = jit_type.containedTypes()
        if len(names) != len(types):
            raise UnsupportedError(
                f"the class {jit_type.annotation_str} has attributes that its __init__ does not "
                "set. Set them all there."
            )
        fields = tuple(Field(name, self.encode(t)) for name, t in zip(names, types, strict=True))
        index = self._name(jit_type, ScriptType("Class", fields=fields))
        self.pending.append((index, instance))
        return index

    def _tuple_fields(self, jit_type: Any) -> tuple[Field, ...]:
        """Their names show only in `NamedTuple(a : int, b : str)`."""
        text, fields = jit_type.str().partition("(")[2], []
        for element in jit_type.elements():
            name, _, text = text.partition(" : ")
            fields.append(Field(name, self.encode(element)))
            text = text[len(element.str()) + 2 :]
        return tuple(fields)

    def method(self, schema: Any) -> Method:
        """A method's signature."""
        with placed(f"method {schema.name!r}"):
            parameters = tuple(
                Parameter(
                    each.name,
                    self.encode(each.type),
                    (self._value(each.default_value),) if each.has_default_value() else None,
                    each.kwarg_only,
                    each.N,
                )
                for each in schema.arguments[1:]
            )
            return Method(schema.name, parameters, self.encode(schema.returns[0].type))
