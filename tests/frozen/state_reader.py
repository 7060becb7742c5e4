"""Adds simple trees of state to what `reader.py` reads, again from docs/format.md alone."""

import json

from tests.frozen.reader import read_records, read_tensor


def read_state(data):
    records, manifest = read_records(data)
    state = json.loads(records["state.json"])

    def value(stored):
        match stored:
            case ["tensor", row]:
                return read_tensor(records, manifest, row)
            case ["float", text]:
                return float(text)
            case ["container", row]:
                return container(*state["containers"][row])
        return stored

    def container(kind, items=(), keys=(), _extra=None):
        if kind == "dict":
            return dict(zip(map(value, keys), map(value, items), strict=True))
        return {"list": list, "tuple": tuple}[kind](map(value, items))

    return value(state["root"])
