"""A TorchScript module to a file's contents."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from torchcask import compat
from torchcask.errors import CaskError, UnsupportedError, placed
from torchcask.limits import MAX_PATH_DEPTH, check_limit
from torchcask.operators.linking import opsets
from torchcask.operators.substitutes import ORIGINALS
from torchcask.runtime.script_table import ScriptTable
from torchcask.schema import arguments as a
from torchcask.schema.arguments import Argument
from torchcask.schema.contents import Contents
from torchcask.schema.manifest import Role
from torchcask.schema.program import Operator
from torchcask.schema.script import Block, Object, Script, Shapes, Statement
from torchcask.schema.table import Table
from torchcask.script import probes
from torchcask.script.probes import WAS_CONSTANT, C
from torchcask.script.shapes import ShapeEncoder
from torchcask.script.state import StateEncoder, source_location
from torchcask.tensors.encoding import Home

_KEPT_CALL = "prim::KeptCallMethod"


def encode_script(
    module: Any,
    opset_version: Mapping[str, int] | None,
    find_homes: Callable[[list[tuple[str, Role, torch.Tensor]]], Home] | None = None,
) -> Contents:
    """Encodes a module, or a function as the `forward` of one.

    `find_homes` is given the weights of a module from a file, and knows their saved devices.
    """
    table = ScriptTable()
    is_function = isinstance(module, C.ScriptFunction)
    state = StateEncoder(module if is_function else module._c, table)
    bodies = _Bodies(state)
    if is_function:
        root = Object(bodies.encode_function(module), ())
    else:
        state.module(module, module._c, "")
        root = table.objects.pop()  # The graphs may add objects, and the root must be the last.
    shapes = bodies.encode_methods()
    script = Script(
        opset_version=opsets(opset_version),
        torch_version=compat.TORCH_VERSION,
        operators=tuple(bodies.operators.rows),
        types=tuple(state.types.rows),
        objects=(*table.objects, root),
    )
    return table.finish(script, shapes, find_homes(table.weights) if find_homes else None)


class _Bodies:
    def __init__(self, state: StateEncoder) -> None:
        self._state = state
        self.operators: Table[Operator] = Table()
        self._shapes = ShapeEncoder()
        self._substitutes = {op.name(): stored for op, stored in ORIGINALS.items()}
        self._rows: list[int | None] = []
        self._shape_rows: dict[
            int, list[tuple[int | None, ...]]
        ] = {}  # of each method, by its type

    def encode_function(self, function: Any) -> int:
        """Returns the row of a module type whose `forward` is the function."""
        types = self._state.types
        index = types.function_holder(function.name)
        signature = types.method(function.schema, has_self=False)
        with placed(f"function {function.name}"):
            body = self._encode(function.graph, index, has_self=False)
        method = replace(signature, name="forward", body=body)
        types.rows[index] = replace(types.rows[index], methods=(method,))
        return index

    def encode_methods(self) -> Shapes:
        """Gives every type its methods, and returns the shapes of their values."""
        types = self._state.types
        shape_rows = self._shape_rows
        # The list grows meanwhile, as the bodies turn up more classes.
        for index, instance in types.pending:
            owner = types.rows[index].name.removeprefix("__torch__.")
            methods = []
            for name in instance._method_names():
                method = instance._get_method(name)
                arguments = method.schema.arguments
                is_static = not arguments or arguments[0].type != instance._type()
                if is_static:  # Its callers have it inlined.
                    continue
                signature = types.method(method.schema)
                with placed(f"method {owner}.{name}"):
                    body = self._encode(method.graph, index)
                methods.append(replace(signature, body=body))
            types.rows[index] = replace(types.rows[index], methods=tuple(methods))
        in_order = (rows for index in sorted(shape_rows) for rows in shape_rows[index])
        return Shapes(tuple(self._shapes.table.rows), tuple(in_order))

    def _encode(self, graph: Any, owner: int, has_self: bool = True) -> Block:
        """The body of a method of the type `owner`. The shapes of its values are noted."""
        self._rows = [] if has_self else [None]
        body = self._block(_without_function_calls(graph), {})
        has_shapes = any(row is not None for row in self._rows)
        self._shape_rows.setdefault(owner, []).append(tuple(self._rows) if has_shapes else ())
        return body if has_self else replace(body, inputs=(owner, *body.inputs))

    def _define(self, values: Any, numbers: dict[int, int]) -> tuple[int, ...]:
        types = []
        for value in values:
            numbers[value.unique()] = len(self._rows)
            jit_type = value.type()
            self._rows.append(self._shapes.encode(jit_type))
            types.append(self._state.types.encode(jit_type))
        return tuple(types)

    def _block(self, block: Any, numbers: dict[int, int]) -> Block:
        inputs = self._define(block.inputs(), numbers)
        statements = []
        for node in block.nodes():
            is_unused = node.kind() == "prim::Constant" and not node.hasUses()
            if is_unused and node.output().type().kind() == "FunctionType":
                continue  # Its calls were inlined.
            if _is_part_of_constant(node):
                continue
            try:
                statements.append(self._statement(node, numbers))
            except CaskError:
                location = "" if any(node.blocks()) else source_location(node)
                if not location:
                    raise
                with placed(f"at {location}"):
                    raise
        return Block(inputs, tuple(statements), tuple(numbers[v.unique()] for v in block.outputs()))

    def _statement(self, node: Any, numbers: dict[int, int]) -> Statement:
        kind = node.kind().replace(_KEPT_CALL, "prim::CallMethod")
        if node.hasAttribute(WAS_CONSTANT):
            outputs = self._define(node.outputs(), numbers)
            operator = self.operators.add(Operator("prim::Constant"))
            return Statement(operator, (), outputs, {"value": self._constant(node)})
        if kind in ("prim::PythonOp", "prim::IgnoredPythonOp"):
            function = node.pyname() if kind == "prim::PythonOp" else ""
            raise UnsupportedError(
                f"it calls the Python function {function!r}{_defined_at(node)}. Script that "
                "function, or make it a torch.library operator."
            )
        inputs = tuple(numbers[value.unique()] for value in node.inputs())
        outputs = self._define(node.outputs(), numbers)
        blocks = [self._block(block, numbers) for block in node.blocks()]
        attributes: dict[str, Argument] = {}
        if kind == "prim::Constant":
            attributes["value"] = self._constant(node)
        for name in node.attributeNames() if kind != "prim::Constant" else ():
            if node.kindOf(name) == "g":
                blocks.append(self._block(_without_function_calls(node.g(name)), {}))
            elif name != "warn_id":  # That is a count that the process keeps.
                attributes[name] = self._attribute(node, name)
        return Statement(
            self._operator(node, kind), inputs, outputs, attributes or None, tuple(blocks)
        )

    def _operator(self, node: Any, kind: str) -> int:
        schema = node.schema()
        if schema == "(no schema)":
            return self.operators.add(Operator(kind))
        return self.operators.add(
            self._substitutes.get(kind) or Operator(schema.partition("(")[0], schema)
        )

    def _constant(self, node: Any) -> Argument:
        kind = node.output().type().kind()
        if kind in ("ListType", "DictType", "TupleType", "EnumType", "ClassType"):
            return self._state.value(probes.of_constant(node), None)
        return self._state.plain(node.output().toIValue() if node.hasAttributes() else None)

    def _attribute(self, node: Any, name: str) -> Argument:
        match node.kindOf(name):
            case "i":
                return int(node.i(name))
            case "s":
                return a.Text(node.s(name))
            case "tys":
                return a.List(tuple(map(self._state.types.encode, node.tys(name))))
        raise UnsupportedError(
            f"{node.kind()} has the attribute {name!r}, which only an optimizer adds. Save the "
            "module from before it was optimized."
        )


def _is_part_of_constant(node: Any) -> bool:
    """Whether its result goes only into a container that a load has built for a constant."""
    if node.kind() != "prim::Constant" and not node.hasAttribute(WAS_CONSTANT):
        return False
    uses = node.output().uses()
    return bool(uses) and all(use.user.hasAttribute(WAS_CONSTANT) for use in uses)


def _defined_at(node: Any) -> str:
    """Where the user wrote the Python function that a node calls, for a message."""
    function = node.pyobj() if node.kind() == "prim::PythonOp" else None
    if not hasattr(function, "__code__"):  # It may be the `apply` of an autograd Function.
        function = getattr(getattr(function, "__self__", None), "forward", None)
    code = getattr(function, "__code__", None)
    if code is None or "/torch/" in code.co_filename:
        return ""
    return f" (defined at {code.co_filename}, line {code.co_firstlineno})"


def _without_function_calls(graph: Any) -> Any:
    """Free functions are inlined, as Python cannot make their types. Methods stay calls."""
    if not graph.findNode("prim::CallFunction"):
        return graph
    graph = graph.copy()
    # torch inlines a function as it has prepared it to run, and keeps that form. Under autocast it
    # has casts added. If it was first run with the optimizer off, it still has its own calls.
    with torch.jit._fuser.optimized_execution(True), torch._C._DisableAutocast():
        for depth in itertools.count():
            check_limit("the depth of calls", depth, MAX_PATH_DEPTH)
            _keep_method_calls(graph)
            torch._C._jit_pass_inline(graph)
            if not graph.findNode("prim::CallFunction"):
                break
    return graph


def _keep_method_calls(graph: Any) -> None:
    """Renames them, so that the inliner passes them by."""
    for call in graph.findAllNodes("prim::CallMethod"):
        kept = graph.create(_KEPT_CALL, list(call.inputs())).s_("name", call.s("name"))
        kept.insertBefore(call).output().setType(call.output().type())
        call.replaceAllUsesWith(kept)
        call.destroy()
