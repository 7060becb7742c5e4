"""Records the calls that take functions: `torch.cond`, `while_loop`, `vmap`, autograd Functions."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchcask.runtime import higher_order
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.tracing.boundaries import receive, send
from torchcask.tracing.containers import map_tensors
from torchcask.tracing.frames import Mark
from torchcask.tracing.proxies import plain
from torchcask.tracing.recorder import Recorder, Untraceable


def _inputs(recorder: Recorder, args: Sequence[Any]) -> tuple[tuple[str, ...], list[Any]]:
    """The names of the present block's inputs, and what its function is to get."""
    names = tuple(recorder.frame.new_name() for _ in args)
    given = _as_computed(recorder, list(args))
    pairs = zip(names, given, strict=True)
    return names, [receive(recorder, name, value, is_argument=False) for name, value in pairs]


def _as_computed(recorder: Recorder, value: Any) -> Any:
    def mark(tensor: torch.Tensor) -> torch.Tensor:
        if recorder.marks.find(tensor) is None:
            recorder.marks.add(tensor, Mark(recorder.frame, is_data=True))
        return tensor

    return map_tensors(value, mark)


def _block(
    recorder: Recorder, function: Callable[..., Any], args: Sequence[Any]
) -> tuple[m.Block, Any]:
    with recorder.frame.inner_scope() as scope:
        inputs, given = _inputs(recorder, args)
        with recorder.pausing(False):
            result = function(*given)
        returned = send(recorder, result)
    return m.Block(inputs, tuple(scope.steps), returned), result


def _finish(recorder: Recorder, name: str, result: Any) -> Any:
    return receive(recorder, name, _as_computed(recorder, result), is_argument=False)


def record_operator(recorder: Recorder, name: str, args: Sequence[Any]) -> Any:
    """Both branches, or the body, run once here, whatever the predicate says."""
    with recorder.pausing():
        if name == "cond":
            predicate, if_true, if_false, operands = args
            arguments = (send(recorder, predicate), send(recorder, tuple(operands)))
            yes, true_result = _block(recorder, if_true, operands)
            no, false_result = _block(recorder, if_false, operands)
            value = recorder.frame.emit(m.COND, arguments, blocks=(yes, no))
            return _finish(recorder, value, true_result if plain(predicate) else false_result)
        if name == "while_loop" and not args[3]:
            test, body, carried, _ = args
            if not all(isinstance(each, torch.Tensor) for each in carried):
                recorder.refuse("carries something other than tensors through torch.while_loop")
            arguments = (send(recorder, tuple(carried)),)  # type: ignore[assignment]
            blocks = (_block(recorder, test, carried)[0], _block(recorder, body, carried)[0])
            value = recorder.frame.emit(m.WHILE_LOOP, arguments, blocks=blocks)
            return _finish(recorder, value, higher_order.while_loop(test, body, carried, ()))
        recorder.inventory.rules.untold.add(id(recorder.frame.module))
        recorder.refuse(f"calls `{name}`, which only a program from torch.export.export can hold")


def record_vmap(
    recorder: Recorder, run: Callable[..., Any], function: Any, options: Sequence[Any], args: Any
) -> Any:
    """`run` is torch's own, and takes the function, the `options` and then the arguments."""
    blocks: list[m.Block] = []

    def recorded(*batched: Any) -> Any:
        block, result = _block(recorder, function, batched)
        blocks.append(block)
        return result

    with recorder.pausing():
        names = ("in_dims", "out_dims", "randomness", "chunk_size")
        keywords = {key: send(recorder, value) for key, value in zip(names, options, strict=True)}
        inputs = send(recorder, tuple(args))
        result = run(recorded, *options, *args)
        value = recorder.frame.emit(m.VMAP, (inputs,), keywords, blocks=(blocks[0],))
        return _finish(recorder, value, result)


class _Context:
    """The `ctx` of an autograd Function."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(each, torch.Tensor) for each in args)
        self.saved_tensors: tuple[Any, ...] = ()
        self.without_gradient: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.without_gradient += tensors

    def set_materialize_grads(self, _: bool) -> None:
        """The stored backward always gets tensors."""


def record_function(recorder: Recorder, cls: Any, args: Sequence[Any]) -> Any:
    """Records a custom autograd Function, with its own backward."""
    frame = recorder.frame
    with recorder.pausing(), torch.no_grad():
        given_names = send(recorder, tuple(args))
        context = _Context(args)
        with frame.inner_scope() as scope:
            inputs, given = _inputs(recorder, args)
            with recorder.pausing(False):
                result = _forward(cls, context, given)
            outputs = result if isinstance(result, tuple) else (result,)
            returned = send(recorder, tuple(outputs))
            backward = _backward(recorder, cls, context, outputs, len(args))
        own = [*inputs, *(step.name for step in scope.steps if isinstance(step, m.Call))]
        used = backward.used_names() if backward else set()
        saved = tuple(name for name in own if name in used)
        marked = set(map(id, context.without_gradient))
        constant = tuple(index for index, each in enumerate(outputs) if id(each) in marked)
        parts = a.Tuple((returned, a.Tuple(constant), a.Tuple(saved)))
        blocks = [m.Block(inputs, tuple(scope.steps), parts)]
        if backward:
            modules = [each for each in scope.lookups.items() if each[0][0] == m.SUBMODULE]
            known = {*scope.modules.values(), *(name for _, name in modules)}
            guards = [m.Guard(name, m.Pattern("module"), "") for name in saved if name in known]
            steps = (*guards, *backward.steps)
            blocks.append(m.Block(saved + backward.inputs, steps, backward.result))
        value = frame.emit(m.DIFFERENTIABLE, (given_names,), blocks=tuple(blocks))
        received = _finish(recorder, value, tuple(outputs))
    return received if isinstance(result, tuple) else received[0]


def _forward(cls: Any, context: _Context, args: Sequence[Any]) -> Any:
    if cls.setup_context is torch.autograd.Function.setup_context:
        return cls.forward(context, *args)
    result = cls.forward(*args)
    cls.setup_context(context, tuple(args), result)
    return result


def _backward(
    recorder: Recorder, cls: Any, context: _Context, outputs: Sequence[Any], count: int
) -> m.Block | None:
    """None if it has none that can be traced. The loaded module then raises in its backward."""

    def backward(*gradients: Any) -> tuple[Any, ...]:
        result = cls.backward(context, *gradients)
        return (result if isinstance(result, tuple) else (result,))[:count]

    gradients = [torch.ones_like(each) if torch.is_tensor(each) else None for each in outputs]
    with contextlib.suppress(Exception, Untraceable):
        return _block(recorder, backward, gradients)[0]
    recorder.failure = None
    return None
