"""A script's types as Python classes, with generated methods."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torchcask.errors import InvalidError, placed
from torchcask.operators.policy import Policy
from torchcask.runtime.script_facts import as_constant
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.script import Field, Object, Script, ScriptType, parse_reference
from torchcask.schema.script_sharing import first_of_each_kind
from torchcask.transpile.boundaries import Boundary, variants
from torchcask.transpile.codegen import generate
from torchcask.transpile.linking import link_operators
from torchcask.transpile.module import ScriptedModule, ScriptedSequence, choosing_forward
from torchcask.transpile.objects import ScriptedObject, enum_class, field_name, member_name
from torchcask.transpile.passing import types_with_unclear_results
from torchcask.transpile.types import Converter, Types
from torchcask.values.arguments import decode_argument
from torchcask.values.classes import tuple_class

# The attribute in which a recurrent layer lists its parameters, and that which has their names.
FLAT_WEIGHTS = "_flat_weights"
_FLAT_NAMES = "_flat_weights_names"


class Program:
    """The classes of one script. Copies of a module share it.

    Attributes:
        script: What the file holds.
        devices: Leads from each stored device that the load changed to what it is now.
        links: How to call each operator.
        constants: By reference, the tensors and packed weights that the code holds.
        integer_constants: The value of those that are tensors of one integer.
        blueprints: By row of the script's types, those of its classes and modules.
    """

    def __init__(self, script: Script, policy: Policy, devices: Mapping[str, str]) -> None:
        self.script = script
        self.devices = devices
        self.links = link_operators(script, policy)
        self.types = Types(script, self.class_of)
        self.constants: dict[str, Any] = {}
        self.integer_constants: Mapping[Argument, int] = {}
        self.blueprints: dict[int, Blueprint] = {}
        self._policy = policy
        self._available: Mapping[str, Any] = {}
        self._other_classes: dict[int, Any] = {}
        self._with_names: set[int] = set()  # the types that have a named tuple in them
        for index, stored in enumerate(script.types):
            if stored.kind == "NamedTuple" or not self._with_names.isdisjoint(stored.items):
                self._with_names.add(index)
        for index, first in enumerate(first_of_each_kind(script)):
            if first != index:
                self.blueprints[index] = self.blueprints[first]
            elif script.types[index].kind in ("Module", "Class"):
                self.blueprints[index] = Blueprint(self, index)
        for each in script.objects:
            if each.type in self.blueprints:
                self.blueprints[each.type].objects.append(each)

    def compile(self, available: Mapping[str, Any], integers: Mapping[Argument, int]) -> "Program":
        """Gives the classes their methods. Of `available`, it keeps only what the code holds."""
        self._available = available
        self.integer_constants = integers
        try:
            for blueprint in dict.fromkeys(self.blueprints.values()):
                blueprint.add_members()
        finally:
            self._available = {}
        return self

    def __deepcopy__(self, _: object) -> "Program":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The process that unpickles it may have other operators, so it links them again.
        settings = (self.script, self._policy, self.devices)
        return _compiled, (settings, self.constants, self.integer_constants)

    @functools.cached_property
    def unclear_types(self) -> set[int]:
        return types_with_unclear_results(self.script)

    def class_of(self, index: int) -> Any:
        """The Python class of a module, a class, an enum or a named tuple."""
        if index in self.blueprints:
            return self.blueprints[index].cls
        if index not in self._other_classes:
            stored = self.script.types[index]
            if stored.kind == "Enum":
                self._other_classes[index] = enum_class(stored)
            else:
                self._other_classes[index] = tuple_class(stored.python_name, stored.value_names())
        return self._other_classes[index]

    def value(self, argument: Argument, referred: Callable[[str], Any] | None = None) -> Any:
        """Decodes a constant. For an attribute, `referred` finds its tensors and objects."""

        def decode_reference(text: Argument) -> Any:
            reference = parse_reference(text)
            if reference is None:
                return decode_argument(text)
            if reference.kind == "member":
                return self.class_of(reference.number)[reference.member]
            return (referred or self._constant)(str(reference))

        return decode_argument(a.move_devices(argument, self.devices), decode_reference)

    def _constant(self, reference: str) -> Any:
        if reference not in self.constants:
            if reference not in self._available:
                raise InvalidError("a constant is of a kind that its place cannot have")
            found = self._available[reference]
            self.constants[reference] = as_constant(found) if torch.is_tensor(found) else found
        return self.constants[reference]

    def named_tuple_converter(self, index: int) -> Converter | None:
        """For a type with a named tuple in it, since a stored value has only plain tuples."""
        return self.types.converter(index, "a stored value") if index in self._with_names else None

    def variant(self, index: int, method: str) -> str | None:
        """The `forward` to call for this method of a module. None if it is another method."""
        if index in self.blueprints:
            return self.blueprints[index].variants.get(method)
        return method if method == "forward" else None

    def setter(self, owner: ScriptType, field: Field) -> Callable[[Any, str, Any], None]:
        """How a script's own code assigns the attribute."""
        if owner.kind != "Module":
            return setattr
        if field.role == "parameter":
            return _set_parameter
        is_registered = field.role == "buffer" or self.script.is_submodule(field)
        return nn.Module.__setattr__ if is_registered else _set_attribute


def _set_attribute(module: nn.Module, name: str, value: Any) -> None:
    module.__dict__[name] = value


def _set_parameter(module: nn.Module, name: str, tensor: Any) -> None:
    """A script may assign a plain tensor, which `nn.Module` would refuse."""
    module._parameters[name] = tensor


def _compiled(settings: tuple[Any, ...], *constants: Any) -> Program:
    return Program(*settings).compile(*constants)


class Blueprint:
    """A stored class or module type, and the Python class that is made from it."""

    def __init__(self, program: Program, index: int) -> None:
        self.program = program
        self.index = index
        self.objects: list[Object] = []  # the stored ones of this type
        self.stored = stored = program.script.types[index]
        self.fields = {field_name(stored, field.name): field for field in stored.fields}
        self.variants = variants(stored) if stored.kind == "Module" else {}
        submodules = [field for field in stored.fields if field.type in program.blueprints]
        children = [program.blueprints[field.type].boundary for field in submodules]
        self.boundary: Boundary = Boundary(program.script, stored, children)
        members = {"_torchcask": self, "__module__": __name__}
        self.cls: Any = type(stored.short_name, self._bases(), members)

    def __deepcopy__(self, _: object) -> "Blueprint":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _blueprint, (self.program, self.index)

    def _bases(self) -> tuple[type, ...]:
        stored = self.stored
        if stored.kind == "Class":
            return (ScriptedObject,)
        names = [field.name for field in stored.fields if self.program.script.is_submodule(field)]
        is_numbered = bool(names) and names == list(map(str, range(len(names))))
        if stored.short_name == "ModuleDict":
            return (ScriptedModule, nn.ModuleDict)
        if stored.short_name == "Sequential" or (is_numbered and self.variants):
            return (ScriptedSequence, nn.Sequential)
        if stored.short_name == "ModuleList" or is_numbered:
            return (ScriptedSequence, nn.ModuleList)
        return (ScriptedModule,)

    def add_members(self) -> None:
        stored = self.stored
        members = {
            field_name(stored, name): self.program.value(constant)
            for name, constant in stored.constants.items()
        }
        forwards: dict[str, Callable[..., Any]] = {}
        for method in stored.methods:
            variant = self.variants.get(method.name, method.name)
            if method.body and variant == method.name:
                with placed(f"method {stored.name}.{method.name}"):
                    members[member_name(stored, variant)] = generate(
                        method, method.body, self.program
                    )
        for name, variant in self.variants.items():
            members[name] = forwards[variant] = members[variant]
        if forwards.keys() - {"forward"}:
            members["forward"] = choosing_forward(forwards, self._first_tests())
        if self.derives_flat_weights:
            members[FLAT_WEIGHTS] = property(_flat_weights)
        is_container = len(self.cls.__bases__) > 1
        for name, member in members.items():
            if name == "forward" or not (is_container and hasattr(self.cls, name)):
                setattr(self.cls, name, member)

    def _first_tests(self) -> dict[str, Callable[[Any], bool]]:
        return {
            method.name: self.program.types.test(method.parameters[0].type)
            for method in self.stored.methods
            if self.variants.get(method.name) == method.name and method.parameters
        }

    @functools.cached_property
    def derives_flat_weights(self) -> bool:
        """Whether each module of the type lists just its parameters there.

        The list is then made for each call, so that it follows a change of parameters.
        """
        if self.stored.kind != "Module" or not {FLAT_WEIGHTS, _FLAT_NAMES} <= self.fields.keys():
            return False
        rows = (dict(zip(self.fields, each.values, strict=True)) for each in self.objects)
        return all(map(_lists_named_weights, rows))

    def attribute_converter(self, name: str) -> Converter | None:
        """For a plain attribute, which a user may assign. None for any other name."""
        field = self.fields.get(name)
        if field is None or field.role != "attribute" or self.program.script.is_submodule(field):
            return None
        what = f"{self.stored.short_name}.{name}"
        return self.program.types.converter(field.type, what) or (lambda value: value)


def _blueprint(program: Program, index: int) -> Blueprint:
    return program.blueprints[index]


def _lists_named_weights(values: Mapping[str, Argument]) -> bool:
    weights = values[FLAT_WEIGHTS]
    names = values[_FLAT_NAMES]
    if not (isinstance(weights, a.List) and isinstance(names, a.List)) or None in weights.items:
        return False
    texts = [name.text if isinstance(name, a.Text) else "" for name in names.items]
    return tuple(map(values.get, texts)) == weights.items


def _flat_weights(module: nn.Module) -> list[Any]:
    return [getattr(module, name) for name in getattr(module, _FLAT_NAMES)]
