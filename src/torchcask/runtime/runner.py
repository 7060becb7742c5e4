"""One program, ready to call on the module that holds its weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchcask.errors import UnsupportedError
from torchcask.operators.linking import link_program
from torchcask.operators.naming import decode_operator
from torchcask.operators.policy import Policy
from torchcask.operators.twins import SAME_SCHEMA_TWINS
from torchcask.runtime import higher_order
from torchcask.runtime.codegen import Generator
from torchcask.runtime.inputs import InputChecker
from torchcask.runtime.modes import BakedMode, baked_mode
from torchcask.runtime.slots import Slots
from torchcask.runtime.structure import builder
from torchcask.schema.arguments import Device, leaves
from torchcask.schema.program import MUTATIONS, Program


class Mutation(NamedTuple):
    """A result that is copied into an input or a weight."""

    result: int
    is_input: bool
    target: int
    returned: list[int]  # the results that are the same value


class MetaCheck:
    """Kernels that mix real tensors with ones on `meta` may return memory that nothing wrote."""

    def __init__(self, program: Program, slots: Slots, used: Sequence[int]) -> None:
        arguments = (argument for node in program.nodes() for argument in node.arguments())
        self._is_baked_in = any(Device("meta") in leaves(argument) for argument in arguments)
        self._state = [index for index in used if not slots.weights[index].is_constant]

    def check(self, weights: Mapping[int, torch.Tensor], inputs: Sequence[Any]) -> None:
        deciding = [weights[index] for index in self._state] or inputs
        is_real = any(isinstance(each, torch.Tensor) and not each.is_meta for each in deciding)
        if is_real and (self._is_baked_in or any(each.is_meta for each in weights.values())):
            raise UnsupportedError(
                "the module is on the device meta, and part of it has no data to compute with. "
                "Load the file on a real device, and then give it the weights."
            )


class Runner:
    """`weights` gives the index in `slots` of each name that the program uses."""

    def __init__(
        self,
        program: Program,
        ops: Sequence[Any],
        weights: dict[str, int],
        slots: Slots,
        is_on_meta: bool,
    ) -> None:
        types = [each.type for each in program.user_inputs()]
        self._inputs = InputChecker(program.convention, types, program.ranges, program.guards)
        self._build = builder(program.convention.outputs)
        named = dict(zip(program.graph.inputs, program.inputs, strict=True))
        inputs = {
            name: weights[each.target]
            for name, each in named.items()
            if each.is_weight and each.target
        }
        generator = Generator(ops, weights)
        name, self._order = generator.function(program.graph, inputs)
        traceable = [_traceable(o.name, op) for o, op in zip(program.operators, ops, strict=True)]
        quick = [_quick(o.name, op) for o, op in zip(program.operators, traceable, strict=True)]
        self._quick, self._traceable = generator.bind(name, quick, traceable)
        if any(operator.name.endswith("_nesting") for operator in program.operators):
            self._quick = _unwinding(self._quick)
        passed = [each for each in program.inputs if not each.is_weight]
        self._tokens = [at for at, each in enumerate(passed) if each.role == "token"]
        users = {each.port.name: at for at, each in enumerate(passed)}
        self._mutations: list[Mutation] = []
        places: dict[str, list[int]] = {}
        for at, output in enumerate(program.outputs):
            if output.is_returned:
                places.setdefault(output.port.name, []).append(at)
        for at, output in enumerate(program.outputs):
            if output.role in MUTATIONS and output.target is not None:
                is_input = output.role == "input_mutation"
                target = (users if is_input else weights)[output.target]
                returned = places.get(output.port.name, [])
                self._mutations.append(Mutation(at, is_input, target, returned))
        self._returned = [at for at, output in enumerate(program.outputs) if output.is_returned]
        # A training graph may describe its loss alone. Its gradients then follow, in a tuple.
        self._has_more = program.convention.outputs.count_leaves() < len(self._returned)
        overwritten = [each.target for each in self._mutations if not each.is_input]
        self.used = list(dict.fromkeys((*self._order, *generator.embedded, *overwritten)))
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
        for at in self._tokens:
            inputs.insert(at, None)
        run = self._traceable if torch.compiler.is_compiling() else self._quick
        results = list(run(weights, iter([weights[at] for at in self._order]), *inputs))
        for at, is_input, index, returned in self._mutations:
            target = inputs[index] if is_input else weights[index]
            is_leaf = target.requires_grad and target.is_leaf
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):
                target.copy_(results[at])
            for place in returned:
                results[place] = target
        flat = iter([results[at] for at in self._returned])
        return (self._build(flat), *flat) if self._has_more else self._build(flat)


def _traceable(name: str, op: Any) -> Any:
    if name in SAME_SCHEMA_TWINS and (twin := decode_operator(SAME_SCHEMA_TWINS[name])):
        return twin[0]
    return higher_order.TRACEABLE.get(name, op)


def _quick(name: str, op: Any) -> Any:
    """An overload's `_op` spares a Python frame for each call. The compiler cannot trace it."""
    return op._op if type(op) is torch._ops.OpOverload else higher_order.EAGER.get(name, op)


def _unwinding(run: Callable[..., Any]) -> Callable[..., Any]:
    """A graph enters and leaves vmap by separate calls, and may fail in between."""
    functorch: Any = torch._C._functorch

    def unwinding(*args: Any) -> Any:
        depth = functorch.get_dynamic_layer_stack_depth()
        try:
            return run(*args)
        finally:
            while functorch.get_dynamic_layer_stack_depth() > depth:
                transform = functorch.peek_interpreter_stack().key().name.lower()
                getattr(functorch, f"_{transform}_decrement_nesting")()

    return unwinding


class Executable:
    """A stored program in the form that suits its weights' present devices and dtypes."""

    def __init__(self, program: Program, policy: Policy, weights: dict[str, int]) -> None:
        self._stored, self._policy, self._weights = program, policy, weights
        self.program, self._ops = link_program(program, policy)

    def mode(self) -> BakedMode:
        return baked_mode(self.program, self._ops)

    def runner(self, program: Program, slots: Slots, is_on_meta: bool) -> Runner:
        """`program` is `self.program`, or that retargeted."""
        return Runner(program, self._ops, self._weights, slots, is_on_meta)

    def __reduce__(self) -> tuple[Any, ...]:
        return Executable, (self._stored, self._policy, self._weights)
