"""Finds the observable nodes: those whose effect reaches an output, a weight or an input."""

from collections.abc import Sequence

from torchcask.operators.traits import (
    aliased_arguments,
    may_return_undeclared_view,
    written_arguments,
)
from torchcask.schema.arguments import value_names
from torchcask.schema.program import FETCH, Graph, Node, Operator, Program


def observable_nodes(program: Program) -> list[Node]:
    """The observable nodes of the graph and its subgraphs. A doubtful node counts as one."""
    return [
        node for _, graph in program.graph.walk() for node in _observable(graph, program.operators)
    ]


def _observable(graph: Graph, operators: Sequence[Operator]) -> list[Node]:
    aliases = _AliasGroups()
    for node in graph.nodes:
        for name in _aliased_values(node, operators):
            aliases.join(node.name, name)

    # The pass runs backwards. A node is observable if an observable node reads its result, or if
    # it writes to memory that the caller or a later observable node can see.
    read = set(value_names([graph.output]))
    fetched = [node.name for node in graph.nodes if node.operator == FETCH]
    visible = {aliases.group_of(name) for name in (*read, *graph.inputs, *fetched)}
    observable = []
    for node in reversed(graph.nodes):
        written = map(aliases.group_of, _written_values(node, operators))
        if node.name in read or not visible.isdisjoint(written):
            observable.append(node)
            arguments = value_names(node.arguments())
            read.update(arguments)
            visible.update(map(aliases.group_of, arguments))
    return observable


def _aliased_values(node: Node, operators: Sequence[Operator]) -> list[str]:
    """The values that the node's result may be a view of. Where no schema says, that is any."""
    if node.operator == FETCH:
        return []
    operator = operators[node.operator]
    if may_return_undeclared_view(operator):
        return value_names(node.arguments())
    return value_names(aliased_arguments(operator, node))


def _written_values(node: Node, operators: Sequence[Operator]) -> list[str]:
    if node.operator == FETCH:
        return []
    return value_names(written_arguments(operators[node.operator], node))


class _AliasGroups:
    """A union-find structure over the values of a graph. Those in one group may share memory."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def group_of(self, name: str) -> str:
        """The name of the value that represents the group."""
        path = []
        while name in self._parents:
            path.append(name)
            name = self._parents[name]
        self._parents.update(dict.fromkeys(path, name))
        return name

    def join(self, one: str, other: str) -> None:
        group = self.group_of(one)
        other_group = self.group_of(other)
        if group != other_group:
            self._parents[group] = other_group
