"""One program, ready to call on the module that holds its weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from torchcask.errors import UnsupportedError
from torchcask.operators.naming import Op, decode_operator
from torchcask.operators.traits import changes_transform_nesting
from torchcask.operators.twins import SAME_SCHEMA_TWINS
from torchcask.runtime import higher_order
from torchcask.runtime.attention import for_any_kernel
from torchcask.runtime.codegen import Generator, GraphFunction
from torchcask.runtime.inputs import InputChecker
from torchcask.runtime.slots import Slots
from torchcask.runtime.structure import builder
from torchcask.schema.arguments import Device, leaves
from torchcask.schema.program import MUTATIONS, Program


class Mutation(NamedTuple):
    """A result of the graph that is copied into an input or a weight."""

    result: int  # the index among the graph's results
    is_input: bool
    target: int  # the index of the input or of the weight
    returned: list[int]  # the indices at which the graph also returns this value to the caller


class MetaCheck:
    """Refuses a call that would mix real tensors with tensors on the device `meta`.

    Some kernels accept such a mix, and return uninitialized memory.
    """

    def __init__(self, program: Program, slots: Slots, used: Sequence[int]) -> None:
        arguments = (argument for node in program.nodes() for argument in node.arguments())
        self._graph_names_meta = any(Device("meta") in leaves(argument) for argument in arguments)
        self._state = [index for index in used if not slots.weights[index].is_constant]

    def check(self, weights: Mapping[int, torch.Tensor], inputs: Sequence[Any]) -> None:
        # The parameters and buffers say where the model computes. Without any, the inputs do.
        deciding = [weights[index] for index in self._state] or inputs
        is_real = any(isinstance(each, torch.Tensor) and not each.is_meta for each in deciding)
        if is_real and (self._graph_names_meta or any(each.is_meta for each in weights.values())):
            raise UnsupportedError(
                "the module is on the device meta, and part of it has no data to compute with. "
                "Load the file on a real device, and then give it the weights."
            )


class Runner:
    """Calls one program: checks its inputs, runs its graph, and applies its mutations.

    `weights` gives the index in `slots` for the name of each weight that the program uses.

    Attributes:
        used: The indices in `slots` of the weights that a call reads or writes.
    """

    def __init__(
        self,
        program: Program,
        ops: Sequence[Op],
        weights: dict[str, int],
        slots: Slots,
        is_on_meta: bool,
    ) -> None:
        types = [each.type for each in program.user_inputs()]
        self._inputs = InputChecker(program.convention, types, program.ranges, program.guards)
        passed = [each for each in program.inputs if not each.is_weight]
        self._tokens = [index for index, each in enumerate(passed) if each.role == "token"]

        self._build_outputs = builder(program.convention.outputs)
        self._returned = [index for index, each in enumerate(program.outputs) if each.is_returned]
        # A training graph's output pytree may describe only its loss. The gradients then follow.
        self._has_extra_outputs = program.convention.outputs.count_leaves() < len(self._returned)
        self._mutations = _mutations(program, weights)

        code = _generate(program, ops, weights)
        self._eager = code.eager
        self._traceable = code.traceable
        self._weight_order = code.weight_order

        overwritten = [each.target for each in self._mutations if not each.is_input]
        self.used = list(dict.fromkeys((*code.weight_order, *code.embedded, *overwritten)))
        self._walk = slots.walk(self.used)
        self._ties = slots.ties(self.used)
        self._meta = MetaCheck(program, slots, self.used) if is_on_meta else None

    def __call__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for tie in self._ties:
            tie.check(module)
        weights = dict(zip(self.used, self._walk.tensors(module), strict=True))
        inputs = self._inputs.flatten(args, kwargs)
        self._inputs.check(inputs)
        if self._meta:
            self._meta.check(weights, inputs)
        # Effect tokens only order side effects, which Python runs in order anyway.
        for index in self._tokens:
            inputs.insert(index, None)

        run = self._traceable if torch.compiler.is_compiling() else self._eager
        results = list(run(weights, iter([weights[at] for at in self._weight_order]), *inputs))

        for mutation in self._mutations:
            target = inputs[mutation.target] if mutation.is_input else weights[mutation.target]
            # Autograd forbids an in-place write to a leaf that requires a gradient.
            is_leaf = target.requires_grad and target.is_leaf
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):
                target.copy_(results[mutation.result])
            for index in mutation.returned:
                results[index] = target

        flat = iter([results[index] for index in self._returned])
        outputs = self._build_outputs(flat)
        return (outputs, *flat) if self._has_extra_outputs else outputs


def _mutations(program: Program, weights: Mapping[str, int]) -> list[Mutation]:
    passed = [each for each in program.inputs if not each.is_weight]
    inputs = {each.port.name: index for index, each in enumerate(passed)}
    returned_at: dict[str, list[int]] = {}
    for index, output in enumerate(program.outputs):
        if output.is_returned:
            returned_at.setdefault(output.port.name, []).append(index)
    mutations = []
    for index, output in enumerate(program.outputs):
        if output.role in MUTATIONS and output.target is not None:
            is_input = output.role == "input_mutation"
            target = inputs[output.target] if is_input else weights[output.target]
            returned = returned_at.get(output.port.name, [])
            mutations.append(Mutation(index, is_input, target, returned))
    return mutations


class _Code(Struct, frozen=True):
    """A program's graph as Python, and the indices of the weights that it needs."""

    eager: GraphFunction  # the faster form
    traceable: GraphFunction  # the form that `torch.compile` can trace
    weight_order: list[int]  # the graph's weight inputs, once for each use
    embedded: list[int]  # the weights that the graph fetches as attributes


def _generate(program: Program, ops: Sequence[Op], weights: Mapping[str, int]) -> _Code:
    program, ops = for_any_kernel(program, ops)
    weight_inputs = {name: weights[weight] for name, weight in program.weight_inputs().items()}
    generator = Generator(ops, weights)
    function = generator.function(program.graph, weight_inputs)
    names = [operator.name for operator in program.operators]
    traceable_ops = [_traceable_op(name, op) for name, op in zip(names, ops, strict=True)]
    eager_ops = [_eager_op(name, op) for name, op in zip(names, traceable_ops, strict=True)]
    eager, traceable = generator.bind(function.name, eager_ops, traceable_ops)
    if any(map(changes_transform_nesting, program.operators)):
        eager = _leaving_transforms(eager)
    return _Code(eager, traceable, function.weight_order, generator.embedded)


def _traceable_op(name: str, op: Op) -> Op:
    if name in SAME_SCHEMA_TWINS:
        twin = decode_operator(SAME_SCHEMA_TWINS[name])
        if twin:
            op = twin.op
    return higher_order.TRACEABLE.get(name, op)


def _eager_op(name: str, op: Op) -> Op:
    if type(op) is torch._ops.OpOverload:
        # This saves a Python frame on each call, but the compiler cannot trace it.
        return op._op
    return higher_order.EAGER.get(name, op)


def _leaving_transforms(run: GraphFunction) -> GraphFunction:
    """Wraps a graph so that an error in it does not leave the thread inside `vmap` or `jvp`.

    A graph enters and leaves a transform by two separate calls, and may fail between them.
    """
    functorch: Any = torch._C._functorch

    def run_and_leave(*args: Any) -> Any:
        depth = functorch.get_dynamic_layer_stack_depth()
        try:
            return run(*args)
        finally:
            while functorch.get_dynamic_layer_stack_depth() > depth:
                transform = functorch.peek_interpreter_stack().key().name.lower()
                getattr(functorch, f"_{transform}_decrement_nesting")()

    return run_and_leave
