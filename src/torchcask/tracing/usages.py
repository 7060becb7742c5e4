"""Describes how a model was called, without any value of the example."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from torchcask.schema import arguments as a
from torchcask.schema.model import Usage, Value
from torchcask.schema.program import Tree
from torchcask.tracing.containers import is_object, plain_form, split
from torchcask.tracing.examples import Example
from torchcask.tracing.sizes import Axis, Size, size_names
from torchcask.values.arguments import encode_argument, encode_dtype

_UNKNOWN = "?"  # a size of an output that varies, and is none of the inputs'


def _flatten(value: Any, found: list[Any]) -> Tree:
    container = split(value)
    if container is None:
        found.append(value)
        return Tree()
    children = tuple(_flatten(child, found) for child in container.children)
    return replace(container.tree, children=children)


def _describe(value: Any) -> Value:
    if isinstance(value, torch.Tensor):
        dtype = encode_dtype(value.dtype)
        return Value("tensor", None, dtype, tuple(value.shape), str(value.device))
    if type(value) in (int, float):
        return Value("number")
    constant = plain_form(value)
    if constant is None or is_object(value):
        return Value("object", a.Text(getattr(value, "_name", type(value).__name__)))
    return Value("constant", constant[0])


class Observation(NamedTuple):
    """The types of one call's inputs and outputs."""

    shapes: list[tuple[int, ...]]
    result: Tree
    outputs: list[Value]

    @classmethod
    def of(cls, example: Example, result: Any) -> "Observation":
        found: list[Any] = []
        tree = _flatten(result, found)
        # A result's truth values, like its numbers, may come from the example's data.
        outputs = [Value("number") if type(each) is bool else _describe(each) for each in found]
        return cls([tuple(each.shape) for each in example.tensors()], tree, outputs)


def describe_usage(
    example: Example,
    arguments: Mapping[str, Any],
    free: Sequence[Size],
    free_numbers: Mapping[int, Any],
    observations: Sequence[Observation],
) -> Usage:
    """The first of the observations is of the example itself."""
    names = size_names(example, free)
    first = observations[0]
    alike = [each for each in observations if each.result == first.result]
    found: list[Any] = []
    tree = _flatten(dict(arguments), found)
    return Usage(
        path=example.target.path,
        arguments=tree,
        positional=len(example.args),
        inputs=tuple(_inputs(example, found, names, free_numbers)),
        result=first.result,
        outputs=tuple(_output(index, names, alike) for index in range(len(first.outputs))),
        sizes={name: first.shapes[axis.tensor][axis.dim] for axis, name in names.items()},
    )


def _inputs(
    example: Example, found: list[Any], names: Mapping[Axis, str], free_numbers: Mapping[int, Any]
) -> Iterator[Value]:
    indices = {id(tensor): index for index, tensor in enumerate(example.tensors())}
    numbers = 0
    for each in found:
        value = _describe(each)
        if value.kind == "tensor":
            sizes = enumerate(value.shape)
            shape = (names.get(Axis(indices[id(each)], dim), size) for dim, size in sizes)
            value = replace(value, shape=tuple(shape))
        elif value.kind == "number":
            kind: Any = "number" if numbers in free_numbers else "constant"
            value = Value(kind, encode_argument(free_numbers.get(numbers, each)))
            numbers += 1
        yield value


def _output(index: int, names: Mapping[Axis, str], observations: Sequence[Observation]) -> Value:
    value = observations[0].outputs[index]
    alike = [each for each in observations if len(each.outputs[index].shape) == len(value.shape)]
    shape: list[int | str] = []
    for dim, size in enumerate(value.shape):
        seen = [each.outputs[index].shape[dim] for each in alike]
        equal = [
            axis for axis in names if seen == [each.shapes[axis.tensor][axis.dim] for each in alike]
        ]
        # Of a square image's two names, the one in the same place fits.
        axis = next((each for each in equal if each.dim == dim), equal[0] if equal else None)
        shape.append(size if len(set(seen)) == 1 else _UNKNOWN if axis is None else names[axis])
    return replace(value, shape=tuple(shape))
