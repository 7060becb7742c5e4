"""Plain data as a node's attributes, and back.

ONNX's attributes do not nest. So a container is one attribute that holds its number of items,
followed by the items' attributes. An attribute's `doc_string` says how to read it: its kind, and
then the tags of the one-field rows around it, innermost first. `Text("a")` is thus the string `a`
with the `doc_string` `str str`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from msgspec import Struct
from onnx import AttributeProto, NodeProto

from torchcask.errors import InvalidError
from torchcask.limits import MAX_PATH_DEPTH, check_limit
from torchcask.schema.arguments import CONTAINERS

# A value in the form that JSON would give it, from which msgspec builds the schema's structs.
Json: TypeAlias = Any

# In an attribute of the kind `rows`, this stands for None.
_NO_ROW = -1


class _Payload(Struct):
    """The contents of one attribute."""

    kind: str
    type: AttributeProto.AttributeType
    fields: dict[str, object]


def encode_attribute(node: NodeProto, name: str, value: Any, scope: str | None = None) -> None:
    """Adds the attributes for a value to a node.

    With a `scope`, a bare string names a value of the graph. It becomes an input of the node, with
    `scope` in front of it.
    """
    tags: list[str] = []
    while isinstance(value, Struct) and _is_wrapper(value):
        if not isinstance(value, CONTAINERS):
            scope = None  # the string in a `Text` or a `DType` names no value
        tags.insert(0, str(value.__struct_config__.tag))
        value = getattr(value, value.__struct_fields__[0])
    items: Sequence[tuple[str, object]] = ()
    payload = _scalar_payload(node, value, scope) or _array_payload(node, value, scope)
    if payload is None:
        kind, items = _container_items(value)
        payload = _Payload(kind, AttributeProto.INT, {"i": len(items)})
        if isinstance(value, Struct):
            scope = None
    doc_string = " ".join([payload.kind, *tags])
    node.attribute.add(name=name, type=payload.type, doc_string=doc_string, **payload.fields)
    for key, item in items:
        encode_attribute(node, f"{name}/{_escape(key)}", item, scope)


def _scalar_payload(node: NodeProto, value: object, scope: str | None) -> _Payload | None:
    if value is None:
        return _Payload("none", AttributeProto.INT, {"i": 0})
    if type(value) is bool:
        return _Payload("bool", AttributeProto.INT, {"i": int(value)})
    if _is_int64(value):
        return _Payload("int", AttributeProto.INT, {"i": value})
    if isinstance(value, int | float):  # ONNX has no longer integers, and only 32-bit floats
        return _Payload("number", AttributeProto.STRING, {"s": repr(value).encode()})
    if not isinstance(value, str):
        return None
    if scope is None:
        return _Payload("str", AttributeProto.STRING, {"s": value.encode()})
    return _Payload("input", AttributeProto.INT, {"i": _add_input(node, scope + value)})


def _array_payload(node: NodeProto, value: object, scope: str | None) -> _Payload | None:
    """One attribute for a whole list, if its items are alike enough for that."""
    if not isinstance(value, list | tuple) or not value:
        return None
    if all(map(_is_int64, value)):
        return _Payload("ints", AttributeProto.INTS, {"ints": value})
    if all(map(_is_row, value)):
        rows = [_NO_ROW if item is None else item for item in value]
        return _Payload("rows", AttributeProto.INTS, {"ints": rows})
    if not all(type(item) is str for item in value):
        return None
    if scope is None:
        strings = [item.encode() for item in value]
        return _Payload("strs", AttributeProto.STRINGS, {"strings": strings})
    positions = [_add_input(node, scope + item) for item in value]
    return _Payload("inputs", AttributeProto.INTS, {"ints": positions})


def _add_input(node: NodeProto, name: str) -> int:
    """Appends an input to the node, and returns its position."""
    node.input.append(name)
    return len(node.input) - 1


def _is_int64(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _is_row(value: Any) -> bool:
    """Whether the value could be an optional index into a table."""
    return value is None or (_is_int64(value) and value >= 0)


def _is_wrapper(value: Struct) -> bool:
    """Whether the struct is a tagged row with one field."""
    config = value.__struct_config__
    return config.array_like and config.tag is not None and len(value.__struct_fields__) == 1


def _container_items(value: Any) -> tuple[str, list[tuple[str, object]]]:
    """A container's kind, `list` or `dict`, and its items with their keys."""
    if isinstance(value, dict):
        return "dict", list(value.items())
    if not isinstance(value, Struct):
        return "list", [(str(index), item) for index, item in enumerate(value)]
    items = [(field, getattr(value, field)) for field in value.__struct_fields__]
    # The fields at the end are left out while they have their defaults.
    for default in reversed(value.__struct_defaults__):
        _, last = items[-1]
        if type(last) is not type(default) or last != default:
            break
        items.pop()
    config = value.__struct_config__
    if config.tag is not None:
        items.insert(0, ("type", config.tag))
    kind = "list" if config.array_like else "dict"
    return kind, items


def _escape(key: str) -> str:
    """An item's attribute is named `container/key`, so a key must have no `/` of its own."""
    return key.replace("%", "%25").replace("/", "%2F")


def _unescape(key: str) -> str:
    return key.replace("%2F", "/").replace("%25", "%")


def decode_attributes(
    attributes: Sequence[AttributeProto], inputs: Sequence[str] = ()
) -> Iterator[tuple[str, Json]]:
    """Each top-level name and its value. `inputs` are the names of the node's inputs."""
    rest = iter(attributes)
    for attribute in rest:
        yield attribute.name, _decode(attribute, rest, inputs, 0)


def _decode(
    attribute: AttributeProto, rest: Iterator[AttributeProto], inputs: Sequence[str], depth: int
) -> Json:
    """Decodes one value. A container takes its items from `rest`."""
    kind, *tags = attribute.doc_string.split(" ")
    check_limit("the nesting of an attribute", depth + len(tags), MAX_PATH_DEPTH)
    value: Json
    if kind in ("list", "dict"):
        pairs = []
        for _ in range(attribute.i):
            item = next(rest, None)
            if item is None:
                raise InvalidError(f"the attribute {attribute.name[:200]!r} lacks items")
            key = _unescape(item.name.rpartition("/")[2])
            pairs.append((key, _decode(item, rest, inputs, depth + 1)))
        value = dict(pairs) if kind == "dict" else [each for _, each in pairs]
    else:
        value = _decode_payload(attribute, kind, inputs)
    for tag in tags:
        value = [tag, value]
    return value


def _decode_payload(attribute: AttributeProto, kind: str, inputs: Sequence[str]) -> Json:
    match kind:
        case "none":
            return None
        case "bool":
            return bool(attribute.i)
        case "int":
            return attribute.i
        case "number":
            is_integer = attribute.s.lstrip(b"-").isdigit()
            return int(attribute.s) if is_integer else float(attribute.s)
        case "str":
            return attribute.s.decode()
        case "ints":
            return list(attribute.ints)
        case "rows":
            return [None if item == _NO_ROW else item for item in attribute.ints]
        case "strs":
            return [item.decode() for item in attribute.strings]
        case "input":
            return inputs[attribute.i]
        case "inputs":
            return [inputs[position] for position in attribute.ints]
    raise InvalidError(f"the attribute {attribute.name[:200]!r} is of no known kind")
