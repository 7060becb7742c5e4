"""A reader of the `cask` layout, written from docs/format.md alone. It runs simple programs."""

import base64
import json
import struct

import torch
from xxhash import xxh3_64_digest

MAGIC, CHUNK = b"\x89CSK\r\n\x1a\n", 262_144


def read_records(data):
    offset, size, checksum, magic = struct.unpack("<QQ8s8s", data[-32:])
    index = data[offset : offset + size]
    assert data[:8] == magic == MAGIC and struct.unpack("<I", data[8:12]) in [(1,), (2,)]
    assert xxh3_64_digest(index) == checksum
    records = {}
    for name, size, place, checksums in json.loads(index):
        record = records[name] = data[place : place + size]
        found = [xxh3_64_digest(record[at : at + CHUNK]) for at in range(0, size, CHUNK)]
        assert b"".join(found) == base64.b64decode(checksums), name
    manifest = json.loads(records["manifest.json"])
    assert not any(each.get("required") for each in manifest.get("extensions", ()))
    return records, manifest


def read_tensor(records, manifest, row):
    _, dtype, shape, storage, stride, *rest = manifest["tensors"][row][0]
    flat = torch.frombuffer(bytearray(records[f"storages/{storage}"]), dtype=getattr(torch, dtype))
    return flat.as_strided(shape, stride, rest[0] if rest else 0)


def run(data, *inputs):
    records, manifest = read_records(data)
    program = json.loads(records["programs/0.json"])
    graph, given, values = program["graph"], iter(inputs), {}

    def weight(target):
        _, _, row = manifest["weights"][manifest["programs"][0]["weights"][target]]
        return read_tensor(records, manifest, row)

    def argument(stored):
        if not isinstance(stored, list):
            return values[stored] if isinstance(stored, str) else stored
        return float(stored[1]) if stored[0] == "float" else [argument(x) for x in stored[1]]

    for name, (role, _, *rest) in zip(graph["inputs"], program["inputs"], strict=True):
        values[name] = next(given) if role == "user" else weight(rest[0])
    for node in graph["nodes"]:
        name, operator, args, kwargs = node + [[], None][len(node) - 2 :]
        namespace, _, rest = program["operators"][operator][0].partition("::")
        base, _, overload = rest.partition(".")
        function = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
        keywords = {key: argument(value) for key, value in (kwargs or {}).items()}
        values[name] = function(*map(argument, args), **keywords)
    return argument(graph["output"])
