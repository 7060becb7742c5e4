"""Looks inside TorchScript values by running tiny graphs on them.

Python cannot be handed an object or an enum whose class it lacks, and gets only copies of lists.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

C: Any = torch._C
_Build = Callable[[Any, Any], Any]  # from a graph and its input to a value in it


class Probe(NamedTuple):
    """A value, as the way to it from `owner`: a module, or nothing for a constant."""

    type: Any
    owner: Any
    build: _Build

    def then(self, kind: str, result: Any, *constants: Any, name: str | None = None) -> "Probe":
        def build(graph: Any, start: Any) -> Any:
            inputs = [self.build(graph, start), *map(graph.insertConstant, constants)]
            node = graph.insertNode(graph.create(kind, inputs))
            return (node.s_("name", name) if name else node).output().setType(result)

        return Probe(result, self.owner, build)

    def read(self) -> Any:
        graph = C.Graph()
        start = None if self.owner is None else graph.addInput().setType(self.owner._type())
        graph.registerOutput(self.build(graph, start))
        return C._jit_interpret_graph(graph, () if self.owner is None else (self.owner,))

    def address(self, any_class: Any) -> int:
        """Tells one mutable value from another. `prim::id` takes only objects, by its schema."""
        return int(
            self.then("prim::unchecked_cast", any_class).then("prim::id", C.IntType.get()).read()
        )


def of_module(module: Any) -> Probe:
    return Probe(module._type(), module, lambda _, start: start)


def of_constant(node: Any) -> Probe:
    def build(graph: Any, _: Any) -> Any:
        copy = graph.insertNode(graph.create("prim::Constant"))
        copy.copyAttributes(node)
        return copy.output().setType(node.output().type())

    return Probe(node.output().type(), None, build)
