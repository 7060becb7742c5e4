"""Writes the frozen files of the present format, with this torch. It overwrites none.

python -m tests.frozen.freeze
"""

import collections
import enum
import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import torchcask
from tests.support.small import FORMATS, export, script, trace
from torchcask.version import FORMAT_VERSION

HERE = Path(__file__).parent
Result = collections.namedtuple("Result", "scores steps")


def numbers(*shape):
    return (torch.arange(torch.Size(shape).numel()) % 7 - 3).reshape(shape) / 4


def plain():
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))
    model[2].weight = nn.Parameter(torch.randn(3, 2).t())
    return torch.export.export(model, (numbers(2, 4),))


def exported():
    """Ties, views, other dtypes, a sparse weight, a guard, a branch, a write and a named result."""

    def forward(self, x, *, gain):
        self.steps.add_(1)
        y = self.head(self.body(x)) * self.odd.float().sum() + self.edges.to_dense().sum()
        y = torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))
        y = y[:-1] if x.shape[0] % 2 else y
        return Result({"y": y.clamp(max=float("inf")) * gain}, self.steps.clone())

    body, head = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    head.weight = body.weight
    return export(
        forward,
        numbers(5, 4),
        kwargs={"gain": 0.5},
        dynamic_shapes=[{0: Dim.AUTO}, None],
        body=body,
        head=head,
        steps=nn.Buffer(torch.zeros((), dtype=torch.int64)),
        odd=nn.Buffer(numbers(6).bfloat16()[1::2], persistent=False),
        edges=nn.Buffer(numbers(2, 3).to_sparse()),
    )


def several():
    shared = {"total": nn.Buffer(torch.zeros(4))}
    return {
        "add": export(lambda self, x: self.total.add_(x.sum(0)).clone(), numbers(3, 4), **shared),
        "scale": export(lambda self, x: x * self.total, numbers(3, 4), **shared),
    }


class Mode(enum.Enum):
    SUM = "sum"
    MAX = "max"


class Pair(NamedTuple):
    value: torch.Tensor
    count: int


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.mode = nn.ModuleList([nn.Linear(4, 4), nn.Tanh()]), Mode.MAX
        self.gains = {"a": 0.5, "b": 2.0}

    def forward(self, x, times: int = 2):
        for _ in range(times):
            for layer in self.layers:
                x = layer(x) * self.gains["a"]
        return Pair(x.max() if self.mode == Mode.MAX else x.sum(), times)


def removed_operators():
    def forward(self, x):
        q, r = torch.qr(x)
        return q @ r, r.abs(), torch.cholesky(x.T @ x + torch.eye(4), upper=True)

    return export(forward, numbers(5, 4))


# Name -> (what builds it, its calls: the method, and the shape of `numbers` to give it).
KINDS = {
    "plain": (plain, [("forward", [2, 4])]),
    "exported": (exported, [("forward", [5, 4]), ("forward", [7, 4])]),
    "several": (several, [("add", [3, 4]), ("scale", [3, 4])]),
    "scripted": (lambda: script(Scripted()), [("forward", [3, 4])]),
    "traced": (lambda: trace(nn.Sequential(nn.Linear(4, 2)), numbers(3, 4)), [("forward", [6, 4])]),
    "removed_operators": (removed_operators, [("forward", [5, 4])]),
}


# The constant arguments that each kind was exported with.
KEYWORDS = {"exported": {"gain": 0.5}}


def observed(methods, state, calls, keywords):
    """`methods` gives the function of a name."""
    weights = {name: tensor.to_dense().tolist() for name, tensor in sorted(state.items())}
    results = [
        pytree.tree_leaves(methods(name)(numbers(*shape), **keywords)) for name, shape in calls
    ]
    results = [[torch.as_tensor(leaf).tolist() for leaf in result] for result in results]
    return {"calls": calls, "weights": weights, "results": results}


def expected_of(program, calls, keywords):
    """What the original gives."""
    if isinstance(program, nn.Module):
        return observed(lambda name: getattr(program, name), program.state_dict(), calls, {})
    programs = program if isinstance(program, dict) else {"forward": program}
    state = {k: v for ep in programs.values() for k, v in ep.state_dict.items()}
    return observed(lambda name: programs[name].module(), state, calls, keywords)


def main():
    version = ".".join(torch.__version__.split(".")[:2])
    folder = HERE / f"format-{FORMAT_VERSION}" / f"torch-{version}"
    folder.mkdir(parents=True)
    expected = {}
    for kind, (build, calls) in KINDS.items():
        if kind == "removed_operators" and version != "2.9":
            continue
        torch.manual_seed(0)
        program = build()
        is_in_all = version == "2.13" and kind in ("exported", "several", "scripted", "traced")
        for layout, encoding in FORMATS if is_in_all else [("cask", "json")]:
            path = folder / f"{kind}.{encoding}.{layout}"
            torchcask.save(program, path, layout=layout, encoding=encoding, metadata={"kind": kind})
        if kind == "plain":
            for suffix, data in zip(("json", "weights"), torchcask.serialize(program), strict=True):
                (folder / f"serialized.{suffix}").write_bytes(data)
        expected[kind] = expected_of(program, calls, KEYWORDS.get(kind, {}))
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main()
