"""Defines torch operators for the functions that replace stored ones: upgraders and checked twins.

As an operator, such a function can be called from an ExportedProgram and from TorchScript.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct

from torchcask.errors import InvalidError
from torchcask.operators.traits import parameters_of
from torchcask.schema.program import Operator
from torchcask.schema.signatures import default_of
from torchcask.values.arguments import decode_argument

NAMESPACE = "torchcask"


class _Definition(Struct, frozen=True):
    op: torch._ops.OpOverload
    library: torch.library.Library  # torch unregisters the operator once this is collected


# The stored operator that each substitute replaces. Saving a loaded program writes that one.
ORIGINALS: dict[torch._ops.OpOverload, Operator] = {}
_DEFINED: dict[tuple[Operator, Callable[..., Any]], _Definition] = {}
_LOCK = threading.Lock()


def as_operator(stored: Operator, function: Callable[..., Any]) -> torch._ops.OpOverload:
    """The function as a torch operator with the stored schema, which decomposes into its calls."""
    key = (stored, function)
    with _LOCK:
        if key not in _DEFINED:
            definition = _define(stored, function)
            _DEFINED[key] = definition
            ORIGINALS[definition.op] = stored
        return _DEFINED[key].op


def _define(stored: Operator, function: Callable[..., Any]) -> _Definition:
    base = stored.name.partition("::")[2].partition(".")[0].strip("_")
    if not (base.isascii() and base.isidentifier()):
        base = "op"
    name = f"{base}_{len(_DEFINED)}"
    signature = (stored.schema or "").partition("(")[2]
    library = torch.library.Library(NAMESPACE, "FRAGMENT")
    try:
        library.define(f"{name}({signature}")
    except (RuntimeError, ValueError, IndexError) as error:
        raise InvalidError(f"the schema of {stored.name} is unusable ({error})") from None
    library.impl(name, _with_defaults(stored, function), "CompositeImplicitAutograd")
    namespace = getattr(torch.ops, NAMESPACE)
    return _Definition(getattr(namespace, name).default, library)


def _with_defaults(stored: Operator, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` so that it gets every argument of the stored schema.

    torch's dispatcher leaves out the arguments that equal their defaults. The wrapper fills them
    in, and passes by position all that are not keyword-only.
    """
    parameters = parameters_of(stored)
    defaults = {each.name: decode_argument(default_of(each)) for each in parameters if each.default}
    positional = [each.name for each in parameters if not each.keyword_only]

    def call(*args: Any, **kwargs: Any) -> Any:
        named = defaults | kwargs
        remaining = [named[name] for name in positional[len(args) :]]
        keywords = {name: value for name, value in named.items() if name not in positional}
        return function(*args, *remaining, **keywords)

    return call
