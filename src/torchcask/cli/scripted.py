"""A TorchScript module as the commands describe it: its methods, and its graphs as code."""

from collections.abc import Iterator

from torchcask.cli.spelling import operator_name
from torchcask.kinds import Description
from torchcask.schema.arguments import spell_argument
from torchcask.schema.script import Block, Method, Script, ScriptType, Shapes


def describe(script: Script) -> Description:
    rows = (each.operator for _, _, body in script.bodies() for each in body.walk())
    return Description(
        signature={"methods": [_spell_method(method, script) for method in script.root.methods]},
        calls=[script.operators[row].name for row in rows],
        optional_packages=set(),
    )


def _spell_method(method: Method, script: Script) -> str:
    parameters = []
    for each in method.parameters:
        default = f" = {spell_argument(each.default[0])}" if each.default else ""
        parameters.append(f"{each.name}: {script.spell(each.type)}{default}")
    return f"{method.name}({', '.join(parameters)}) -> {script.spell(method.returns)}"


def listing(_name: str, script: Script, _shapes: Shapes | None) -> Iterator[str]:
    """The code is for people, and is never run."""
    for stored in reversed(script.types):
        if stored.name:
            yield from _definition(stored, script)
    for index, each in enumerate(script.objects):
        pairs = zip(script.types[each.type].fields, each.values, strict=True)
        values = ", ".join(f"{field.name}={spell_argument(value)}" for field, value in pairs)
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

    def lines(self, block: Block, indent: str) -> Iterator[str]:
        if block.inputs:
            yield f"{indent}{self._define(block.inputs)} = inputs"
        for statement in block.statements:
            parts = [f"v{number}" for number in statement.inputs]
            for name, value in (statement.attributes or {}).items():
                parts.append(f"{name}={spell_argument(value)}")
            operator = operator_name(self._script.operators[statement.operator])
            results = self._define(statement.outputs) or "_"
            yield f"{indent}{results} = {operator}({', '.join(parts)})"
            for inner in statement.blocks:
                yield f"{indent}    block:"
                yield from self.lines(inner, indent + " " * 8)
        yield f"{indent}yield {', '.join(f'v{number}' for number in block.outputs)}"
