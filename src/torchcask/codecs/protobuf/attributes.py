"""Plain data as a node's attributes, and back.

A container is its number of items, followed by the items. An attribute's `doc_string` says what it
is: its kind, then the tags of the one-field rows around it, innermost first.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from onnx import AttributeProto, NodeProto

from torchcask.errors import InvalidError
from torchcask.limits import MAX_PATH_DEPTH, check_limit
from torchcask.schema.arguments import CONTAINERS

_INT, _INTS, _STRING, _STRINGS = (
    AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING, AttributeProto.STRINGS,
)  # fmt: skip


def _is_int64(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _is_row(value: Any) -> bool:
    return value is None or (_is_int64(value) and value >= 0)


def encode_attribute(node: NodeProto, name: str, value: Any, scope: str | None = None) -> None:
    """With a `scope`, a bare string is a value of the graph, and becomes an input of the node."""
    tags: list[str] = []
    while isinstance(value, Struct) and _is_wrapper(value):
        scope = scope if isinstance(value, CONTAINERS) else None
        tags.insert(0, str(value.__struct_config__.tag))
        value = getattr(value, value.__struct_fields__[0])

    def add(kind: str, proto_type: Any, **field: Any) -> None:
        node.attribute.add(name=name, type=proto_type, doc_string=" ".join([kind, *tags]), **field)

    def as_input(each: str) -> int:
        node.input.append(f"{scope}{each}")
        return len(node.input) - 1

    if value is None or type(value) is bool:
        add("none" if value is None else "bool", _INT, i=int(value or 0))
    elif _is_int64(value):
        add("int", _INT, i=value)
    elif isinstance(value, int | float):
        add("number", _STRING, s=repr(value).encode())
    elif isinstance(value, str) and scope is None:
        add("str", _STRING, s=value.encode())
    elif isinstance(value, str):
        add("input", _INT, i=as_input(value))
    elif isinstance(value, list | tuple) and value and all(map(_is_int64, value)):
        add("ints", _INTS, ints=value)
    elif isinstance(value, list | tuple) and value and all(map(_is_row, value)):
        add("rows", _INTS, ints=[-1 if item is None else item for item in value])
    elif isinstance(value, list | tuple) and value and all(type(item) is str for item in value):
        if scope is None:
            add("strs", _STRINGS, strings=[item.encode() for item in value])
        else:
            add("inputs", _INTS, ints=list(map(as_input, value)))
    else:
        kind, items = _items(value)
        add(kind, _INT, i=len(items))
        for key, item in items:
            escaped = key.replace("%", "%25").replace("/", "%2F")
            encode_attribute(
                node, f"{name}/{escaped}", item, None if isinstance(value, Struct) else scope
            )


def _is_wrapper(value: Struct) -> bool:
    config = value.__struct_config__
    return config.array_like and config.tag is not None and len(value.__struct_fields__) == 1


def _items(value: Any) -> tuple[str, list[tuple[str, Any]]]:
    if isinstance(value, dict):
        return "dict", list(value.items())
    if not isinstance(value, Struct):
        return "list", [(str(at), item) for at, item in enumerate(value)]
    config, defaults = value.__struct_config__, value.__struct_defaults__
    items = [(field, getattr(value, field)) for field in value.__struct_fields__]
    for default in reversed(defaults):  # those at the end can be left out
        if type(items[-1][1]) is not type(default) or items[-1][1] != default:
            break
        items.pop()
    tag = [] if config.tag is None else [("type", config.tag)]
    return "list" if config.array_like else "dict", [*tag, *items]


def decode_attributes(
    attributes: Sequence[AttributeProto], inputs: Sequence[str] = ()
) -> Iterator[tuple[str, Any]]:
    """Each top-level name and its value, in the form that JSON would give it."""
    rest = iter(attributes)
    for attribute in rest:
        yield attribute.name, _decode(attribute, rest, inputs, 0)


def _decode(
    attribute: AttributeProto, rest: Iterator[AttributeProto], inputs: Sequence[str], depth: int
) -> Any:
    kind, *tags = attribute.doc_string.split(" ")
    check_limit("the nesting of an attribute", depth + len(tags), MAX_PATH_DEPTH)
    value: Any
    match kind:
        case "none" | "bool" | "int":
            value = attribute.i if kind == "int" else None if kind == "none" else bool(attribute.i)
        case "number":
            value = int(attribute.s) if attribute.s.lstrip(b"-").isdigit() else float(attribute.s)
        case "str":
            value = attribute.s.decode()
        case "ints":
            value = list(attribute.ints)
        case "rows":
            value = [None if item == -1 else item for item in attribute.ints]
        case "strs":
            value = [item.decode() for item in attribute.strings]
        case "input":
            value = inputs[attribute.i]
        case "inputs":
            value = [inputs[at] for at in attribute.ints]
        case "list" | "dict":
            pairs = []
            for _ in range(attribute.i):
                if (item := next(rest, None)) is None:
                    raise InvalidError(f"the attribute {attribute.name[:200]!r} lacks items")
                key = item.name.rpartition("/")[2].replace("%2F", "/").replace("%25", "%")
                pairs.append((key, _decode(item, rest, inputs, depth + 1)))
            value = dict(pairs) if kind == "dict" else [item for _, item in pairs]
        case _:
            raise InvalidError(f"the attribute {attribute.name[:200]!r} is of no known kind")
    for tag in tags:
        value = [tag, value]
    return value
