"""A TorchScript module's objects and values to the schema."""

import enum
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from torchcask.errors import UnsupportedError, placed
from torchcask.limits import MAX_PATH_DEPTH, check_limit
from torchcask.values.names import check_name
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.manifest import Role
from torchcask.schema.script import Field, Object
from torchcask.script import probes
from torchcask.script.probes import C, Probe
from torchcask.script.types import TypeEncoder, items_of
from torchcask.tensors.encoding import TensorTable
from torchcask.values.arguments import encode_argument, unstorable


class StateEncoder:
    def __init__(self, root: Any, table: TensorTable) -> None:
        self.types = TypeEncoder(root, self.plain)
        self.objects: list[Object] = []
        self.weights: list[tuple[str, Role, torch.Tensor]] = []
        self._table, self._root_type = table, root._type()
        self._named: set[int] = set()
        self._seen: dict[int, str] = {}  # by address: an object's reference, or a list's place

    def module(self, wrapper: Any, module: Any, path: str) -> str:
        """`wrapper` is the Python side of `module`, if it has one."""
        check_limit("the depth of a submodule", path.count("."), MAX_PATH_DEPTH)
        this = probes.of_module(module)
        if (address := this.address(self._root_type)) in self._seen:
            return self._seen[address]
        _refuse_hooks(wrapper, module, path)
        children = dict(C.ModuleDict(module).items())
        wrappers = dict(getattr(wrapper, "_modules", {}).items())
        concrete = C.ConcreteModuleType.from_jit_type(module._type())
        types = {name: jit_type for name, (jit_type, _) in concrete.get_attributes().items()}
        roles = _roles(module._type(), types)
        slots = [(name, types[name]) for name in (*roles, *sorted(types.keys() - roles.keys()))]
        fields: list[Field] = []
        values: list[Argument] = []
        for name, jit_type in slots + [
            (name, each.jit_type) for name, each in concrete.get_modules()
        ]:
            place = f"{path}{name}"
            if name in children or name in roles:
                check_name(name, "attribute")
            if name in children:
                values.append(self.module(wrappers.get(name), children[name], f"{place}."))
            with placed(f"attribute {place!r}"):
                fields.append(
                    Field(name, self.types.encode(jit_type), roles.get(name, "attribute"))
                )
                if name in roles and (tensor := module.getattr(name)) is not None:
                    values.append(self.tensor(tensor, place, roles[name]))
                elif name not in children:
                    values.append(
                        self.value(this.then("prim::GetAttr", jit_type, name=name), place)
                    )
            if name in children and jit_type.kind() == "InterfaceType":
                rows = self.types.rows
                rows[fields[-1].type] = replace(rows[fields[-1].type], kind="ModuleInterface")
        constants = sorted(concrete.get_constants())
        return self._object(address, self.types.module(module, tuple(fields), constants), values)

    def _object(self, address: int, type_index: int, values: list[Argument]) -> str:
        self._seen[address] = f"object:{len(self.objects)}"
        self.objects.append(Object(type_index, tuple(values)))
        return self._seen[address]

    def tensor(self, tensor: torch.Tensor, place: str | None, role: Role = "constant") -> str:
        """Without a place, it is a constant in a graph."""
        name = place or f"_embedded.{len(self.weights)}"
        row = self._table.add(tensor, f"weight {name!r}")
        if role != "constant" or row not in self._named:
            self.weights.append((name, role if place else "embedded", tensor))
            self._named.add(row)
        return f"tensor:{row}"

    def plain(self, value: Any, place: str | None = None) -> Argument:
        """A value that Python already holds."""

        def other(item: Any) -> Argument:
            if isinstance(item, torch.Tensor):
                return self.tensor(item, place)
            return self.plain(tuple(item), place) if isinstance(item, tuple) else unstorable(item)

        def member(leaf: Argument) -> Argument:
            if not isinstance(leaf, a.Member):
                return leaf
            found = next(
                v
                for v in _flat(value)
                if isinstance(v, enum.Enum) and type(v).__qualname__ == leaf.enum.name
            )
            return f"member:{self.types.encode(C._jit_try_infer_type(found).type())}.{leaf.name}"

        return a.map_leaves(encode_argument(value, other), member)

    def value(self, probe: Probe, place: str | None) -> Argument:
        kind, items = probe.type.kind(), items_of(probe.type)
        if kind == "EnumType":
            name = probe.then("prim::EnumName", C.StringType.get()).read()
            return f"member:{self.types.encode(probe.type)}.{name}"
        if kind == "OptionalType":
            if probe.then("aten::__is__", C.BoolType.get(), None).read():
                return None
            return self.value(probe.then("prim::unchecked_cast", items[0]), place)
        if kind == "ClassType":
            return self._instance(probe, place)
        if kind in ("ListType", "DictType") and place:
            other = self._seen.setdefault(probe.address(self._root_type), place)
            if other != place:
                raise UnsupportedError(f"it is the same list or dict as {other!r}. Copy it.")
        if kind not in ("ListType", "DictType", "TupleType") or not any(map(_needs_probing, items)):
            try:
                return self.plain(probe.read(), place)
            except RuntimeError:
                raise UnsupportedError(
                    f"its {probe.type} holds an object. Declare its class."
                ) from None
        return self._container(probe, place)

    def _container(self, probe: Probe, place: str | None) -> Argument:
        def item(kind: str, result: Any, key: Any) -> Argument:
            inner = place and f"{place}[{str(key).replace('.', '_')}]"
            return self.value(probe.then(kind, result, key), inner)

        items = items_of(probe.type)
        if probe.type.kind() == "TupleType":
            return a.Tuple(tuple(item("prim::TupleIndex", t, at) for at, t in enumerate(items)))
        if probe.type.kind() == "ListType":
            count = probe.then("aten::len", C.IntType.get()).read()
            return a.List(tuple(item("aten::__getitem__", items[0], at) for at in range(count)))
        keys = probe.then("aten::keys", C.ListType(items[0])).read()
        pairs = [(self.plain(key), item("aten::__getitem__", items[1], key)) for key in keys]
        return a.Dict(tuple(part for pair in pairs for part in pair))

    def _instance(self, probe: Probe, place: str | None) -> str:
        index = self.types.encode(probe.type)
        if place is None:
            raise UnsupportedError("an object is frozen into the graph. Save the module unfrozen.")
        if (address := probe.address(self._root_type)) in self._seen:
            return self._seen[address]
        fields = zip(self.types.rows[index].fields, probe.type.containedTypes(), strict=True)
        values = [
            self.value(
                probe.then("prim::GetAttr", jit_type, name=field.name), f"{place}.{field.name}"
            )
            for field, jit_type in fields
        ]
        return self._object(address, index, values)


def _roles(module_type: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The slots of a type that are parameters or buffers, in order, each with its role.

    torch lists only those that hold a tensor, so we ask a new module in which all of them do.
    """
    blank = C._create_module_with_type(module_type)
    placeholder = torch.empty(0, device="cpu")
    for name, jit_type in attributes.items():
        if C.TensorType.get().isSubtypeOf(jit_type) or jit_type.kind() == "TensorType":
            blank.setattr(name, placeholder)
    roles = {name: "parameter" for name, _ in C.ParameterDict(blank).items()}
    return roles | {name: "buffer" for name, _ in C.BufferDict(blank).items()}


def _needs_probing(jit_type: Any) -> bool:
    """Whether values of the type are lost on Python, could be shared, or want their own names."""
    kinds = ("EnumType", "ClassType", "ListType", "DictType", "TensorType")
    return jit_type.kind() in kinds or any(map(_needs_probing, items_of(jit_type)))


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _flat(item)
    else:
        yield value


def source_place(node: Any) -> str:
    """Where a node was scripted or traced, for messages. Empty if that is unknown."""
    text = node.sourceRange()
    places = re.findall(r'File "(.*)", line (\d+)', text) or re.findall(
        r"^(\S.*)\((\d+)\): ", text, re.M
    )
    own = [place for place in places if "/torch/" not in place[0]]
    return "{}, line {}".format(*(own or places)[0]) if places else ""


def _refuse_hooks(wrapper: Any, module: Any, path: str) -> None:
    hooks = [*module._get_forward_pre_hooks(), *module._get_forward_hooks()]
    for kind in ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks"):
        hooks += getattr(wrapper, kind, {}).values()
    for hook in hooks[:1]:
        if code := getattr(hook, "__code__", None):
            name, place = hook.__name__, f"{code.co_filename}, line {code.co_firstlineno}"
        elif hasattr(hook, "graph"):
            name, place = hook.name, next(filter(None, map(source_place, hook.graph.nodes())), "")
        else:
            name, place = repr(hook), ""
        raise UnsupportedError(
            f"the module {path[:-1] or 'at the root'!r} has the hook {name!r}"
            f"{place and f' (defined at {place})'}. Move its work into `forward`, or remove it."
        )
