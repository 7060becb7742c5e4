"""Upgraders: functions that do, with today's operators, what a stored operator did."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct

from torchcask.errors import UsageError
from torchcask.schema.program import Operator
from torchcask.schema.signatures import parse_signature


class Upgrader(Struct, frozen=True):
    """A function, and the version of an operator that it replaces."""

    function: Callable[..., Any]
    schema: str | None
    opset_version: int | None

    def applies(self, stored: Operator, opset_version: int | None, has_changed: bool) -> bool:
        if self.schema:
            if not stored.schema:
                return False
            if parse_signature(self.schema) != parse_signature(stored.schema):
                return False
        if self.opset_version is None:
            return has_changed
        return self.opset_version == opset_version


# The upgraders that users have registered, by the name of the operator.
_REGISTERED: dict[str, list[Upgrader]] = {}


def register(
    operator: str, function: Callable[..., Any], schema: str | None, opset_version: int | None
) -> None:
    if not (isinstance(operator, str) and "::" in operator and callable(function)):
        raise UsageError("an upgrader is a function, for an operator such as 'mylib::scale'.")
    if schema is None and opset_version is None:
        raise UsageError("an upgrader needs the `schema` or the `opset_version` that it is for.")
    if schema is not None:
        schema = _canonical(schema)
    known = _REGISTERED.setdefault(operator.removesuffix(".default"), [])
    for other in known:
        is_same_version = other.schema == schema and other.opset_version == opset_version
        if is_same_version and other.function is not function:
            raise UsageError(f"{operator} already has an upgrader for that version. Register one.")
    known.append(Upgrader(function, schema, opset_version))


def _canonical(schema: str) -> str:
    """The schema as torch prints it, under the name `op`."""
    try:
        return str(torch._C.parse_schema(_renamed(schema, "op")))
    except (RuntimeError, IndexError):
        raise UsageError(f"torch cannot parse the schema {schema!r}. Correct it.") from None


def _renamed(schema: str, name: str) -> str:
    return f"{name}({schema.partition('(')[2]}"


def _built_in(operator: str) -> list[Upgrader]:
    """The upgraders that torchcask brings for an operator of torch's."""
    # Few files need these, so an ordinary load does not import them.
    from torchcask.operators.aten_upgraders import BY_SCHEMA

    return [
        Upgrader(function, schema, opset_version=None)
        for schema, function in BY_SCHEMA.items()
        if schema.partition("(")[0] == operator
    ]


def find_upgrader(
    stored: Operator, opset_version: int | None, has_changed: bool
) -> Callable[..., Any] | None:
    """The function to call instead of a stored operator, if there is one.

    An upgrader for the file's opset version always applies. One for a schema alone applies only if
    the operator `has_changed`: it is gone, or has another schema now.
    """
    candidates = list(_REGISTERED.get(stored.name, ()))
    if has_changed and stored.namespace in ("aten", "prims"):
        candidates += _built_in(stored.name)
    for upgrader in candidates:
        if upgrader.applies(stored, opset_version, has_changed):
            return upgrader.function
    return None


def has_upgraders(namespace: str, opset_version: int) -> bool:
    """Whether any operator of the namespace has an upgrader for this opset version."""
    return any(
        upgrader.opset_version == opset_version
        for name, upgraders in _REGISTERED.items()
        for upgrader in upgraders
        if name.startswith(f"{namespace}::")
    )


def upgraded_schema(operator: str) -> str | None:
    """The schema that a removed operator had, if one of its upgraders gives it."""
    for upgrader in (*_REGISTERED.get(operator, ()), *_built_in(operator)):
        if upgrader.schema:
            return _renamed(upgrader.schema, operator)
    return None
