"""The public functions that teach torchcask about operators."""

from collections.abc import Callable
from typing import Any

from torchcask.operators import handlers, upgraders


def register_op_handler(handler: handlers.OpHandler) -> None:
    """Lets programs call operators of a type that torch does not know.

    Register the handler before both saving and loading. Files may then call the operators of its
    namespace without `allow=`.

    Args:
        handler: Any object with the attributes `namespace` (an identifier) and `op_type` (a
            class), and the methods `to_name(op)`, `from_name(name)` and `schema(op)`.

    Raises:
        UsageError: It lacks one of those, or its namespace or type is taken.

    Example:
        >>> torchcask.register_op_handler(KernelHandler())
    """
    handlers.register(handler)


def register_upgrader(
    operator: str,
    upgrader: Callable[..., Any],
    *,
    schema: str | None = None,
    opset_version: int | None = None,
) -> None:
    """Runs `upgrader` in the place of `operator`, in files that store an older form of it.

    Args:
        operator: Its name, such as "mylib::scale" or "mylib::scale.out".
        upgrader: Takes the stored operator's arguments, defaults included, and returns its result.
        schema: Applies it to files that store this schema, where the running one differs.
        opset_version: Applies it to files that store this version of the operator's namespace.

    Raises:
        UsageError: Neither `schema` nor `opset_version` is given, or that version already has an
            upgrader.

    Example:
        >>> def per_cent(x, by):
        ...     return torch.ops.units.scale(x, by / 100)
        >>> torchcask.register_upgrader("units::scale", per_cent, opset_version=1)
    """
    upgraders.register(operator, upgrader, schema, opset_version)
