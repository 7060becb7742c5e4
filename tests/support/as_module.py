"""Treats a loaded model and the original alike, in eight ways. The original is the oracle."""

import copy
import io
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import torchcask
from tests.support.small import saved


def through(model, example=None, **options):
    return torchcask.load(io.BytesIO(saved(model, example=example, **options)))


def call(model, example):
    example = copy.deepcopy(example)
    torch.manual_seed(1)
    return model(**example) if isinstance(example, dict) else model(*example)


def tensors(value):
    """The tensors in a result, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif torch.is_tensor(getattr(value, "parameters", None)):  # as a VAE's posterior
        value = [value.parameters]
    return [t for item in value for t in tensors(item)] if isinstance(value, list | tuple) else []


def same(got, want, noise=0.0):
    """Close, as a library may take another route to the same result while it is traced."""
    for one, other in zip(tensors(got), tensors(want), strict=True):
        scale = other.nan_to_num().abs().max().item() if other.numel() else 0
        torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-4 * scale + noise)


def layers(model, kinds):
    return [name for name, module in model.named_modules() if type(module) in kinds]


def sizes(loaded, model, examples):
    for example in examples:
        want = call(model, example)
        assert tensors(want)
        same(call(loaded, example), want)


def tree(loaded, model, _):
    assert [n for n, _ in loaded.named_modules()] == [n for n, _ in model.named_modules()]
    assert list(loaded.state_dict()) == list(model.state_dict())
    for name, want in model.named_modules():
        assert type(loaded.get_submodule(name)).__name__ == type(want).__name__
    for name in layers(model, (nn.Linear, nn.Conv2d, nn.LayerNorm, nn.BatchNorm2d, nn.Embedding)):
        got, want = loaded.get_submodule(name), model.get_submodule(name)
        assert isinstance(got, type(want)) and got.extra_repr() == want.extra_repr(), name


def train(loaded, model, examples):
    for each in loaded, model:
        outputs = tensors(call(each.train(), examples[1]))
        sum(t.square().mean() for t in outputs if t.requires_grad).backward()
    same(call(loaded, examples[1]), call(model, examples[1]))
    grads = {name: p.grad for name, p in loaded.named_parameters(remove_duplicate=False)}
    for name, parameter in model.named_parameters():
        same(grads[name], parameter.grad, noise=1e-6)
    same(call(loaded.eval(), examples[2]), call(model.eval(), examples[2]))


def freeze(loaded, model, examples):
    for each in loaded, model:
        each.train()
        for name in layers(model, (nn.BatchNorm2d, nn.Dropout))[::2]:
            each.get_submodule(name).eval()
    same(call(loaded, examples[1]), call(model, examples[1]))


def hooks(loaded, model, examples):
    seen = defaultdict(list), defaultdict(list)
    for each, found in zip((loaded, model), seen, strict=True):
        for name, _ in model.named_modules():
            each.get_submodule(name).register_forward_hook(
                lambda _, __, out, log=found[name]: log.extend(t.clone() for t in tensors(out)[:1])
            )
        call(each, examples[1])
    for name, want in seen[1].items():
        if want and want[0].is_floating_point():
            same(seen[0][name], want)


class Shifted(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        inner = super().__getattr__("inner")
        return inner if name == "inner" else getattr(inner, name)

    def forward(self, x):
        return self.inner(x) * 0.5 + 0.25


def replace(loaded, model, examples):
    name = layers(model, (nn.Linear, nn.Conv2d))[-1]
    for each in loaded, model:
        each.set_submodule(name, Shifted(each.get_submodule(name)))
    same(call(loaded, examples[1]), call(model, examples[1]))


def again(loaded, model, examples):
    replace(loaded, model, examples)
    same(call(through(loaded, examples[0]), examples[1]), call(model, examples[1]))


def roughly(got, want):
    for one, other in zip(tensors(got), tensors(want), strict=True):
        assert one.dtype == other.dtype
        assert (one - other).abs().max() <= 0.1 * other.abs().max()


def cast(loaded, model, examples):
    with torch.autocast("cpu", torch.bfloat16):
        roughly(call(loaded, examples[1]), call(model, examples[1]))
    narrow = tree_map_only(
        torch.Tensor, lambda t: t.bfloat16() if t.is_floating_point() else t, examples[1]
    )
    roughly(call(loaded.bfloat16(), narrow), call(model.bfloat16(), narrow))


CHECKS = sizes, tree, train, freeze, hooks, replace, again, cast


def check_all(model, examples, checks=CHECKS):
    data = saved(copy.deepcopy(model), example=examples[0])
    for check in checks:
        check(torchcask.load(io.BytesIO(data)), copy.deepcopy(model), examples)
