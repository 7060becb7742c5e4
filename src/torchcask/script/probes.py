"""Looks inside TorchScript values by running tiny graphs on them.

Python cannot be handed an object or an enum whose class it lacks, and gets only copies of lists.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchcask.script.native import JitGraph, JitNode, JitType, JitValue, NativeModule

# torch's bindings, without their stubs, which lack much of TorchScript.
C: Any = torch._C
# The attribute of a node that builds what the file has as one constant.
WAS_CONSTANT = "was_constant"


class Probe(NamedTuple):
    """A TorchScript value, held as the steps that compute it.

    Attributes:
        type: The value's type.
        owner: The module that the steps start from, or None if they start from a constant.
        build: Adds the steps to a graph, given the input that is `owner`, and returns their result.
    """

    type: JitType
    owner: NativeModule | None
    build: Callable[[JitGraph, JitValue], JitValue]

    def then(self, kind: str, result: JitType, *constants: Any, name: str | None = None) -> "Probe":
        """The result of the operator `kind` on this value and `constants`.

        `result` is its type, and `name` the node's attribute of that name, as `prim::GetAttr` has.
        """

        def build(graph: JitGraph, owner: JitValue) -> JitValue:
            inputs = [self.build(graph, owner), *map(graph.insertConstant, constants)]
            node = graph.insertNode(graph.create(kind, inputs))
            if name:
                node.s_("name", name)
            return node.output().setType(result)

        return Probe(result, self.owner, build)

    def read(self) -> Any:
        """Runs the steps, and returns the value as Python sees it."""
        graph = C.Graph()
        if self.owner is None:
            graph.registerOutput(self.build(graph, None))
            return C._jit_interpret_graph(graph, ())
        owner = graph.addInput().setType(self.owner._type())
        graph.registerOutput(self.build(graph, owner))
        return C._jit_interpret_graph(graph, (self.owner,))

    def address(self, any_class: JitType) -> int:
        """A number that tells one mutable value from another.

        The schema of `prim::id` takes only objects, so the value is first cast to `any_class`.
        """
        as_object = self.then("prim::unchecked_cast", any_class)
        return int(as_object.then("prim::id", C.IntType.get()).read())


def of_module(module: NativeModule) -> Probe:
    return Probe(type=module._type(), owner=module, build=lambda _, owner: owner)


def of_constant(node: JitNode) -> Probe:
    """For a `prim::Constant`, or a node that builds a container of constants."""

    def build(graph: JitGraph, _: JitValue) -> JitValue:
        inputs = [of_constant(value.node()).build(graph, None) for value in node.inputs()]
        copy = graph.insertNode(graph.create(node.kind(), inputs))
        copy.copyAttributes(node)
        return copy.output().setType(node.output().type())

    return Probe(type=node.output().type(), owner=None, build=build)
