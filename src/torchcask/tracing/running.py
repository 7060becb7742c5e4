"""Runs one case on the model, on the model while it is traced, or on what was made of it."""

import contextlib
import functools
import random
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from torchcask.modules.records import Record, state_of
from torchcask.tracing.calls import run_method
from torchcask.tracing.containers import is_object, leaves, map_outer
from torchcask.tracing.examples import Example
from torchcask.tracing.frames import Mark
from torchcask.tracing.inventory import Inventory
from torchcask.tracing.operations import RecordingMode
from torchcask.tracing.patches import patched
from torchcask.tracing.proxies import input_number
from torchcask.tracing.recorder import ACTIVE, Recorder, Trace, Untraceable
from torchcask.tracing.replacing import as_in_export, replaced
from torchcask.tracing.sandbox import Sandbox, cast_cheaply
from torchcask.tracing.sizes import Freedom
from torchcask.values.sources import import_path


class Case(NamedTuple):
    """A call of the model, and the conditions for it."""

    example: Example
    freedom: Freedom
    is_made_up: bool = False
    training: bool = False
    in_eval: frozenset[str] = frozenset()  # the paths of modules whose own flag is then cleared
    has_gradients: bool = False
    dtype: torch.dtype | None = None  # to cast the model and its inputs to
    autocast: torch.dtype | None = None
    is_inference: bool = False
    is_aged: bool = False  # see `Sandbox.age`
    omits_options: bool = False  # see `Recorder`
    earlier: tuple[Example, ...] = ()  # the calls that come before it


class Outcome(NamedTuple):
    result: Any
    values: dict[str, Any]  # all that the call returned or may have changed, by its path
    is_random: bool


@contextlib.contextmanager
def _conditions(sandbox: Sandbox, case: Case) -> Iterator[list[Example]]:
    """Yields copies of the case's calls."""
    root = sandbox.root
    examples = [each.copy() for each in (*case.earlier, case.example)]
    tensors = [tensor for each in examples for tensor in each.tensors()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(sandbox.run(tensors, case.is_made_up))
        if case.is_aged:
            sandbox.age()
        root.train(case.training)
        for path in case.in_eval:
            root.get_submodule(path).training = False
        if case.dtype:
            cast_cheaply(root, case.dtype)
            examples = [_cast(each, case.dtype) for each in examples]
        for kind in {each.type for each in sandbox.devices.union(each.device for each in tensors)}:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, case.autocast, bool(case.autocast)))
        stack.enter_context(torch.inference_mode(case.is_inference))
        stack.enter_context(torch.set_grad_enabled(case.has_gradients))
        yield examples


def _cast(example: Example, dtype: torch.dtype) -> Example:
    return example.with_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each)


def run_case(sandbox: Sandbox, case: Case, is_loaded: bool = False) -> Outcome:
    """`is_loaded` says that the model cannot change objects of the original's classes."""
    root = sandbox.root
    with _conditions(sandbox, case) as examples:
        states = _generator_states(case)
        values: dict[str, Any] = {}
        for number, example in enumerate(examples):
            given = (example.args, example.kwargs)
            args, kwargs = map_outer(given, _as_record) if is_loaded else given
            case.freedom.check(args, kwargs)
            result = example.target.find(root)(*args, **kwargs)
            call = f" of call {number + 1}" if case.earlier else ""
            values |= {f"the result{path}{call}": _kept(leaf) for path, leaf in leaves(result)}
            values |= {f"an input{call} ({path})": leaf for path, leaf in leaves((args, kwargs))}
        for path, module in root.named_modules():
            for name, buffer in module._buffers.items():
                if name not in module._non_persistent_buffers_set:
                    values[f"the buffer {path}.{name}"] = buffer
        is_random = not all(map(torch.equal, states, _generator_states(case)))
        return Outcome(result, values, is_random)


def _kept(value: Any) -> Any:
    """A later call, or the end of the sandbox, may write to what a call returned."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _as_record(value: Any) -> Any:
    return Record(*state_of(value)) if is_object(value) else value


def _generator_states(case: Case) -> list[torch.Tensor]:
    devices = {each.device for each in case.example.tensors() if each.device.type != "cpu"}
    others = [torch.get_device_module(each).get_rng_state(each) for each in devices]
    return [torch.get_rng_state(), *others]


def run_traced(inventory: Inventory, case: Case, python_seed: int | None = None) -> Trace:
    """Raises `Untraceable`, whatever the model raises."""
    sandbox = inventory.sandbox
    with _conditions(sandbox, case) as examples:
        if python_seed is not None:
            random.seed(python_seed)
            np.random.seed(python_seed)
        recorder = Recorder(inventory, sandbox.was_computed, case.omits_options)
        with (
            as_in_export(),
            patched(inventory),
            RecordingMode(),
            replaced(ACTIVE, "recorder", recorder),
        ):
            try:
                for example in examples:
                    _trace_call(recorder, example, case.freedom)
            except Exception as error:
                raise recorder.failure or _failure(inventory, error) from error
        if recorder.failure:
            raise recorder.failure
    return recorder.trace


def _trace_call(recorder: Recorder, example: Example, freedom: Freedom) -> None:
    target = example.target
    inventory = recorder.inventory
    module = inventory.root.get_submodule(target.module)
    for tensor in example.tensors():
        recorder.marks.add(tensor, Mark(recorder.frame, is_data=True))
    args, kwargs = map_outer((example.args, example.kwargs), input_number)
    run = target.find(inventory.root)
    if target.method == "forward":  # without the patch, which would open a second frame
        run = functools.partial(cast("Any", type(module).__call__).__wrapped__, module)
    run_method(recorder, module, target.method, run, args, kwargs, freedom.check)


def _failure(inventory: Inventory, error: Exception) -> Untraceable:
    """Names the innermost module and line of the model at which the error was raised."""
    module = inventory.root
    location = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        is_torchs = frame.f_globals.get("__name__", "").startswith("torch.")
        if id(owner) in inventory.paths and not is_torchs:
            module = owner  # type: ignore[assignment]
            location = f"{import_path(frame.f_code.co_filename)}:{number}"
    line = f", at {location}," if location else ""
    fault = f"fails while it is traced ({brief(error)})"
    return Untraceable(f"{inventory.describe(module)}{line} {fault}.", module, location)


def brief(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text[:300]}"
