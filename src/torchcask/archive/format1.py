"""Brings what format 1 stored into the present schema."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from torchcask.schema.manifest import Weight
from torchcask.schema.script import Field, Object, Script, ScriptType


def migrate_script(script: Script, weights: Sequence[Weight]) -> Script:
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


def _is_submodule(script: Script, field: Field) -> bool:
    return script.types[field.type].kind in ("Module", "ModuleInterface")


def _written_order(script: Script, stored: ScriptType, own: Mapping[str, Field]) -> list[str]:
    submodules = [field.name for field in stored.fields if _is_submodule(script, field)]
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


def _weights_by_object(script: Script, weights: Sequence[Weight]) -> dict[int, dict[str, Field]]:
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
            if not _is_submodule(script, field):
                found.setdefault(index, {})[name] = replace(field, role=weight.role)
    return found


def _follow(script: Script, positions: Sequence[Mapping[str, int]], path: list[str]) -> int | None:
    """The object at a path of submodules. Those came last, so their positions were always right."""
    index = len(script.objects) - 1
    for name in path:
        each = script.objects[index]
        at = positions[each.type].get(name)
        value = None if at is None else each.values[at]
        if not (isinstance(value, str) and value.startswith("object:")):
            return None
        index = int(value.removeprefix("object:"))
    return index
