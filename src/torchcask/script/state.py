"""A TorchScript module's objects and values to the schema."""

import enum
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from msgspec.structs import replace

from torchcask.errors import UnsupportedError, placed
from torchcask.limits import MAX_PATH_DEPTH, check_limit
from torchcask.runtime.script_table import ScriptTable, item_path
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.script import PACKED_CLASSES, Field, Reference
from torchcask.script import probes
from torchcask.script.native import ConcreteType, JitNode, JitType, ModuleWrapper, NativeModule
from torchcask.script.probes import C, Probe
from torchcask.script.types import TypeEncoder, items_of
from torchcask.tensors.packed import is_packed
from torchcask.values.arguments import encode_argument, unstorable
from torchcask.values.names import HOOK_TABLES, check_name

_WeightRole = Literal["parameter", "buffer"]

# How a node's source range spells a source location, if it was scripted and if it was traced.
_SCRIPTED_LOCATION = re.compile(r'File "(.*)", line (\d+)')
_TRACED_LOCATION = re.compile(r"^(\S.*)\((\d+)\): ", re.MULTILINE)


class _Slot(NamedTuple):
    """An attribute, weight or submodule that a module's type declares."""

    name: str
    type: JitType
    role: Literal["attribute", "parameter", "buffer"] = "attribute"


class StateEncoder:
    """Encodes a module and everything that it holds.

    A `path` here is an attribute path from the root module, such as `encoder.cache[0]`. It is None
    for a constant in a graph.

    Attributes:
        types: The types that have been met.
    """

    def __init__(self, root: NativeModule, table: ScriptTable) -> None:
        """`root` may also be a function, which holds only constants."""
        self.types = TypeEncoder(root, self.plain)
        self._table = table
        self._root = root
        # By address: the reference to each object, and the attribute path of each list and dict.
        self._seen: dict[int, str] = {}

    def module(self, wrapper: ModuleWrapper | None, module: NativeModule, path: str) -> str:
        """Encodes a module after its submodules, and returns the reference to it.

        Args:
            wrapper: The Python side of the module, if it has one.
            module: The module.
            path: Its attribute path with a dot at the end. It is empty for the root.
        """
        check_limit("the depth of a submodule", path.count("."), MAX_PATH_DEPTH)
        this = probes.of_module(module)
        address = this.address(self._root._type())
        if address in self._seen:
            return self._seen[address]
        _refuse_hooks(wrapper, module, path)
        children = dict(C.ModuleDict(module).items())
        wrappers = dict(getattr(wrapper, "_modules", {}).items())
        concrete = C.ConcreteModuleType.from_jit_type(module._type())
        fields: list[Field] = []
        values: list[Argument] = []
        for slot in _slots(module._type(), concrete):
            name = slot.name
            if name in children or slot.role != "attribute":
                check_name(name, "attribute")
            # A submodule comes before its field, which needs the row of its type.
            if name in children:
                values.append(self.module(wrappers.get(name), children[name], f"{path}{name}."))
            with placed(f"attribute {path + name!r}"):
                type_index = self.types.encode(slot.type)
                if name not in children:
                    values.append(self._attribute(module, this, slot, path + name))
            if name in children and slot.type.kind() == "InterfaceType":
                self._mark_module_interface(type_index)
            fields.append(Field(name, type_index, slot.role))
        constants = sorted(concrete.get_constants())
        module_type = self.types.module(module, tuple(fields), constants)
        return self._add_object(address, module_type, values)

    def _attribute(self, module: NativeModule, this: Probe, slot: _Slot, path: str) -> Argument:
        if slot.role != "attribute":
            tensor = module.getattr(slot.name)
            if tensor is not None:
                return self._table.tensor(tensor, path, slot.role)
        return self.value(this.then("prim::GetAttr", slot.type, name=slot.name), path)

    def _mark_module_interface(self, index: int) -> None:
        """An interface's type does not show that it is for modules. Holding a submodule does."""
        self.types.rows[index] = replace(self.types.rows[index], kind="ModuleInterface")

    def _add_object(self, address: int, type_index: int, values: list[Argument]) -> str:
        self._seen[address] = self._table.add_object(type_index, values)
        return self._seen[address]

    def plain(self, value: Any, path: str | None = None) -> Argument:
        """Encodes a value that Python already holds."""

        def encode_other(item: Any) -> Argument:
            if isinstance(item, torch.Tensor):
                return self._table.tensor(item, path)
            if is_packed(item):
                return self._table.packed(item, path, lambda each: self.types.encode(each._type()))
            if isinstance(item, tuple):  # a named tuple, whose type has the names
                return self.plain(tuple(item), path)
            return unstorable(item)

        def refer_to_member(leaf: Argument) -> Argument:
            if not isinstance(leaf, a.Member):
                return leaf
            members = (item for item in _flatten(value) if isinstance(item, enum.Enum))
            example = next(each for each in members if type(each).__qualname__ == leaf.enum.name)
            return self._member(C._jit_try_infer_type(example).type(), leaf.name)

        return a.map_leaves(encode_argument(value, encode_other), refer_to_member)

    def _member(self, enum_type: JitType, name: str) -> str:
        return str(Reference("member", self.types.encode(enum_type), name))

    def value(self, probe: Probe, path: str | None) -> Argument:
        """Encodes a value that TorchScript holds."""
        kind = probe.type.kind()
        items = items_of(probe.type)
        if kind == "EnumType":
            name = probe.then("prim::EnumName", C.StringType.get()).read()
            return self._member(probe.type, name)
        if kind == "OptionalType":
            is_none = probe.then("aten::__is__", C.BoolType.get(), None).read()
            if is_none:
                return None
            return self.value(probe.then("prim::unchecked_cast", items[0]), path)
        if kind == "ClassType" and probe.type.annotation_str not in PACKED_CLASSES:
            return self._instance(probe, path)
        if kind in ("ListType", "DictType") and path:
            self._refuse_shared(probe, path)
        if kind in ("ListType", "DictType", "TupleType") and any(map(_needs_probing, items)):
            return self._container(probe, path)
        try:
            return self.plain(probe.read(), path)
        except RuntimeError:
            raise UnsupportedError(
                f"its {probe.type} holds an object. Declare its class."
            ) from None

    def _refuse_shared(self, probe: Probe, path: str) -> None:
        """A list or dict under two paths would load as two, and a change would reach only one."""
        first_path = self._seen.setdefault(probe.address(self._root._type()), path)
        if first_path != path:
            raise UnsupportedError(f"it is the same list or dict as {first_path!r}. Copy it.")

    def _container(self, probe: Probe, path: str | None) -> Argument:
        """Encodes a tuple, list or dict item by item."""
        kind = probe.type.kind()
        types = items_of(probe.type)
        getter = "prim::TupleIndex" if kind == "TupleType" else "aten::__getitem__"

        def item(key: Any, item_type: JitType) -> Argument:
            return self.value(probe.then(getter, item_type, key), item_path(path, key))

        if kind == "TupleType":
            return a.Tuple(tuple(item(index, each) for index, each in enumerate(types)))
        if kind == "ListType":
            length = probe.then("aten::len", C.IntType.get()).read()
            return a.List(tuple(item(index, types[0]) for index in range(length)))
        key_type, value_type = types
        entries = []
        for key in probe.then("aten::keys", C.ListType(key_type)).read():
            entries.append(self.plain(key))
            entries.append(item(key, value_type))
        return a.Dict(tuple(entries))

    def _instance(self, probe: Probe, path: str | None) -> str:
        """Encodes an instance of a scripted class, and returns the reference to it."""
        type_index = self.types.encode(probe.type)
        if path is None:
            raise UnsupportedError("an object is frozen into the graph. Save the module unfrozen.")
        address = probe.address(self._root._type())
        if address in self._seen:
            return self._seen[address]
        fields = self.types.rows[type_index].fields
        values = []
        for field, jit_type in zip(fields, probe.type.containedTypes(), strict=True):
            attribute = probe.then("prim::GetAttr", jit_type, name=field.name)
            values.append(self.value(attribute, f"{path}.{field.name}"))
        return self._add_object(address, type_index, values)


def _slots(module_type: JitType, concrete: ConcreteType) -> list[_Slot]:
    """A type's slots in the stored order: weights, other attributes by name, and submodules."""
    types = {name: jit_type for name, (jit_type, _) in concrete.get_attributes().items()}
    roles = _weight_roles(module_type, types)
    weights = [_Slot(name, types[name], role) for name, role in roles.items()]
    attributes = [_Slot(name, types[name]) for name in sorted(types.keys() - roles.keys())]
    submodules = [_Slot(name, child.jit_type) for name, child in concrete.get_modules()]
    return [*weights, *attributes, *submodules]


def _weight_roles(module_type: JitType, types: Mapping[str, JitType]) -> dict[str, _WeightRole]:
    """The slots of a type that are parameters or buffers, in order, each with its role.

    torch lists only those that hold a tensor, so we ask a new module in which all of them do.
    """
    blank = C._create_module_with_type(module_type)
    placeholder = torch.empty(0, device="cpu")
    for name, jit_type in types.items():
        if C.TensorType.get().isSubtypeOf(jit_type) or jit_type.kind() == "TensorType":
            blank.setattr(name, placeholder)
    roles: dict[str, _WeightRole] = {}
    for name, _ in C.ParameterDict(blank).items():
        roles[name] = "parameter"
    for name, _ in C.BufferDict(blank).items():
        roles[name] = "buffer"
    return roles


def _needs_probing(jit_type: JitType) -> bool:
    """Whether a container with items of this type must be read item by item.

    Python may lack the class of an enum or an object, a list or dict may be shared, and a tensor
    needs a name of its own.
    """
    if jit_type.kind() in ("EnumType", "ClassType", "ListType", "DictType", "TensorType"):
        return True
    return any(map(_needs_probing, items_of(jit_type)))


def _flatten(value: Any) -> Iterator[Any]:
    """Everything in nested lists, tuples and dicts, with the dicts' keys."""
    if isinstance(value, dict):
        yield from _flatten([*value.keys(), *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item)
    else:
        yield value


def source_location(node: JitNode) -> str:
    """The source location at which a node was scripted or traced. Empty if that is unknown."""
    text = node.sourceRange()
    locations = _SCRIPTED_LOCATION.findall(text) or _TRACED_LOCATION.findall(text)
    if not locations:
        return ""
    outside_torch = [(file, line) for file, line in locations if "/torch/" not in file]
    file, line = (outside_torch or locations)[0]
    return f"{file}, line {line}"


def _refuse_hooks(wrapper: ModuleWrapper | None, module: NativeModule, path: str) -> None:
    hooks = [*module._get_forward_pre_hooks(), *module._get_forward_hooks()]
    for table in HOOK_TABLES:
        hooks += getattr(wrapper, table, {}).values()
    if hooks:
        owner = f"the module {path.removesuffix('.')!r}" if path else "the root module"
        raise UnsupportedError(
            f"{owner} has the hook {_describe_hook(hooks[0])}. "
            "Move its work into `forward`, or remove it."
        )


def _describe_hook(hook: Any) -> str:
    """The name of a Python function or a scripted one, with its source location if it is known."""
    code = getattr(hook, "__code__", None)
    if code:
        return f"{hook.__name__!r} (defined at {code.co_filename}, line {code.co_firstlineno})"
    if not hasattr(hook, "graph"):
        return repr(repr(hook))
    for node in hook.graph.nodes():
        location = source_location(node)
        if location:
            return f"{hook.name!r} (defined at {location})"
    return repr(hook.name)
