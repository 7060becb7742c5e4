"""A TorchScript module as the commands describe it: its methods, and its graphs as code."""

from collections.abc import Iterator
from typing import cast

from torchcask.cli.spelling import operator_name
from torchcask.kinds import Description
from torchcask.schema.arguments import Argument, List, map_leaves, spell_argument
from torchcask.schema.script import Block, Method, Script, ScriptType, Shapes, parse_reference
from torchcask.schema.script_sharing import first_of_each_kind


def describe(script: Script) -> Description:
    methods = (method for stored in _distinct_types(script) for method in stored.methods)
    rows = (each.operator for method in methods if method.body for each in method.body.walk())
    return Description(
        signature={"methods": [_spell_method(method, script) for method in script.root.methods]},
        calls=[script.operators[row].name for row in rows],
        optional_packages=set(),
    )


def _distinct_types(script: Script) -> list[ScriptType]:
    """A trace has a type for each submodule, and a load merges those that are alike."""
    first = first_of_each_kind(script)
    return [stored for index, stored in enumerate(script.types) if first[index] == index]


def _spell_value(value: Argument, script: Script) -> str:
    """An enum's member goes by the enum's name, since the rows of types differ between files."""

    def named(leaf: Argument) -> Argument:
        reference = parse_reference(leaf)
        if reference is None or reference.kind != "member":
            return leaf
        return f"{script.spell(reference.number)}.{reference.member}"

    return spell_argument(map_leaves(value, named))


def _spell_method(method: Method, script: Script) -> str:
    parameters = []
    for each in method.parameters:
        default = f" = {_spell_value(each.default[0], script)}" if each.default else ""
        parameters.append(f"{each.name}: {script.spell(each.type)}{default}")
    return f"{method.name}({', '.join(parameters)}) -> {script.spell(method.returns)}"


def listing(_name: str, script: Script, _shapes: Shapes | None) -> Iterator[str]:
    """The code is for people, and is never run."""
    for stored in reversed(_distinct_types(script)):
        if stored.name:
            yield from _definition(stored, script)
    for index, each in enumerate(script.objects):
        pairs = zip(script.types[each.type].value_names(), each.values, strict=True)
        values = ", ".join(f"{name}={_spell_value(value, script)}" for name, value in pairs)
        yield f"object:{index} = {script.spell(each.type)}({values})"


def _definition(stored: ScriptType, script: Script) -> Iterator[str]:
    yield f"{stored.kind.lower()} {stored.name.removeprefix('__torch__.')}:"
    for field in stored.fields:
        yield f"    {field.name}: {script.spell(field.type)}"
    for name, value in stored.constants.items():
        yield f"    {name} = {spell_argument(value)}"
    for method in stored.methods:
        yield f"    def {_spell_method(method, script)}:"
        if method.body:
            yield from _Body(script).lines(method.body, indent=" " * 8)
    yield ""


class _Body:
    """Numbers the values of one method as it goes."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._count = 0

    def _define(self, types: tuple[int, ...]) -> str:
        first = self._count
        self._count += len(types)
        return ", ".join(f"v{number}" for number in range(first, self._count))

    def _spell_type(self, index: Argument) -> Argument:
        is_row = type(index) is int and 0 <= index < len(self._script.types)
        return self._script.spell(cast("int", index)) if is_row else index

    def lines(self, block: Block, indent: str) -> Iterator[str]:
        if block.inputs:
            yield f"{indent}{self._define(block.inputs)} = inputs"
        for statement in block.statements:
            parts = [f"v{number}" for number in statement.inputs]
            for name, value in (statement.attributes or {}).items():
                if name == "types" and isinstance(value, List):
                    value = List(tuple(self._spell_type(each) for each in value.items))
                parts.append(f"{name}={_spell_value(value, self._script)}")
            operator = operator_name(self._script.operators[statement.operator])
            results = self._define(statement.outputs) or "_"
            yield f"{indent}{results} = {operator}({', '.join(parts)})"
            for inner in statement.blocks:
                yield f"{indent}    block:"
                yield from self.lines(inner, indent + " " * 8)
        yield f"{indent}yield {', '.join(f'v{number}' for number in block.outputs)}"
