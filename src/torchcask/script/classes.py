"""The schema's types to TorchScript's, each method declared with an empty body.

The declarations are built as syntax trees, so torch never parses text from a file.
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
from torchcask.schema.arguments import Argument
from torchcask.schema.script import Method, Parameter, Script, ScriptType
from torchcask.script.native import CompilationUnit, ConcreteType, JitType, SyntaxTree
from torchcask.script.probes import C
from torchcask.values.arguments import decode_argument
from torchcask.values.classes import find_enum, stand_in_tuple

# The kinds of type that have one instance.
_SIMPLE = {
    "Tensor": C.TensorType, "int": C.IntType, "float": C.FloatType, "complex": C.ComplexType,
    "number": C.NumberType, "bool": C.BoolType, "str": C.StringType, "None": C.NoneType,
    "Any": C.AnyType, "Device": C.DeviceObjType, "Generator": C._GeneratorType,
    "Stream": C.StreamObjType,
}  # fmt: skip
# The kinds of type that Python has no constructor for.
_UNBOUND = ("AnyList", "AnyTuple", "AnyEnum", "AnyClass", "QScheme")
# The kinds of type that are made from the types of their items.
GENERIC: dict[str | None, Callable[..., JitType]] = {
    "List": C.ListType,
    "Dict": C.DictType,
    "Optional": C.OptionalType,
    "Future": C.FutureType,
    "Await": C.AwaitType,
    "Union": lambda *items: C.UnionType(list(items)),
    "Tuple": lambda *items: C.TupleType(list(items)),
}
# torch's process-wide tables, which map Python classes to TorchScript types and back.
_STATE: Any = torch.jit._state
_TREES = C._jit_tree_views
# The source range of every tree. The interpreter misreads the arguments of a warning whose source
# range has no file name.
_NOWHERE = _TREES.SourceRangeFactory(" ", "<torchcask>", 1, 0).make_raw_range(0, 0)
# These start far above the numbers with which torch tells its own types of one name apart.
_MANGLE_NUMBERS = itertools.count(10**9)
_UNIT_LOCK = threading.Lock()


@functools.cache
def _unbound_types() -> dict[str, JitType]:
    """Each type of `_UNBOUND`, taken from a fixed function or schema that mentions it."""
    unit = C.CompilationUnit("def f(x: Any):\n  return isinstance(x, (list, tuple))\n")
    check = unit.find_function("f").graph.findNode("prim::isinstance")
    schema = C.parse_schema("f(AnyEnumType a, AnyClassType b, QScheme c) -> ()")
    found = [*check.tys("types"), *(argument.type for argument in schema.arguments)]
    return {jit_type.kind().removesuffix("Type"): jit_type for jit_type in found}


class _StateWithThreadUnits(types.ModuleType):
    """A class for the module `torch.jit._state`, which gives a thread its own compilation unit."""

    units: ClassVar[dict[int, CompilationUnit]] = {}

    @property
    def _python_cu(self) -> CompilationUnit:
        return self.units.get(threading.get_ident(), vars(self)["_python_cu"])


@contextlib.contextmanager
def _compiling_into(unit: CompilationUnit) -> Iterator[None]:
    """For this thread, `unit` replaces the process's own, which never lets go of a type.

    A frozen module's weights are constants in its type, so each load would otherwise leak them.
    """
    with _UNIT_LOCK:
        _StateWithThreadUnits.units[threading.get_ident()] = unit
        _STATE.__class__ = _StateWithThreadUnits
        try:
            yield
        finally:
            _STATE.__class__ = types.ModuleType
            _StateWithThreadUnits.units.clear()


class TypeDecoder:
    """Makes a script's types. An `index` or an `owner` here is a row of `Script.types`."""

    def __init__(
        self, script: Script, first: Sequence[int], value: Callable[[Argument], Any]
    ) -> None:
        """`first` gives, for each type, the one to build instead. `value` decodes a constant."""
        self._first = first
        self._stored = script.types
        self._decode_value = value
        self._unit = C.CompilationUnit()
        self._made: dict[int, JitType | None] = {}  # None while a type is being made
        self._concrete: dict[int, ConcreteType] = {}
        self._annotations: dict[str, type] = {}
        self._enums: dict[int, type[enum.Enum]] = {}
        # By the name of each enum's type, the class whose members the loaded module returns.
        self._public_enums: dict[str, type] = {}

    def declare_all(self) -> list[JitType]:
        """Makes every type, and declares its methods."""
        try:
            # Python looks up classes only in the process's own unit, so just modules go into ours.
            for index, stored in enumerate(self._stored):
                if stored.kind != "Module":
                    self._type(index)
            with _compiling_into(self._unit):
                made = [self._type(index) for index in range(len(self._stored))]
            for index, concrete in self._concrete.items():
                self._declare_module_methods(index, concrete)
            return made
        finally:
            for annotation in self._annotations.values():
                del _STATE._script_classes[annotation]

    def instantiating(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to create a module of one of these types."""
        return _compiling_into(self._unit)

    def finish(self) -> None:
        """From now on, the module returns members of the user's own enums, where those exist."""
        _STATE._name_to_pyclass.update(self._public_enums)

    def member(self, index: int, name: str) -> enum.Enum:
        """A member of the enum that is type `index`."""
        self._type(index)
        return self._enums[index][name]

    def _type(self, index: int) -> JitType:
        index = self._first[index]
        if index not in self._made:
            self._made[index] = None
            self._made[index] = self._make(index, self._stored[index])
        if self._made[index] is None:
            raise InvalidError(f"the type {self._stored[index].name} is part of itself")
        return self._made[index]

    def _make(self, index: int, stored: ScriptType) -> JitType:
        if stored.kind in _SIMPLE:
            return _SIMPLE[stored.kind].get()
        if stored.kind in _UNBOUND:
            return _unbound_types()[stored.kind]
        if stored.kind in GENERIC:
            return GENERIC[stored.kind](*map(self._type, stored.items))
        return _MAKERS[stored.kind](self, index, stored)

    # Declarations of methods

    def _declare_module_methods(self, index: int, concrete: ConcreteType) -> None:
        methods = self._stored[index].methods
        definitions = [self._declare(method, index) for method in methods]
        resolvers = [self._resolve] * len(methods)
        defaults = [self._defaults(method) for method in methods]
        # The empty lists are the properties and their resolvers.
        concrete._create_methods_and_properties([], [], definitions, resolvers, defaults)

    def _declare(
        self, method: Method, owner: int, body: list[SyntaxTree] | None = None
    ) -> SyntaxTree:
        """A method's definition. Without a `body`, it only returns a value of the right type."""
        parameters = [_TREES.Param(_TREES.EmptyTypeAnnotation(_NOWHERE), _name("self"), False)]
        for each in method.parameters:
            annotation = self._parameter_annotation(each, owner)
            parameters.append(_TREES.Param(annotation, _name(each.name), each.keyword_only))
        if body is None:
            body = [_TREES.Return(_NOWHERE, self._dummy_value(method.returns, owner))]
        declaration = _TREES.Decl(_NOWHERE, parameters, self._annotation(method.returns, owner))
        return _TREES.Def(_name(method.name), declaration, body)

    def _parameter_annotation(self, parameter: Parameter, owner: int) -> SyntaxTree:
        stored = self._stored[parameter.type]
        if stored.kind == "List" and parameter.length in (1, 2, 3):
            item = _var(self._stored[stored.items[0]].kind)
            return _TREES.Subscript(_var(f"BroadcastingList{parameter.length}"), [item])
        return self._annotation(parameter.type, owner)

    def _annotation(self, index: int, owner: int) -> SyntaxTree:
        """The annotation of a type, in a method of `owner`.

        While `owner` is being made, a type that mentions it does not exist, and is spelled out.
        """
        owner_exists = self._made.get(owner) is not None
        if owner_exists or not self._mentions(index, owner):
            return _var(self._annotation_class(index).__name__)
        stored = self._stored[index]
        if index == owner:
            return _var(stored.short_name)
        items = [self._annotation(item, owner) for item in stored.items]
        return _TREES.Subscript(_var(stored.kind), items)

    def _mentions(self, index: int, owner: int) -> bool:
        if index == owner:
            return True
        return any(self._mentions(item, owner) for item in self._stored[index].items)

    def _annotation_class(self, index: int) -> type:
        """An empty class that torch resolves to the type, as it does for a scripted class."""
        name = f"T{index}"
        if name not in self._annotations:
            jit_type = self._type(index)
            cls = type(name, (), {})
            self._annotations[name] = cls
            _STATE._script_classes[cls] = jit_type
        return self._annotations[name]

    def _dummy_value(self, index: int, owner: int) -> SyntaxTree:
        """An expression of the type, never to be run: `annotate(List[T], [])[0]`."""
        list_type = _TREES.Subscript(_var("List"), [self._annotation(index, owner)])
        empty = _TREES.Apply(_var("annotate"), [list_type, _TREES.ListLiteral(_NOWHERE, [])], [])
        return _TREES.Subscript(empty, [_TREES.Const(_NOWHERE, "0")])

    def _resolve(self, name: str) -> object:
        """What the compiler calls to look up a name in a declaration."""
        if name == "annotate":
            return torch.jit.annotate
        return self._annotations.get(name)

    def _defaults(self, method: Method) -> dict[str, Any]:
        defaults = {}
        for parameter in method.parameters:
            if parameter.default:
                defaults[parameter.name] = self._decode_value(parameter.default[0])
        return defaults

    # The types that have a name

    def _module(self, index: int, stored: ScriptType) -> JitType:
        cls = type("Module", (), {"_jit_override_qualname": stored.name})
        builder = C.ConcreteModuleTypeBuilder(cls)
        for field in stored.fields:
            jit_type = self._type(field.type)
            kind = self._stored[field.type].kind
            if kind == "Module":
                builder.add_module(field.name, self._concrete[self._first[field.type]])
            elif kind == "ModuleInterface":
                builder.add_module(field.name, C.ConcreteModuleType.from_jit_type(jit_type))
            else:
                is_parameter = field.role == "parameter"
                is_buffer = field.role == "buffer"
                builder.add_attribute(field.name, jit_type, is_parameter, is_buffer)
        for name, constant in stored.constants.items():
            builder.add_constant(name, self._decode_value(constant))
        self._concrete[index] = builder.build()
        return self._concrete[index].jit_type

    def _class(self, index: int, stored: ScriptType) -> JitType:
        name = _unique_name(stored)
        methods = []
        for method in stored.methods:
            body = self._init_body(index, stored) if method.name == "__init__" else None
            methods.append(self._declare(method, index, body))
        definition = _class_definition(name, methods)
        # torch's class compiler loops forever unless every method has an entry here.
        defaults = {method.name: self._defaults(method) for method in stored.methods}
        jit_type = C._jit_script_class_compile(name, definition, defaults, self._resolve)
        if len(jit_type.containedTypes()) != len(stored.fields):
            raise InvalidError(f"the class {stored.name} has attributes and no __init__")
        _STATE._name_to_pyclass[name] = type(_last_part(name), (), {})
        return jit_type

    def _init_body(self, index: int, stored: ScriptType) -> list[SyntaxTree]:
        """A class gets its attributes from the assignments in its `__init__`."""
        body = []
        for field in stored.fields:
            target = _TREES.Select(_var("self"), _name(field.name))
            body.append(_TREES.Assign([target], self._dummy_value(field.type, index)))
        body.append(_TREES.Pass(_NOWHERE))
        return body

    def _interface(self, index: int, stored: ScriptType) -> JitType:
        name = _unique_name(stored)
        methods = [self._declare(each, index, [_TREES.Pass(_NOWHERE)]) for each in stored.methods]
        definition = _class_definition(name, methods)
        is_module = stored.kind == "ModuleInterface"
        compiled_name = C._jit_script_interface_compile(name, definition, self._resolve, is_module)
        return C.InterfaceType(compiled_name)

    def _named_tuple(self, index: int, stored: ScriptType) -> JitType:
        name = _unique_name(stored)
        annotations = {field.name: self._annotation_class(field.type) for field in stored.fields}
        members = {
            "_jit_override_qualname": name,
            "__annotations__": annotations,
            "_field_defaults": {},
        }
        base = stand_in_tuple(stored.python_name, stored.value_names())
        cls = type("NamedTuple", (base,), members)
        return C._resolve_type_from_object(cls, _NOWHERE, lambda _: None)

    def _enum(self, index: int, stored: ScriptType) -> JitType:
        name = _unique_name(stored)
        members = {member: decode_argument(value) for member, value in stored.constants.items()}
        stand_in = cast("Any", enum.Enum)(_last_part(name), members)
        stand_in._jit_override_qualname = name
        jit_type = C.EnumType(name, self._type(stored.items[0]), list(stand_in))
        self._enums[index] = stand_in
        _STATE._script_classes[stand_in] = jit_type
        _STATE._name_to_pyclass[name] = stand_in
        self._public_enums[name] = find_enum(stored.python_name, members) or stand_in
        return jit_type

    def _packed(self, _: int, stored: ScriptType) -> JitType:
        """The verifier has checked the name against the format's own table."""
        return C.parse_schema(f"f({stored.name} packed) -> ()").arguments[0].type


_MAKERS: dict[str, Callable[[TypeDecoder, int, ScriptType], JitType]] = {
    "Module": TypeDecoder._module,
    "Class": TypeDecoder._class,
    "Interface": TypeDecoder._interface,
    "ModuleInterface": TypeDecoder._interface,
    "NamedTuple": TypeDecoder._named_tuple,
    "Enum": TypeDecoder._enum,
    "Packed": TypeDecoder._packed,
}


def _name(text: str) -> SyntaxTree:
    return _TREES.Ident(_NOWHERE, text)


def _var(text: str) -> SyntaxTree:
    return _TREES.Var(_name(text))


def _class_definition(name: str, methods: list[SyntaxTree]) -> SyntaxTree:
    statements = [_TREES.Stmt(method) for method in methods]
    return _TREES.ClassDef(_name(_last_part(name)), statements, [], [])


def _last_part(qualified_name: str) -> str:
    return qualified_name.rpartition(".")[2]


def _unique_name(stored: ScriptType) -> str:
    """The type's name, mangled as torch does it, so that no other type in the process has it."""
    prefix, _, name = stored.name.rpartition(".")
    return f"{prefix}.___torch_mangle_{next(_MANGLE_NUMBERS)}.{name}"
