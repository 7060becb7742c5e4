"""Finds the module types that are alike, so that a load builds each only once.

Tracing gives every submodule a type of its own, and building types takes most of a load's time.
"""

from collections.abc import Mapping, Sequence

import msgspec

from torchcask.schema.script import Block, Script, ScriptType

# Stands for a type in its own fingerprint, so that its number does not set it apart.
_ITSELF = -1


def first_of_each_kind(
    script: Script, shapes: Mapping[int, Sequence[int | None]] | None = None
) -> list[int]:
    """For each type, the number of the first type that can stand for it.

    `shapes` are those that will be restored, by the `id` of their method.
    """
    first = list(range(len(script.types)))
    by_fingerprint: dict[bytes, int] = {}
    for index, stored in enumerate(script.types):
        if stored.kind == "Module":
            first[index] = _ITSELF
            fingerprint = _fingerprint(stored, first, shapes or {})
            first[index] = by_fingerprint.setdefault(fingerprint, index)
    return first


def _fingerprint(
    stored: ScriptType, first: Sequence[int], shapes: Mapping[int, Sequence[int | None]]
) -> bytes:
    """Bytes that are equal for two module types only if either can stand for the other."""
    fields = [(field.name, first[field.type], field.role) for field in stored.fields]
    methods = []
    for method in stored.methods:
        signature = (method.name, method.parameters, method.returns)
        body = _renumbered(method.body, first) if method.body else None
        methods.append((signature, body, shapes.get(id(method))))
    return msgspec.json.encode((stored.name, fields, stored.constants, methods))


def _renumbered(block: Block, first: Sequence[int]) -> object:
    """The block as plain data, with each type replaced by the first that can stand for it."""
    statements = []
    for each in block.statements:
        outputs = [first[index] for index in each.outputs]
        blocks = [_renumbered(inner, first) for inner in each.blocks] if each.blocks else ()
        statements.append((each.operator, each.inputs, outputs, each.attributes, blocks))
    inputs = [first[index] for index in block.inputs]
    return inputs, statements, block.outputs
