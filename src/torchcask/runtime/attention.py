"""Lets a graph's views of an attention result work with the strides of any attention kernel.

torch picks the kernel at run time, by device and dtype, and each lays out its result in its own
way. Export leaves out a `contiguous()` that did nothing on the kernel that it saw. So the common
`attention(...).transpose(1, 2).contiguous().view(...)` can fail on another device.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from torchcask.operators.naming import Op
from torchcask.schema.arguments import value_names
from torchcask.schema.program import FETCH, Graph, Node, Operator, Program

_ATTENTION = "aten::scaled_dot_product_attention"
_VIEW = "aten::view"
# The strides of these operators' results follow those of their first argument.
_FOLLOWING_STRIDES = frozenset(
    (
        "aten::add.Tensor",
        "aten::dropout",
        "aten::mul.Tensor",
        "aten::permute",
        "aten::to.dtype",
        "aten::transpose.int",
        "aten::type_as",
    )
)
# These take a tensor, but neither read its elements nor return a view of them.
_READING_METADATA = frozenset(("aten::_assert_tensor_metadata", "aten::sym_size.int"))


def for_any_kernel(program: Program, ops: Sequence[Op]) -> tuple[Program, Sequence[Op]]:
    """The program and its operators, with `reshape` for each view of an attention result."""
    names = [operator.name for operator in program.operators]
    if _ATTENTION not in names or _VIEW not in names:
        return program, ops
    views = {id(node) for _, graph in program.graph.walk() for node in _views(graph, names)}
    if not views:
        return program, ops

    def reshaping(node: Node) -> Node:
        return replace(node, operator=len(names)) if id(node) in views else node

    operators = (*program.operators, Operator("aten::reshape"))
    changed = replace(program, operators=operators, graph=program.graph.map_nodes(reshaping))
    return changed, [*ops, torch.ops.aten.reshape.default]


def _views(graph: Graph, names: Sequence[str]) -> list[Node]:
    """The views of attention results whose memory nothing else sees, so that a copy is as good."""
    sources: dict[str, list[str]] = {}  # for each value, the chain from the attention to itself
    chains: list[tuple[Node, list[str]]] = []
    calls = [node for node in graph.nodes if node.operator != FETCH]
    for node in calls:
        name = names[node.operator]
        if name == _ATTENTION:
            sources[node.name] = [node.name]
        elif node.args and isinstance(node.args[0], str) and node.args[0] in sources:
            # Each link is taken once, as a value with a second use rules its chain out anyway.
            if name == _VIEW and not node.kwargs:
                chains.append((node, sources.pop(node.args[0])))
            elif name in _FOLLOWING_STRIDES:
                sources[node.name] = sources.pop(node.args[0])
                sources[node.name].append(node.name)
    if not chains:
        return []

    uses = Counter(value_names([graph.output]))
    for node in calls:
        if names[node.operator] not in _READING_METADATA:
            uses.update(value_names(node.arguments()))
    return [view for view, chain in chains if all(uses[value] == 1 for value in chain)]
