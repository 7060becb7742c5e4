"""The rules for the body of a TorchScript method.

torch's interpreter trusts each node to have the inputs, outputs and blocks that its operator needs,
and reads past its stack if one does not. So these are checked before torch sees a graph.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

from torchcask.errors import InvalidError
from torchcask.limits import MAX_PATH_DEPTH, check_limit
from torchcask.schema.arguments import Argument, List, Text
from torchcask.schema.program import Operator
from torchcask.schema.script import (
    PACKED_CLASSES,
    SUBGRAPH_CALLS,
    Block,
    Field,
    Method,
    Script,
    ScriptType,
    Statement,
)
from torchcask.schema.signatures import parse_signature
from torchcask.schema.verifier import require, verify_argument, verify_index

# Stands for the type of an input or output that a statement does not have.
_MISSING = ScriptType("None")
_TUPLES = ("Tuple", "NamedTuple")


class MethodKey(NamedTuple):
    owner: int  # a row of `Script.types`
    name: str


def verify_body(body: Block, script: Script, references: Container[str]) -> set[MethodKey]:
    """Checks a method's body, and returns the methods that it calls."""
    checker = _Checker(script, references)
    checker.verify_block(body, visible=set(), depth=0)
    return checker.calls


class _Checker:
    """Walks one method. Each `fits_...` says whether a statement is well formed."""

    def __init__(self, script: Script, references: Container[str]) -> None:
        self._script = script
        self._references = references
        self._value_types: list[int] = []
        self.calls: set[MethodKey] = set()

    def verify_block(self, block: Block, visible: set[int], depth: int) -> None:
        """`visible` holds the values that are in scope. The block's own leave it at the end."""
        check_limit("the nesting of blocks", depth, MAX_PATH_DEPTH)
        own = list(self._define(block.inputs))
        visible.update(own)
        operators = self._script.operators
        for statement in block.statements:
            verify_index(statement.operator, operators, "operator")
            operator = operators[statement.operator]
            require(visible.issuperset(statement.inputs), "a value is used before it is defined")
            outputs = self._define(statement.outputs)
            for inner in statement.blocks:
                scope = set() if operator.name in SUBGRAPH_CALLS else visible
                self.verify_block(inner, scope, depth + 1)
            if statement.attributes:
                for attribute in statement.attributes.values():
                    verify_argument(attribute, self._references)
            if not self._fits(statement, operator):
                raise InvalidError(f"a {operator.name} has the wrong inputs, outputs or blocks")
            own += outputs
            visible.update(outputs)
        require(visible.issuperset(block.outputs), "a value is used before it is defined")
        visible.difference_update(own)

    def _define(self, types: tuple[int, ...]) -> range:
        """Numbers new values of these types."""
        for index in types:
            verify_index(index, self._script.types, "type")
        start = len(self._value_types)
        self._value_types += types
        return range(start, len(self._value_types))

    def _fits(self, statement: Statement, operator: Operator) -> bool:
        primitive = operator.name.partition(".")[0].removeprefix("prim::")
        if primitive in _CONTROL_FLOW_RULES:
            return _CONTROL_FLOW_RULES[primitive](statement)
        if statement.blocks:
            return False
        if primitive in _RULES:
            return _RULES[primitive](self, statement)
        return _fits_schema(statement, operator.schema)

    def _first_input_type(self, statement: Statement) -> ScriptType:
        if not statement.inputs:
            return _MISSING
        return self._script.types[self._value_types[statement.inputs[0]]]

    def _only_output_type(self, statement: Statement) -> ScriptType:
        if len(statement.outputs) != 1:
            return _MISSING
        return self._script.types[statement.outputs[0]]

    # Objects

    def fits_create_object(self, statement: Statement) -> bool:
        return not statement.inputs and self._only_output_type(statement).kind == "Class"

    def fits_get_attr(self, statement: Statement) -> bool:
        field = self._named_field(statement)
        if field is None or not _has(statement, inputs=1, outputs=1):
            return False
        if self._only_output_type(statement).kind in ("Class", "Module", "Packed"):
            # The interpreter finds an object's slots by the type that the graph declares for it.
            return statement.outputs[0] == field.type
        return True

    def fits_set_attr(self, statement: Statement) -> bool:
        return self._named_field(statement) is not None and _has(statement, inputs=2, outputs=0)

    def _named_field(self, statement: Statement) -> Field | None:
        owner = self._first_input_type(statement)
        name = _attribute(statement, "name")
        if owner.kind == "NamedTuple" or type(name) is not Text:
            return None
        for field in owner.fields:
            if field.name == name.text:
                return field
        return None

    def fits_call_method(self, statement: Statement) -> bool:
        name = _attribute(statement, "name")
        if len(statement.outputs) != 1 or type(name) is not Text:
            return False
        receiver = self._first_input_type(statement)
        if receiver.kind == "Packed":
            return name.text in PACKED_CLASSES[receiver.name].methods and len(statement.inputs) == 1
        method = self._record_call(statement, name.text)
        return method is not None and len(statement.inputs) == 1 + len(method.parameters)

    def fits_enter(self, statement: Statement) -> bool:
        method = self._record_call(statement, "__enter__")
        return method is not None and _has(statement, inputs=1, outputs=1)

    def fits_exit(self, statement: Statement) -> bool:
        method = self._record_call(statement, "__exit__")
        return method is not None and _has(statement, inputs=1, outputs=1)

    def _record_call(self, statement: Statement, name: str) -> Method | None:
        """Finds a method of the statement's first input, and adds it to `calls`."""
        for method in self._first_input_type(statement).methods:
            if method.name == name:
                owner = self._value_types[statement.inputs[0]]
                self.calls.add(MethodKey(owner, name))
                return method
        return None

    # Containers

    def fits_tuple_construct(self, statement: Statement) -> bool:
        made = self._only_output_type(statement)
        return made.kind in _TUPLES and len(statement.inputs) == _tuple_length(made)

    def fits_tuple_unpack(self, statement: Statement) -> bool:
        taken = self._first_input_type(statement)
        return taken.kind in _TUPLES and _has(statement, inputs=1, outputs=_tuple_length(taken))

    def fits_tuple_slice(self, statement: Statement) -> bool:
        begin = _attribute(statement, "beg")
        end = _attribute(statement, "end")
        if not (isinstance(begin, int) and isinstance(end, int)):
            return False
        length = _tuple_length(self._first_input_type(statement))
        return 0 <= begin <= end <= length and _has(statement, inputs=1, outputs=1)

    def fits_list_construct(self, statement: Statement) -> bool:
        return self._only_output_type(statement).kind == "List"

    def fits_list_unpack(self, statement: Statement) -> bool:
        return len(statement.inputs) == 1 and self._first_input_type(statement).kind == "List"

    def fits_dict_construct(self, statement: Statement) -> bool:
        return self._only_output_type(statement).kind == "Dict" and len(statement.inputs) % 2 == 0

    # Other primitives

    def fits_constant(self, statement: Statement) -> bool:
        return _has(statement, inputs=0, outputs=1) and "value" in (statement.attributes or ())

    def fits_constant_chunk(self, statement: Statement) -> bool:
        has_dim = isinstance(_attribute(statement, "dim"), int)
        chunks = _attribute(statement, "chunks")
        return len(statement.inputs) == 1 and has_dim and chunks == len(statement.outputs)

    def fits_isinstance(self, statement: Statement) -> bool:
        types = _attribute(statement, "types")
        if not isinstance(types, List) or not _has(statement, inputs=1, outputs=1):
            return False
        count = len(self._script.types)
        return all(type(index) is int and 0 <= index < count for index in types.items)


def _fits_if(statement: Statement) -> bool:
    if len(statement.inputs) != 1 or len(statement.blocks) != 2:
        return False
    results = len(statement.outputs)
    return all(_has(branch, inputs=0, outputs=results) for branch in statement.blocks)


def _fits_loop(statement: Statement) -> bool:
    """Besides the values that it carries, a loop takes a trip count and a condition.

    Its body also takes the number of the iteration, and also returns the next condition.
    """
    carried = len(statement.outputs)
    if len(statement.inputs) != carried + 2 or len(statement.blocks) != 1:
        return False
    return _has(statement.blocks[0], inputs=carried + 1, outputs=carried + 1)


def _fits_subgraph_call(statement: Statement) -> bool:
    if len(statement.outputs) != 1 or len(statement.blocks) != 1:
        return False
    return _has(statement.blocks[0], inputs=len(statement.inputs), outputs=1)


def _fits_schema(statement: Statement, schema: str | None) -> bool:
    outputs = len(statement.outputs)
    if schema is None:
        return outputs == 1
    signature = parse_signature(schema)
    surplus = len(statement.inputs) - len(signature.parameters)
    if surplus < 0 or (surplus > 0 and not signature.variadic):
        return False
    # Results that are declared as `...` count as one, too.
    return outputs == len(signature.returns)


def _has(subject: Statement | Block, inputs: int, outputs: int) -> bool:
    return len(subject.inputs) == inputs and len(subject.outputs) == outputs


def _attribute(statement: Statement, name: str) -> Argument:
    return statement.attributes.get(name) if statement.attributes else None


def _tuple_length(stored: ScriptType) -> int:
    return len(stored.items or stored.fields)


# The operators in the namespace `prim` that have blocks. No other operator may.
_CONTROL_FLOW_RULES: dict[str, Callable[[Statement], bool]] = {
    "If": _fits_if,
    "Loop": _fits_loop,
    "fork": _fits_subgraph_call,
    "awaitable": _fits_subgraph_call,
}
# The other operators in `prim` whose counts or attributes no schema describes.
_RULES: dict[str, Callable[[_Checker, Statement], bool]] = {
    "CreateObject": _Checker.fits_create_object,
    "GetAttr": _Checker.fits_get_attr,
    "SetAttr": _Checker.fits_set_attr,
    "CallMethod": _Checker.fits_call_method,
    "Enter": _Checker.fits_enter,
    "Exit": _Checker.fits_exit,
    "TupleConstruct": _Checker.fits_tuple_construct,
    "TupleUnpack": _Checker.fits_tuple_unpack,
    "TupleSlice": _Checker.fits_tuple_slice,
    "ListConstruct": _Checker.fits_list_construct,
    "ListUnpack": _Checker.fits_list_unpack,
    "DictConstruct": _Checker.fits_dict_construct,
    "Constant": _Checker.fits_constant,
    "ConstantChunk": _Checker.fits_constant_chunk,
    "isinstance": _Checker.fits_isinstance,
}
