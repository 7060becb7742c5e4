"""Replaces, while a model is traced, what it could otherwise use without being noticed.

Each replacement acts as the original on other threads, and wherever nothing is being recorded.
"""

import builtins
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._functorch.apis
import torch.utils.checkpoint
from torch import nn

from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.tracing import attributes, flow
from torchcask.tracing.calls import call_module
from torchcask.tracing.frames import Proxy
from torchcask.tracing.inventory import Inventory
from torchcask.tracing.proxies import compute, named, plain
from torchcask.tracing.recorder import ACTIVE, Recorder, recording
from torchcask.tracing.replacing import replaced
from torchcask.tracing.stand_ins import stand_ins
from torchcask.tracing.tables import TABLES

Function = Callable[..., Any]
_ABSENT = object()


@contextlib.contextmanager
def patched(inventory: Inventory) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in _replacements(inventory):
            stack.enter_context(replaced(owner, name, replacement))
        yield


def _replacements(inventory: Inventory) -> list[tuple[Any, str, Any]]:
    classes = {base for module in inventory.modules for base in type(module).__mro__}
    callers = [cls for cls in classes if "__call__" in vars(cls) and issubclass(cls, nn.Module)]
    wrappers: list[tuple[Any, str, Callable[[Any], Any]]] = [
        *((cls, "__call__", _module_call) for cls in callers),
        (nn.Module, "__getattribute__", _get_attribute),
        (nn.Module, "__setattr__", _set_attribute),
        (nn.Module, "register_buffer", _set_attribute),
        (builtins, "len", _length),
        (builtins, "max", _extreme),
        (builtins, "min", _extreme),
        (torch, "finfo", _limits),
        (torch, "iinfo", _limits),
        (math, "sqrt", _square_root),
        (torch, "is_grad_enabled", _state_query("grad")),
        (torch, "is_inference_mode_enabled", _state_query("inference")),
        (nn.Module, "to", _move),
        (nn.Module, "_apply", _move),
        (nn.RNNBase, "flatten_parameters", _unrecorded),
        (type(torch.autograd.Variable), "__call__", _variable),
        (torch, "is_autocast_enabled", _autocast_query),
        (torch, "get_autocast_dtype", _autocast_query),
        (torch._C.ScriptFunction, "__call__", _script_call),
        (torch._functorch.apis, "vmap_impl", _vmap),
        (torch.autocast, "__init__", _autocast_init),
        (torch.autocast, "__enter__", _entering(_autocast_context)),
        (torch.no_grad, "__enter__", _entering(lambda *_: (m.GRAD, (False,)))),
        (torch.enable_grad, "__enter__", _entering(lambda *_: (m.GRAD, (True,)))),
        (torch.inference_mode, "__enter__", _entering(_inference_context)),
        # This one takes effect when it is made, with or without a `with`.
        (torch.set_grad_enabled, "__init__", _entering(lambda _, __, mode: (m.GRAD, (mode,)))),
        *((cls, "__exit__", _entering(lambda *_: (m.LEAVE, ()))) for cls in _CONTEXTS),
    ]
    return [
        *((owner, name, wrap(getattr(owner, name))) for owner, name, wrap in wrappers),
        (torch.autograd.Function, "apply", _apply(vars(torch.autograd.Function)["apply"])),
        # Its checks of values would be branches on data.
        (torch.distributions.Distribution, "_validate_args", False),
        *stand_ins(inventory),
    ]


_CONTEXTS = (
    torch.autocast, torch.no_grad, torch.enable_grad, torch.inference_mode, torch.set_grad_enabled,
)  # fmt: skip


# Modules


def _module_call(original: Function) -> Function:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = ACTIVE.recorder
        # A class's own `__call__` ends in that of its base, which is part of the same call.
        is_outermost = type(module).__call__ is call
        if recorder is None or recorder.is_paused or not is_outermost:
            return original(module, *args, **kwargs)
        return call_module(recorder, module, functools.partial(original, module), args, kwargs)

    return functools.update_wrapper(call, original)


def _get_attribute(original: Function) -> Function:
    def get_attribute(module: nn.Module, name: str) -> Any:
        recorder = recording()
        if recorder is None or not attributes.is_watched(name):
            return original(module, name)
        if id(module) not in recorder.inventory.paths:
            return original(module, name)
        own = original(module, "__dict__")
        table = next((own[each] for each in TABLES if name in own[each]), None)
        if name not in own and table is None:
            member = getattr(type(module), name, _ABSENT)
            if member is _ABSENT:  # The code may ask whether it is there.
                recorder.trace.baked.add((id(module), name))
            if member is _ABSENT or (hasattr(member, "__get__") and not callable(member)):
                return original(module, name)
        value = original(module, name) if table is None or name in own else table[name]
        with recorder.pausing():
            return attributes.read(recorder, module, name, value)

    return get_attribute


def _set_attribute(original: Function) -> Function:
    def set_attribute(module: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        recorder = recording()
        if recorder is None:
            original(module, name, *args, **kwargs)
            return
        with recorder.pausing():
            if id(module) in recorder.inventory.paths and attributes.is_watched(name):
                attributes.write(recorder, module, name, args[0] if args else kwargs["tensor"])
            original(module, name, *args, **kwargs)

    return set_attribute


def _move(original: Function) -> Function:
    def to(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recorder = recording()
        if recorder is None or id(module) not in recorder.inventory.paths:
            return original(module, *args, **kwargs)
        for target in (*args, *kwargs.values()):
            # `self.fc.to(x.device)` does nothing while a model is moved as a whole.
            has_no_effect = type(target) is torch.device and recorder.is_known(target)
            if isinstance(target, torch.dtype):  # The comparisons leave guards.
                has_no_effect = all(each.dtype == target for each in module.parameters())
            if not has_no_effect:
                recorder.refuse("casts or moves a submodule while it is called")
        return module

    return to


def _unrecorded(original: Function) -> Function:
    return lambda *args: None if recording() else original(*args)


# Sizes and dtypes


def _square_root(original: Function) -> Function:
    return lambda x: compute("python.sqrt", original, x) if isinstance(x, Proxy) else original(x)


def _length(original: Function) -> Function:
    def length(value: Any, /) -> Any:
        if isinstance(value, torch.Tensor) and recording():
            return value.size(0)
        return original(value)

    return length


def _extreme(original: Function) -> Function:
    """`max` and `min` would compare sizes, and so hold only while the same one is the larger."""

    def extreme(*args: Any, **kwargs: Any) -> Any:
        values = args[0] if args and not args[1:] else args
        if kwargs or not isinstance(values, tuple | list) or not recording():
            return original(*args, **kwargs)
        are_numbers = all(isinstance(each, int | float) for each in values)
        if not are_numbers or not any(isinstance(each, Proxy) for each in values):
            return original(*args)
        pick = functools.partial(compute, f"python.{original.__name__}", original)
        return functools.reduce(pick, values)

    return extreme


def _limits(original: Any) -> Function:
    def limits(*args: Any) -> Any:
        if args and isinstance(args[0], Proxy):
            return compute(f"torch.{original.__name__}", original, *args)
        return original(*args)

    return limits


# Gradients and autocast


def _state_query(concern: str) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def query() -> Any:
            recorder = recording()
            if recorder is None:
                return original()
            recorder.trace.concerns.add(concern)
            return named(recorder, recorder.frame.emit(f"torch.{original.__name__}"), original())

        return query

    return wrap


def _device(recorder: Recorder, kind: str) -> a.Argument:
    """Code names a type of device as `x.device.type`, so a tensor on that type gives it."""
    tensor = recorder.last_tensor_on(kind)
    return recorder.frame.emit("get.device", (tensor,)) if tensor else a.Text(kind)


def _autocast_query(original: Function) -> Function:
    def query(device_type: str = "cuda") -> Any:
        recorder = recording()
        if recorder is None:
            return original(device_type)
        with recorder.pausing():
            recorder.trace.concerns.add("dtype")
            function = f"torch.{original.__name__}"
            name = recorder.frame.emit(function, (_device(recorder, device_type),))
            return named(recorder, name, original(device_type))

    return query


def _autocast_init(original: Function) -> Function:
    def initialize(
        context: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        recorder = ACTIVE.recorder
        with recorder.pausing() if recorder else contextlib.nullcontext():
            original(context, device_type, plain(dtype), enabled, *args, **kwargs)
        # torch turns autocast off where this machine lacks the device or the dtype.
        context._torchcask_asked = (dtype, enabled)

    return initialize


def _autocast_context(recorder: Recorder, context: Any) -> tuple[str, tuple[a.Argument, ...]]:
    dtype, enabled = getattr(context, "_torchcask_asked", (context.fast_dtype, context._enabled))
    return m.AUTOCAST, (_device(recorder, context.device), recorder.argument(dtype), bool(enabled))


def _inference_context(_: Recorder, context: Any) -> tuple[str, tuple[a.Argument, ...]]:
    return m.GRAD, (not context.mode,)


def _entering(describe: Function) -> Callable[[Function], Function]:
    """For a method of a context manager. `describe` gives the function and arguments to record."""

    def wrap(original: Function) -> Function:
        def method(*args: Any, **kwargs: Any) -> Any:
            recorder = recording()
            if recorder is None:
                return original(*args, **kwargs)
            with recorder.pausing():
                recorder.frame.emit(*describe(recorder, *args, *kwargs.values()))
                return original(*args, **kwargs)

        return method

    return wrap


# Functions


def _variable(original: Function) -> Function:
    def make(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not recording() or data is None:
            return original(cls, data, *args, **kwargs)
        requires_grad = args[0] if args else kwargs.get("requires_grad")
        return data.detach().requires_grad_() if requires_grad else data.detach()

    return make


def _script_call(original: Function) -> Function:
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = recording()
        if recorder is None:
            return original(function, *plain(args), **plain(kwargs))
        # `torch.jit.script` keeps the Python function there, for torch's own compiler.
        source = getattr(function, "_torchdynamo_inline", None)
        if source is None:
            recorder.refuse(f"calls the TorchScript function {function.name}, which has no source")
        return source(*args, **kwargs)

    return call


def _vmap(original: Function) -> Function:
    def vmap(function: Function, *rest: Any, **kwargs: Any) -> Any:
        recorder = recording()
        if recorder is None:
            return original(function, *rest, **kwargs)
        function = functools.partial(function, **kwargs)
        return flow.record_vmap(recorder, original, function, rest[:4], rest[4:])

    return vmap


def _apply(original: Any) -> Any:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = recording()
        if recorder is None:
            return original.__get__(None, cls)(*args, **kwargs)
        if cls is torch.utils.checkpoint.CheckpointFunction:  # It only trades time for memory.
            function, _, *inputs = args
            return function(*inputs)
        return flow.record_function(recorder, cls, (*args, *kwargs.values()))

    return classmethod(apply)
