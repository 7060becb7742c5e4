"""The caller's metadata, as JSON holds it."""

import json
from collections.abc import Mapping
from typing import Any

from torchcask.errors import UnsupportedError, UsageError
from torchcask.limits import MAX_NESTING, check_limit


def checked_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(metadata, Mapping):
        raise UsageError(f"metadata is a {type(metadata).__name__}. Give a dict.")
    plain: dict[str, Any] = _plain(metadata, "metadata", 0)
    return plain


def _plain(value: object, path: str, depth: int) -> Any:
    """`value` in JSON's own types."""
    check_limit("the nesting of the metadata", depth, MAX_NESTING)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise _unfit(value, path)
        return {str(key): _plain(value[key], f"{path}[{key!r}]", depth + 1) for key in value}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise _unfit(value, path) from None


def _unfit(value: object, path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} is {value!r:.80}, which JSON cannot hold. Use strings, finite numbers, booleans, "
        "None, lists, and dicts with string keys."
    )
