"""Higher-order operators as plain Python. torch's own import dynamo when first called."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    # A meta tensor has no value, and both branches give the same types.
    taken = getattr(predicate, "is_meta", False) or predicate
    return if_true(*operands) if taken else if_false(*operands)


def _while_loop(test: Body, body: Body, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
    while not getattr(going := test(*carried, *extra), "is_meta", False) and going:
        carried = body(*carried, *extra)
    return tuple(carried)


def _with_grad(enabled: bool, body: Body, *args: Any, **kwargs: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return body(*args, **kwargs)


def _with_autocast(
    device_type: str,
    dtype: Any,
    enabled: bool,
    cache: bool | None,
    body: Body,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if device_type == "meta":  # which torch.autocast refuses
        return body(*args, **kwargs)
    with torch.autocast(device_type, dtype, enabled, cache):
        return body(*args, **kwargs)


def _with_effects(token: Any, op: Body, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Python keeps the order anyway."""
    result = op(*args, **kwargs)
    return (token, *result) if isinstance(result, tuple) else (token, result)


def _invoke_subgraph(body: Body, _identifier: str, *operands: Any) -> Any:
    return body(*operands)


def _flat_apply(function: Body, structure: pytree.TreeSpec, *flat: Any, **_: Any) -> Any:
    args, kwargs = pytree.tree_unflatten(list(flat), structure)
    return function(*args, **kwargs)


# The compiler can trace these as they are.
TRACEABLE: dict[str, Body] = {
    "higher_order::wrap_with_set_grad_enabled": _with_grad,
    "higher_order::wrap_with_autocast": _with_autocast,
    "higher_order::with_effects": _with_effects,
    "higher_order::invoke_subgraph": _invoke_subgraph,
    "higher_order::flat_apply": _flat_apply,
}
# These look at data, so the compiler gets torch's own.
EAGER: dict[str, Body] = {"higher_order::cond": _cond, "higher_order::while_loop": _while_loop}
