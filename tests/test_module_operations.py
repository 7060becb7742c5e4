"""Whatever is done to a loaded module, it goes on agreeing with the eager model, or refuses."""

import copy
import functools
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune

import torchcask
from tests.support.small import saved, script, trace

X = torch.linspace(-1, 1, 20).view(5, 4)


class Net(nn.Module):
    """Has a tie, a buffer, a tensor that is a plain attribute, and a submodule without weights."""

    def __init__(self, middle):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.middle = middle
        self.activation = nn.Tanh()
        self.last = nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.register_buffer("shift", torch.rand(4))
        self.positions = torch.arange(4.0) * 1001
        self.gain = 1.5

    def forward(self, x):
        x = self.activation(self.middle(self.first(x))) * self.gain + self.shift
        return self.last(x) + torch.sin(self.positions).type_as(x)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Literal(nn.Module):
    def forward(self, x):
        return x + torch.tensor([5.0, 6.0, 7.0, 8.0], dtype=x.dtype)


# Name -> (the middle layer, whether the model is in training mode).
MODELS = {
    "plain": (nn.Identity, False),
    "literal": (Literal, False),
    "dropout on": (nn.Dropout, True),
    "dropout off": (nn.Dropout, False),
    "batch norm on": (lambda: nn.BatchNorm1d(4), True),
    "batch norm off": (lambda: nn.BatchNorm1d(4), False),
    "noise on": (Noise, True),
}
CAPTURES = {
    "exported": lambda model: torch.export.export(model, (X,)),
    "scripted": script,
    "traced": lambda model: trace(model, X, check_trace=False),
}


@functools.cache
def stored(name, capture):
    torch.manual_seed(0)
    middle, training = MODELS[name]
    model = Net(middle()).train(training)
    program = CAPTURES[capture](copy.deepcopy(model))
    state = program.state_dict if capture == "exported" else program.state_dict()
    model.load_state_dict(state)  # tracing has run the model, and moved its statistics
    return model, saved(program)


def halved(module):
    state = module.state_dict()
    return {
        name: value / 2 if value.is_floating_point() else value for name, value in state.items()
    }


def refill(module):
    state = copy.deepcopy(module.state_dict())
    module.to_empty(device="cpu").load_state_dict(state)


def through_meta(module):
    state = copy.deepcopy(module.state_dict())
    moved = copy.deepcopy(module).to("meta").to_empty(device="cpu")
    moved.load_state_dict(state)
    return moved


def new_parameter(like):
    return nn.Parameter(torch.full_like(like, 0.25))


def assign_tied(module):
    module.first.weight = module.last.weight = new_parameter(module.first.weight)


# Each changes the module, or returns the module that takes its place.
STEPS = {
    "double": lambda m: m.double(),
    "float": lambda m: m.float(),
    "bfloat16": lambda m: m.to(torch.bfloat16),
    "cast a submodule": lambda m: m.last.double() and None,
    "train": lambda m: m.train(),
    "eval": lambda m: m.eval(),
    "train a submodule": lambda m: m.first.train() and None,
    "eval every submodule": lambda m: [child.eval() for child in m.children()] and None,
    "hook the root": lambda m: m.register_forward_hook(negated) and None,
    "hook a submodule": lambda m: m.first.register_forward_hook(negated) and None,
    "replace a layer": lambda m: setattr(m, "last", nn.Identity()),
    "replace a layer without weights": lambda m: setattr(m, "activation", nn.ReLU()),
    "replace a layer by its copy": lambda m: setattr(m, "middle", copy.deepcopy(m.middle)),
    "change a setting": lambda m: setattr(m, "gain", 3.0),
    "assign a bias": lambda m: setattr(m.last, "bias", new_parameter(m.last.bias)),
    "assign a buffer": lambda m: setattr(m, "shift", m.shift * 3),
    "assign both tied weights": assign_tied,
    "untie": lambda m: setattr(m.last, "weight", new_parameter(m.last.weight)),
    "prune": lambda m: prune.l1_unstructured(m.last, "bias", 0.5) and None,
    "parametrize": lambda m: (
        parametrize.register_parametrization(m.last, "bias", nn.Tanh()) and None
    ),
    "to_empty": refill,
    "through meta": through_meta,
    "load a state dict": lambda m: m.load_state_dict(halved(m)) and None,
    "assign a state dict": lambda m: m.load_state_dict(halved(m), assign=True) and None,
    "freeze": lambda m: m.requires_grad_(False),
    "deep copy": copy.deepcopy,
}


def negated(_module, _inputs, output):
    return -output


def result(module, dtype):
    torch.manual_seed(1)
    with torch.no_grad():
        return module(X.to(dtype))


def apply(step, module):
    new = STEPS[step](module)
    return new if isinstance(new, nn.Module) else module


def check_sequence(name, capture, steps):
    """Returns how many steps were compared."""
    eager, data = stored(name, capture)
    eager = copy.deepcopy(eager)
    module = torchcask.load(io.BytesIO(data))
    compared = 0
    for step in steps:
        if step == "replace a layer by its copy" and not hasattr(module, "middle"):
            continue  # an exported program has no submodule that holds no weights
        try:
            module = apply(step, module)
        except torchcask.UnsupportedError:
            pass  # then it must be as it was
        else:
            eager = apply(step, eager)
        dtype = eager.first.weight.dtype
        try:
            want = result(eager, dtype)
        except RuntimeError:  # the steps have broken the model itself
            break
        try:
            got = result(module, dtype)
        except torchcask.UnsupportedError:
            break
        torch.testing.assert_close(got, want, msg=lambda text, step=step: f"{step}: {text}")
        compared += 1
    return compared


def cases():
    # A trace does not show which of its draws and dtypes followed the model.
    return [
        (name, capture)
        for name in MODELS
        for capture in CAPTURES
        if (name, capture) not in (("noise on", "traced"), ("literal", "traced"))
    ]


@pytest.mark.parametrize(("name", "capture"), cases())
@settings(max_examples=40)
@given(steps=st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=8))
def test_any_sequence_of_operations_agrees_with_the_eager_model(name, capture, steps):
    check_sequence(name, capture, steps)


@pytest.mark.parametrize("capture", ["exported", "scripted"])
def test_what_can_be_honoured_is_not_refused(capture):
    steps = [
        "double", "train", "assign a bias", "assign a buffer", "assign both tied weights", "eval",
        "load a state dict", "assign a state dict", "float", "freeze", "deep copy",
    ]  # fmt: skip
    module = torchcask.load(io.BytesIO(stored("plain", capture)[1]))
    for step in steps:
        module = apply(step, module)
    assert check_sequence("plain", capture, steps) == len(steps)
