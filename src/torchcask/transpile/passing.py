"""Finds the submodules of a trace whose results cannot be told from their inputs.

Dropout in eval mode returns the very tensor that it was given. From then on, a trace reads that
tensor as the dropout's result: `x + f(dropout(x))` is recorded as `y = dropout(x); y + f(y)`.
"""

from collections import Counter
from typing import NamedTuple

from torchcask.operators.traits import DROPOUTS
from torchcask.runtime.script_facts import attribute_name
from torchcask.schema.script import Block, Script

# These return their first input itself, if they have nothing to do.
_MAY_PASS_ON = frozenset(name for name in DROPOUTS if not name.endswith("_")) | {
    f"aten::{name}" for name in ("contiguous", "cpu", "flatten", "to", "type_as")
}


class _Body(NamedTuple):
    passes_on: bool  # whether its result may be one of its inputs
    passing_callees: set[int]  # the types of the submodules through which that input goes


def types_with_unclear_results(script: Script) -> set[int]:
    """The module types that may return their input, for a result that has several uses."""
    unclear: set[int] = set()
    bodies: dict[tuple[int, str], _Body] = {}
    for index, stored in enumerate(script.types):  # A submodule's type comes before its parent's.
        for method in stored.methods if stored.kind == "Module" else ():
            if method.body and not any(each.blocks for each in method.body.statements):
                bodies[index, method.name] = _follow(script, method.body, bodies, unclear)
    return unclear


def _follow(
    script: Script, body: Block, bodies: dict[tuple[int, str], _Body], unclear: set[int]
) -> _Body:
    types = body.value_types()
    uses = Counter([*body.outputs, *(value for each in body.statements for value in each.inputs)])
    # For each value that may be an earlier one: that one, and the submodules that it went through.
    origins: dict[int, tuple[int, set[int]]] = {}
    output = len(body.inputs)
    for statement in body.statements:
        name = script.operators[statement.operator].name.partition(".")[0]
        source = None
        through: set[int] = set()
        if name in _MAY_PASS_ON and statement.inputs:
            source = statement.inputs[0]
        elif name == "prim::CallMethod" and len(statement.inputs) > 1:
            owner = types[statement.inputs[0]]
            callee = bodies.get((owner, attribute_name(statement)))
            if callee and callee.passes_on:
                source = statement.inputs[1]
                through = {owner, *callee.passing_callees}
        if source is not None:
            origin, earlier = origins.get(source, (source, set()))
            origins[output] = (origin, earlier | through)
            if uses[output] > 1:
                unclear |= earlier | through
        output += len(statement.outputs)
    origin, through = origins.get(body.outputs[0], (body.outputs[0], set()))
    return _Body(0 < origin < len(body.inputs), through)
