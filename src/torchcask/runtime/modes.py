"""Finds what a graph bakes in of training mode: dropout, running statistics and random draws."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchcask.errors import UnsupportedError
from torchcask.schema.arguments import Argument, Float, OperatorRef, decode_float
from torchcask.schema.program import FETCH, Function, Graph, Node, Operator, Program
from torchcask.schema.signatures import default_of, parse_signature

_RATES = ("dropout_p", "dropout")
_FLAGS = ("train", "training", "use_input_stats")
_READ = (*_RATES, *_FLAGS, "p", "num_layers", "running_mean")
# These draw, and torch has not tagged them so.
_UNTAGGED_DRAWS = ("prims::normal", "prims::uniform", "rngprims::")


class BakedMode(NamedTuple):
    """The first node that stands in the way of each mode, as messages name it."""

    live: str | None = None  # `eval()` cannot turn it off
    off: str | None = None  # `train()` cannot turn it on

    @classmethod
    def of_all(cls, programs: Iterable["BakedMode"]) -> "BakedMode":
        merged = cls()
        for each in programs:
            merged = cls(merged.live or each.live, merged.off or each.off)
        return merged

    def check(self, training: bool) -> None:
        obstacle = self.off if training else self.live
        if obstacle:
            raise mode_refusal(obstacle, training, "export")


def mode_refusal(layer: str, training: bool, capture: str) -> UnsupportedError:
    """`capture` is how the graph was made: "export" or "trace"."""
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
    """Whether a call drops out or updates running statistics. None if no mode would make it."""
    if "backward" in operator:
        return None
    on = all(values.get(flag) is not False for flag in _FLAGS)
    if "running_mean" in values:
        frozen = "no_training" in operator or "no_update" in operator
        return None if values["running_mean"] is None else on and not frozen
    if "rrelu" in operator:
        return on
    rates = [values.get(key) for key in (("p",) if "dropout" in operator else _RATES)]
    # A recurrent network drops out only between its layers.
    return on if any(map(_number, rates)) and values.get("num_layers") != 1 else None


def _number(argument: Argument) -> Any:
    return decode_float(argument) if isinstance(argument, Float) else argument


def baked_mode(program: Program, ops: Sequence[Any]) -> BakedMode:
    """`ops` are what the program's operators are here."""
    traits = [_Traits.of(*pair) for pair in zip(program.operators, ops, strict=True)]
    if not any(each.is_layer or each.draws for each in traits):
        return BakedMode()
    live = None
    off = None
    draws: dict[int, str] = {}  # by the node's id
    for _, graph in program.graph.walk():
        for node, operator in _calls(graph, traits):
            is_live = operator.is_live(node)
            label = f"node {node.name!r} ({operator.name})"
            if is_live and operator.draws:
                draws[id(node)] = label
            elif is_live:
                live = live or label
            elif is_live is not None:
                off = off or label
    if draws and not live:
        from torchcask.runtime.liveness import observable_nodes

        observable = set(map(id, observable_nodes(program)))
        live = next((label for key, label in draws.items() if key in observable), None)
    return BakedMode(live, off)


class _Traits(NamedTuple):
    name: str
    schema: str
    is_layer: bool  # its arguments say whether it is on
    draws: bool
    defaults: dict[str, Argument]

    @classmethod
    def of(cls, operator: Operator, op: Any) -> "_Traits":
        name = operator.name
        schema = operator.schema or ""
        has_flag = "dropout" in schema or "running_mean" in schema or "rrelu" in name
        is_layer = has_flag and operator.namespace == "aten"
        tags = op.tags if isinstance(op, torch._ops.OpOverload) else ()
        draws = torch.Tag.nondeterministic_seeded in tags or name.startswith(_UNTAGGED_DRAWS)
        parameters = parse_signature(schema).parameters if schema and (is_layer or draws) else ()
        defaults = {each.name: default_of(each) for each in parameters if each.name in _READ}
        return cls(name, schema, is_layer, draws, defaults)

    def is_live(self, node: Node) -> bool | None:
        """None if the call is the same in both modes."""
        if not self.defaults:
            return self.draws or None
        values = self.defaults | parse_signature(self.schema).bind(node)
        if self.is_layer:
            return layer_is_live(self.name, values)
        is_certain = "bernoulli" in self.name and _number(values.get("p")) in (0, 1)
        return None if is_certain else True


def _calls(graph: Graph, traits: Sequence[_Traits]) -> Iterator[tuple[Node, _Traits]]:
    """The calls of layers and draws, also those that a higher-order operator makes."""
    for node in graph.nodes:
        if node.operator == FETCH:
            attribute = graph.attributes[node.args[0].text]  # type: ignore[union-attr]
            passed = attribute.operator if isinstance(attribute, Function) else None
        elif (called := traits[node.operator]).is_layer or called.draws:
            yield node, called
            continue
        elif not called.schema:
            passed = next((arg.index for arg in node.args if type(arg) is OperatorRef), None)
        else:
            continue
        if passed is not None and traits[passed].draws:
            # Its arguments are passed on in the higher-order operator's own way.
            yield node, traits[passed]._replace(defaults={})
