"""Runs a model so that nothing of it stays changed: weights, modes, attributes or generators."""

import contextlib
import functools
import random
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from torchcask.runtime import higher_order
from torchcask.runtime.sharing import is_plain, shared_copies
from torchcask.tracing.replacing import replaced, sparing_imports
from torchcask.tracing.snapshots import Snapshot

_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_AUGMENTED = re.compile(
    r"__(i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|.shift)|setitem)__"
)
# A wrong index stops the kernel of one of these, after which an accelerator is lost to the process.
_INDEXING = re.compile(
    "embedding|gather|scatter|index|take|etitem|one_hot|entropy|nll_loss|multinomial|_assert|put"
    "|repeat_interleave|bincount|unpool"
)


def function_name(func: Any) -> str:
    """That of a property, for its getter."""
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


@functools.cache
def writes_in_place(name: str) -> bool:
    """Whether the function of this name writes to its first argument."""
    base = name.partition(".")[0]
    return bool(_AUGMENTED.fullmatch(base)) or (base.endswith("_") and not base.endswith("__"))


class Watch(TorchFunctionMode):
    """Copies each of the model's storages before a write to it, and notes what is computed."""

    def __init__(
        self, storages: set[int], computed: "_TensorSet", is_made_up: bool, has_accelerator: bool
    ) -> None:
        super().__init__()
        self._storages = storages
        self._computed = computed
        self._is_made_up = is_made_up
        self._rehearses = is_made_up and has_accelerator
        self.backups: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function_name(func)
        if isinstance(func, torch._ops.HigherOrderOperator):
            with self:
                return higher_order.EAGER.get(f"higher_order::{name}", func)(*args, **kwargs)
        written = _written(func, name, args, kwargs)
        for tensor in pytree.tree_leaves(written) if written else ():
            self._back_up(tensor)
        if self._rehearses and _INDEXING.search(name):
            on_host = pytree.tree_map_only(torch.Tensor, _host_copy, (args, kwargs))
            with torch.random.fork_rng(devices=[]):
                func(*on_host[0], **on_host[1])
        if self._is_made_up and name in _UNCHECKED and not _UNCHECKED[name](*args):
            raise ValueError(f"the sizes do not suit {name}")
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and self._computed.has_any(args):
            self._computed.add(result)
        return result

    def _back_up(self, tensor: object) -> None:
        if isinstance(tensor, torch.Tensor) and is_plain(tensor) and torch._C._has_storage(tensor):
            storage = tensor.untyped_storage()
            if storage._cdata in self._storages:
                self._storages.remove(storage._cdata)
                self.backups.append((storage, storage.clone()))


class _TensorSet:
    """By identity, and without keeping them alive."""

    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[int, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )

    def add(self, tensor: torch.Tensor) -> None:
        self._tensors[id(tensor)] = tensor

    def has_any(self, values: Sequence[Any]) -> bool:
        return any(
            self.has_any(each) if type(each) in (tuple, list) else id(each) in self._tensors
            for each in values
        )


def _has_input_width(data: torch.Tensor, *rest: Any) -> bool:
    weights = [each for each in rest if isinstance(each, tuple | list)][-1]
    return bool(data.shape[-1] == weights[0].shape[-1])


def _has_room(data: torch.Tensor, lengths: torch.Tensor, is_batch_first: bool) -> bool:
    return bool(lengths.max() <= data.shape[int(is_batch_first)])


# These kernels take sizes that do not fit, and then read past the end of a tensor.
_UNCHECKED: dict[str, Callable[..., bool]] = {
    "lstm": _has_input_width,
    "gru": _has_input_width,
    "rnn_tanh": _has_input_width,
    "rnn_relu": _has_input_width,
    "_pack_padded_sequence": _has_room,
}


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _written(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments that a call may write to."""
    if name in ("batch_norm", "instance_norm"):
        return args[1:3]  # the running statistics
    if isinstance(func, _OPERATORS) or kwargs.get("max_norm") is not None:
        return args, kwargs
    if (writes_in_place(name) and name != "requires_grad_") or kwargs.get("inplace"):
        return args[:1] or kwargs
    return (kwargs["out"],) if "out" in kwargs else ()


def python_generators() -> tuple[Any, ...]:
    """The state of the generators that a trace cannot follow, in a form that can be compared."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


@contextlib.contextmanager
def _same_random_numbers(devices: Sequence[torch.device]) -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _is_dynamo_compiling() -> bool:
    """`torch.cond` would start the compiler, unless it believes that it is running in it."""
    return bool(
        sys._getframe(1).f_globals.get("__name__", "").startswith("torch._higher_order_ops.")
    )


class Sandbox:
    """A model as it is now, to which it returns after each run.

    Attributes:
        had_python_state: Whether any run has changed a container or an object in it.
    """

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.had_python_state = False
        self._snapshot = Snapshot(root)
        tensors = self._snapshot.tensors
        self._parameters = [(each, each.data, each.requires_grad) for each in root.parameters()]
        self._buffers = list(root.buffers())
        self._storages = {each.untyped_storage()._cdata for each in tensors if is_plain(each)}
        self._computed = _TensorSet()  # from inputs or parameters, in any run
        for parameter, _, _ in self._parameters:
            self._computed.add(parameter)
        self.devices = {each.device for each in tensors}

    @contextlib.contextmanager
    def run(self, inputs: Sequence[torch.Tensor] = (), is_made_up: bool = False) -> Iterator[Watch]:
        """Inputs that are made up may be wrong for the model, and must then do no lasting harm."""
        devices = self.devices | {each.device for each in inputs}
        accelerators = [each for each in devices if each.type not in ("cpu", "meta")]
        watch = Watch(set(self._storages), self._computed, is_made_up, bool(accelerators))
        with contextlib.ExitStack() as stack:
            stack.callback(self._restore, watch)
            stack.enter_context(sparing_imports())
            stack.enter_context(_same_random_numbers(accelerators))
            stack.enter_context(
                replaced(torch.compiler, "is_dynamo_compiling", _is_dynamo_compiling)
            )
            if "torch._dynamo" in sys.modules:  # Without it, no part of the model is compiled.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._copy_buffers()
            for tensor in inputs:
                self._computed.add(tensor)
            stack.enter_context(watch)
            yield watch

    def was_computed(self, tensor: torch.Tensor) -> bool:
        """Whether a run has computed it from inputs or parameters."""
        return self._computed.has_any([tensor])

    def age(self) -> None:
        """In a run: sets the numbers that earlier runs have changed as after very many calls."""
        self._snapshot.age()

    @property
    def has_counters(self) -> bool:
        return bool(self._snapshot.counters)

    def _copy_buffers(self) -> None:
        """A write to a buffer itself would spoil a backward pass that the caller has yet to run."""
        copies = shared_copies(self._buffers, {})
        copies |= {
            id(each): each.detach().clone() for each in self._buffers if id(each) not in copies
        }
        for module in self._snapshot.modules:
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    module._buffers[name] = copies[id(buffer)]

    def _restore(self, watch: Watch) -> None:
        self.had_python_state |= self._snapshot.restore()
        for storage, backup in watch.backups:
            storage.copy_(backup)
        for parameter, data, requires_grad in self._parameters:
            if is_plain(parameter) and not parameter.is_set_to(data):
                parameter.data = data
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad


def cast_cheaply(root: nn.Module, dtype: torch.dtype) -> None:
    """In a sandbox: gives the model's weights another dtype. The parameters are all zeros."""
    cast: dict[int, Any] = {}
    held = [*root.parameters(), *root.buffers()]
    for tensor in held:
        if not (is_plain(tensor) and tensor.is_floating_point()):
            cast[id(tensor)] = tensor
        elif isinstance(tensor, nn.Parameter):
            zeros = tensor.new_zeros((), dtype=dtype).expand(tensor.shape)
            cast[id(tensor)] = nn.Parameter(zeros, tensor.requires_grad)
        else:
            cast[id(tensor)] = tensor.to(dtype)
    for module in root.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: cast[id(each)] for name, each in table.items() if each is not None})
