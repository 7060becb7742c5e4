"""Finds the module types that are alike. Tracing gives each submodule a type of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from torchcask.schema.script import Block, Script


def first_of_each_kind(script: Script, shapes: Mapping[int, Sequence[int | None]]) -> list[int]:
    """For each type, the first that can stand for it. Building a type is most of a load.

    `shapes` are those that will be restored, by the id of their method.
    """
    first = list(range(len(script.types)))
    seen: dict[bytes, int] = {}

    def outline(block: Block) -> Any:
        statements = [
            (
                s.operator,
                s.inputs,
                [first[t] for t in s.outputs],
                s.attributes,
                s.blocks and list(map(outline, s.blocks)),
            )
            for s in block.statements
        ]
        return [first[t] for t in block.inputs], statements, block.outputs

    for index, stored in enumerate(script.types):
        if stored.kind == "Module":
            first[index] = -1  # itself
            fields = [(field.name, first[field.type], field.role) for field in stored.fields]
            methods = [
                (m.name, m.parameters, m.returns, m.body and outline(m.body), shapes.get(id(m)))
                for m in stored.methods
            ]
            key = msgspec.json.encode((stored.name, fields, stored.constants, methods))
            first[index] = seen.setdefault(key, index)
    return first
