"""Operators as ONNX names them: a domain, a type and an overload."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from onnx import NodeProto

from torchcask.schema.program import Operator

DOMAIN = "torchcask"


class Name(NamedTuple):
    """The fields of a `NodeProto` that say what it calls."""

    domain: str
    op_type: str
    overload: str = ""


# The last node of every graph, which takes the graph's results.
OUTPUT = Name(DOMAIN, "Output")


def onnx_names(operators: Sequence[Operator]) -> list[Name]:
    """A distinct name for each operator.

    TorchScript has several overloads under one name, so all but the first get a number.
    """
    names = []
    seen = Counter[str]()
    for operator in operators:
        namespace, _, rest = operator.name.partition("::")
        op_type, _, overload = rest.partition(".")
        if seen[operator.name]:
            overload += f"#{seen[operator.name]}"
        seen[operator.name] += 1
        names.append(Name(namespace, op_type, overload))
    return names


def set_name(node: NodeProto, name: Name) -> None:
    node.domain = name.domain
    node.op_type = name.op_type
    if name.overload:  # protobuf would store an empty one
        node.overload = name.overload


def name_of(node: NodeProto) -> Name:
    return Name(node.domain, node.op_type, node.overload)
