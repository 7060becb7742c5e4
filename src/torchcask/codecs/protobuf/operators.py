"""Operators as ONNX names them: a domain, a type and an overload."""

from collections import Counter
from collections.abc import Sequence

from onnx import NodeProto

from torchcask.schema.program import Operator

DOMAIN = "torchcask"
Name = tuple[str, str, str]


def onnx_names(operators: Sequence[Operator]) -> list[Name]:
    """TorchScript has overloads of one name. From the second on, they are numbered."""
    names, seen = [], Counter[str]()
    for operator in operators:
        namespace, _, rest = operator.name.partition("::")
        op_type, _, overload = rest.partition(".")
        number = f"#{seen[operator.name]}" if seen[operator.name] else ""
        names.append((namespace, op_type, overload + number))
        seen[operator.name] += 1
    return names


def set_name(node: NodeProto, name: Name) -> None:
    node.domain, node.op_type = name[:2]
    if name[2]:
        node.overload = name[2]


def name_of(node: NodeProto) -> Name:
    return node.domain, node.op_type, node.overload
