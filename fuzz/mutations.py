"""Changes that leave JSON and protobuf well formed, so that they reach the rules behind them."""

import json

from google.protobuf.message import DecodeError, Message
from onnx import ModelProto

from fuzz.targets import SEPARATOR

_NUMBERS = (-1, 0, 1, 2, 7, 255, 2**31, 2**62, 2**63 - 1, -(2**63))
_VALUES = (
    *_NUMBERS,
    2**70,
    None,
    True,
    "",
    "x",
    "a.b",
    "\0",
    "é",
    "meta",
    [],
    {},
    ["float", "nan"],
)


def mutate(data, random):
    """`random` is a `random.Random`."""
    parts = data.split(SEPARATOR)
    at = random.randrange(1, len(parts)) if len(parts) > 1 else 0
    change = _json if parts[at].startswith(b"{") else _protobuf if at else _bytes
    try:
        parts[at] = change(parts[at], random)
    except (ValueError, IndexError, RecursionError, DecodeError):  # it was malformed already
        parts[at] = _bytes(parts[at], random)
    return SEPARATOR.join(parts)


def _bytes(data, random):
    """Mostly near the end, where the indexes are."""
    at = int(len(data) * random.random() ** 0.3)
    new = random.choice([random.randbytes(1), b"%d" % random.randrange(10), b"\xff" * 4, bytes(4)])
    return data[:at] + new + data[at + random.choice([len(new)] * 8 + [0, 9]) :]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _json(data, random):
    places = list(_places(root := json.loads(data)))
    holder, key = random.choice(places)
    alike = [h[k] for h, k in places if type(h[k]) is type(holder[key])]
    other = json.loads(json.dumps(random.choice(alike)))
    match random.randrange(6):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, other)
        case 2:
            holder[key] = random.choice(_VALUES)
        case _:
            holder[key] = other
    return json.dumps(root).encode()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field.name, value
        is_repeated = not isinstance(value, Message | str | bytes | int | float)
        for item in value if is_repeated else [value]:
            if isinstance(item, Message):
                yield from _fields(item)


def _protobuf(data, random):
    fields = list(_fields(model := ModelProto.FromString(data)))
    message, name, value = random.choice(fields)
    if isinstance(value, int):
        setattr(message, name, random.choice(_NUMBERS))
    elif isinstance(value, str | bytes):
        setattr(
            message,
            name,
            random.choice([v for _, n, v in fields if n == name and type(v) is type(value)]),
        )
    elif isinstance(value, Message | float):
        message.ClearField(name)
    elif random.randrange(2):
        del value[random.randrange(len(value))]
    else:
        value.append(random.choice(value))
    return model.SerializeToString()
