"""Puts a stored model together from the live modules and what their traces have shown."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec.structs import replace
from torch import nn

from torchcask import compat
from torchcask.modules.building import FUNCTION_SETTING
from torchcask.modules.classes import Blueprint
from torchcask.modules.layers import LAYER_NAMES
from torchcask.operators.functions import name_function
from torchcask.operators.linking import opsets
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.schema.manifest import Module
from torchcask.tensors.weights import LiveWeight
from torchcask.tracing.attributes import DERIVED, is_setting
from torchcask.tracing.findings import Findings
from torchcask.tracing.inventory import Attribute, Inventory, blueprint_of, class_of, layer_base
from torchcask.tracing.merging import map_calls
from torchcask.tracing.overrides import has_own_casts, switch_of
from torchcask.values.arguments import encode_argument
from torchcask.values.classes import name_of
from torchcask.values.names import check_name, is_taken

_key = msgspec.json.Encoder().encode
_MOST_NUMBERS = 16  # in a tuple that is stored although no code needs it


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
        self._aliases = {id(each): self._aliases_of(each) for each in inventory.modules}

    def assemble(self, findings: Findings) -> Assembly:
        inventory = self._inventory
        baked = _by_module(findings.baked - inventory.rules.state)
        needed = _by_module(findings.needed)
        classes: dict[object, tuple[int, m.Class]] = {}
        instances: dict[bytes, tuple[int, m.Instance]] = {}
        rows: dict[int, tuple[int, m.Class]] = {}  # of each module's instance, with its class
        for module in inventory.modules:
            cls = self._class(module, findings, baked[id(module)])
            key = (_key(replace(cls, methods=())), *map(id, cls.methods))
            row, cls = classes.setdefault(key, (len(classes), cls))
            instance = _instance(module, row, self._settings(module, findings, needed[id(module)]))
            rows[id(module)] = (
                instances.setdefault(_key(instance), (len(instances), instance))[0],
                cls,
            )
        table = []
        weights: list[LiveWeight] = []
        first_places: dict[int, int] = {}
        shared = []
        for row, place in enumerate(inventory.places):
            module = place.module
            name = rows[id(module)][1].name or name_of(class_of(module))
            is_training = module.training and not findings.untrainable
            table.append(
                Module(place.parent, place.name, f"{name.module}.{name.name}", is_training)
            )
            weights += self._weights(place.path, module, findings, needed[id(module)])
            if first_places.setdefault(id(module), row) != row:
                shared.append((row, first_places[id(module)]))
        model = m.Model(
            opset_version=self._opsets,
            torch_version=compat.TORCH_VERSION,
            operators=tuple((self._operators | findings.operators).values()),
            classes=tuple(cls for _, cls in classes.values()),
            instances=tuple(instance for _, instance in instances.values()),
            modules=tuple(rows[id(place.module)][0] for place in inventory.places),
            shared=tuple(shared),
        )
        return Assembly(model, tuple(table), weights)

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
            aliases=self._aliases[id(module)],
            kept_modes=switch.kept_modes,
            gradients=switch.gradients,
            has_own_casts=id(module) in self._own_casts,
            untrainable=untrainable,
        )

    def _aliases_of(self, module: nn.Module) -> dict[str, str]:
        """A wrapper may pass on attributes of what it wraps, as a LoRA layer does `weight`."""
        if not self._inventory.is_traced(module) or blueprint_of(module):
            return {}
        own = [vars(module), module._parameters, module._buffers, module._modules]
        found: dict[str, str] = {}
        for name in sorted(self._asked):
            if not any(name in table for table in own):
                try:
                    value = getattr(module, name)
                except Exception:  # A property may raise anything.
                    continue
                for path, inner in module.named_modules():
                    tables = (inner._parameters, inner._buffers, inner._modules, vars(inner))
                    if path and any(name in each and each[name] is value for each in tables):
                        found.setdefault(name, path)
        return found

    def _settings(
        self, module: nn.Module, findings: Findings, needed: set[str]
    ) -> dict[str, a.Argument]:
        """A layer keeps all its plain values. Another module keeps its public numbers."""
        keeps_all = layer_base(class_of(module)) is not nn.Module or blueprint_of(module)
        is_traced = self._inventory.is_traced(module)
        inherited = needed.difference(module._parameters, module._buffers, module._modules)
        values = vars(module) | {name: getattr(module, name, None) for name in sorted(inherited)}
        if m.HELD in needed:
            values[m.HELD] = True
        settings: dict[str, a.Argument] = {}
        for name, value in values.items():
            is_leftover = (id(module), name) in findings.written and name not in needed
            if is_taken(name) or name in DERIVED or (is_leftover and is_traced):
                continue
            is_wanted = keeps_all or name in needed or name in self._asked
            if (is_wanted or _is_public_number(name, value)) and is_setting(value):
                if not callable(getattr(type(module), name, None)):
                    settings[name] = encode_argument(value)
            elif name == FUNCTION_SETTING and keeps_all and name_function(value):
                settings[name] = a.Global(*str(name_function(value)).split(".", 1))
        return settings

    def _weights(
        self, path: str, module: nn.Module, findings: Findings, needed: set[str]
    ) -> Iterator[LiveWeight]:
        prefix = f"{path}." if path else ""
        found: list[tuple[str, Any, Any]] = [
            (name, "parameter", each) for name, each in module._parameters.items()
        ]
        for name, buffer in module._buffers.items():
            role = "transient" if name in module._non_persistent_buffers_set else "buffer"
            found.append((name, role, buffer))
        is_traced = self._inventory.is_traced(module) and not blueprint_of(module)
        for name, value in vars(module).items():
            is_asked = name in self._asked and not is_traced
            if isinstance(value, torch.Tensor) and (name in needed or is_asked):
                found.append((name, "constant", value if value.is_leaf else value.detach()))
        constants = findings.constants.get(id(module), {})
        found += [
            (name, "constant", each) for name, each in constants.items() if name not in vars(module)
        ]
        for name, role, tensor in found:
            if tensor is not None:
                check_name(prefix + name, "weight")
                yield LiveWeight(prefix + name, role, tensor)


def _by_module(attributes: Iterable[Attribute]) -> dict[int, set[str]]:
    found: dict[int, set[str]] = defaultdict(set)
    for module, name in attributes:
        found[module].add(name)
    return found


def _is_public_number(name: str, value: object) -> bool:
    """Such as `num_classes`. A string might be a path on this machine."""
    items = value if type(value) is tuple and len(value) <= _MOST_NUMBERS else (value,)
    are_numbers = all(type(item) in (bool, int, float, type(None)) for item in items)
    return are_numbers and not name.startswith("_")


def _instance(module: nn.Module, cls: int, settings: dict[str, a.Argument]) -> m.Instance:
    def order(table: Mapping[str, object]) -> tuple[str, ...]:
        return tuple(table) if any(each is None for each in table.values()) else ()

    return m.Instance(
        cls,
        settings,
        parameters=order(module._parameters),
        buffers=order(module._buffers),
        children=order(module._modules),
    )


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
        is_device = isinstance(argument, a.Device)
        return a.Device(devices.get(argument.name, argument.name)) if is_device else argument  # type: ignore[union-attr]

    def change(call: m.Call) -> m.Call:
        kwargs = {key: a.map_leaves(each, move) for key, each in (call.kwargs or {}).items()}
        args = tuple(a.map_leaves(each, move) for each in call.args)
        return replace(call, args=args, kwargs=kwargs or None)

    methods = (
        replace(each, body=map_calls(each.body, change)) for each in blueprint.stored.methods
    )
    return replace(blueprint.stored, methods=tuple(methods))
