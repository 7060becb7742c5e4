"""The schema's blocks to TorchScript graphs, which replace the declared methods' empty bodies."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from torchcask.errors import InvalidError
from torchcask.operators.linking import Linker
from torchcask.operators.policy import Policy
from torchcask.operators.twins import checked_twin
from torchcask.runtime.script_facts import as_constant, given_parameters
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.program import Operator
from torchcask.schema.script import SUBGRAPH_CALLS, Block, Script, Statement
from torchcask.schema.signatures import parse_signature
from torchcask.script.native import JitBlock, JitGraph, JitNode, JitSchema, JitType, JitValue
from torchcask.script.probes import WAS_CONSTANT, C
from torchcask.script.shapes import ShapeDecoder
from torchcask.script.types import items_of

# The method of a node that sets an attribute of each Python type.
_SETTERS = {bool: "i_", int: "i_", float: "f_", complex: "c_", str: "s_", torch.device: "s_"}


class Target(NamedTuple):
    """The operator in this process that a stored one is linked to."""

    kind: str  # its name without the overload, which is all that a node has
    schema: str | None
    refit: JitSchema | None = None  # its schema, if the stored arguments must be fitted to it


def link_script(script: Script, policy: Policy) -> list[Target]:
    """Finds the target of each of the script's operators, or refuses."""
    linker = Linker(policy, script.opset_version, script.torch_version)
    targets = []
    for index, stored in enumerate(script.operators):
        kind = stored.name.partition(".")[0]
        if _is_unchanged_builtin(stored, kind) and not linker.upgrades(stored):
            policy.check(stored)
            targets.append(Target(kind, stored.schema))
            continue
        link = linker.link(stored, functools.partial(given_parameters, script, index))
        if not isinstance(link.op, torch._ops.OpOverload):
            raise InvalidError(f"TorchScript cannot call {stored.name}")
        schema = link.op._schema
        targets.append(Target(schema.name, str(schema), refit=schema if link.running else None))
    return targets


def _is_unchanged_builtin(stored: Operator, kind: str) -> bool:
    """Whether TorchScript itself has the operator as it was saved, and it needs no added checks."""
    if stored.namespace not in ("aten", "prim") or checked_twin(stored.name, None):
        return False
    if stored.schema is None:
        return stored.namespace == "prim"
    # TorchScript has overloads that `torch.ops` does not show, such as those on lists.
    return stored.schema in map(str, C._jit_get_schemas_for_operator(kind))


class BodyDecoder:
    """Builds the graphs of a script's methods, one after another."""

    def __init__(
        self,
        operators: Sequence[Operator],
        targets: Sequence[Target],
        types: Sequence[JitType],
        value: Callable[[Argument], Any],
        shapes: ShapeDecoder | None,
    ) -> None:
        """`value` decodes a constant."""
        self._operators = operators
        self._targets = targets
        self._types = types
        self._decode_value = value
        self._shapes = shapes
        # The calls that reach the right overload, each as its operator and its inputs' types.
        self._checked_calls: set[tuple[int, ...]] = set()
        self._warning_ids = itertools.count()
        # These belong to the method that is being built.
        self._values: list[JitValue] = []
        self._value_types: list[int] = []
        self._node_with_source: JitNode = None

    def fill(self, graph: JitGraph, body: Block, rows: Sequence[int | None]) -> None:
        """Replaces the nodes of `graph`. `rows` gives each value's row of shapes, or is empty."""
        # The interpreter follows the source range of an `aten::warn` without testing it for null.
        # Python cannot set one, but can copy that of a compiled node.
        self._node_with_source = next(graph.outputs()).node()
        self._values = []
        self._value_types = []
        old_nodes = list(graph.nodes())
        graph.eraseOutput(0)
        self._define(graph.inputs(), body.inputs)
        self._fill_block(graph, graph.block(), body)
        for node in reversed(old_nodes):
            node.destroy()
        graph.lint()
        if self._shapes:
            for value, row in zip(self._values, rows, strict=False):
                if row is not None:
                    value.setType(self._shapes.shaped(value.type(), row))

    def _define(self, values: Iterable[JitValue], types: tuple[int, ...]) -> None:
        """Gives new values their types and their numbers."""
        for value, index in zip(values, types, strict=True):
            self._values.append(value.setType(self._types[index]))
        self._value_types += types

    def _fill_block(self, graph: JitGraph, block: JitBlock, stored: Block) -> None:
        end = block.returnNode()
        for statement in stored.statements:
            target = self._targets[statement.operator]
            if target.kind == "prim::Constant":
                value = self._decode_value((statement.attributes or {})["value"])
                jit_type = self._types[statement.outputs[0]]
                self._values.append(_insert_constant(graph, end, value, jit_type))
                self._value_types += statement.outputs
                continue
            inputs = [self._values[number] for number in statement.inputs]
            if target.refit:
                inputs = self._refit_inputs(graph, end, statement, inputs, target.refit)
            node = graph.create(target.kind, inputs, len(statement.outputs))
            node.insertBefore(end)
            node.copyMetadata(self._node_with_source)
            if target.kind == "aten::warn":
                # Without an id of its own, the node would warn on each turn of a loop.
                node.i_("warn_id", next(self._warning_ids))
            self._define(node.outputs(), statement.outputs)
            if statement.attributes:
                self._set_attributes(node, statement.attributes)
            for inner in statement.blocks:
                self._add_block(graph, node, inner)
            self._check_overload(node, statement, target)
        for number in stored.outputs:
            block.registerOutput(self._values[number])

    def _add_block(self, graph: JitGraph, node: JitNode, stored: Block) -> None:
        if node.kind() in SUBGRAPH_CALLS:
            graph = C.Graph()
            node.g_("Subgraph", graph)
            block = graph.block()
        else:
            block = node.addBlock()
        inputs = [block.addInputToBlock() for _ in stored.inputs]
        self._define(inputs, stored.inputs)
        self._fill_block(graph, block, stored)

    def _set_attributes(self, node: JitNode, attributes: Mapping[str, Argument]) -> None:
        for name, value in attributes.items():
            if isinstance(value, a.Text):
                node.s_(name, value.text)
            elif isinstance(value, a.List):  # of types, as `prim::isinstance` has
                indices = cast("tuple[int, ...]", value.items)
                node.tys_(name, [self._types[index] for index in indices])
            else:
                node.i_(name, value)

    def _check_overload(self, node: JitNode, statement: Statement, target: Target) -> None:
        """Checks that the overload which torch picks by the inputs' types is the linked one."""
        input_types = [self._value_types[number] for number in statement.inputs]
        call = (statement.operator, *input_types)
        if call in self._checked_calls:
            return
        picked = node.schema()
        if picked != (target.schema or "(no schema)"):
            raise InvalidError(f"a call of {target.schema or target.kind} would reach {picked}")
        self._checked_calls.add(call)

    def _refit_inputs(
        self,
        graph: JitGraph,
        end: JitNode,
        statement: Statement,
        inputs: list[JitValue],
        schema: JitSchema,
    ) -> list[JitValue]:
        """Puts the inputs in the order of `schema`. A parameter that is new gets its default."""
        stored = parse_signature(self._operators[statement.operator].schema or "")
        names = [parameter.name for parameter in stored.parameters]
        given = dict(zip(names, inputs, strict=True))
        refitted = []
        for each in schema.arguments:
            if each.name in given:
                refitted.append(given[each.name])
            else:
                refitted.append(_insert_constant(graph, end, each.default_value, each.type))
        return refitted


def _insert_constant(graph: JitGraph, end: JitNode, value: Any, jit_type: JitType) -> JitValue:
    """Inserts the nodes for a constant before `end`."""
    kind = jit_type.kind()
    if kind == "OptionalType" and value is not None:
        return _insert_constant(graph, end, value, items_of(jit_type)[0])
    if kind in ("ListType", "TupleType", "DictType"):
        node = _container_node(graph, end, value, jit_type).i_(WAS_CONSTANT, 1)
    else:
        node = graph.create("prim::Constant")
        if isinstance(value, torch.Tensor):
            node.t_("value", as_constant(value))
        elif kind == "TensorType":
            node.copyAttributes(_wrapped_number(value, repr(value)).node)
        elif type(value) in _SETTERS:
            set_attribute = getattr(node, _SETTERS[type(value)])
            set_attribute("value", str(value) if isinstance(value, torch.device) else value)
        elif value is not None:
            node.ival_("value", value)
    return node.insertBefore(end).output().setType(jit_type)


def _container_node(graph: JitGraph, end: JitNode, value: Any, jit_type: JitType) -> JitNode:
    """A node that builds a container from its items.

    It cannot be one constant, because Python has no way to give an empty list an item type.
    """
    kind = jit_type.kind()
    types = items_of(jit_type)
    if kind != "TupleType":
        types = types * len(value)
    items = itertools.chain.from_iterable(value.items()) if kind == "DictType" else value
    inputs = []
    for item, item_type in zip(items, types, strict=True):
        inputs.append(_insert_constant(graph, end, item, item_type))
    return graph.create(f"prim::{kind.removesuffix('Type')}Construct", inputs)


class _TracedConstant(NamedTuple):
    node: JitNode
    graph: JitGraph  # the node lives only as long as its graph


@functools.lru_cache(maxsize=1024, typed=True)
def _wrapped_number(value: complex, _spelled: str) -> _TracedConstant:
    """A constant tensor that counts as a Python number when dtypes are promoted.

    Tracing `x * 2.5` records one, and nothing else in Python can make one. `_spelled` keeps 0.0 and
    -0.0 apart in the cache.
    """
    example = torch.ones((), device="cpu")
    graph, _ = C._create_graph_by_tracing(
        lambda x: x * value, (example,), lambda _: "", False, False
    )
    factor = graph.findNode("aten::mul").inputsAt(1)
    return _TracedConstant(factor.node(), graph)
