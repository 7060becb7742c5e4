"""What `save` takes with a model, and what it refuses."""

import collections
import copy
import functools
import importlib
import io
import random
import struct
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import torchcask
from tests.cases.modules import CASES, Cache, linear, model
from tests.support.as_module import call, same, through
from tests.support.small import saved
from torchcask import CaskWarning, InputError, UnsupportedError, UsageError
from torchcask.cli.summary import summarize

X = torch.randn(2, 4)


def signature(data):
    usage = summarize(torchcask.open(io.BytesIO(data)))["programs"]["forward"]["usages"][0]
    return [each["type"] for each in (*usage["inputs"], *usage["outputs"])]


def masked():
    def forward(self, x, mask=None, *, scale=1.0):
        return self.head(x if mask is None else x * mask) * scale

    return model(forward, head=linear())


def test_arguments_go_by_position_or_by_name_and_defaults_may_be_left_out():
    eager = masked()
    loaded = through(eager, [X, {"x": X, "mask": X > 0}])
    for each in loaded(X), loaded(x=X), loaded(X, None), loaded(X, mask=None, scale=1.0):
        assert torch.equal(each, eager(X))
    assert torch.equal(loaded(X, X < 0), eager(X, X < 0))
    with pytest.raises(InputError, match=r"Model.forward .* scale is 1.0, and it is 2.0"):
        loaded(X, scale=2.0)
    with pytest.raises(TypeError, match="'x'"):
        loaded()
    with pytest.raises(InputError, match="mask is None, and it is a Tensor"):
        through(eager, X)(X, X)
    with pytest.raises(InputError, match="mask is a tensor, and it is None"):
        through(eager, (X, X))(X)


def test_a_submodule_can_be_called_without_the_keywords_that_its_parent_passes_on():
    inner = model(lambda self, x, **options: self.head(x) * options.get("gain", 1), head=linear())
    eager = model(lambda self, x: self.inner(x, cache=None, gain=2), inner=inner)
    loaded = through(eager, X)
    assert torch.equal(loaded(X), eager(X))
    assert torch.equal(loaded.inner(X), inner(X))
    with pytest.raises(InputError, match="options is a dict"):
        loaded.inner(X, other=None)


def test_a_keyword_that_is_none_may_differ_from_none_at_all():
    inner = model(lambda _, x, **options: x + 1 if options.get("shift", True) else x)
    loaded = through(model(lambda self, x: self.inner(x, shift=None), inner=inner), X)
    assert torch.equal(loaded(X), X)
    with pytest.raises(InputError, match="a dict with 'shift'"):
        loaded.inner(X)


def test_sizes_have_readable_names():
    images = saved(nn.Conv2d(3, 5, 1), example=torch.randn(1, 3, 8, 8))
    assert signature(images) == [
        "float32[batch, 3, height, width]",
        "float32[batch, 5, height, width]",
    ]
    text = saved(nn.Embedding(9, 3), example=torch.ones(3, 3, dtype=torch.long))
    assert signature(text) == ["int64[batch, length]", "float32[batch, length, 3]"]


def test_a_nearby_threshold_is_tried_and_a_far_one_raises():
    def forward(_, x):
        assert len(x) > 0, f"there are {len(x)} rows"
        return x * (1 if len(x) <= 40 else 2 if len(x) <= 5000 else 3)

    loaded = through(model(forward), X)
    assert loaded(torch.ones(90, 4)).max() == 2
    with pytest.raises(InputError, match=r"<= 5000\) is True, and it is False"):
        loaded(torch.ones(6000, 4))


def test_a_threshold_on_a_smaller_map_is_passed_by_a_larger_input():
    eager = model(lambda _, x: x * (1 if len(x[::4]) <= 8 else 2))
    assert through(eager, torch.ones(32))(torch.ones(48)).max() == 2


def test_a_cast_of_a_submodule_that_changes_nothing_holds_while_it_does_not():
    def forward(self, x):
        self.router = self.router.to(torch.float32)
        return self.router(x.float())

    eager = model(forward, router=linear())
    loaded = through(eager, X)
    assert torch.equal(loaded(X), eager(X))
    with pytest.raises(InputError, match=r"router.weight.dtype == torch.float32"):
        loaded.half()(X)
    with pytest.raises(UnsupportedError, match="casts or moves a submodule"):
        saved(eager.half(), example=X)


def test_text_that_is_made_of_a_size_fixes_it():
    loaded = through(model(lambda _, x: x * 2 if f"{x.shape[1]}" in ("64", "99") else x), X)
    with pytest.raises(InputError, match="is 4, and it is 64"):
        loaded(torch.ones(2, 64))


def test_whether_two_arguments_are_one_is_followed():
    def forward(_, query, key):
        return query * 2 if query is key else query - key

    inner = model(forward)
    outer = model(lambda self, x: self.inner(x, x) + self.inner(x, x.sin()), inner=inner)
    assert torch.equal(through(outer, X)(X), outer(X))
    assert torch.equal(through(inner, (X, X))(X, X), X * 2)
    with pytest.raises(InputError, match="is_"):
        through(inner, (X, -X))(X, X)


def test_a_size_that_python_loops_over_is_fixed_and_says_so():
    eager = model(lambda self, x: sum(self.head(x[:, t]) for t in range(x.shape[1])), head=linear())
    data = saved(eager, example=torch.randn(1, 3, 4))
    assert signature(data)[0] == "float32[batch, 3, 4]"
    with pytest.raises(InputError, match=r"x.size\(\)\[1\] is 3, and it is 5 \(.*test_saving.py:"):
        torchcask.load(io.BytesIO(data))(torch.randn(2, 5, 4))


@pytest.mark.parametrize("build", [linear, masked])
def test_dynamic_shapes_override(build):
    eager = build()
    shapes = ({1: Dim("steps", min=2, max=6)},)
    data = saved(eager, example=torch.randn(2, 3, 4), dynamic_shapes=shapes)
    assert signature(data)[0] == "float32[2, steps, 4]"
    loaded = torchcask.load(io.BytesIO(data))
    x = torch.randn(2, 6, 4)
    assert torch.equal(loaded(x), eager(x))
    for shape in (2, 7, 4), (2, 1, 4), (3, 3, 4):
        with pytest.raises(InputError, match=r"size\(\)"):
            loaded(torch.randn(shape))


def test_named_and_derived_sizes_are_checked():
    eager = model(lambda self, x, y: x.sum(0) + y.sum(0))
    half = Dim("half")
    example = (torch.ones(2), torch.ones(4))
    loaded = through(eager, example, dynamic_shapes={"x": {0: half}, "y": [2 * half]})
    assert loaded(torch.ones(5), torch.ones(10)) == 15
    with pytest.raises(InputError, match=r"y.size\(\)\[0\] =="):
        loaded(torch.ones(5), torch.ones(9))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"example": "x"}, UsageError, "is a str. Give a tuple"),
        ({"example": []}, UsageError, "is empty"),
        ({"example": (X, X, X)}, UsageError, "fails on the example .TypeError"),
        ({"example": torch.ones(2, 5)}, UsageError, "fails on the example .RuntimeError"),
        ({"example": (X.numpy(),)}, UsageError, "is a ndarray"),
        ({"example": X.to("meta")}, UsageError, "meta"),
        ({"methods": {"encode": X}}, UsageError, "no method or submodule 'encode'"),
        ({"methods": [X]}, UsageError, "must be a dict"),
        ({"example": X, "methods": {"forward": X}}, UsageError, "Give one"),
        ({"example": X, "dynamic_shapes": {"y": None}}, UsageError, "has 'y'"),
        ({"example": X, "dynamic_shapes": ({5: Dim.AUTO},)}, UsageError, "dimension 5"),
        ({"example": X, "dynamic_shapes": ({0: Dim("b", min=3)},)}, UsageError, "does not allow"),
        ({"example": X, "dynamic_shapes": ({1: Dim("w")},)}, UnsupportedError, "size w free"),
        ({"dynamic_shapes": ({},)}, UsageError, "Give `example` too"),
        ({}, UnsupportedError, r"example=\(x,\)"),
        ({"example": X, "layout": "protobuf"}, UnsupportedError, "not a model"),
    ],
)
def test_wrong_arguments(options, error, message):
    with pytest.raises(error, match=message):
        saved(masked(), **options)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = linear(), linear()

    def encode(self, x):
        return self.down(x).tanh()

    def decode(self, z, gain=2):
        return self.up(z) * gain


def test_methods_of_the_root_and_of_submodules():
    pipe = nn.ModuleDict({"vae": Coder(), "unet": masked()})
    methods = {"vae.encode": X, "vae.decode": {"z": X, "gain": 3}, "unet": (X,)}
    data = saved(pipe, methods=methods, dynamic_shapes={"unet": {"x": {0: Dim("rows", max=8)}}})
    loaded = torchcask.load(io.BytesIO(data))
    x = torch.randn(5, 4)
    assert torch.equal(
        loaded.vae.decode(loaded.vae.encode(x), 5), pipe.vae.decode(pipe.vae.encode(x), 5)
    )
    assert torch.equal(
        loaded.unet.double()(x.double()), copy.deepcopy(pipe.unet).double()(x.double())
    )
    with pytest.raises(UnsupportedError, match=r"Coder has no stored `forward`.*`methods`"):
        loaded.vae(x)
    programs = torchcask.load_exported(io.BytesIO(data), ["vae.encode", "unet"])
    assert torch.equal(programs["vae.encode"].module()(x), pipe.vae.encode(x))
    assert torch.equal(programs["unet"].module()(x), pipe.unet(x))
    with pytest.raises(UsageError, match=r"Choose one of: 'vae\.encode'"):
        torchcask.load_exported(io.BytesIO(data))


def branches(self, x):
    if x.sum() > 0:
        return x
    return -x


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (branches, r"at .*test_saving.py:\d+, `if x.sum\(\) > 0:`, lets the values in a tensor"),
        (lambda _, x: x[: int(x.argmax())], "lets the values"),
        (lambda _, x: x if len(x[x > 0]) else -x, "lets the values"),
        (lambda _, x: x * float(x.mean()), "lets the values"),
        (lambda _, x: torch.from_numpy(x.numpy() * 2), "tensor's `numpy`"),
        (lambda _, x: x * random.random(), "random generator of Python"),
        (lambda _, x: x if np.random.rand() > 0.3 else -x, "random generator of Python"),
        (lambda _, x: x + torch.rand(4, generator=torch.Generator()), "gives torch a Generator"),
        (lambda _, x: torch.Tensor(x) + 1, "cannot be recorded"),
    ],
)
def test_what_cannot_be_traced_is_refused_briefly_and_the_old_file_stays(forward, message, path):
    path.write_bytes(b"old")
    outer = nn.Sequential(linear(), model(forward, "Gate")).requires_grad_(False)
    with pytest.raises(UnsupportedError, match=r"submodule '1' \(Gate\)") as caught:
        torchcask.save(outer, path, example=X)
    caught.match(message)
    caught.match("torch.cond.*torch.jit.script.*save_state")
    assert len(str(caught.value)) < 600
    assert path.read_bytes() == b"old"
    assert torch.no_grad.__enter__.__module__ == "torch.autograd.grad_mode"
    assert "__getattribute__" not in vars(nn.Module) and not torch.compiler.is_compiling()


def test_a_model_that_acts_otherwise_while_it_is_traced_is_refused():
    eager = model(lambda _, x: x + 1 if torch.compiler.is_compiling() else x)
    with pytest.raises(UnsupportedError, match="the result differs by up to 1"):
        saved(eager, example=X)


def test_a_first_input_that_an_object_keeps_is_refused():
    def forward(self, x):
        if self.memory.first is None:
            self.memory.first = x.clone()
        return x - self.memory.first

    with pytest.raises(UnsupportedError, match="neither its inputs nor its own submodules"):
        saved(model(forward, memory=types.SimpleNamespace(first=None)), example=X)


def test_a_tensor_that_is_kept_out_of_reach_is_refused():
    kept = {}
    eager = model(lambda _, x: x - kept.setdefault("first", x.clone()).mean())
    with pytest.raises(UnsupportedError, match="an earlier call has kept"):
        saved(eager, example=X)


@pytest.mark.parametrize("counter", [{0: 0}, [0], np.zeros(1)], ids=repr)
def test_a_hidden_counter_is_refused_only_if_it_matters(counter):
    def counting(self, x):
        self.counter[0] += 1
        return x * 2 if self.counter[0] > self.limit else x

    with pytest.raises(UnsupportedError, match="state in Python"):
        saved(model(counting, counter=counter, limit=1000), example=X)
    assert torch.equal(through(model(counting, counter=counter, limit=float("inf")), X)(X), X)
    assert counter[0] == 0


def test_caches_that_a_call_makes_are_neither_stored_nor_left_behind():
    class Cached(nn.Linear):
        @functools.cached_property
        def doubled(self):
            return self.weight * 2

        def forward(self, x):
            if not hasattr(self.bias, "first"):
                self.bias.first = self.bias.detach().clone()
            return x @ self.doubled @ self.doubled + self.bias.first

    eager = Cached(4, 4)
    loaded = through(eager, X)
    assert "doubled" not in vars(eager) and not vars(eager.bias)
    other = Cached(4, 4)
    loaded.load_state_dict(other.state_dict())
    assert torch.equal(loaded(X), other(X))


def test_gradient_hooks_are_refused():
    eager = linear()
    eager.weight.register_hook(torch.neg)
    with pytest.raises(UnsupportedError, match="backward hook"):
        saved(eager, example=X)

    def forward(self, x):
        y = self.head(x)
        if y.requires_grad:
            y.register_hook(torch.neg)
        return y

    with pytest.raises(UnsupportedError, match="`register_hook`"):
        saved(model(forward, head=linear()), example=X)


def test_a_train_method_that_changes_weights_cannot_be_repeated():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -1 if mode else 1
                self.merged = not mode
            return super().train(mode)

    eager = Merging(4, 4)
    with pytest.raises(UnsupportedError, match=r"Call eval\(\) on the model"):
        saved(eager, example=X)
    with pytest.warns(CaskWarning, match="changes more than modes"):
        loaded = through(eager.eval(), X)
    assert torch.equal(loaded(X), eager(X))
    with pytest.raises(UnsupportedError, match="no code for training mode"):
        loaded.train()


def test_an_attribute_that_train_sets_matters_only_if_a_call_reads_it():
    class Noting(nn.Module):
        gain = 1

        def train(self, mode=True):
            self.phase = "train" if mode else "eval"
            return super().train(mode)

        def forward(self, x):
            return x * self.gain

    assert through(Noting(), X).train().training
    Noting.forward = lambda self, x: x * len(self.phase)
    with pytest.warns(CaskWarning, match="changes more than modes"):
        assert torch.equal(through(Noting().eval(), X)(X), X * 4)


def test_inference_mode_and_functional_calls():
    def forward(self, x):
        y = torch.func.functional_call(self.inner, {"0.weight": self.inner[0].weight * 2}, (x,))
        return y + torch.is_inference_mode_enabled()

    eager = model(forward, inner=nn.Sequential(linear()))
    loaded = through(eager, X)
    for mode in False, True:
        with torch.inference_mode(mode):
            assert torch.equal(loaded(X), eager(X))


def test_state_in_a_python_list_is_refused():
    def forward(self, x):
        self.history.append(x.sum())
        return x + sum(self.history)

    eager = model(forward, history=[])
    with pytest.raises(UnsupportedError, match="neither its inputs nor its own submodules"):
        saved(eager, example=X)
    assert eager.history == []


@pytest.mark.parametrize(
    ("eager", "message"),
    [
        (nn.Linear(4, 4, device="meta"), "device meta"),
        (nn.LazyLinear(4), "lazy"),
        (nn.Sequential(torch.jit._script.script(linear())), "'0' .* is TorchScript"),
    ],
)
def test_what_cannot_be_run_or_stored(eager, message):
    with pytest.raises(UnsupportedError, match=message):
        saved(eager, example=X)


def test_without_code_for_training_the_model_is_saved_and_train_raises():
    def skipping(self, x):
        return x if self.training and torch.rand(()) < 0.5 else self.inner(x)

    noisy = model(lambda self, x: nn.functional.dropout(x, 0.5, self.training), "Noisy")
    eager = nn.Sequential(noisy, model(skipping, "LayerDrop", inner=linear()))
    with pytest.warns(CaskWarning, match=r"eval mode alone.*'1' \(LayerDrop\), at .*saving.py"):
        loaded = through(eager, X)
    for each in loaded, loaded[1], through(loaded):
        with pytest.raises(UnsupportedError, match="no code for training mode"):
            each.train()
    assert not any(each.training for each in loaded.modules())
    assert b"torch.rand(())" not in saved(loaded)
    assert torch.equal(loaded(X), eager.eval()(X))
    loaded[0].train()
    eager[0].train()
    same(call(loaded, (X,)), call(eager, (X,)))


def test_no_value_of_the_example_reaches_the_file():
    def forward(self, x, ids, scale):
        self.last = x
        self.largest = x.max().item()
        return self.head(x) * scale + ids

    eager = model(forward, head=linear())
    example = (torch.full((2, 4), 1234.5), torch.full((2, 4), 987654321), 0.31415)
    eager(*example)
    data = saved(eager, example=example)
    secrets = (
        b"1234.5",
        b"987654321",
        b"31415",
        struct.pack("f", 1234.5),
        struct.pack("q", 987654321),
    )
    assert [secret for secret in secrets if secret in data] == []
    assert b"/tests/" not in data
    layers = nn.Sequential(linear())
    layers.checkpoint = "/home/somebody/best.pt"
    assert b"somebody" not in saved(layers, example=X)


def test_a_pending_backward_pass_survives_a_save():
    eager = nn.Sequential(linear(), nn.BatchNorm1d(4))
    loss = eager(X).square().sum()
    with torch.inference_mode(), torch.autocast("cpu"):
        saved(eager, example=X)
    loss.backward()
    assert eager[1].num_batches_tracked == 1


def test_what_a_model_imports_while_it_is_traced_sees_nothing_of_that(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("import torch\nkept = len, torch.finfo, torch.ones(2)")
    monkeypatch.syspath_prepend(tmp_path)

    def forward(self, x):
        if torch.compiler.is_compiling():
            importlib.import_module("late")
        return x * len(x)

    assert torch.equal(through(model(forward), X)(X[:1]), X[:1])
    assert sys.modules.pop("late").kept[:2] == (len, torch.finfo)


def test_other_threads_are_not_traced():
    other = CASES["sizes_in_python"]()
    want = other[0](*other[1][1])
    results = []

    def forward(self, x):
        thread = threading.Thread(target=lambda: results.append(other[0](*other[1][1])))
        thread.start()
        thread.join()
        return self.head(x)

    through(model(forward, head=linear()), X)
    assert results and all(torch.equal(each, want) for each in results)


def test_a_dict_that_the_model_loops_over_must_keep_its_order():
    loaded = through(model(lambda _, items: torch.cat(list(items.values()))), ({"a": X, "b": -X},))
    with pytest.raises(InputError, match="in this order"):
        loaded({"b": -X, "a": X})
    by_keyword = through(model(lambda _, **items: torch.cat([*items.values()])), {"a": X, "b": -X})
    with pytest.raises(InputError, match="in this order"):
        by_keyword(b=-X, a=X)
    by_key = through(model(lambda _, items: items["a"] - items["b"]), ({"a": X, "b": -X},))
    assert torch.equal(by_key({"b": X, "a": 3 * X}), 3 * X - X)


def test_the_callers_lists_and_objects_change_as_with_the_original():
    def forward(self, x, seen, cache=None):
        cache = cache or Cache()
        cache.items = [torch.cat([*cache.items, x])]
        seen.append(self.head(cache.items[0]))
        return cache

    eager = model(forward, head=linear())
    loaded = through(eager, [(X, []), (X, [], eager(X, []))])
    results = []
    for each in loaded, eager:
        cache = None
        for _ in range(3):
            cache = each(X, seen := [], cache)
        results.append(seen)
    assert results[0][0].shape == (6, 4)
    same(*results)
    with pytest.raises(InputError, match="changes the Cache that it is given"):
        loaded(X, [], cache)


def test_a_value_in_a_closure_makes_a_module_part_of_its_caller():
    inner = model(lambda self, x, combine: combine(self.head(x)), "Inner", head=linear())

    def forward(self, x):
        wave = x.sin()
        return self.inner(x, lambda y: y + wave)

    eager = model(forward, inner=inner)
    loaded = through(eager, X)
    loaded.inner.head.register_forward_hook(lambda _, __, out: out * 0)
    assert torch.equal(loaded(X), X.sin())
    handle = loaded.inner.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="cannot run hooks"):
        loaded(X)
    handle.remove()
    loaded.inner = nn.Sequential(collections.OrderedDict(head=linear()))
    with pytest.raises(UnsupportedError, match="'Inner', and it is 'Sequential'"):
        loaded(X)


def test_while_loop():
    def forward(self, x):
        return torch.while_loop(lambda y: y.abs().sum() < 100, lambda y: (y * self.gain,), (x,))[0]

    loaded = through(model(forward, gain=nn.Buffer(torch.tensor(2.0))), X)
    assert torch.equal(loaded(torch.ones(5, 2)), torch.full((5, 2), 16.0))


def test_a_gradient_inside_forward():
    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.head(x).tanh().sum(), x, create_graph=True)[0]

    eager = model(forward, head=linear())
    x = torch.randn(5, 4)
    assert torch.equal(through(eager, X)(x), eager(x))


def test_custom_operators_need_allowing():
    @torch.library.custom_op("cask_tracing::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    data = saved(model(lambda _, x: twice(x)), example=X)
    with pytest.raises(torchcask.ForbiddenError, match="cask_tracing::twice"):
        torchcask.load(io.BytesIO(data))
    assert torch.equal(torchcask.load(io.BytesIO(data), allow=["cask_tracing"])(X), X * 2)


def test_a_compiled_model_and_a_loaded_program_are_saved_as_models():
    eager = masked()
    loaded = through(torch.compile(nn.DataParallel(eager).cpu(), backend="eager"), X)
    assert list(loaded.state_dict()) == list(eager.state_dict())
    program = torchcask.load(io.BytesIO(saved(torch.export.export(eager, (X,)))))
    outer = nn.Sequential(program, linear())
    assert torch.equal(through(outer, X)(X), outer(X))
