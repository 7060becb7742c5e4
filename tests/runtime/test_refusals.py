"""What a graph cannot honour is refused, and what it can is not."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import torchcask
from tests.cases.programs import CASES, net
from tests.support.forging import forged, renamed
from tests.support.small import export, loaded, mlp, saved, trace

X = torch.linspace(-1, 1, 20).view(5, 4)


def first(module):
    return module.get_submodule("0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "0", nn.Linear(4, 4)), "'0' cannot be replaced"),
        (lambda m: setattr(m, "0", m.get_submodule("2")), "'0' cannot be replaced"),
        (lambda m: setattr(m, "0", first(loaded(mlp()))), "'0' cannot be replaced"),
        (lambda m: setattr(m, "1", nn.GELU()), "'1' would never be called"),
        (lambda m: m.add_module("1", nn.GELU()), "'1' cannot be replaced or added"),
        (lambda m: m.set_submodule("2", nn.Identity()), "'2' cannot be replaced"),
        (lambda m: delattr(m, "2"), "'2' cannot be removed"),
        (lambda m: first(m).register_forward_hook(print), "hook on the submodule '0'"),
        (lambda m: first(m).register_forward_pre_hook(print), "hook on the submodule '0'"),
        (lambda m: first(m).register_full_backward_hook(print), "hook on the submodule '0'"),
        (lambda m: setattr(first(m), "forward", abs), "'forward' would have no effect"),
        (lambda m: setattr(first(m), "padding_mode", "reflect"), "would have no effect"),
        (lambda m: setattr(m, "temperature", 0.5), "would have no effect"),
        (lambda m: setattr(first(m), "bias", None), "'0.bias' can be replaced only"),
        (lambda m: setattr(first(m), "bias", nn.Parameter(torch.ones(9))), "of its shape"),
        (lambda m: prune.l1_unstructured(first(m), "weight", 0.5), "pruned"),
        (
            lambda m: parametrize.register_parametrization(first(m), "bias", nn.Tanh()),
            "parametrized",
        ),
        (lambda m: first(m).double(), "cannot be cast or moved alone"),
        (lambda m: first(m)(X), "no code of its own"),
        (lambda m: m.to_empty(device="meta", recurse=False), "recurse=False"),
    ],
)
def test_a_change_that_the_graph_would_ignore_is_refused(change, message):
    module = loaded(mlp())
    with pytest.raises(torchcask.UnsupportedError, match=message):
        change(module)
    assert torch.equal(module(X), mlp().module()(X))


@pytest.mark.parametrize("name", ["0", "1"])
def test_a_submodule_put_in_behind_its_back_stops_the_call(name):
    module = loaded(mlp())
    module._modules[name] = nn.Identity()
    with pytest.raises(torchcask.UnsupportedError, match=f"'{name}' cannot be replaced"):
        module(X)


def test_notes_copies_and_replicas_are_free():
    module = loaded(mlp())
    module.labels, module.name, first(module)._seen = ["heron"], "birds", True
    setattr(module, "0", copy.deepcopy(first(module)))
    replica = first(module)._replicate_for_data_parallel()
    replica.weight, replica.bias = first(module).weight * 1, first(module).bias * 1
    root = module._replicate_for_data_parallel()
    setattr(root, "0", replica)
    assert torch.equal(root(X), mlp().module()(X))


def test_tied_weights_must_stay_tied():
    ep, ((args, _), *_) = CASES["tied_embedding_and_head"]()
    module = loaded(ep)
    module.head.weight = new = nn.Parameter(torch.randn(7, 4))
    with pytest.raises(torchcask.UnsupportedError, match=r"'embed\.weight' and 'head\.weight'"):
        module(*args)
    module.embed.weight = new
    assert torch.equal(module(*args), F.linear(new[args[0]], new))


def test_a_submodules_mode_is_held_to_the_graph():
    module = loaded(torch.export.export(nn.Sequential(nn.BatchNorm1d(4)), (X,)))
    for change in (first(module).eval, lambda: setattr(first(module), "training", False)):
        with pytest.raises(torchcask.UnsupportedError, match="node 'batch_norm'"):
            change()
    assert first(module).train().training
    assert not first(loaded(mlp())).train().eval().training


def noise_in_a_view(self, x):
    y = x.clone()
    y[0].normal_()
    return y


def noise_in_a_buffer(self, x):
    with torch.no_grad():
        self.state.uniform_()
    return x * 2


def noise_in_an_input(self, x):
    x[1:].add_(torch.rand(4))
    return self.state * 2


def noise_in_a_branch(self, x):
    return torch.cond(x.sum() > 9, lambda x: x + 1, lambda x: x + torch.rand_like(x), (x,))


def noise_through_an_undeclared_view(self, x):
    self.state.type_as(x).normal_()
    return x * 2


def unread_draws(self, x):
    torch.rand([])
    torch.empty(4).normal_()[:2].mul_(3)
    F.dropout(x, 0.5, training=True)
    return x * 2


@pytest.mark.parametrize("lowered", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + torch.randn_like(x),
        lambda self, x: x * x.new_empty(5, 1).bernoulli_(0.9),
        lambda self, x: x[torch.randperm(5)],
        lambda self, x: F.gumbel_softmax(x),
        lambda self, x: F.rrelu(x, training=True),
        noise_in_a_view,
        noise_in_a_buffer,
        noise_in_an_input,
        noise_in_a_branch,
        noise_through_an_undeclared_view,
    ],
)
def test_eval_refuses_any_live_draw(forward, lowered):
    ep = export(forward, X.clone(), state=nn.Buffer(torch.ones(4)))
    with pytest.raises(torchcask.UnsupportedError, match=r"eval\(\) cannot turn off node"):
        loaded(ep.run_decompositions() if lowered else ep).eval()


@pytest.mark.parametrize(
    "forward",
    [
        unread_draws,
        lambda self, x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
        lambda self, x: x * x.new_empty(5, 1).bernoulli_(1.0),
    ],
)
def test_eval_accepts_draws_that_change_nothing(forward):
    ep = export(forward, X)
    module = loaded(ep)
    assert not module.training
    assert torch.equal(module.eval()(X), ep.module()(X))


def with_constants():
    def forward(self, x):
        return self.layer(x) * torch.sin(self.positions).to(x.dtype) + torch.tensor([5.0, 6, 7, 8])

    return net(forward, layer=nn.Linear(4, 4), positions=torch.arange(4.0) * 1001)


def test_to_empty_keeps_constants_or_refuses_where_they_have_no_data():
    model = with_constants()
    ep = torch.export.export(model, (X,))
    module = loaded(ep).to_empty(device="cpu")
    module.load_state_dict(model.state_dict())
    assert torch.equal(module(X), model(X))
    for module in (loaded(ep, device="meta"), loaded(ep).to("meta")):
        with pytest.raises(torchcask.UnsupportedError, match="'positions' has no data"):
            module.to_empty(device="cpu")
        with pytest.raises(torchcask.UnsupportedError, match="'positions' has no data"):
            module.load_state_dict(model.state_dict(), assign=True)


@pytest.mark.parametrize(
    "other", [lambda x: torch.eye(4, device=x.device), lambda _: torch.tensor([[1.0] * 4] * 4)]
)
def test_a_graph_on_meta_does_not_compute_with_real_weights(other):
    model = net(lambda self, x: self.layer(x) @ other(x), layer=nn.Linear(4, 4))
    module = loaded(torch.export.export(model, (X,)), device="meta")
    assert module(X.to("meta")).is_meta
    with pytest.raises(torchcask.UnsupportedError, match="device meta"):
        torch.func.functional_call(module, dict(model.named_parameters()), (X,))
    traced = copy.deepcopy(loaded(trace(model, X), device="meta"))
    with pytest.raises(torchcask.UnsupportedError, match="device meta"):
        traced.load_state_dict(model.state_dict(), assign=True)


def test_a_graph_with_nothing_on_meta_takes_real_weights():
    found = torch.func.functional_call(loaded(mlp(), device="meta"), mlp().state_dict, (X,))
    assert torch.equal(found, mlp().module()(X))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("fact", ["eps", "tiny"])
def test_a_cast_refuses_a_precision_that_is_baked_in(dtype, fact):
    ep = export(lambda self, x: x.clamp_min(getattr(torch.finfo(x.dtype), fact)).log(), X)
    with pytest.raises(torchcask.UnsupportedError, match="node 'clamp_min'"):
        loaded(ep, dtype=dtype)


def test_casts_leave_plain_attributes_alone():
    model = with_constants()
    module = loaded(torch.export.export(model, (X,)), dtype=torch.float64)
    assert module.positions.dtype == torch.float32
    assert torch.equal(module(X.double()), model.double()(X.double()))
    model = net(
        lambda self, x: self.layer(x) * torch.sin(self.positions).type_as(x),
        layer=nn.Linear(4, 4),
        positions=torch.arange(4.0) * 1001,
    )
    module = loaded(torch.export.export(model, (X,))).bfloat16()
    assert torch.equal(module(X.bfloat16()), model.bfloat16()(X.bfloat16()))


def test_widening_refuses_a_literal_that_was_rounded():
    def scaled(by):
        layer = nn.Linear(4, 4).bfloat16()
        return net(lambda self, x: self.layer(x) * x.new_tensor(by), layer=layer)

    with pytest.raises(torchcask.UnsupportedError, match="was rounded to bfloat16"):
        loaded(torch.export.export(scaled(0.1), (X.bfloat16(),))).float()
    module = loaded(torch.export.export(model := scaled(3.0), (X.bfloat16(),))).float()
    assert torch.equal(module(X), model.float()(X))


def test_a_move_makes_no_float64_which_mps_lacks():
    def to_meta(tensor):
        assert tensor.dtype != torch.float64
        return tensor.to("meta")

    assert loaded(mlp())._apply(to_meta)(X.to("meta")).is_meta


def test_a_deliberate_copy_to_the_host_stays_when_a_constant_lives_there():
    from torchcask.runtime.retarget import moving_to
    from torchcask.tensors.loading import Placement

    def forward(self, x):
        return (x * self.w).to("cpu") + self.table

    ep = export(forward, X, w=nn.Parameter(torch.ones(4)), table=torch.ones(4))

    def edit(manifest):
        manifest["storages"][0][1] = "cuda:0"

    with torchcask.open(forged(ep, manifest=edit)) as archive:
        manifest, programs = archive.manifest, list(archive.programs.values())
    changes = moving_to("cuda:1", manifest, programs)
    assert changes == {"cuda:0": "cuda:1"}
    assert Placement("cuda:1", changes).targets(manifest, [0, 1]) == {0: "cuda:1", 1: "cpu"}
    with torchcask.open(renamed(ep, "w", "v")) as on_host:
        assert moving_to("cuda:1", on_host.manifest, programs) == {"cpu": "cuda:1"}


def test_a_call_touches_only_its_own_programs_weights():
    module = loaded(
        {"small": mlp(), "other": export(lambda self, x: x + self.b, X, b=nn.Buffer(X))}
    )
    del module._buffers["b"]
    assert torch.equal(module.small(X), mlp().module()(X))
    with pytest.raises(torchcask.UnsupportedError, match="'b' was removed"):
        module.other(X)


def test_an_expanded_weight_is_cast_and_copied_without_being_written_out():
    huge = nn.Buffer(torch.ones(1).expand(2**20, 2**20))
    data = saved(export(lambda self, x: x + self.huge[0, :4], X, huge=huge))
    module = copy.deepcopy(torchcask.load(io.BytesIO(data), dtype=torch.float64))
    assert module.huge.untyped_storage().nbytes() == 8
    assert torch.equal(module(X.double()), X.double() + 1)


def test_a_hook_that_is_put_straight_into_a_submodules_table_is_refused():
    layer = loaded(export(lambda self, x: self.layer(x), X, layer=nn.Linear(4, 4))).layer
    with pytest.raises(torchcask.UnsupportedError, match="would never run"):
        nn.Module.register_forward_hook(layer, print)
