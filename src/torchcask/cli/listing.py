"""Programs as readable code. It is for people, and is never run."""

from collections.abc import Iterator

from torchcask.archive.contents import AnyDetails, AnyProgram
from torchcask.limits import limited_text
from torchcask.schema import program as p
from torchcask.schema.arguments import Argument, OperatorRef, Text, map_leaves, spell_argument
from torchcask.schema.details import Details
from torchcask.schema.expressions import spell
from torchcask.schema.script import Block, Method, Script, TensorShape


def spell_type(value: p.Type | TensorShape | None) -> str:
    match value:
        case p.TensorType(dtype, shape):
            return f"{dtype}[{', '.join(map(spell, shape))}]"
        case TensorShape(dtype, sizes):
            listed = (
                "..." if sizes is None else ", ".join("?" if n is None else str(n) for n in sizes)
            )
            return f"{dtype or 'tensor'}[{listed}]"
        case p.SubclassType(outer, cls):
            return f"{cls.name} {spell_type(outer)}"
        case p.SymbolicType(kind, expression):
            return f"{kind} {spell(expression)}"
        case p.ConstantType(constant):
            return spell_argument(constant)
        case p.SequenceType(_, items):
            return f"({', '.join(map(spell_type, items))})"
    return "?"


def operator_name(operator: p.Operator) -> str:
    return operator.name.replace("::", ".")


def spell_call(node: p.Node, program: p.Program) -> str:
    def named(leaf: Argument) -> Argument:
        return (
            operator_name(program.operators[leaf.index]) if isinstance(leaf, OperatorRef) else leaf
        )

    if node.operator == p.FETCH and isinstance(node.args[0], Text):
        return f"self.{node.args[0].text}"
    parts = [spell_argument(map_leaves(argument, named)) for argument in node.args]
    parts += [f"{k}={spell_argument(map_leaves(v, named))}" for k, v in (node.kwargs or {}).items()]
    return f"{operator_name(program.operators[node.operator])}({', '.join(parts)})"


def listing(name: str, program: AnyProgram, details: "AnyDetails | None" = None) -> Iterator[str]:
    """With `details`, each line of an exported program ends in its result's type."""
    if isinstance(program, p.Program):
        lines = _exported(name, program, details if isinstance(details, Details) else None)
    else:
        lines = _scripted(program)
    return limited_text("the listing", lines)


def _exported(name: str, program: p.Program, details: Details | None) -> Iterator[str]:
    for at, (path, graph) in enumerate(program.graph.walk()):
        inputs = graph.inputs if path else [e.port.name for e in program.inputs if not e.is_weight]
        yield f"def {path or name}({', '.join(inputs)}):"
        for each in () if path else program.inputs:
            if each.is_weight:
                yield f"    {each.port.name} = self.{each.target}"
        notes = details.graphs[at].notes[len(graph.inputs) :] if details else ()
        for index, node in enumerate(graph.nodes):
            row = notes[index].type if notes else None
            comment = f"  # {spell_type(details.types[row])}" if details and row is not None else ""
            yield f"    {node.name} = {spell_call(node, program)}{comment}"
        for key, attribute in graph.attributes.items():
            if isinstance(attribute, p.Function):
                yield f"    # self.{key} is {operator_name(program.operators[attribute.operator])}"
            elif not isinstance(attribute, p.Graph):
                yield f"    # self.{key} is {attribute}"
        for output, result in zip(
            () if path else program.outputs, getattr(graph.output, "items", ()), strict=False
        ):
            if output.role != "user":
                role = output.role.replace("_", " ")
                yield f"    # {spell_argument(result)}: {role} {output.target or ''}"
        yield f"    return {spell_argument(graph.output)}"
        yield ""


def spell_method(method: Method, script: Script) -> str:
    parameters = [
        f"{each.name}: {script.spell(each.type)}"
        + (f" = {spell_argument(each.default[0])}" if each.default else "")
        for each in method.parameters
    ]
    return f"{method.name}({', '.join(parameters)}) -> {script.spell(method.returns)}"


def _scripted(script: Script) -> Iterator[str]:
    for index in reversed(range(len(script.types))):
        found = script.types[index]
        if found.name:
            yield f"{found.kind.lower()} {found.name.removeprefix('__torch__.')}:"
            yield from (f"    {field.name}: {script.spell(field.type)}" for field in found.fields)
            yield from (f"    {k} = {spell_argument(v)}" for k, v in found.constants.items())
            for method in found.methods:
                yield f"    def {spell_method(method, script)}:"
                if method.body:
                    yield from _Blocks(script).lines(method.body, "        ")
            yield ""
    for index, each in enumerate(script.objects):
        pairs = zip(script.types[each.type].fields, each.values, strict=True)
        listed = ", ".join(f"{field.name}={spell_argument(value)}" for field, value in pairs)
        yield f"object:{index} = {script.spell(each.type)}({listed})"


class _Blocks:
    def __init__(self, script: Script) -> None:
        self._script, self._count = script, 0

    def _define(self, types: tuple[int, ...]) -> str:
        self._count += len(types)
        return ", ".join(f"v{number}" for number in range(self._count - len(types), self._count))

    def lines(self, block: Block, indent: str) -> Iterator[str]:
        if block.inputs:
            yield f"{indent}{self._define(block.inputs)} = inputs"
        for each in block.statements:
            parts = [f"v{number}" for number in each.inputs]
            parts += [f"{k}={spell_argument(v)}" for k, v in (each.attributes or {}).items()]
            call = f"{operator_name(self._script.operators[each.operator])}({', '.join(parts)})"
            yield f"{indent}{self._define(each.outputs) or '_'} = {call}"
            for inner in each.blocks:
                yield f"{indent}    block:"
                yield from self.lines(inner, indent + " " * 8)
        yield f"{indent}yield {', '.join(f'v{number}' for number in block.outputs)}"
