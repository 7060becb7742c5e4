"""What a stored TorchScript module has baked into its graphs, whichever way it is loaded."""

import functools
from collections.abc import Iterator, Sized
from typing import NamedTuple

import torch

from torchcask.runtime.modes import layer_is_live
from torchcask.schema.arguments import Argument, Text, leaves
from torchcask.schema.manifest import Manifest
from torchcask.schema.script import Block, Script, ScriptType, Statement, parse_reference
from torchcask.schema.signatures import Signature, parse_signature

# Stands for a value that is not a constant. It is no reference, and equals no parameter's default.
_NOT_CONSTANT = "unknown"
# The names that operators give to the parameters which take a layer's weights.
_WEIGHTS = ("weight", "bias", "params")


class Use(NamedTuple):
    """A statement, with what is known of its inputs."""

    statement: Statement
    constants: list[Argument]  # one for each input


def uses(body: Block) -> Iterator[Use]:
    known: list[Argument] = []  # for each value that has been defined

    def visit(block: Block) -> Iterator[Use]:
        known.extend([_NOT_CONSTANT] * len(block.inputs))
        for statement in block.statements:
            yield Use(statement, [known[number] for number in statement.inputs])
            result = (statement.attributes or {}).get("value", _NOT_CONSTANT)
            known.extend([result] * len(statement.outputs))
            for inner in statement.blocks:
                yield from visit(inner)

    return visit(body)


def given_parameters(script: Script, operator: int, signature: Signature) -> set[str]:
    """The parameters that some call sets to anything but a constant that is their default."""
    from torchcask.operators.drift import departs_from_default  # Schemas seldom change.

    return {
        parameter.name
        for each in script.bodies()
        for statement, constants in uses(each.body)
        if statement.operator == operator
        for parameter, constant in zip(signature.parameters, constants, strict=False)
        if departs_from_default(parameter, constant)
    }


def has_all_constants(script: Script, manifest: Manifest, tensors: Sized) -> bool:
    """Whether the graphs can be built from `tensors` while the weights are still being read.

    Sparse and quantized tensors are made only afterwards, and packing reads a weight's data.
    """
    is_packed = any(stored.kind == "Packed" for stored in script.types)
    return len(tensors) == len(manifest.tensors) and not is_packed


def as_constant(tensor: torch.Tensor) -> torch.Tensor:
    """The same object where that will do, so that saving finds it to be one tensor again."""
    return tensor.detach() if tensor.requires_grad else tensor


class Facts:
    """Of one module type. Few programs ask, so nothing is worked out before they do."""

    def __init__(self, script: Script, stored: ScriptType) -> None:
        self._script = script
        self._stored = stored
        self._bodies = [method.body for method in stored.methods if method.body]

    @property
    def has_mode(self) -> bool:
        """Freezing takes the training flag away, unless it is told to keep it."""
        return any(field.name == "training" for field in self._stored.fields)

    @functools.cached_property
    def attributes_read(self) -> set[str]:
        """By its own methods."""
        return {
            attribute_name(statement)
            for body in self._bodies
            for statement in body.walk()
            if self._script.operators[statement.operator].name == "prim::GetAttr"
        }

    @functools.cached_property
    def baked_layers(self) -> dict[bool | None, str]:
        """A layer that is always live, and one that never is. A trace has no control flow."""
        layers: dict[bool | None, str] = {}
        for body in self._bodies:
            if any(statement.blocks for statement in body.statements):
                continue
            for use in uses(body):
                operator = self._script.operators[use.statement.operator]
                if operator.namespace != "aten" or not operator.schema:
                    continue
                parameters = parse_signature(operator.schema).parameters
                pairs = list(zip(parameters, use.constants, strict=False))
                if any(each.type == "bool" and value == _NOT_CONSTANT for each, value in pairs):
                    continue
                name = operator.name.partition(".")[0]
                is_live = layer_is_live(name, {each.name: value for each, value in pairs})
                layers.setdefault(is_live, name)
        return layers

    @functools.cached_property
    def frozen_rows(self) -> set[int]:
        """The tensors among its constants that may have been weights.

        If freezing has kept the training flag, we go by their use.
        """
        constants: list[Argument] = []
        for use in (use for body in self._bodies for use in uses(body)):
            operator = self._script.operators[use.statement.operator]
            if not self.has_mode:
                constants += use.constants
            elif operator.namespace == "aten" and operator.schema:
                pairs = zip(
                    parse_signature(operator.schema).parameters, use.constants, strict=False
                )
                constants += [value for each, value in pairs if each.name in _WEIGHTS]
        references = (parse_reference(leaf) for each in constants for leaf in leaves(each))
        return {each.number for each in references if each and each.kind == "tensor"}


def attribute_name(statement: Statement) -> str:
    """The name of the attribute that a statement gets or sets, or of the method that it calls."""
    name = (statement.attributes or {}).get("name")
    return name.text if isinstance(name, Text) else ""
