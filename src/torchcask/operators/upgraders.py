"""Upgraders: functions that do, with today's operators, what a stored operator did."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchcask.errors import UsageError
from torchcask.schema.program import Operator
from torchcask.schema.signatures import parse_signature


class Upgrader(NamedTuple):
    function: Callable[..., Any]
    schema: str | None
    opset_version: int | None


_UPGRADERS: dict[str, list[Upgrader]] = {}


def register(
    operator: str, function: Callable[..., Any], schema: str | None, opset_version: int | None
) -> None:
    if not (isinstance(operator, str) and "::" in operator and callable(function)):
        raise UsageError("an upgrader is a function, for an operator such as 'mylib::scale'.")
    if schema is None and opset_version is None:
        raise UsageError("an upgrader needs the `schema` or the `opset_version` that it is for.")
    if schema is not None:
        try:
            schema = str(torch._C.parse_schema(f"op({schema.partition('(')[2]}"))
        except (RuntimeError, IndexError):
            raise UsageError(f"torch cannot parse the schema {schema!r}. Correct it.") from None
    known = _UPGRADERS.setdefault(operator.removesuffix(".default"), [])
    if any(other[1:] == (schema, opset_version) and other[0] is not function for other in known):
        raise UsageError(f"{operator} already has an upgrader for that version. Register one.")
    known.append(Upgrader(function, schema, opset_version))


def find_upgrader(
    stored: Operator, opset_version: int | None, has_changed: bool
) -> Callable[..., Any] | None:
    """One for an opset version always applies; one for a schema, where that has changed."""
    if has_changed and stored.namespace in ("aten", "prims"):
        import torchcask.operators.aten_upgraders  # noqa: F401
    for function, schema, version in _UPGRADERS.get(stored.name, ()):
        if schema and not (
            stored.schema and parse_signature(schema) == parse_signature(stored.schema)
        ):
            continue
        if has_changed if version is None else version == opset_version:
            return function
    return None


def has_upgraders(namespace: str, opset_version: int) -> bool:
    return any(
        upgrader.opset_version == opset_version
        for name, upgraders in _UPGRADERS.items()
        for upgrader in upgraders
        if name.startswith(f"{namespace}::")
    )


def upgraded_schema(operator: str) -> str | None:
    """The schema that a removed operator had, if an upgrader tells."""
    import torchcask.operators.aten_upgraders  # noqa: F401

    schemas = [upgrader.schema for upgrader in _UPGRADERS.get(operator, ()) if upgrader.schema]
    return f"{operator}({schemas[0].partition('(')[2]}" if schemas else None
