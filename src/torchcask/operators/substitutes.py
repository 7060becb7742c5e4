"""A Python function in the place of a stored operator: an upgrader, or a checked twin."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from torchcask.errors import InvalidError
from torchcask.schema.program import Operator
from torchcask.schema.signatures import default_of, parse_signature
from torchcask.values.arguments import decode_argument

NAMESPACE = "torchcask"
# The stored operator behind each one that we defined. Saving again writes that one.
ORIGINALS: dict[Any, Operator] = {}
_DEFINED: dict[tuple[Operator, Callable[..., Any]], tuple[Any, torch.library.Library]] = {}
_LOCK = threading.Lock()


def with_defaults(stored: Operator, function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `function` with every argument of the stored schema, by position where that can be."""
    parameters = parse_signature(stored.schema).parameters if stored.schema else ()
    defaults = {p.name: decode_argument(default_of(p)) for p in parameters if p.default}
    positional = [p.name for p in parameters if not p.keyword_only]

    def call(*args: Any, **kwargs: Any) -> Any:
        named = {**defaults, **kwargs}
        rest = [named[name] for name in positional[len(args) :]]
        return function(*args, *rest, **{k: v for k, v in named.items() if k not in positional})

    return call


def as_operator(stored: Operator, function: Callable[..., Any]) -> Any:
    """The function as a torch operator with the stored schema, which decomposes into its calls."""
    with _LOCK:
        if (stored, function) not in _DEFINED:
            base = stored.name.partition("::")[2].partition(".")[0].strip("_")
            name = f"{base if base.isascii() and base.isidentifier() else 'op'}_{len(_DEFINED)}"
            library = torch.library.Library(NAMESPACE, "FRAGMENT")
            try:
                library.define(f"{name}({(stored.schema or '').partition('(')[2]}")
            except (RuntimeError, ValueError, IndexError) as error:
                raise InvalidError(f"the schema of {stored.name} is unusable ({error})") from None
            library.impl(name, with_defaults(stored, function), "CompositeImplicitAutograd")
            op = getattr(getattr(torch.ops, NAMESPACE), name).default
            _DEFINED[stored, function], ORIGINALS[op] = (op, library), stored
        return _DEFINED[stored, function][0]
