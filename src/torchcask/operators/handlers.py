"""Handlers, which name the callables that are not `torch.library` operators."""

import threading
from typing import Any, Protocol

import torch

from torchcask.errors import UsageError
from torchcask.operators.policy import TORCH_NAMESPACES


class OpHandler(Protocol):
    """Names the callables of one class, and finds them by name. A handler need not subclass this.

    Attributes:
        namespace: The part before `::` in the stored names of its operators.
        op_type: The class of the callables that it handles.
    """

    @property
    def namespace(self) -> str: ...

    @property
    def op_type(self) -> type: ...

    def to_name(self, op: Any, /) -> str:
        """The name to store for `op`, without the namespace."""

    def from_name(self, name: str, /) -> Any:
        """The callable that `to_name` gave this name to."""

    def schema(self, op: Any, /) -> str:
        """The signature of `op` in torch's notation, such as `(Tensor x) -> Tensor`."""


# The registered handlers, by namespace.
HANDLERS: dict[str, OpHandler] = {}
_LOCK = threading.Lock()


def register(handler: OpHandler) -> None:
    _check_handler(handler)
    with _LOCK:
        for other in HANDLERS.values():
            overlaps = other.namespace == handler.namespace or other.op_type is handler.op_type
            if overlaps and other is not handler:
                raise UsageError(
                    f"the namespace {other.namespace!r} already has a handler, for "
                    f"{other.op_type.__name__}. Register one for each namespace and each type."
                )
        HANDLERS[handler.namespace] = handler


def _check_handler(handler: OpHandler) -> None:
    required = ("namespace", "op_type", "to_name", "from_name", "schema")
    missing = [name for name in required if not hasattr(handler, name)]
    if missing:
        raise UsageError(f"the handler has no {', '.join(missing)}. Add what is missing.")
    namespace = handler.namespace
    op_type = handler.op_type
    if not (isinstance(namespace, str) and namespace.isidentifier() and isinstance(op_type, type)):
        raise UsageError("a handler's namespace must be an identifier, and its op_type a class.")
    torch_types = (torch._ops.OpOverload, torch._ops.HigherOrderOperator)
    if namespace in TORCH_NAMESPACES or any(issubclass(cls, op_type) for cls in torch_types):
        raise UsageError(f"the handler for {namespace!r} claims what is torch's own. Narrow it.")


def handler_of(op: object) -> OpHandler | None:
    """The handler for `op`. Of several, the one for its most derived class wins."""
    bases = type(op).__mro__

    def distance(handler: OpHandler) -> int:
        # An abstract class can have instances without being among their bases.
        return bases.index(handler.op_type) if handler.op_type in bases else len(bases)

    candidates = [handler for handler in HANDLERS.values() if isinstance(op, handler.op_type)]
    return min(candidates, key=distance, default=None)
