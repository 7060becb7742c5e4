"""The functions that the format defines, which generated code calls beside torch's."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torchcask.errors import InputError, UnsupportedError
from torchcask.modules import records
from torchcask.operators.functions import Function, device_type
from torchcask.runtime import higher_order
from torchcask.schema import model as m
from torchcask.values.names import ANCESTORS, HOOK_TABLES

# These are tuples, as torch 2.9's compiler cannot trace a union of types.
_SEQUENCES = (tuple, list)
_INTEGERS = (int, torch.SymInt)
NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
# For the patterns that ask for a type.
TYPES: dict[str, type | tuple[type, ...]] = {
    "tensor": torch.Tensor,
    "int": _INTEGERS,
    "float": NUMBERS,
    "dtype": torch.dtype,
    "device": torch.device,
    "module": nn.Module,
}


def equals(value: Any, constant: Any) -> bool:
    if isinstance(constant, _SEQUENCES):
        is_as_long = isinstance(value, _SEQUENCES) and len(value) == len(constant)
        return is_as_long and all(equals(*pair) for pair in zip(value, constant, strict=True))
    if isinstance(constant, NUMBERS):
        # Python has 1 == True, and NaN != NaN.
        if not isinstance(value, NUMBERS) or isinstance(value, bool) != isinstance(constant, bool):
            return False
        return bool(value == constant if constant == constant else value != value)
    return not isinstance(value, torch.Tensor) and (constant == value) is True


def _submodule(module: nn.Module, name: str) -> nn.Module:
    found = module._modules.get(name)
    if found is None:
        found = getattr(module, name, None)  # A wrapper may pass its attributes on.
        if not isinstance(found, nn.Module):
            raise UnsupportedError(
                f"the stored code uses the submodule {name!r} of a {type(module).__name__}, which "
                "has none of that name now. Put a module there, such as nn.Identity()."
            )
    return found


def _member(module: nn.Module, name: str) -> Any:
    found = getattr(module, name, _member)  # What is missing is refused as a function is.
    if callable(found) and not isinstance(found, nn.Module):
        raise UnsupportedError(
            f"the stored code reads {name!r} of a {type(module).__name__}, which has no tensor or "
            "plain value of that name now. Give it one."
        )
    return found


def _store(module: nn.Module, name: str, value: object) -> None:
    if callable(getattr(type(module), name, None)):
        raise UnsupportedError(f"the stored code would replace the method {name!r}. Distrust it.")
    nn.Module.__setattr__(module, name, value)  # type: ignore[arg-type]


def _is_instance(module: nn.Module, *names: str) -> bool:
    cls = type(module)
    lineage = [base.__name__ for base in cls.__mro__] + list(getattr(cls, ANCESTORS, ()))
    return any(name in lineage for name in names)


def _check_held(module: nn.Module) -> None:
    if m.HELD not in vars(module):
        raise UnsupportedError(
            f"a {type(module).__name__} has replaced a submodule that the original model calls by "
            "way of a plain list or a closure, and so would go on calling. Put that one back, and "
            "hook it or change its weights."
        )


def is_hooked(module: nn.Module) -> bool:
    return any(getattr(module, table) for table in HOOK_TABLES) or "forward" in vars(module)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, dict):
        container.clear()
        container.update(contents)
    else:
        raise InputError(f"the model changes a list or dict, and got a {type(container).__name__}.")


def _autocast(device: torch.device | str, dtype: torch.dtype | None, enabled: bool) -> Any:
    kind = device_type(device)
    return contextlib.nullcontext() if kind == "meta" else torch.autocast(kind, dtype, enabled)


def _cond(if_true: Function, if_false: Function, predicate: Any, operands: Sequence[Any]) -> Any:
    if torch.compiler.is_compiling():
        return torch.cond(predicate, if_true, if_false, tuple(operands))
    return higher_order.cond(predicate, if_true, if_false, operands)


def _while_loop(test: Function, body: Function, carried: Sequence[Any]) -> Any:
    if torch.compiler.is_compiling():
        return torch.while_loop(test, body, tuple(carried))
    return higher_order.while_loop(test, body, carried, ())


def _vmap(function: Function, inputs: Sequence[Any], **options: Any) -> Any:
    return torch.vmap(function, **options)(*inputs)


class _Differentiable(torch.autograd.Function):
    """A custom autograd Function, from its stored `forward` and `backward`.

    The forward block returns the outputs, the indices of those that have no gradient, and the
    values that the backward block takes before the gradients.
    """

    @staticmethod
    def forward(ctx: Any, forward: Function, backward: Function | None, *inputs: Any) -> Any:
        outputs, without_gradient, saved = forward(*inputs)
        ctx.mark_non_differentiable(*(outputs[index] for index in without_gradient))
        ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in saved))
        ctx.others = [None if torch.is_tensor(each) else each for each in saved]
        ctx.stored_backward = backward
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.stored_backward is None:
            raise UnsupportedError(
                "the model has a custom autograd Function whose backward could not be traced. "
                "Freeze what lies before it, or train the original model."
            )
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        return (None, None, *ctx.stored_backward(*saved, *gradients))


def _differentiable(*blocks_and_inputs: Any) -> Any:
    forward, *backward, inputs = blocks_and_inputs
    apply: Function = _Differentiable.apply
    return apply(forward, backward[0] if backward else None, *inputs)


BUILTINS: dict[str, Callable[..., Any]] = {
    m.SUBMODULE: _submodule,
    m.MEMBER: _member,
    m.STORE: _store,
    m.CHILDREN: lambda module: tuple(module._modules),
    m.WEIGHTS: lambda module: (*module._parameters, *module._buffers),
    m.IS_SAME: operator.is_,
    m.IS_INSTANCE: _is_instance,
    m.CHECK_HELD: _check_held,
    m.CLASS_NAME: lambda module: type(module).__name__,
    m.IS_HOOKED: is_hooked,
    m.REFILL: _refill,
    m.RECORD: records.Record,
    m.FIELD: records.field,
    m.UPDATE: records.update,
    m.GRAD: torch.set_grad_enabled,
    m.AUTOCAST: _autocast,
    m.COND: _cond,
    m.WHILE_LOOP: _while_loop,
    m.VMAP: _vmap,
    m.DIFFERENTIABLE: _differentiable,
}
