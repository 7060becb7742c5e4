"""Finds what to call for each of a script's operators, or names one that needs the JIT."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchcask.errors import InvalidError, UnsupportedError
from torchcask.operators.linking import Linker
from torchcask.operators.policy import Policy
from torchcask.operators.traits import parameters_of
from torchcask.runtime.script_facts import given_parameters
from torchcask.schema.program import Operator
from torchcask.schema.script import Script
from torchcask.schema.signatures import Signature, parse_signature
from torchcask.transpile.equivalents import find_equivalent, is_dispatched

# The operators that become Python's own syntax, each without `prim::` and its overload.
# fmt: off
SYNTAX = frozenset((
    "CallMethod", "Constant", "ConstantChunk", "CreateObject", "DictConstruct", "Enter", "Exit",
    "GetAttr", "If", "ListConstruct", "ListUnpack", "Loop", "SetAttr", "TupleConstruct",
    "TupleSlice", "TupleUnpack", "Uninitialized", "awaitable", "fork", "isinstance",
))
_ON_PACKED_SEQUENCES = frozenset((
    "aten::_pack_padded_sequence", "aten::_pad_packed_sequence", "aten::gru.data",
    "aten::lstm.data", "aten::rnn_relu.data", "aten::rnn_tanh.data",
))
# fmt: on


class Link(NamedTuple):
    """How to write the statements of one operator.

    Attributes:
        syntax: Its name in `SYNTAX`, if it is there. It then has no function.
        function: What to call.
        signature: The stored one, if the function is one of torch's operators.
        running: The signature that the operator has now, if that is another.
    """

    syntax: str = ""
    function: Callable[..., Any] | None = None
    signature: Signature | None = None
    running: Signature | None = None


def link_operators(script: Script, policy: Policy) -> list[Link]:
    linker = Linker(policy, script.opset_version, script.torch_version)
    return [_link(script, index, linker, policy) for index in range(len(script.operators))]


def _link(script: Script, index: int, linker: Linker, policy: Policy) -> Link:
    stored = script.operators[index]
    if stored.namespace in ("aten", "prim"):
        policy.check(stored)
        primitive = stored.name.partition(".")[0].removeprefix("prim::")
        if primitive in SYNTAX:
            return Link(syntax=primitive)
        equivalent = find_equivalent(stored)
        if equivalent and not linker.upgrades(stored):
            if not _takes(equivalent, len(parameters_of(stored))):
                raise linker.changed(stored, f"its equivalent does not fit {stored.schema}")
            return Link(function=equivalent)
    if stored.namespace == "prim":
        raise _needs_jit(stored)
    link = linker.link(stored, functools.partial(given_parameters, script, index))
    if not isinstance(link.op, torch._ops.OpOverload) or stored.schema is None:
        raise InvalidError(f"TorchScript cannot call {stored.name}")
    if not is_dispatched(Operator(link.op.name())):
        raise _needs_jit(stored)
    is_opaque = stored.namespace == "quantized" or stored.name in _ON_PACKED_SEQUENCES
    function = _never_compiled(link.op) if is_opaque else link.op
    return Link(function=function, signature=parse_signature(stored.schema), running=link.running)


def _takes(function: Callable[..., Any], count: int) -> bool:
    """Whether it takes so many arguments. A later torch may give an operator more."""
    code = getattr(function, "__code__", None)
    return code is None or bool(code.co_flags & inspect.CO_VARARGS) or count <= code.co_argcount


def _never_compiled(op: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` would fail on the operator, where it leaves an eager model's call alone."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(op)(*args, **kwargs)
        return op(*args, **kwargs)

    return call


def _needs_jit(stored: Operator) -> UnsupportedError:
    return UnsupportedError(
        f"it calls {stored.name}, which has no equivalent outside TorchScript's interpreter. Load "
        "it without jit=False, on a torch that has the JIT; or script the model without that call."
    )
