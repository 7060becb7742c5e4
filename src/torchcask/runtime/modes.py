"""Finds what a graph bakes in of training mode: dropout, running statistics and random draws.

A call is *live* if it behaves as in training mode: it drops out, updates running statistics, or
draws random numbers.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from torchcask.errors import UnsupportedError
from torchcask.operators import traits
from torchcask.operators.traits import Layer
from torchcask.schema.arguments import Argument, OperatorRef, decode_number
from torchcask.schema.program import FETCH, Function, Graph, Node, Operator, Program
from torchcask.schema.signatures import default_of, parse_signature

# The parameters that decide whether a call is live.
_DECIDING = (*traits.DROPOUT_RATES, *traits.TRAINING_FLAGS, "p", "num_layers", "running_mean")


class BakedMode(Struct, frozen=True):
    """For each mode, the first node that prevents a switch to it, as error messages name it."""

    live: str | None = None  # `eval()` cannot turn it off
    off: str | None = None  # `train()` cannot turn it on

    @classmethod
    def of_all(cls, programs: Iterable["BakedMode"]) -> "BakedMode":
        """The mode of a module that holds all of these programs."""
        merged = cls()
        for each in programs:
            merged = cls(live=merged.live or each.live, off=merged.off or each.off)
        return merged

    @property
    def is_training(self) -> bool:
        """The flag where a file has none: a graph that drops out or draws counts as training."""
        return self.live is not None

    def check(self, training: bool) -> None:
        """Raises if the graph cannot behave as `train(training)` asks."""
        obstacle = self.off if training else self.live
        if obstacle:
            raise mode_refusal(obstacle, training, "export")


def mode_refusal(layer: str, training: bool, capture: str) -> UnsupportedError:
    """The error for a mode that `layer` cannot take. `capture` is "export" or "trace"."""
    if training:
        return UnsupportedError(
            f"train() cannot turn on {layer}: the graph has it in eval mode. Leave out train(), "
            f"which gradients do not need; or call it on the model, and {capture} that again."
        )
    return UnsupportedError(
        f"eval() cannot turn off {layer}, as it could if that came from training mode. Call eval() "
        f"on the model, and {capture} that again; if the model does this in both modes, leave out "
        "eval()."
    )


def layer_is_live(operator: str, values: Mapping[str, Argument]) -> bool | None:
    """Whether a call of a layer is live, or None if it would be the same in both modes.

    `values` are the call's arguments, by the names of their parameters.
    """
    is_training = all(values.get(flag) is not False for flag in traits.TRAINING_FLAGS)
    match traits.layer_kind(operator, values):
        case Layer.NORMALIZATION if values.get("running_mean") is not None:
            return is_training
        case Layer.FROZEN_NORMALIZATION if values.get("running_mean") is not None:
            return False
        case Layer.RRELU:
            return is_training
        case Layer.DROPOUT if decode_number(values.get("p")):
            return is_training
        case Layer.FUSED_DROPOUT if _has_fused_dropout(values):
            return is_training
    return None


def _has_fused_dropout(values: Mapping[str, Argument]) -> bool:
    # A recurrent network drops out only between its layers.
    if values.get("num_layers") == 1:
        return False
    return any(decode_number(values.get(rate)) for rate in traits.DROPOUT_RATES)


def baked_mode(program: Program, ops: Sequence[object]) -> BakedMode:
    """The mode that the program is fixed in. `ops` are the callables for its operators."""
    callees = [_Callee.of(*pair) for pair in zip(program.operators, ops, strict=True)]
    if not any(callee.is_layer or callee.is_random for callee in callees):
        return BakedMode()
    live = None
    off = None
    draws: dict[int, str] = {}  # the label of each live random node, by the node's id
    for call in _calls(program, callees):
        label = f"node {call.node.name!r} ({call.callee.operator.name})"
        if call.is_live and call.callee.is_random:
            draws[id(call.node)] = label
        elif call.is_live:
            live = live or label
        elif call.is_live is not None:
            off = off or label
    if draws and not live:
        live = _first_observable(program, draws)
    return BakedMode(live, off)


def _first_observable(program: Program, draws: Mapping[int, str]) -> str | None:
    """A draw that nothing reads does not make the two modes differ."""
    # A model that was exported in eval mode seldom gets here, so its load skips this import.
    from torchcask.runtime.liveness import observable_nodes

    observable = {id(node) for node in observable_nodes(program)}
    return next((label for node_id, label in draws.items() if node_id in observable), None)


class _Callee(Struct, frozen=True):
    """An operator of the program, with the traits that matter to the mode."""

    operator: Operator
    is_layer: bool
    is_random: bool
    defaults: dict[str, Argument]  # of the parameters in `_DECIDING`

    @classmethod
    def of(cls, operator: Operator, op: object) -> "_Callee":
        parameters = traits.parameters_of(operator)
        names = [each.name for each in parameters]
        is_layer = traits.layer_kind(operator.name, names) is not None
        is_random = traits.is_random(operator, op)
        defaults = {}
        if is_layer or is_random:
            defaults = {
                each.name: default_of(each) for each in parameters if each.name in _DECIDING
            }
        return cls(operator, is_layer, is_random, defaults)

    def is_live(self, node: Node) -> bool | None:
        """Whether this call is live, or None if it would be the same in both modes."""
        if not self.defaults or self.operator.schema is None:
            return True if self.is_random else None
        values = self.defaults | parse_signature(self.operator.schema).bind(node)
        if self.is_layer:
            return layer_is_live(self.operator.name, values)
        if traits.is_bernoulli(self.operator) and decode_number(values.get("p")) in (0, 1):
            return None
        return True


class _Call(Struct, frozen=True):
    node: Node
    callee: _Callee
    is_live: bool | None


def _calls(program: Program, callees: Sequence[_Callee]) -> Iterator[_Call]:
    """The calls of layers and random operators, also those that higher-order operators make."""
    for _, graph in program.graph.walk():
        for node in graph.nodes:
            if node.operator != FETCH:
                callee = callees[node.operator]
                if callee.is_layer or callee.is_random:
                    yield _Call(node, callee, callee.is_live(node))
                    continue
                if callee.operator.schema:  # higher-order operators have none
                    continue
            passed = _passed_operator(graph, node)
            if passed is not None and callees[passed].is_random:
                # Each higher-order operator passes arguments on in its own way. The rate cannot be
                # read, so the draw counts as live.
                yield _Call(node, callees[passed], is_live=True)


def _passed_operator(graph: Graph, node: Node) -> int | None:
    """The index of the operator that the node fetches, or passes to a higher-order operator."""
    if node.operator == FETCH:
        attribute = graph.attributes[node.args[0].text]  # type: ignore[union-attr]
        return attribute.operator if isinstance(attribute, Function) else None
    return next((arg.index for arg in node.args if type(arg) is OperatorRef), None)
