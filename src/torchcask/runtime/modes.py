"""Finds the layers whose training flag a graph bakes in."""

from collections.abc import Iterator

from torchcask.schema.arguments import Argument, Float, decode_float
from torchcask.schema.program import Program
from torchcask.schema.signatures import default_of, parse_signature

_RATES = ("dropout_p", "dropout")
_FLAGS = ("train", "training", "use_input_stats")
_READ = (*_RATES, *_FLAGS, "p", "num_layers", "running_mean")


def baked_layers(program: Program) -> Iterator[tuple[str, bool]]:
    """Each dropout and running statistic: its node, and whether it is live."""
    layers = {}
    for index, operator in enumerate(program.operators):
        name, schema = operator.name, operator.schema or ""
        is_layer = "dropout" in schema or "running_mean" in schema or "rrelu" in name
        if is_layer and operator.namespace == "aten" and "backward" not in name:
            signature = parse_signature(schema)
            defaults = {p.name: default_of(p) for p in signature.parameters if p.name in _READ}
            layers[index] = name, signature, defaults
    for node in program.nodes() if layers else ():
        if node.operator in layers:
            name, signature, defaults = layers[node.operator]
            if (live := _is_live(name, defaults | signature.bind(node))) is not None:
                yield f"node {node.name!r} ({name})", live


def _is_live(name: str, values: dict[str, Argument]) -> bool | None:
    on = all(values.get(flag) is not False for flag in _FLAGS)
    if "running_mean" in values:
        frozen = "no_training" in name or "no_update" in name
        return None if values["running_mean"] is None else on and not frozen
    if "rrelu" in name:
        return on
    rates = [values.get(key) for key in (("p",) if "dropout" in name else _RATES)]
    drops = any(decode_float(rate) if isinstance(rate, Float) else rate for rate in rates)
    # A recurrent network drops out only between its layers.
    return on if drops and values.get("num_layers") != 1 else None
