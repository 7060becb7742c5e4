"""Each hard model comes back as a module that does what the original does."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch

import torchcask
from tests.cases.modules import CASES
from tests.support.as_module import call, check_all, same, tensors
from tests.support.small import saved
from torchcask.cli.diff import differences
from torchcask.cli.report import summary_lines
from torchcask.cli.summary import listing, summarize
from torchcask.cli.view.page import render

each_case = pytest.mark.parametrize("name", CASES)


@each_case
def test_sizes_modes_hooks_replacement_and_casts(name):
    check_all(*CASES[name]())


@each_case
def test_the_same_bits_at_any_dtype_and_strides(name):
    model, examples = CASES[name]()
    data = saved(model, example=examples[0])

    def convert(tensor):
        flipped = tensor.to(dtype).transpose(0, -1).contiguous()
        return flipped.transpose(0, -1)

    for dtype in (torch.float32, torch.float64, torch.float16):
        example = torch.utils._pytree.tree_map_only(torch.Tensor, convert, examples[1])
        got = call(torchcask.load(io.BytesIO(data), dtype=dtype), example)
        want = call(copy.deepcopy(model).to(dtype), example)
        torch.testing.assert_close(tensors(got), tensors(want), rtol=0, atol=0)


def everything_in(model):
    found = {}
    for path, module in model.named_modules():
        for table in (vars(module), module._parameters, module._buffers):
            for key, value in table.items():
                is_tensor = torch.is_tensor(value)
                found[path, key] = (id(value), value.tolist() if is_tensor else repr(value))
    generators = (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )
    return found, generators


@each_case
def test_saving_changes_nothing_and_gives_the_same_bytes_again(name):
    model, examples = CASES[name]()
    next(model.children()).train()
    before = everything_in(model), repr(examples)
    data = saved(model, example=examples[0])
    assert (everything_in(model), repr(examples)) == before
    assert saved(model, example=examples[0]) == data
    modes = [each.training for each in torchcask.load(io.BytesIO(data)).modules()]
    assert modes == [each.training for each in model.modules()]


@each_case
def test_copies_and_commands(name):
    model, examples = CASES[name]()
    data = saved(model, example=examples[0])
    loaded = torchcask.load(io.BytesIO(data))
    archive = torchcask.open(io.BytesIO(data))
    again = torchcask.open(io.BytesIO(saved(loaded)))
    assert list(differences(archive, again, lambda _: None)) == []
    assert any("(model," in line for line in summary_lines(summarize(archive), all_weights=True))
    has_code = not type(model).__module__.startswith("torch.")
    assert list(listing(archive, "forward", with_types=True)) or not has_code
    assert b"Linear" in render(archive) or b"Conv2d" in render(archive)
    twins = [copy.deepcopy(loaded)]
    if name != "parametrized_and_pruned":  # torch refuses to pickle a parametrized module
        twins.append(pickle.loads(pickle.dumps(loaded)))
    want = call(model, examples[1])
    for twin in twins:
        same(call(twin, examples[1]), want)
