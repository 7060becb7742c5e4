"""Format 1: the types that it stored, and how they become the present schema.

A type that format 2 left as it was is shared with the present schema. A test holds each of those to
its released definition: before changing one, copy it here.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec.structs import asdict, replace

from torchcask.archive.decoding import Decoder
from torchcask.kinds import KINDS
from torchcask.schema import manifest as present
from torchcask.schema import script as s
from torchcask.schema.arguments import Row, Section
from torchcask.schema.contents import MANIFEST_SECTION, AnyProgram, program_section
from torchcask.schema.manifest_verifier import verify_manifest
from torchcask.schema.script import Field, Object

# The types that format 1 stored


class Storage(Row, frozen=True):
    size: int
    device: str = "cpu"


class Weight(Row, frozen=True):
    name: str
    role: Literal["parameter", "buffer", "transient", "constant", "embedded"]
    tensor: int


class Entry(Section, frozen=True):
    name: str
    kind: Literal["export", "script"]
    weights: dict[str, int]


class Manifest(Section, frozen=True):
    torchcask_version: str
    torch_version: str
    metadata: dict[str, Any]
    programs: tuple[Entry, ...]
    weights: tuple[Weight, ...]
    tensors: tuple[present.Tensor, ...]
    storages: tuple[Storage, ...]


class ScriptType(s.ScriptType, frozen=True):
    kind: Literal[
        "Tensor", "int", "float", "complex", "number", "bool", "str", "None", "Any", "Device",
        "Generator", "Stream", "List", "Dict", "Optional", "Union", "Tuple", "Future",
        "NamedTuple", "Enum", "Class", "Module", "Interface", "ModuleInterface",
    ]  # fmt: skip


class Script(s.Script, frozen=True):
    types: tuple[ScriptType, ...]


# The migration


class Format1Decoder(Decoder):
    def manifest(self) -> present.Manifest:
        manifest = _migrate_manifest(self._section(MANIFEST_SECTION, Manifest))
        verify_manifest(manifest)
        return manifest

    def program(self, index: int, manifest: present.Manifest) -> AnyProgram:
        entry = manifest.programs[index]
        if entry.kind != "script":
            return super().program(index, manifest)
        stored = self._section(program_section(index), Script)
        fields = asdict(stored)
        fields["types"] = tuple(s.ScriptType(**asdict(each)) for each in stored.types)
        script = s.Script(**fields)
        KINDS[entry.kind].verify.get()(script, entry, manifest)
        return _order_values(script, manifest.weights)


def _migrate_manifest(old: Manifest) -> present.Manifest:
    """Format 1 has no table of modules. The names of an exported program's weights imply one."""
    modules: Sequence[present.Module] = ()
    if any(entry.kind == "export" for entry in old.programs):
        tree = present.ModuleTree()
        tree.add_owners(weight.name for weight in old.weights)
        modules = tree.modules
    return present.Manifest(
        torchcask_version=old.torchcask_version,
        torch_version=old.torch_version,
        metadata=old.metadata,
        programs=tuple(present.Entry(each.name, each.kind, each.weights) for each in old.programs),
        weights=tuple(present.Weight(each.name, each.role, each.tensor) for each in old.weights),
        tensors=old.tensors,
        storages=tuple(present.Storage(each.size, each.device) for each in old.storages),
        modules=tuple(modules),
    )


def _order_values(script: s.Script, weights: Sequence[present.Weight]) -> s.Script:
    """Puts each module's values in the order of its type's fields. `script` must be verified.

    Format 1 listed a module's parameters and buffers that were not None, then its other attributes
    by name, then its submodules. The type's fields were in the order of its first module, so they
    do not fit a later one that has other weights. The manifest names each module's own weights.
    """
    uses = Counter(each.type for each in script.objects)
    modules_of: dict[int, list[int]] = {}
    for index, each in enumerate(script.objects):
        if uses[each.type] > 1 and script.types[each.type].kind == "Module":
            modules_of.setdefault(each.type, []).append(index)
    if not modules_of:
        return script
    weights_of = _weights_by_object(script, weights)
    types = list(script.types)
    objects = list(script.objects)
    for row, modules in modules_of.items():
        stored = script.types[row]
        fields = _with_roles(stored.fields, [weights_of.get(index, {}) for index in modules])
        types[row] = replace(stored, fields=fields)
        for index in modules:
            names = _written_order(script, stored, weights_of.get(index, {}))
            values = dict(zip(names, objects[index].values, strict=True))
            objects[index] = Object(row, tuple(values[field.name] for field in fields))
    return replace(script, types=tuple(types), objects=tuple(objects))


def _written_order(script: s.Script, stored: s.ScriptType, own: Mapping[str, Field]) -> list[str]:
    submodules = [field.name for field in stored.fields if script.is_submodule(field)]
    attributes = {field.name for field in stored.fields}.difference(submodules, own)
    return [*own, *sorted(attributes), *submodules]


def _with_roles(
    fields: Sequence[Field], modules: Iterable[Mapping[str, Field]]
) -> tuple[Field, ...]:
    """The weights go first, in the order of the module that has most of them."""
    merged: dict[str, Field] = {}
    for own in sorted(modules, key=len, reverse=True):
        merged |= own
    return (*merged.values(), *(field for field in fields if field.name not in merged))


def _weights_by_object(
    script: s.Script, weights: Sequence[present.Weight]
) -> dict[int, dict[str, Field]]:
    """The fields that hold each module's parameters and buffers, with those roles."""
    positions = [
        {field.name: at for at, field in enumerate(stored.fields)} for stored in script.types
    ]
    found: dict[int, dict[str, Field]] = {}
    for weight in weights:
        if weight.role != "parameter" and weight.role != "buffer":
            continue
        *path, name = weight.name.split(".")
        index = _follow(script, positions, path)
        if index is None:
            continue
        row = script.objects[index].type
        if name in positions[row]:
            field = script.types[row].fields[positions[row][name]]
            if not script.is_submodule(field):
                found.setdefault(index, {})[name] = replace(field, role=weight.role)
    return found


def _follow(
    script: s.Script, positions: Sequence[Mapping[str, int]], path: list[str]
) -> int | None:
    """The object at a path of submodules. Those came last, so their positions were always right."""
    index = len(script.objects) - 1
    for name in path:
        each = script.objects[index]
        at = positions[each.type].get(name)
        reference = None if at is None else s.parse_reference(each.values[at])
        if reference is None or reference.kind != "object":
            return None
        index = reference.number
    return index
