"""Records the model's calls of torch, as it made them: `x.view(...)` or `functional.gelu(x)`."""

import functools
import inspect
import operator
import re
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchcask.operators.functions import name_function
from torchcask.operators.naming import encode_operator
from torchcask.operators.policy import is_listed
from torchcask.schema import model as m
from torchcask.tracing import flow
from torchcask.tracing.boundaries import alias
from torchcask.tracing.frames import Mark
from torchcask.tracing.peeking import compares_dtypes_by_identity
from torchcask.tracing.proxies import fix, named, plain
from torchcask.tracing.recorder import Recorder, recording
from torchcask.tracing.sandbox import function_name, writes_in_place

# These only show a tensor, or tell where it is kept. The answers are baked in.
_UNRECORDED = frozenset((
    "__dir__", "__format__", "__hash__", "__repr__", "_base", "_is_view", "_version", "get_device",
    "grad_fn", "has_names", "is_cpu", "is_cuda", "is_inference", "is_meta", "is_mkldnn", "is_mps",
    "is_xla", "is_xpu", "names", "retain_grad", "_set_grad_enabled", "_record_function_enter_new",
    "_record_function_exit", "_record_function_exit._RecordFunction",
))  # fmt: skip
_CONVERSIONS = {"__bool__": bool, "__float__": float, "__index__": int, "__int__": int}
_ITEMS: dict[str, Any] = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}
_READS_DATA = ("__contains__", "allclose", "equal", "is_nonzero", "item", "tolist")
_RANKS = ("dim", "ndim", "ndimension")
_CONCERNS = {"is_contiguous": "strides", "stride": "strides", "requires_grad": "grad"}
_RANDOM = re.compile(
    "rand|normal|bernoulli|multinomial|poisson|dropout|uniform|exponential|gumbel|cauchy|geometric"
    "|binomial|dirichlet|gamma|empty"
)
_RAGGED = ("argwhere", "bincount", "masked_select", "nonzero", "unique", "unique_consecutive")
_OF_VARYING_LENGTH = re.compile("split|chunk|unbind|tolist|stride|where|nonzero")


class RecordingMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        recorder = recording()
        name = function_name(func)
        if recorder is None:
            return func(*plain(args), **plain(kwargs))
        if func is torch.device:
            is_copy = args and type(args[0]) is torch.device
            return args[0] if is_copy else func(*plain(args), **plain(kwargs))
        if name in _UNRECORDED:
            with recorder.pausing():
                return func(*plain(args), **plain(kwargs))
        if isinstance(func, torch._ops.HigherOrderOperator):
            with self:  # torch has taken this mode off for the call, and the branches need it.
                return flow.record_operator(recorder, name, args)
        if name in _CONVERSIONS:
            with recorder.pausing():
                number = record(recorder, torch.Tensor.item, args, {})
            return _CONVERSIONS[name](number if type(number) is bool else fix(number))
        with recorder.pausing():
            result = record(recorder, func, args, kwargs)
        if name == "dtype" and compares_dtypes_by_identity(sys._getframe(1).f_code):
            return fix(result)
        return result


def record(recorder: Recorder, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = function_name(func)
    if name == "shape":
        return record(recorder, torch.Tensor.size, args, {})
    if name == "__len__":
        return record(recorder, torch.Tensor.size, (args[0], 0), {})
    if name == "__iter__":
        return iter(record(recorder, torch.Tensor.unbind, (args[0], 0), {}))
    if name == "__deepcopy__":
        return record(recorder, torch.Tensor.clone, args[:1], {})
    function = _stored_name(recorder, func, args, kwargs)
    given = _without_defaults(func, kwargs)
    positional = tuple(map(recorder.argument, args))
    keywords = {key: recorder.argument(value) for key, value in given.items()}
    is_data = recorder.is_data([*args, *given.values()]) or bool(_RANDOM.search(name))
    is_data = is_data and not _never_holds(recorder, name, args)
    result = _ITEMS.get(name, func)(*plain(args), **plain(kwargs))
    value = recorder.frame.emit(function, positional, keywords)
    if isinstance(result, torch.Tensor) or name in _READS_DATA:
        for each in args[0] if args and type(args[0]) in (tuple, list) else args:
            recorder.frame.note_computing(each)
    if args and isinstance(args[0], torch.Tensor) and writes_in_place(name):
        target = recorder.marks.find(args[0])
        if target:
            target.is_data = is_data
        if result is args[0]:
            return result
    return _Results(recorder, name, args, is_data).receive(value, result)


def _never_holds(recorder: Recorder, name: str, args: Sequence[Any]) -> bool:
    """For `torch.rand([]) < rate`, with which LayerDrop decides even at a rate of zero."""
    drawn = recorder.marks.find(args[0]) if name in ("lt", "__lt__") else None
    return bool(drawn and drawn.is_uniform and type(args[1]) in (int, float) and args[1] <= 0)


def _stored_name(recorder: Recorder, func: Any, args: Sequence[Any], kwargs: Any) -> str:
    name = function_name(func)
    if name in _ITEMS:
        return f"python.{name.strip('_')}"
    if isinstance(func, torch._ops.OpOverloadPacket):
        overload = torch._C._jit_resolve_packet(
            func._qualified_op_name, *plain(args), **plain(kwargs)
        )
        func = getattr(func, overload)
    if isinstance(func, torch._ops.OpOverload):
        stored = encode_operator(func)
        recorder.trace.operators[stored.name] = stored
        if not is_listed(stored.name):
            recorder.inventory.rules.untold.add(id(recorder.frame.module))
        return stored.name
    function = name_function(func)
    if function is None:
        recorder.refuse(f"uses a tensor's `{name}`, which a file cannot")
    return function


@functools.cache
def _defaults(function: FunctionType) -> dict[str, Any]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    return {name: each.default for name, each in parameters.items()}


def _without_defaults(func: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """torch's Python functions pass on all their keywords, which other versions may not have."""
    if not kwargs or not isinstance(func, FunctionType):
        return kwargs
    defaults = _defaults(func)
    return {
        key: value
        for key, value in kwargs.items()
        if key not in defaults or type(value) is not type(defaults[key]) or value != defaults[key]
    }


class _Results:
    """Names the parts of one call's result, and gives the model what stands for each."""

    def __init__(self, recorder: Recorder, name: str, args: Sequence[Any], is_data: bool) -> None:
        self._recorder = recorder
        self._name = name
        self._args = args
        self._is_data = is_data

    def receive(self, name: str, value: Any, index: int | None = None) -> Any:
        recorder = self._recorder
        concern = _CONCERNS.get(self._name)
        if concern:
            recorder.trace.concerns.add(concern)
        if value is None:
            return None
        if isinstance(value, torch.Tensor | torch.device):
            return self._marked(name, value)
        if isinstance(value, tuple | list):
            return self._sequence(name, value)
        if isinstance(value, int | float | torch.dtype | str) and self._name not in _RANKS:
            return named(recorder, name, value, self._number_is_data(index))
        if self._name in _READS_DATA:
            recorder.refuse(f"takes a {type(value).__name__} out of a tensor")
        recorder.guard(name, m.Pattern("equal", recorder.argument(value)))
        return value

    def _marked(self, name: str, value: torch.Tensor | torch.device) -> Any:
        recorder = self._recorder
        is_tensor = isinstance(value, torch.Tensor)
        if isinstance(value, torch.Tensor) and recorder.marks.find(value):
            value = alias(value)
        mark = recorder.marks.add(value, Mark(recorder.frame, self._is_data and is_tensor))
        mark.is_uniform = self._name == "rand"
        mark.is_ragged = self._is_ragged()
        recorder.frame.scope.names[mark] = name
        return value

    def _is_ragged(self) -> bool:
        if self._name == "__getitem__":
            index = self._args[1]
            is_mask = isinstance(index, torch.Tensor) and index.dtype == torch.bool
            return is_mask and self._recorder.is_data(index)
        is_search = self._name == "where" and len(self._args) == 1
        return self._is_data and (is_search or self._name in _RAGGED)

    def _number_is_data(self, index: int | None) -> bool:
        if self._name in _READS_DATA or self._name.startswith("sym_"):
            return self._is_data
        source = self._recorder.marks.find(self._args[0]) if self._args else None
        is_length = self._name == "size" and (index == 0 or plain(self._args[1:]) == (0,))
        return bool(source and source.is_ragged) and (is_length or self._name == "numel")

    def _sequence(self, name: str, value: Any) -> Any:
        recorder = self._recorder
        frame = recorder.frame
        if isinstance(value, torch.Size):
            recorder.guard(name, m.Pattern("length", len(value)))
        elif _OF_VARYING_LENGTH.search(self._name):
            recorder.guard(frame.emit("python.len", (name,)), m.Pattern("fixed", len(value)))
        items = [
            self.receive(frame.emit("python.getitem", (name, index)), item, index)
            for index, item in enumerate(value)
        ]
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
