"""Gives a name in the present frame to each value that the model's code uses."""

import contextlib
import linecache
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import xxhash
from torch import nn

from torchcask.errors import UnsupportedError
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.schema.arguments import Argument
from torchcask.schema.program import Operator
from torchcask.tracing.frames import Frame, Mark, Marks, Proxy, Route, StandInClass
from torchcask.tracing.inventory import Attribute, Inventory
from torchcask.values.arguments import encode_argument
from torchcask.values.sources import import_path

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_OURS, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__)
_LEGACY_TENSOR_CLASS = type(torch.FloatTensor)
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Untraceable(BaseException):
    """Why the model cannot be traced. It is no `Exception`, which the model's code might catch."""

    def __init__(self, fault: str, module: nn.Module, location: str = "") -> None:
        super().__init__(fault)
        self.module = module
        self.location = location


class Traced(NamedTuple):
    """One call of a method."""

    module: nn.Module
    method: m.Method


class Trace:
    """What one run of the model has shown. The keys are the ids of modules."""

    def __init__(self) -> None:
        self.calls: list[Traced] = []
        self.constants: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        self.operators: dict[str, Operator] = {}
        self.baked: set[Attribute] = set()  # read, and used as plain Python values
        self.needed: set[Attribute] = set()  # read by the recorded code, before any write
        self.written: set[Attribute] = set()
        # What the code branched on: size, dtype, grad, inference, strides or options.
        self.concerns: set[str] = set()
        self.thresholds: set[tuple[int, int]] = set()  # a size, and what it was compared with
        self.mode_readers: set[int] = set()  # those whose code depends on a training flag
        self.uses_python_random: nn.Module | None = None  # the innermost that draws


class _Active(threading.local):
    recorder: "Recorder | None" = None


ACTIVE = _Active()


def recording() -> "Recorder | None":
    """The recorder, if this thread is now running the code of a module that is traced."""
    recorder = ACTIVE.recorder
    return recorder if recorder and not recorder.is_paused and recorder.frame.is_traced else None


class Recorder:
    def __init__(
        self,
        inventory: Inventory,
        was_computed: Callable[[torch.Tensor], bool],
        omits_options: bool,
    ) -> None:
        """Prepares for one run.

        Args:
            inventory: The model.
            was_computed: Whether an earlier run has computed a tensor from inputs or weights.
            omits_options: Whether the model's children get no flags in their `**kwargs`.
        """
        self._was_computed = was_computed
        self.inventory = inventory
        self.omits_options = omits_options
        self.trace = Trace()
        self.marks = Marks()
        self.frame = Frame(inventory.root, None, is_traced=False)
        self.is_paused = False
        self.failure: Untraceable | None = None  # kept, as torch's C++ may swallow it
        self._owners: dict[int, list[Route]] = defaultdict(list)  # of tensors
        self._held: list[torch.Tensor] = []  # so that no other tensor gets the id of one of those
        for module in inventory.modules:
            for table in (module._parameters, module._buffers, vars(module)):
                for name, value in table.items():
                    if isinstance(value, torch.Tensor):
                        self._owners[id(value)].append(Route(module, name))
                        self._held.append(value)

    @contextlib.contextmanager
    def pausing(self, is_paused: bool = True) -> Iterator[None]:
        before = self.is_paused
        self.is_paused = is_paused
        try:
            yield
        finally:
            self.is_paused = before

    def refuse(self, fault: str) -> NoReturn:
        module = self.frame.module
        where = self.inventory.describe(module)
        line = users_frame()
        location = _location(line) if line else ""
        if line:
            code = linecache.getline(line.f_code.co_filename, line.f_lineno).strip()
            where += f", at {location}" + (f", `{code[:200]}`," if code else ",")
        self.failure = self.failure or Untraceable(f"{where} {fault}.", module, location)
        raise self.failure

    def guard(self, name: str, pattern: m.Pattern, concern: str | None = None) -> None:
        scope = self.frame.scope
        if concern:
            self.trace.concerns.add(concern)
        if (name, pattern) not in scope.guarded:
            scope.guarded.add((name, pattern))
            line = users_frame()
            scope.steps.append(m.Guard(name, pattern, _location(line) if line else ""))

    def is_data(self, value: object) -> bool:
        if isinstance(value, tuple | list):
            return any(map(self.is_data, value))
        if isinstance(value, slice):
            return self.is_data((value.start, value.stop, value.step))
        mark = self.marks.find(value)
        return mark is not None and mark.is_data

    def argument(self, value: Any) -> Argument:
        """An argument of one of torch's functions."""
        kind = type(value)
        if isinstance(value, torch.Tensor | Proxy):
            return self.name_of(value)
        if kind is torch.device:
            return self._known_name(value) or encode_argument(value)
        if kind is torch.Size:
            return a.Size(tuple(map(self.argument, value)))
        if isinstance(value, tuple):
            return a.Tuple(tuple(map(self.argument, value)))
        if isinstance(value, list | range):
            return a.List(tuple(map(self.argument, value)))
        if kind is slice:
            bounds = self.argument(value.start), self.argument(value.stop)
            return a.Slice((*bounds, self.argument(value.step)))
        if isinstance(value, np.ndarray):
            return self._constant(torch.from_numpy(value.copy()))
        if isinstance(value, np.generic):
            value = value.item()
        if kind is StandInClass:
            value = value.cls
        if type(value) is _LEGACY_TENSOR_CLASS:
            value = f"{value.__module__}.{value.__name__}"
        if type(value) is type:
            value = _PYTHON_DTYPES.get(value, value)
        try:
            return encode_argument(value)
        except UnsupportedError:
            self.refuse(f"gives torch a {kind.__name__}, which a file cannot hold")

    def _known_name(self, value: object) -> str | None:
        names = self.frame.scope.names
        mark = self.marks.find(value)
        while mark and mark not in names:
            mark = mark.original
        return names[mark] if mark else None

    def is_computed(self, value: object) -> bool:
        """Whether it comes from this run, and is no weight or constant."""
        mark = self.marks.find(value)
        return mark is not None and mark.frame is not None

    def is_known(self, value: object) -> bool:
        return self._known_name(value) is not None

    def last_tensor_on(self, device_type: str) -> str | None:
        """The name of the newest tensor in this frame that is on such a device."""
        names = self.frame.scope.names
        return next((names[mark] for mark in reversed(names) if mark.device == device_type), None)

    def name_of(self, value: Any) -> str:
        """The name of a tensor or a proxy."""
        name = self._known_name(value)
        if name:
            return name
        owners = self._owners.get(id(value), ())
        for owner, attribute in (*self.frame.routes_to(value)[-1:], *owners) if owners else ():
            name = self.read_tensor(owner, attribute, value)
            if name:
                return name
        mark = self.marks.find(value)
        if owners or (mark and mark.frame):
            return self.crossing(mark.frame if mark else None)
        return self._constant(value)

    def read_tensor(self, owner: nn.Module, attribute: str, tensor: torch.Tensor) -> str | None:
        """Records the reading of an attribute. None if the present module cannot reach it."""
        holder = self.module_name(owner)
        if holder is None:
            return None
        if (id(owner), attribute) not in self.trace.written:
            self.trace.needed.add((id(owner), attribute))
        name = self.frame.emit(m.MEMBER, (holder, a.Text(attribute)))
        mark = self.marks.find(tensor) or self.marks.add(tensor, Mark(None, is_data=True))
        self.frame.scope.names[mark] = name
        self.guard(name, m.Pattern("tensor"))
        return name

    def module_name(self, module: nn.Module) -> str | None:
        """None unless it is the present module, one of its arguments, or below those."""
        scope = self.frame.scope
        if id(module) in scope.modules:
            return scope.modules[id(module)]
        routes = self.frame.routes_to(module) or self.inventory.parents.get(id(module), [])
        holders = [(self.module_name(owner), name) for owner, name in routes]
        names = [self.lookup(m.SUBMODULE, holder, name) for holder, name in holders if holder]
        # It is not known by which name the code holds a shared module, so they must still agree.
        for other in names[1:]:
            self.guard(self.frame.emit(m.IS_SAME, (names[0], other)), m.Pattern("truth", True))
        return names[0] if names else None

    def lookup(self, function: str, *key: str) -> str:
        """Records a question about a module, which is asked only once in a call."""
        lookups = self.frame.scope.lookups
        if (function, *key) not in lookups:
            module, *names = key
            lookups[(function, *key)] = self.frame.emit(function, (module, *map(a.Text, names)))
        return lookups[(function, *key)]

    def crossing(self, origin: Frame | None) -> str:
        """A value has come here by no argument, result or attribute, as through a closure.

        The modules between the two places lose their own code, and the model is traced again.
        """
        callers = list(self.frame.lineage())
        between = [frame for frame in origin.lineage() if frame not in callers] if origin else []
        inlined = self.inventory.rules.inlined
        is_same_call = origin is None or callers[-2] in origin.lineage()
        if not is_same_call or (not between and len(callers) == 2):
            self.refuse("uses a value that neither its inputs nor its own submodules gave it")
        inlined.update(id(frame.module) for frame in between or callers[:1])
        return m.SELF  # Any name will do, as this trace is thrown away.

    def _constant(self, tensor: torch.Tensor) -> str:
        """A tensor that came from no recorded call, such as a global or one from NumPy."""
        if self._was_computed(tensor):
            self.refuse(
                "uses a tensor that an earlier call has kept where a file cannot, as in a class or "
                "a closure"
            )
        if self.marks.shares_memory_with_data(tensor):
            self.refuse("makes a tensor from another by a call that cannot be recorded")
        copy = tensor.detach().clone()
        dense = copy.to_dense().cpu().resolve_conj().contiguous()
        digest = xxhash.xxh3_64(f"{copy.dtype}{copy.shape}{copy.device}{copy.layout}".encode())
        digest.update(dense.view(-1).view(torch.uint8).numpy().tobytes())
        attribute = f"_constant_{digest.hexdigest()}"
        frame = self.frame
        self.trace.constants[id(frame.module)][attribute] = copy
        # The code may write to it.
        name = frame.emit("Tensor.clone", (frame.emit(m.MEMBER, (m.SELF, a.Text(attribute))),))
        mark = self.marks.find(tensor) or self.marks.add(tensor, Mark(None, is_data=False))
        frame.scope.names[mark] = name
        return name


def users_frame() -> FrameType | None:
    """The innermost frame of the model's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_name == "run_traced":
            return None
        frame = frame.f_back
    return frame


def _location(frame: FrameType) -> str:
    return f"{import_path(frame.f_code.co_filename)}:{frame.f_lineno}"
