"""Higher-order operators as plain Python, since torch's versions import dynamo when called."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

Body = Callable[..., Any]


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    # A tensor on `meta` has no value. Either branch will do, since both give the same types.
    if getattr(predicate, "is_meta", False) or predicate:
        return if_true(*operands)
    return if_false(*operands)


def while_loop(test: Body, body: Body, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    while True:
        proceed = test(*carried, *extra)
        # A tensor on `meta` has no value. The body keeps the carried types, so it need not run.
        if getattr(proceed, "is_meta", False) or not proceed:
            return tuple(carried)
        carried = body(*carried, *extra)


def _with_grad(enabled: bool, body: Body, *args: Any, **kwargs: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return body(*args, **kwargs)


def _with_autocast(
    device_type: str,
    dtype: torch.dtype | None,
    enabled: bool,
    cache: bool | None,
    body: Body,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if device_type == "meta":  # `torch.autocast` refuses this device.
        return body(*args, **kwargs)
    with torch.autocast(device_type, dtype, enabled, cache):
        return body(*args, **kwargs)


def _with_effects(token: Any, op: Body, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The token only orders side effects, which Python runs in order anyway."""
    result = op(*args, **kwargs)
    return (token, *result) if isinstance(result, tuple) else (token, result)


def _invoke_subgraph(body: Body, _identifier: str, *operands: Any) -> Any:
    return body(*operands)


def _flat_apply(function: Body, structure: pytree.TreeSpec, *flat: Any, **_: Any) -> Any:
    args, kwargs = pytree.tree_unflatten(list(flat), structure)
    return function(*args, **kwargs)


# These replace torch's operators in every call, since `torch.compile` can trace them.
TRACEABLE: dict[str, Body] = {
    "higher_order::wrap_with_set_grad_enabled": _with_grad,
    "higher_order::wrap_with_autocast": _with_autocast,
    "higher_order::with_effects": _with_effects,
    "higher_order::invoke_subgraph": _invoke_subgraph,
    "higher_order::flat_apply": _flat_apply,
}
# These branch on a tensor's value, so under `torch.compile` torch's operators run instead.
EAGER: dict[str, Body] = {"higher_order::cond": cond, "higher_order::while_loop": while_loop}
