"""What users do with the plain modules of a script, against the eager model."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchcask
from tests.cases.programs import net
from tests.cases.scripts import freeze
from tests.support.small import loaded, needs_cuda, saved, script, trace
from torchcask import CaskWarning, UnsupportedError

X = torch.linspace(-1, 1, 24).view(2, 3, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Dropout(0.5))
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.act = nn.ReLU()
        self.rnn = nn.GRU(4, 4, batch_first=True)
        self.heads = nn.ModuleDict({"main": nn.Linear(4, 2)})
        self.gain = 2.0

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = self.act(layer(x))
        return self.heads["main"](self.rnn(x)[0]) * self.gain


def pair(capture):
    eager = Net().eval()
    captured = script(eager) if capture == "script" else trace(eager, X)
    return eager, loaded(captured, jit=False)


def replace_head(model):
    model.heads["main"] = nn.Linear(4, 5)


def replace_shared(model):
    model.act = nn.Tanh()


def wrap_layer(model):
    model.layers[-1] = nn.Sequential(model.layers[-1], nn.Sigmoid())


def assign_all(model):
    state = {name: tensor * 2 for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


CHANGES = [
    replace_head,
    replace_shared,
    wrap_layer,
    assign_all,
    lambda model: model.act.register_forward_hook(lambda _, __, output: output + 1),
    lambda model: model.stem.register_forward_pre_hook(lambda _, inputs: inputs[0] * 3),
    lambda model: prune.l1_unstructured(model.stem[0], "weight", 0.5),
    lambda model: parametrizations.weight_norm(model.layers[0]),
    lambda model: setattr(model.rnn, "bias_hh_l0", nn.Parameter(torch.ones(12))),
    lambda model: model.double().float(),
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("capture", ["script", "trace"])
def test_a_change_does_what_it_does_to_the_eager_model(capture, change):
    eager, module = pair(capture)
    for model in (eager, module):
        torch.manual_seed(1)
        change(model)
        model(X).square().sum().backward()
    assert torch.equal(module(X), eager(X))
    gradients = [{n: p.grad for n, p in model.named_parameters()} for model in (module, eager)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_scripted_module_trains_and_takes_settings():
    eager, module = pair("script")
    results = []
    for model in (eager, module):
        model.train()
        model.gain = 3
        model.rnn.register_forward_hook(lambda _, __, output: (-output[0], output[1]))
        torch.manual_seed(1)
        results.append((model(X), model.rnn(X), model.stem[1].eval()(X), model.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert repr(module.gain) == "3.0"


@pytest.mark.parametrize("capture", ["script", "trace"])
def test_containers_are_indexed_and_sliced(capture):
    eager, module = pair(capture)
    assert [type(each).__name__ for each in module.stem] == ["Linear", "BatchNorm1d", "Dropout"]
    assert (len(module.layers), list(module.heads)) == (2, ["main"])
    assert torch.equal(module.stem[:2](X), eager.stem[:2](X))
    assert torch.equal(module.layers[1:][0](X), eager.layers[1](X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.layers.append(nn.ReLU()), "never be called"),
        (lambda model: model.stem.insert(0, nn.ReLU()), "another submodule"),
        (lambda model: model.stem.pop(-1), "cannot do without"),
        (lambda model: setattr(model.stem[2], "p", 0.0), "constant|no effect"),
        (lambda model: setattr(model, "scale", 2), "no effect"),
        (lambda model: model.layers(X), "no stored `forward`"),
    ],
)
@pytest.mark.parametrize("capture", ["script", "trace"])
def test_a_change_that_the_code_would_not_follow_is_refused(capture, change, message):
    eager, module = pair(capture)
    with pytest.raises(UnsupportedError, match=message):
        change(module)
    assert torch.equal(module(X), eager(X))


class Difference(nn.Module):
    def forward(self, a, b):
        return b.exp() - a


class Scale(nn.Module):
    def forward(self, x, factor):
        return x * factor


def awkward_trace():
    def forward(self, x):
        return self.scale(self.scale(self.swap(self.skip(x), x.sin()), 2.0), 5.0)

    eager = net(forward, skip=nn.Identity(), swap=Difference(), scale=Scale())
    return eager, loaded(trace(eager, X), jit=False)


@pytest.mark.parametrize(
    ("name", "message"),
    [("skip", "no tensor through it"), ("swap", "order of its inputs"), ("scale", "other code")],
)
def test_a_traced_submodule_with_another_boundary_is_not_replaced(name, message):
    eager, module = awkward_trace()
    with pytest.raises(UnsupportedError, match=message):
        setattr(module, name, copy.deepcopy(getattr(eager, name)))
    setattr(module, name, copy.deepcopy(getattr(module, name)))
    assert torch.equal(module(X), eager(X))


def test_hooks_see_each_call_of_a_traced_submodule():
    eager, module = awkward_trace()
    for model in (eager, module):
        model.scale.register_forward_hook(lambda _, __, output: output + 1)
    assert torch.equal(module(X), eager(X))
    with pytest.raises(UnsupportedError, match="no effect"):
        module.skip.register_forward_hook(print)


@pytest.mark.parametrize("branch", [lambda drop: drop, lambda drop: nn.Sequential(drop, nn.Tanh())])
def test_a_traced_dropout_beside_a_residual_cannot_change_it(branch):
    inner = nn.Sequential(branch(nn.Dropout()))
    eager = net(lambda self, x: self.last(x + self.inner(x).sin()), inner=inner, last=nn.Dropout())
    module = loaded(trace(eager.eval(), X), jit=False)
    parent = next(
        each for each in module.modules() if type(each._modules.get("0")).__name__ == "Dropout"
    )
    with pytest.raises(UnsupportedError, match="may have returned its input"):
        parent[0] = nn.Tanh()
    seen = []
    parent[0].register_forward_hook(lambda _, __, output: seen.append(output))
    module.last = eager.last = nn.Tanh()
    assert torch.equal(module(X), eager(X))
    assert torch.equal(*seen, X)
    parent[0].register_forward_hook(lambda _, __, output: output * 2)
    with pytest.raises(UnsupportedError, match="may have returned its input"):
        module(X)


def test_a_traced_weight_that_only_the_parent_reads_can_be_pruned():
    eager = net(lambda self, x: x @ self.layer.weight, layer=nn.Linear(4, 4))
    module = loaded(trace(eager, X), jit=False)
    for model in (eager, module):
        prune.l1_unstructured(model.layer, "weight", 0.5)
    assert torch.equal(module(X), eager(X))


class Clamped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.1, 0.1)
        return x @ self.weight


def test_saving_as_a_model_keeps_a_block_without_gradients():
    eager = Clamped(4, 4)
    data = saved(loaded(script(eager), jit=False), example=(X,))
    assert torch.equal(torchcask.load(io.BytesIO(data))(X), eager(X))


def test_what_a_trace_has_baked_in_is_refused():
    _, module = pair("trace")
    with pytest.raises(UnsupportedError, match=r"batch_norm in 'stem\.1'"):
        module.train()
    with pytest.raises(UnsupportedError, match="dropout in this module"):
        module.stem[2].training = True
    assert not any(each.training for each in module.modules())
    frozen = loaded(freeze(trace(nn.Linear(4, 4).eval(), X)), jit=False)
    for attempt in (frozen.train, frozen.double):
        with pytest.raises(UnsupportedError, match="frozen"):
            attempt()
    tied = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    module = loaded(trace(tied, X), jit=False)
    assert module[0].weight is module[1].weight
    with pytest.raises(UnsupportedError, match="tied"):
        module[0].weight = nn.Parameter(torch.ones(4, 4))
    with pytest.raises(UnsupportedError, match="tied"):
        module[0] = nn.Linear(4, 4)


@pytest.mark.parametrize("change", CHANGES[:2] + CHANGES[4:5])
@pytest.mark.parametrize("capture", ["script", "trace"])
def test_a_changed_tree_is_saved_as_a_model(capture, change):
    _, module = pair(capture)
    change(module)
    with pytest.raises(UnsupportedError, match=r"example=\(x,\)"):
        saved(module)
    if capture == "trace":
        with pytest.warns(CaskWarning, match="eval mode alone"):
            data = saved(module, example=(X,))
    else:
        data = saved(module, example=(X,))
    x = torch.randn(5, 3, 4)
    assert torch.equal(torchcask.load(io.BytesIO(data))(x), module(x))


def test_new_weights_and_attributes_are_saved():
    _, module = pair("script")
    assign_all(module)
    module.gain = -1
    module.stem.train()
    again = loaded(module)
    assert (again.training, again.stem.training) == (False, True)
    assert torch.equal(again.eval()(X), module.eval()(X))


def test_the_weights_go_with_the_module_at_once(path):
    torchcask.save(script(Net()), path)
    gc.disable()
    try:
        module = torchcask.load(path, jit=False)
        weight = weakref.ref(module.rnn.weight_ih_l0)
        del module
        assert weight() is None
    finally:
        gc.enable()


def test_load_options_hold(path):
    eager = Net().eval()
    torchcask.save(script(eager), path)
    assert torch.equal(torchcask.load(path, jit=False, mmap=True)(X), eager(X))
    assert torchcask.load(path, jit=False, device="meta").rnn.weight_ih_l0.is_meta
    wide = torchcask.load(path, jit=False, dtype=torch.float64)
    assert torch.equal(wide(X.double()), eager.double()(X.double()))


@needs_cuda
@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("capture", [lambda model, _: script(model), trace])
def test_it_goes_to_a_gpu_and_back(capture, tmp_path):
    eager = Net().eval()
    on_gpu = copy.deepcopy(eager).cuda()
    there = loaded(capture(eager, X), jit=False, device="cuda")
    torch.testing.assert_close(there(X.cuda()), on_gpu(X.cuda()))
    captured = capture(on_gpu, X.cuda())
    torch.testing.assert_close(loaded(captured, jit=False, device="cpu")(X), eager(X))
    torch.jit._serialization.save(captured, tmp_path / "m.pt")
    lines = []
    torchcask.convert(
        tmp_path / "m.pt", io.BytesIO(), check=True, example=X.cuda(), report=lines.append
    )
    assert len(lines) == 2
