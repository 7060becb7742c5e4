"""Which nodes a caller can tell were run: those that reach an output, a weight or an input."""

from collections.abc import Iterable, Sequence

from torchcask.schema.arguments import Argument, List, leaves
from torchcask.schema.program import FETCH, Graph, Node, Operator, Program
from torchcask.schema.signatures import parse_signature


def observable_nodes(program: Program) -> list[Node]:
    """Those of the graphs inside too. Where it cannot tell, it counts a node in."""
    return [
        node for _, graph in program.graph.walk() for node in _observable(graph, program.operators)
    ]


def _names(arguments: Iterable[Argument]) -> list[str]:
    return [leaf for leaf in leaves(List(tuple(arguments))) if isinstance(leaf, str)]


def _aliased(node: Node, operators: Sequence[Operator], mark: str = "") -> list[str]:
    """The values that the result may be a view of; with the mark `!`, those that it writes to."""
    operator = None if node.operator == FETCH else operators[node.operator]
    if operator is None or operator.schema is None:
        may_write = operator is not None and operator.namespace not in ("python", "torch")
        return _names(node.arguments()) if may_write or not mark else []
    signature = parse_signature(operator.schema)
    given = signature.bind(node)
    return _names(
        given.get(each.name) for each in signature.parameters if each.alias and mark in each.alias
    )


def _observable(graph: Graph, operators: Sequence[Operator]) -> list[Node]:
    memory = _Memory()
    for node in graph.nodes:
        for name in _aliased(node, operators):
            memory.join(node.name, name)
    # Going backwards: the values that something observable reads, and the memory that they lie in.
    read = set(_names([graph.output]))
    fetched = [node.name for node in graph.nodes if node.operator == FETCH]
    watched = set(map(memory.of, (*read, *graph.inputs, *fetched)))
    found = []
    for node in reversed(graph.nodes):
        written = map(memory.of, _aliased(node, operators, "!"))
        if node.name in read or not watched.isdisjoint(written):
            found.append(node)
            arguments = _names(node.arguments())
            read.update(arguments)
            watched.update(map(memory.of, arguments))
    return found


class _Memory:
    """Groups the values that may share memory, as disjoint sets."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def of(self, name: str) -> str:
        """The value that stands for the group."""
        path = []
        while name in self._parents:
            path.append(name)
            name = self._parents[name]
        self._parents.update(dict.fromkeys(path, name))
        return name

    def join(self, one: str, other: str) -> None:
        if self.of(one) != self.of(other):
            self._parents[self.of(one)] = self.of(other)
