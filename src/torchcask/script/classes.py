"""The schema's types to TorchScript's, each method declared with an empty body.

The declarations are syntax trees that we build: no text from a file is parsed.
"""

import contextlib
import enum
import functools
import itertools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, cast

import torch

from torchcask.errors import InvalidError
from torchcask.schema.arguments import Argument, Global
from torchcask.schema.script import Method, Script, ScriptType
from torchcask.script.probes import C
from torchcask.values.arguments import decode_argument
from torchcask.values.classes import find_class, stand_in_tuple

_SIMPLE = {
    "Tensor": C.TensorType, "int": C.IntType, "float": C.FloatType, "complex": C.ComplexType,
    "number": C.NumberType, "bool": C.BoolType, "str": C.StringType, "None": C.NoneType,
    "Any": C.AnyType, "Device": C.DeviceObjType, "Generator": C._GeneratorType,
    "Stream": C.StreamObjType,
}  # fmt: skip
_UNBOUND = ("AnyList", "AnyTuple", "AnyEnum", "AnyClass", "QScheme")
GENERIC: dict[str | None, Callable[..., Any]] = {
    "List": C.ListType,
    "Dict": C.DictType,
    "Optional": C.OptionalType,
    "Future": C.FutureType,
    "Await": C.AwaitType,
    "Union": lambda *items: C.UnionType(list(items)),
    "Tuple": lambda *items: C.TupleType(list(items)),
}
_STATE: Any = torch.jit._state
_TREES = C._jit_tree_views
# The interpreter misreads the arguments of a warning whose source range has no file name.
_NOWHERE = _TREES.SourceRangeFactory(" ", "<torchcask>", 1, 0).make_raw_range(0, 0)
# Far above the numbers that torch gives its own types of one name.
_NUMBERS = itertools.count(10**9)
_LOCK = threading.Lock()


@functools.cache
def _unbound_types() -> dict[str, Any]:
    """The types that Python has no constructor for. Each turns up in one of these fixed texts."""
    unit = C.CompilationUnit("def f(x: Any):\n  return isinstance(x, (list, tuple))\n")
    checked = unit.find_function("f").graph.findNode("prim::isinstance").tys("types")
    schema = C.parse_schema("f(AnyEnumType a, AnyClassType b, QScheme c) -> ()")
    found = [*checked, *(argument.type for argument in schema.arguments)]
    return {jit_type.kind().removesuffix("Type"): jit_type for jit_type in found}


def _name(text: str) -> Any:
    return _TREES.Ident(_NOWHERE, text)


def _var(text: str) -> Any:
    return _TREES.Var(_name(text))


class _Switching(types.ModuleType):
    """`torch.jit._state`, where torch looks up the unit to compile into."""

    units: ClassVar[dict[int, Any]] = {}

    @property
    def _python_cu(self) -> Any:
        return self.units.get(threading.get_ident(), vars(self)["_python_cu"])


@contextlib.contextmanager
def _compiling_into(unit: Any) -> Iterator[None]:
    """For this thread, `unit` replaces the process's own, which never lets go of a type.

    A frozen module's weights are constants in its type, and would stay after each load.
    """
    with _LOCK:
        _Switching.units[threading.get_ident()], _STATE.__class__ = unit, _Switching
        try:
            yield
        finally:
            _STATE.__class__ = types.ModuleType
            _Switching.units.clear()


class TypeDecoder:
    def __init__(
        self, script: Script, first: Sequence[int], value: Callable[[Argument], Any]
    ) -> None:
        """`first` gives the type that is built in the place of each."""
        self._first = first
        self._stored, self._value = script.types, value
        self._unit = C.CompilationUnit()
        self._made: dict[int, Any] = {}
        self._concrete: dict[int, Any] = {}
        self._annotations: dict[str, type] = {}
        self._shown: dict[str, type] = {}
        self._enums: dict[int, Any] = {}

    def declare_all(self) -> list[Any]:
        """Every type. Modules get the unit; Python finds the others only in the process's own."""
        try:
            for index, stored in enumerate(self._stored):
                if stored.kind != "Module":
                    self._type(index)
            with _compiling_into(self._unit):
                made = [self._type(index) for index in range(len(self._stored))]
            for index, concrete in self._concrete.items():
                methods = self._stored[index].methods
                declared = [self._declare(method, index) for method in methods]
                resolvers = [self._resolve] * len(methods)
                concrete._create_methods_and_properties(
                    [], [], declared, resolvers, list(map(self._defaults, methods))
                )
            return made
        finally:
            for annotation in self._annotations.values():
                del _STATE._script_classes[annotation]

    def instantiating(self) -> contextlib.AbstractContextManager[None]:
        return _compiling_into(self._unit)

    def finish(self) -> None:
        """From now on, Python is handed members of the real enums where it has those."""
        _STATE._name_to_pyclass.update(self._shown)

    def _type(self, index: int) -> Any:
        index = self._first[index]
        if index not in self._made:
            self._made[index] = None
            stored = self._stored[index]
            if stored.kind in _SIMPLE:
                self._made[index] = _SIMPLE[stored.kind].get()
            elif stored.kind in _UNBOUND:
                self._made[index] = _unbound_types()[stored.kind]
            elif stored.kind in GENERIC:
                self._made[index] = GENERIC[stored.kind](*map(self._type, stored.items))
            else:
                self._made[index] = _MAKERS[stored.kind](self, index, stored)
        if self._made[index] is None:
            raise InvalidError(f"the type {self._stored[index].name} is part of itself")
        return self._made[index]

    def member(self, index: int, name: str) -> Any:
        self._type(index)
        return self._enums[index][name]

    def _annotation(self, index: int) -> type:
        """A class that stands for the type, as any scripted class stands for its own."""
        if (name := f"T{index}") not in self._annotations:
            jit_type = self._type(index)
            self._annotations[name] = type(name, (), {})
            _STATE._script_classes[self._annotations[name]] = jit_type
        return self._annotations[name]

    def _mentions(self, index: int, owner: int) -> bool:
        return index == owner or any(
            self._mentions(item, owner) for item in self._stored[index].items
        )

    def _expression(self, index: int, owner: int) -> Any:
        """The annotation of a type, in a method of a class that may not exist yet."""
        stored = self._stored[index]
        if self._made.get(owner) is not None or not self._mentions(index, owner):
            return _var(self._annotation(index).__name__)
        if index == owner:
            return _var(stored.name.rpartition(".")[2])
        return _TREES.Subscript(
            _var(stored.kind), [self._expression(i, owner) for i in stored.items]
        )

    def _declare(self, method: Method, owner: int, body: list[Any] | None = None) -> Any:
        parameters = [_TREES.Param(_TREES.EmptyTypeAnnotation(_NOWHERE), _name("self"), False)]
        for each in method.parameters:
            annotation = self._expression(each.type, owner)
            if each.length in (1, 2, 3) and (stored := self._stored[each.type]).kind == "List":
                item = _var(self._stored[stored.items[0]].kind)
                annotation = _TREES.Subscript(_var(f"BroadcastingList{each.length}"), [item])
            parameters.append(_TREES.Param(annotation, _name(each.name), each.keyword_only))
        if body is None:
            body = [_TREES.Return(_NOWHERE, self._unset(method.returns, owner))]
        declaration = _TREES.Decl(_NOWHERE, parameters, self._expression(method.returns, owner))
        return _TREES.Def(_name(method.name), declaration, body)

    def _unset(self, index: int, owner: int) -> Any:
        """An expression of the type, never to be run: `annotate(List[T], [])[0]`."""
        of_type = _TREES.Subscript(_var("List"), [self._expression(index, owner)])
        empty = _TREES.Apply(_var("annotate"), [of_type, _TREES.ListLiteral(_NOWHERE, [])], [])
        return _TREES.Subscript(empty, [_TREES.Const(_NOWHERE, "0")])

    def _resolve(self, name: str) -> Any:
        return torch.jit.annotate if name == "annotate" else self._annotations.get(name)

    def _defaults(self, method: Method) -> dict[str, Any]:
        return {
            each.name: self._value(each.default[0]) for each in method.parameters if each.default
        }

    def _module(self, index: int, stored: ScriptType) -> Any:
        builder = C.ConcreteModuleTypeBuilder(
            type("Module", (), {"_jit_override_qualname": stored.name})
        )
        for field in stored.fields:
            jit_type, kind = self._type(field.type), self._stored[field.type].kind
            if kind == "Module":
                builder.add_module(field.name, self._concrete[self._first[field.type]])
            elif kind == "ModuleInterface":
                builder.add_module(field.name, C.ConcreteModuleType.from_jit_type(jit_type))
            else:
                builder.add_attribute(
                    field.name, jit_type, field.role == "parameter", field.role == "buffer"
                )
        for name, constant in stored.constants.items():
            builder.add_constant(name, self._value(constant))
        self._concrete[index] = builder.build()
        return self._concrete[index].jit_type

    def _class(self, index: int, stored: ScriptType) -> Any:
        name, declared = _unique(stored), []
        for method in stored.methods:
            body = None
            if method.name == "__init__":  # which is how a class gets its attributes
                targets = [
                    (_TREES.Select(_var("self"), _name(f.name)), f.type) for f in stored.fields
                ]
                body = [_TREES.Assign([target], self._unset(t, index)) for target, t in targets]
                body.append(_TREES.Pass(_NOWHERE))
            declared.append(self._declare(method, index, body))
        definition = _class_definition(name, declared)
        defaults = {method.name: self._defaults(method) for method in stored.methods}  # or it hangs
        jit_type = C._jit_script_class_compile(name, definition, defaults, self._resolve)
        if len(jit_type.containedTypes()) != len(stored.fields):
            raise InvalidError(f"the class {stored.name} has attributes and no __init__")
        _STATE._name_to_pyclass[name] = type(name.rpartition(".")[2], (), {})
        return jit_type

    def _interface(self, index: int, stored: ScriptType) -> Any:
        name = _unique(stored)
        declared = [
            self._declare(method, index, [_TREES.Pass(_NOWHERE)]) for method in stored.methods
        ]
        definition = _class_definition(name, declared)
        is_module = stored.kind == "ModuleInterface"
        return C.InterfaceType(
            C._jit_script_interface_compile(name, definition, self._resolve, is_module)
        )

    def _named_tuple(self, index: int, stored: ScriptType) -> Any:
        members = {
            "_jit_override_qualname": _unique(stored),
            "__annotations__": {
                field.name: self._annotation(field.type) for field in stored.fields
            },
            "_field_defaults": {},
        }
        base = stand_in_tuple(_python_name(stored), tuple(field.name for field in stored.fields))
        return C._resolve_type_from_object(
            type("NamedTuple", (base,), members), _NOWHERE, lambda _: None
        )

    def _enum(self, index: int, stored: ScriptType) -> Any:
        name = _unique(stored)
        members = {member: decode_argument(value) for member, value in stored.constants.items()}
        cls = cast("Any", enum.Enum)(name.rpartition(".")[2], members)
        cls._jit_override_qualname = name
        jit_type = C.EnumType(name, self._type(stored.items[0]), list(cls))
        real = find_class(_python_name(stored), enum.Enum)
        is_real = real is not None and {each.name: each.value for each in real} == members
        self._enums[index] = cls
        _STATE._script_classes[cls] = jit_type
        self._shown[name] = real if is_real else cls
        _STATE._name_to_pyclass[name] = cls
        return jit_type


_MAKERS: dict[str, Callable[[TypeDecoder, int, ScriptType], Any]] = {
    "Module": TypeDecoder._module,
    "Class": TypeDecoder._class,
    "Interface": TypeDecoder._interface,
    "ModuleInterface": TypeDecoder._interface,
    "NamedTuple": TypeDecoder._named_tuple,
    "Enum": TypeDecoder._enum,
}


def _class_definition(name: str, methods: list[Any]) -> Any:
    return _TREES.ClassDef(_name(name.rpartition(".")[2]), list(map(_TREES.Stmt, methods)), [], [])


def _unique(stored: ScriptType) -> str:
    prefix, _, name = stored.name.rpartition(".")
    return f"{prefix}.___torch_mangle_{next(_NUMBERS)}.{name}"


def _python_name(stored: ScriptType) -> Global:
    module, _, name = stored.name.removeprefix("__torch__").rpartition(".")
    return Global(module[1:] or "__main__", name)
