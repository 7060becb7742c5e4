"""An exported program as the commands describe it: its signature, and its graph as code."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchcask.cli.packages import packages_named_in
from torchcask.cli.spelling import operator_name, spell_type
from torchcask.kinds import Description
from torchcask.limits import limited_text
from torchcask.schema import program as p
from torchcask.schema.arguments import (
    Argument,
    Float,
    OperatorRef,
    Text,
    map_leaves,
    spell_argument,
)
from torchcask.schema.details import Details, Note
from torchcask.schema.expressions import spell, terms


def describe(program: p.Program) -> Description:
    convention = program.convention
    paths = convention.input_paths()
    returned_class = convention.outputs.cls
    guards = (spell(guard, paths) for guard in program.guards)
    signature = {
        "inputs": _inputs(program, paths),
        "outputs": _outputs(program),
        "returns": returned_class.name if returned_class else convention.outputs.kind,
        "ranges": _ranges(program),
        "guards": list(limited_text("the guards", guards)),
        "writes": [each.target for each in program.outputs if each.role in p.MUTATIONS],
    }
    rows = (node.operator for node in program.nodes())
    return Description(
        signature,
        calls=[program.operators[row].name for row in rows if row != p.FETCH],
        optional_packages=packages_named_in([convention.inputs, convention.outputs]),
    )


def _inputs(program: p.Program, paths: list[str]) -> list[dict[str, Any]]:
    positional = program.convention.inputs.children[0].count_leaves()
    return [
        {"name": paths[index], "type": spell_type(each.type), "keyword": index >= positional}
        for index, each in enumerate(program.user_inputs())
    ]


def _outputs(program: p.Program) -> list[dict[str, Any]]:
    names = iter(program.convention.outputs.leaf_paths("out"))
    return [
        {"name": next(names, f"gradient of {each.target}"), "type": spell_type(each.type)}
        for each in program.outputs
        if each.is_returned
    ]


def _ranges(program: p.Program) -> dict[str, list[int | str | None]]:
    """Those of the sizes and integers that the caller gives."""
    types = [each.type for each in program.user_inputs()]
    sizes = {size for tensor in map(p.tensor_type, types) if tensor for size in tensor.shape}
    integers = {each.expression for each in types if isinstance(each, p.SymbolicType)}
    shown = sizes | integers | {term for size in sizes for term in terms(size)}
    found = {}
    for each in program.ranges:
        if each.expression in shown:
            # A size whose range starts at 2 may also be 0 or 1.
            lower = 0 if each.expression in sizes and each.lower in (1, 2) else each.lower
            found[spell(each.expression)] = [_bound(lower), _bound(each.upper)]
    return found


def _bound(bound: int | Float | None) -> int | str | None:
    return spell_argument(bound) if isinstance(bound, Float) else bound


def spell_call(node: p.Node, program: p.Program) -> str:
    def with_name(leaf: Argument) -> Argument:
        if isinstance(leaf, OperatorRef):
            return operator_name(program.operators[leaf.index])
        return leaf

    def spelled(argument: Argument) -> str:
        return spell_argument(map_leaves(argument, with_name))

    if node.operator == p.FETCH and isinstance(node.args[0], Text):
        return f"self.{node.args[0].text}"
    parts = [spelled(argument) for argument in node.args]
    parts += [f"{name}={spelled(argument)}" for name, argument in (node.kwargs or {}).items()]
    return f"{operator_name(program.operators[node.operator])}({', '.join(parts)})"


def listing(name: str, program: p.Program, details: Details | None) -> Iterator[str]:
    """With `details`, each line ends in its result's type. The code is never run."""
    for index, (path, graph) in enumerate(program.graph.walk()):
        is_main = not path
        if is_main:
            yield from _head(name, program)
        else:
            yield f"def {path}({', '.join(graph.inputs)}):"
        notes = details.graphs[index].notes[len(graph.inputs) :] if details else ()
        yield from _body(graph, program, notes, details.types if details else ())
        if is_main:
            yield from _side_effects(program)
        yield f"    return {spell_argument(graph.output)}"
        yield ""


def _head(name: str, program: p.Program) -> Iterator[str]:
    passed = [each.port.name for each in program.inputs if not each.is_weight]
    yield f"def {name}({', '.join(passed)}):"
    for each in program.inputs:
        if each.is_weight:
            yield f"    {each.port.name} = self.{each.target}"


def _body(
    graph: p.Graph, program: p.Program, notes: Sequence[Note], types: Sequence[p.Type]
) -> Iterator[str]:
    for index, node in enumerate(graph.nodes):
        row = notes[index].type if notes else None
        comment = "" if row is None else f"  # {spell_type(types[row])}"
        yield f"    {node.name} = {spell_call(node, program)}{comment}"
    for name, attribute in graph.attributes.items():
        if isinstance(attribute, p.Function):
            yield f"    # self.{name} is {operator_name(program.operators[attribute.operator])}"
        elif not isinstance(attribute, p.Graph):
            yield f"    # self.{name} is {attribute}"


def _side_effects(program: p.Program) -> Iterator[str]:
    results = getattr(program.graph.output, "items", ())
    for output, result in zip(program.outputs, results, strict=True):
        if output.role != "user":
            role = output.role.replace("_", " ")
            yield f"    # {spell_argument(result)}: {role} {output.target or ''}"
