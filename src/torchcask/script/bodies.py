"""The schema's blocks to TorchScript graphs, in the place of the declared methods' empty ones."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchcask.errors import InvalidError
from torchcask.operators.drift import departs_from_default
from torchcask.operators.linking import Linker
from torchcask.operators.policy import Policy
from torchcask.operators.twins import checked_twin
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.program import Operator
from torchcask.schema.script import SUBGRAPH_CALLS, Block, Script, Statement
from torchcask.schema.signatures import Signature, parse_signature
from torchcask.script.probes import C
from torchcask.script.shapes import ShapeDecoder
from torchcask.script.types import items_of


class Target(NamedTuple):
    """What a stored operator is here. `refit` is its schema if its arguments have moved."""

    kind: str
    schema: str | None
    refit: Any = None


def link_script(script: Script, policy: Policy) -> list[Target]:
    linker = Linker(policy, script.opset_version, script.torch_version)
    targets = []
    for index, stored in enumerate(script.operators):
        kind = stored.name.partition(".")[0]
        # TorchScript has overloads that `torch.ops` does not show, such as those on lists.
        schemas: Iterable[str | None] = map(str, C._jit_get_schemas_for_operator(kind))
        unchanged = stored.schema in schemas or (stored.namespace, stored.schema) == ("prim", None)
        is_plain = stored.namespace in ("aten", "prim") and not checked_twin(stored.name, None)
        if is_plain and unchanged and not linker.upgrades(stored):
            policy.check(stored)
            targets.append(Target(kind, stored.schema))
            continue
        link = linker.link(stored, functools.partial(_given, script, index))
        op, running = link.op, link.running
        if not isinstance(op, torch._ops.OpOverload):
            raise InvalidError(f"TorchScript cannot call {stored.name}")
        targets.append(Target(op._schema.name, str(op._schema), running and op._schema))
    return targets


def _given(script: Script, operator: int, signature: Signature) -> set[str]:
    """The parameters that some call sets to anything but a constant that is their default."""
    given: set[str] = set()

    def visit(block: Block, values: list[Argument]) -> None:
        values += ["unknown"] * len(block.inputs)
        for each in block.statements:
            if each.operator == operator:
                pairs = zip(signature.parameters, each.inputs, strict=False)
                given.update(p.name for p, value in pairs if departs_from_default(p, values[value]))
            values += [(each.attributes or {}).get("value", "unknown")] * len(each.outputs)
            for inner in each.blocks:
                visit(inner, values)

    for _, _, body in script.bodies():
        visit(body, [])
    return given


class BodyDecoder:
    def __init__(
        self,
        operators: Sequence[Operator],
        targets: Sequence[Target],
        types: Sequence[Any],
        value: Callable[[Argument], Any],
        shapes: ShapeDecoder | None,
    ) -> None:
        self._operators, self._targets, self._types = operators, targets, types
        self._value, self._shapes = value, shapes
        self._resolved: set[tuple[int, ...]] = set()
        self._warnings = itertools.count()

    def fill(self, graph: Any, body: Block, rows: Sequence[int | None]) -> None:
        """`rows` are the shapes of the values, or empty."""
        # The interpreter follows the source range of an `aten::warn` without testing it for null.
        # Python cannot set one, but can copy that of a compiled node.
        self._located = next(graph.outputs()).node()
        declared = list(graph.nodes())
        graph.eraseOutput(0)
        self._values: list[Any] = []
        self._kinds: list[int] = []
        self._define(graph.inputs(), body.inputs)
        self._statements(graph, graph.block(), body)
        for node in reversed(declared):
            node.destroy()
        graph.lint()
        for value, row in zip(self._values, rows, strict=False):
            if self._shapes and row is not None:
                value.setType(self._shapes.shaped(value.type(), row))

    def _define(self, values: Any, kinds: tuple[int, ...]) -> None:
        self._values += [
            value.setType(self._types[k]) for value, k in zip(values, kinds, strict=True)
        ]
        self._kinds += kinds

    def _statements(self, graph: Any, block: Any, stored: Block) -> None:
        end = block.returnNode()
        for statement in stored.statements:
            target = self._targets[statement.operator]
            if target.kind == "prim::Constant":
                value = self._value((statement.attributes or {})["value"])
                self._values.append(constant(graph, end, value, self._types[statement.outputs[0]]))
                self._kinds += statement.outputs
                continue
            inputs = [self._values[number] for number in statement.inputs]
            if target.refit:
                inputs = self._refitted(graph, end, statement, inputs, target.refit)
            node = graph.create(target.kind, inputs, len(statement.outputs)).insertBefore(end)
            node.copyMetadata(self._located)
            if target.kind == "aten::warn":  # without a number it warns on each turn of a loop
                node.i_("warn_id", next(self._warnings))
            self._define(node.outputs(), statement.outputs)
            if statement.attributes:
                self._set_attributes(node, statement.attributes)
            for inner in statement.blocks:
                self._block(graph, node, inner)
            self._check_overload(node, statement, target)
        for number in stored.outputs:
            block.registerOutput(self._values[number])

    def _block(self, graph: Any, node: Any, stored: Block) -> None:
        if node.kind() in SUBGRAPH_CALLS:
            node.g_("Subgraph", graph := C.Graph())
            block = graph.block()
        else:
            block = node.addBlock()
        self._define([block.addInputToBlock() for _ in stored.inputs], stored.inputs)
        self._statements(graph, block, stored)

    def _set_attributes(self, node: Any, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            if isinstance(value, a.Text):
                node.s_(name, value.text)
            elif isinstance(value, a.List):
                node.tys_(name, [self._types[index] for index in value.items])  # type: ignore[index]
            else:
                node.i_(name, value)

    def _check_overload(self, node: Any, statement: Statement, target: Target) -> None:
        """A node has only an operator's name. torch picks the overload by the inputs' types."""
        key = (statement.operator, *[self._kinds[number] for number in statement.inputs])
        if key not in self._resolved:
            if (found := node.schema()) != (target.schema or "(no schema)"):
                raise InvalidError(f"a call of {target.schema or target.kind} would reach {found}")
            self._resolved.add(key)

    def _refitted(
        self, graph: Any, end: Any, statement: Statement, inputs: list[Any], schema: Any
    ) -> list[Any]:
        stored = parse_signature(self._operators[statement.operator].schema or "").parameters
        given = {parameter.name: value for parameter, value in zip(stored, inputs, strict=True)}
        return [
            given.get(each.name) or constant(graph, end, each.default_value, each.type)
            for each in schema.arguments
        ]


def constant(graph: Any, end: Any, value: Any, jit_type: Any) -> Any:
    """Python cannot say what an empty list is of, so containers are built from their items."""
    kind = jit_type.kind()
    if kind == "OptionalType" and value is not None:
        return constant(graph, end, value, items_of(jit_type)[0])
    if kind in ("ListType", "TupleType", "DictType"):
        types = items_of(jit_type) * (1 if kind == "TupleType" else len(value))
        items = [part for pair in value.items() for part in pair] if kind == "DictType" else value
        inputs = [constant(graph, end, item, t) for item, t in zip(items, types, strict=True)]
        node = graph.create(f"prim::{kind.removesuffix('Type')}Construct", inputs)
    else:
        node = graph.create("prim::Constant")
        if isinstance(value, torch.Tensor):
            node.t_("value", value.detach())
        elif kind == "TensorType":
            _, traced = _wrapped_number(value, repr(value))
            node.copyAttributes(traced)
        elif type(value) in _SETTERS:
            plain = str(value) if isinstance(value, torch.device) else value
            getattr(node, _SETTERS[type(value)])("value", plain)
        elif value is not None:
            node.ival_("value", value)
    return node.insertBefore(end).output().setType(jit_type)


@functools.lru_cache(maxsize=1024, typed=True)
def _wrapped_number(value: complex, _spelled: str) -> tuple[Any, Any]:
    """A graph, and its constant: a tensor that counts as a Python number when dtypes are promoted.

    That is what tracing `x * 2.5` records, and nothing else in Python can make one.
    """
    example = torch.ones((), device="cpu")
    graph, _ = C._create_graph_by_tracing(
        lambda x: x * value, (example,), lambda _: "", False, False
    )
    return graph, graph.findNode("aten::mul").inputsAt(1).node()


_SETTERS = {bool: "i_", int: "i_", float: "f_", complex: "c_", str: "s_", torch.device: "s_"}
