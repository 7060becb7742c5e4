"""Records the calls of modules. Each gets a frame of its own."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torchcask.modules.builtins import is_hooked
from torchcask.schema import model as m
from torchcask.tracing import signatures
from torchcask.tracing.boundaries import hand_back, receive, send, take_back
from torchcask.tracing.containers import tensors_in
from torchcask.tracing.frames import Frame, KnownContainer, Mark
from torchcask.tracing.inventory import blueprint_of
from torchcask.tracing.peeking import compared_by_identity
from torchcask.tracing.recorder import Recorder, Traced
from torchcask.tracing.replacing import as_in_export
from torchcask.tracing.sandbox import python_generators
from torchcask.tracing.tables import guard_loops


def call_module(
    recorder: Recorder,
    module: nn.Module,
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """`run` is the module's own `__call__`."""
    caller = recorder.frame
    inventory = recorder.inventory
    if id(module) not in inventory.paths:  # as `nn.Softmax(dim=1)(x)`
        return run(*args, **kwargs)
    if not caller.is_traced:
        return run_method(recorder, module, "forward", run, args, kwargs)
    with recorder.pausing():
        callee = recorder.module_name(module) or recorder.crossing(None)
        caller.note_computing(module)
        if not (caller.routes_to(module) or id(module) in caller.scope.modules):
            recorder.trace.needed.add((id(module), m.HELD))
            recorder.lookup(m.CHECK_HELD, callee)
        is_inlined = id(module) in inventory.rules.inlined
        if is_inlined:
            recorder.guard(recorder.lookup(m.IS_HOOKED, callee), m.Pattern("truth", False))
        else:
            lent: list[KnownContainer] = []
            positional = [send(recorder, each, lent) for each in args]
            keywords = {key: send(recorder, each, lent) for key, each in kwargs.items()}
    if is_inlined:
        return run(*args, **kwargs)
    result = run_method(recorder, module, "forward", run, args, kwargs)
    with recorder.pausing():
        name = caller.emit(m.CALL, (callee, *positional), keywords)
        result = receive(recorder, name, result, is_argument=False)
        take_back(recorder, lent, [*positional, *keywords.values()])
    return result


def run_method(
    recorder: Recorder,
    module: nn.Module,
    name: str,
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    check: Callable[[Sequence[Any], dict[str, Any]], None] | None = None,
) -> Any:
    """Runs a method in a new frame. `check` is called there first, with the arguments."""
    inventory = recorder.inventory
    caller = recorder.frame
    with recorder.pausing():
        if is_hooked(module) or (name != "forward" and not blueprint_of(module)):
            inventory.rules.traced.add(id(module))
        if any(recorder.is_computed(each) for each in module._parameters.values()):
            inventory.rules.inlined.add(id(module))  # as under `torch.func.functional_call`
        if id(module) in inventory.rules.inlined and caller.caller:
            # Only a caller that is traced can take its code.
            inventory.rules.traced.add(id(caller.module))
    frame = Frame(module, caller, inventory.is_traced(module))
    recorder.frame = frame
    try:
        if frame.is_traced:
            rules = inventory.rules
            with as_in_export(id(module) not in rules.untold or id(module) in rules.told):
                return _record(recorder, name, run, args, kwargs, check)
        result = run(*args, **kwargs)
        for tensor in tensors_in(result):
            if recorder.marks.find(tensor) is None:
                recorder.marks.add(tensor, Mark(frame, is_data=True))
        return result
    finally:
        recorder.frame = caller


def _record(
    recorder: Recorder,
    name: str,
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    check: Callable[[Sequence[Any], dict[str, Any]], None] | None,
) -> Any:
    frame = recorder.frame
    with recorder.pausing():
        parameters, values = _assigned(recorder, name, args, kwargs)
        optional = _drop_keywords(recorder, parameters, values)
        inputs = [frame.new_name() for _ in parameters]
        twins = _guard_identities(recorder, name, parameters, inputs, values)
        for index, parameter in enumerate(parameters):
            if index in twins:
                values[index] = values[twins[index]]
            else:
                values[index] = _receive_argument(recorder, inputs[index], parameter, values[index])
        args, kwargs = signatures.as_called(parameters, values, len(args))
    if check:
        check(args, kwargs)
    had_gradients = torch._C.is_grad_enabled()
    generators = python_generators()
    result = run(*args, **kwargs)
    with recorder.pausing():
        if python_generators() != generators and recorder.trace.uses_python_random is None:
            recorder.trace.uses_python_random = frame.module
        if torch._C.is_grad_enabled() != had_gradients:
            recorder.refuse("turns gradients on or off for its caller")
        guard_loops(recorder)
        hand_back(recorder)
        returned = send(recorder, result)
    body = m.Block((m.SELF, *inputs), tuple(frame.scope.steps), returned)
    if not (recorder.omits_options and frame.depth == 1):  # It has not got what it asked for.
        recorder.trace.calls.append(
            Traced(frame.module, m.Method(name, parameters, body, optional))
        )
    return result


def _assigned(
    recorder: Recorder, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[m.Parameter, ...], list[Any]]:
    module = recorder.frame.module
    without_signature = recorder.inventory.rules.without_signature
    if id(module) not in without_signature:
        parameters = signatures.parameters_of(getattr(module, name))
        values = signatures.assign(parameters, args, kwargs)
        if values is not None:
            return parameters, values
        without_signature.add(id(module))  # A hook or a decorator changes the arguments.
    return signatures.ANY_ARGUMENTS, [tuple(args), dict(kwargs)]


def _guard_identities(
    recorder: Recorder,
    name: str,
    parameters: tuple[m.Parameter, ...],
    inputs: list[str],
    values: list[Any],
) -> dict[int, int]:
    """For `query is key`. Returns, for each parameter that must stay an earlier one, that one."""
    code = getattr(inspect.unwrap(getattr(recorder.frame.module, name)), "__code__", None)
    indices = {each.name: index for index, each in enumerate(parameters)}
    given = [None if each is signatures.LEFT_OUT else each for each in values]
    twins = {}
    for pair in compared_by_identity(code) if code else ():
        if indices.keys() >= set(pair):
            first, second = sorted(indices[each] for each in pair)
            test = recorder.frame.emit("python.is_", (inputs[first], inputs[second]))
            one = given[first]
            other = given[second]
            recorder.guard(test, m.Pattern("truth", one is other))
            if one is other and isinstance(one, torch.Tensor) and first != second:
                twins[second] = first
    return twins


def _drop_keywords(
    recorder: Recorder, parameters: tuple[m.Parameter, ...], values: list[Any]
) -> tuple[str, ...]:
    """Models pass keywords down that few callers of a submodule would think of giving.

    Those that are None are left out, and returned. The check of the whole model shows whether that
    made a difference.
    """
    if (
        parameters is signatures.ANY_ARGUMENTS
        or not parameters
        or parameters[-1].kind != "keywords"
    ):
        return ()
    keywords = values[-1]
    options = [key for key, value in keywords.items() if type(value) in (bool, int, float, str)]
    if options and recorder.frame.depth == 2:
        recorder.trace.concerns.add("options")
        for key in options if recorder.omits_options else ():
            del keywords[key]
    if recorder.inventory.is_cautious:
        return ()
    optional = tuple(key for key, value in keywords.items() if value is None)
    for key in optional:
        del keywords[key]
    return optional


def _receive_argument(recorder: Recorder, name: str, parameter: m.Parameter, value: Any) -> Any:
    if value is signatures.LEFT_OUT:
        recorder.guard(name, m.Pattern("equal", parameter.default[0]))
        return value
    value = receive(recorder, name, value, is_argument=True)
    if parameter.kind == "keywords":  # The caller does not see this dict.
        recorder.frame.scope.containers.pop()
    return value
