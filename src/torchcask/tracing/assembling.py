"""Puts a stored model together from the live modules and what their traces have shown."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from torch import nn

from torchcask import compat
from torchcask.modules.classes import Blueprint
from torchcask.modules.layers import LAYER_NAMES
from torchcask.operators.linking import opsets
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.schema.manifest import Module
from torchcask.schema.table import Table
from torchcask.tensors.weights import LiveWeight
from torchcask.tracing.findings import Findings
from torchcask.tracing.inventory import (
    Attribute,
    Inventory,
    Place,
    blueprint_of,
    class_of,
    layer_base,
)
from torchcask.tracing.members import Members, aliases_of
from torchcask.tracing.merging import map_calls
from torchcask.tracing.overrides import has_own_casts, switch_of
from torchcask.values.classes import name_of
from torchcask.values.names import check_name

_key = msgspec.json.Encoder().encode


class Assembly(NamedTuple):
    model: m.Model
    table: tuple[Module, ...]
    weights: list[LiveWeight]


class Assembler:
    """Holds what does not depend on the traces."""

    def __init__(self, inventory: Inventory, opset_version: Mapping[str, int] | None) -> None:
        self._inventory = inventory
        blueprints = dict.fromkeys(filter(None, map(blueprint_of, inventory.modules)))
        self._loaded = {blueprint: _on_present_devices(blueprint) for blueprint in blueprints}
        libraries = dict.fromkeys(blueprint.library for blueprint in blueprints)
        self._operators = {name: op for each in libraries for name, op in each.operators.items()}
        stored_opsets = {name: n for each in libraries for name, n in each.opset_version.items()}
        self._opsets = opsets(stored_opsets if opset_version is None else opset_version)
        # What code that is not traced again may ask of a module, which may be new to it.
        self._asked = {"weight", "bias", *_attributes_read(self._loaded.values())}
        self.switches = {id(each): switch_of(each) for each in inventory.modules}
        self._own_casts = {id(each) for each in inventory.modules if has_own_casts(each)}
        wrappers = (each for each in inventory.modules if inventory.is_traced(each))
        with inventory.sandbox.run():  # Reading a property may fill a cache.
            self._aliases = {id(each): aliases_of(each, self._asked) for each in wrappers}

    def assemble(self, findings: Findings) -> Assembly:
        inventory = self._inventory
        baked = _by_module(findings.baked - inventory.rules.state)
        members = self._members(findings)
        classes: Table[m.Class] = Table()
        instances: Table[m.Instance] = Table()
        rows: dict[int, int] = {}  # of each module's instance
        for module in inventory.modules:
            cls = self._class(module, findings, baked[id(module)])
            # Equal methods are one object, which spares encoding them for each module.
            class_row = classes.add(cls, (_key(replace(cls, methods=())), *map(id, cls.methods)))
            instance = members[id(module)].instance(class_row)
            rows[id(module)] = instances.add(instance, _key(instance))
        model = m.Model(
            opset_version=self._opsets,
            torch_version=compat.TORCH_VERSION,
            operators=tuple((self._operators | findings.operators).values()),
            classes=tuple(classes.rows),
            instances=tuple(instances.rows),
            modules=tuple(rows[id(place.module)] for place in inventory.places),
            shared=tuple(_shared(inventory.places)),
        )
        table = tuple(_row(place, can_train=not findings.untrainable) for place in inventory.places)
        return Assembly(model, table, list(_weights(inventory.places, members)))

    def _members(self, findings: Findings) -> dict[int, Members]:
        needed = _by_module(findings.needed)
        written = _by_module(findings.written)
        return {
            id(module): Members(
                module,
                is_traced=self._inventory.is_traced(module),
                needed=needed[id(module)],
                asked=self._asked,
                written=written[id(module)],
                constants=findings.constants.get(id(module), {}),
            )
            for module in self._inventory.modules
        }

    def _class(self, module: nn.Module, findings: Findings, baked: set[str]) -> m.Class:
        cls = class_of(module)
        blueprint = blueprint_of(module)
        base = layer_base(cls)
        untrainable = findings.untrainable.get(id(module))
        switch = self.switches[id(module)]
        methods = tuple(map(findings.finished, findings.methods.get(id(module), {}).values()))
        names = {method.name for method in methods}
        is_traced = self._inventory.is_traced(module)
        if blueprint:
            old = self._loaded[blueprint]
            if is_traced:  # The old code would leave out the module's hooks.
                names.add("forward")
            return replace(
                old,
                methods=(*(each for each in old.methods if each.name not in names), *methods),
                baked=tuple(sorted(baked.union(old.baked) - {"forward"})) if methods else old.baked,
                inherits_forward=old.inherits_forward and not is_traced,
                untrainable=untrainable or old.untrainable,
            )
        is_root = module is self._inventory.root
        if cls is base and not (is_traced or any(switch) or (untrainable and is_root)):
            return m.Class(LAYER_NAMES[base])
        bases = [each for each in cls.__mro__[1:] if each not in base.__mro__]
        return m.Class(
            base=LAYER_NAMES[base],
            name=name_of(cls),
            ancestors=tuple(each.__name__ for each in bases if issubclass(each, nn.Module)),
            methods=methods,
            inherits_forward=not is_traced,
            baked=tuple(sorted(baked - {"forward"})),
            aliases=self._aliases.get(id(module), {}),
            kept_modes=switch.kept_modes,
            gradients=switch.gradients,
            has_own_casts=id(module) in self._own_casts,
            untrainable=untrainable,
        )


def _row(place: Place, can_train: bool) -> Module:
    blueprint = blueprint_of(place.module)
    name = (blueprint and blueprint.stored.name) or name_of(class_of(place.module))
    is_training = can_train and place.module.training
    return Module(place.parent, place.name, f"{name.module}.{name.name}", is_training)


def _shared(places: Sequence[Place]) -> Iterator[tuple[int, int]]:
    first_rows: dict[int, int] = {}
    for row, place in enumerate(places):
        first = first_rows.setdefault(id(place.module), row)
        if first != row:
            yield row, first


def _weights(places: Sequence[Place], members: Mapping[int, Members]) -> Iterator[LiveWeight]:
    for place in places:
        for member in members[id(place.module)].weights():
            name = f"{place.path}.{member.name}" if place.path else member.name
            check_name(name, "weight")
            yield LiveWeight(name, member.role, member.tensor)


def _by_module(attributes: Iterable[Attribute]) -> dict[int, set[str]]:
    found: dict[int, set[str]] = defaultdict(set)
    for module, name in attributes:
        found[module].add(name)
    return found


def _attributes_read(classes: Iterable[m.Class]) -> Iterator[str]:
    for cls in classes:
        for step in (step for method in cls.methods for step in method.body.walk()):
            if isinstance(step, m.Call) and step.function in (m.MEMBER, m.SUBMODULE):
                yield step.args[1].text  # type: ignore[union-attr]


def _on_present_devices(blueprint: Blueprint) -> m.Class:
    """The stored class, with the devices that the load put in place of those that it names."""
    devices = blueprint.library.devices
    if not devices:
        return blueprint.stored

    def move(argument: a.Argument) -> a.Argument:
        if isinstance(argument, a.Device):
            return a.Device(devices.get(argument.name, argument.name))
        return argument

    def change(call: m.Call) -> m.Call:
        kwargs = {key: a.map_leaves(each, move) for key, each in (call.kwargs or {}).items()}
        args = tuple(a.map_leaves(each, move) for each in call.args)
        return replace(call, args=args, kwargs=kwargs or None)

    methods = (
        replace(each, body=map_calls(each.body, change)) for each in blueprint.stored.methods
    )
    return replace(blueprint.stored, methods=tuple(methods))
