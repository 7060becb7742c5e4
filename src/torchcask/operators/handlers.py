"""Handlers, which name the callables that are not `torch.library` operators."""

import threading
from typing import Any, Protocol

import torch

from torchcask.errors import UsageError
from torchcask.operators.policy import TORCH_NAMESPACES


class OpHandler(Protocol):
    """Any object with these will do."""

    @property
    def namespace(self) -> str: ...

    @property
    def op_type(self) -> type: ...

    def to_name(self, op: Any, /) -> str: ...

    def from_name(self, name: str, /) -> Any: ...

    def schema(self, op: Any, /) -> str: ...


HANDLERS: dict[str, OpHandler] = {}
_LOCK = threading.Lock()


def register(handler: OpHandler) -> None:
    missing = [
        name
        for name in ("namespace", "op_type", "to_name", "from_name", "schema")
        if not hasattr(handler, name)
    ]
    if missing:
        raise UsageError(f"the handler has no {', '.join(missing)}. Add what is missing.")
    namespace, op_type = handler.namespace, handler.op_type
    if not (isinstance(namespace, str) and namespace.isidentifier() and isinstance(op_type, type)):
        raise UsageError("a handler's namespace must be an identifier, and its op_type a class.")
    own = (torch._ops.OpOverload, torch._ops.HigherOrderOperator)
    if namespace in TORCH_NAMESPACES or any(issubclass(cls, op_type) for cls in own):
        raise UsageError(f"the handler for {namespace!r} claims what is torch's own. Narrow it.")
    with _LOCK:
        for other in HANDLERS.values():
            if other is not handler and (other.namespace == namespace or other.op_type is op_type):
                raise UsageError(
                    f"the namespace {other.namespace!r} already has a handler, for "
                    f"{other.op_type.__name__}. Register one for each namespace and each type."
                )
        HANDLERS[namespace] = handler


def handler_of(op: object) -> OpHandler | None:
    """The handler whose type is nearest to the operator's."""
    order = type(op).__mro__
    found = [handler for handler in HANDLERS.values() if isinstance(op, handler.op_type)]
    return min(
        found,
        key=lambda h: order.index(h.op_type) if h.op_type in order else len(order),
        default=None,
    )
