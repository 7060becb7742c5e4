"""Devices and dtypes, in the weights and in the graph."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchcask
from tests.cases.programs import CASES, net
from tests.support.forging import renamed
from tests.support.small import export, loaded, mlp, needs_cuda, reloaded, saved, trace

X = torch.linspace(-1, 1, 20).view(5, 4)


def baking():
    """A module whose graph names its device and its dtype."""

    def forward(self, x):
        steps = torch.arange(4, device=x.device, dtype=x.dtype)
        return self.head(self.layer(x) + steps + self.shift).to(x.dtype)

    module = net(
        forward,
        layer=nn.Linear(4, 4),
        head=nn.Linear(4, 4),
        shift=nn.Buffer(torch.rand(4), persistent=False),
    )
    module.head.weight = module.layer.weight
    return module


def test_every_way_to_meta_moves_the_graph_too():
    ep = torch.export.export(baking(), (X,))
    ep.constants["spare"] = torch.ones(2)
    ways = [
        loaded(ep, device="meta"),
        loaded(ep).to("meta"),
        nn.Sequential(loaded(ep)).to("meta")[0],
    ]
    for module in (*ways, reloaded(ep, device="meta").module()):
        assert module(X.to("meta")).is_meta
        assert module.spare.is_meta
        assert module.head.weight is module.layer.weight
    assert all(
        n.meta["val"].device.type == "meta"
        for n in reloaded(ep, device="meta").graph.find_nodes(op="placeholder")
    )
    assert ways[0].to_empty(device="cpu")(X).device.type == "cpu"


def test_meta_reads_no_weights():
    data = bytearray(saved(mlp()))
    data[64] ^= 1
    assert torchcask.load(io.BytesIO(data), device="meta")(X.to("meta")).shape == (5, 2)
    with pytest.raises(torchcask.DamagedError):
        torchcask.load(io.BytesIO(data))


@pytest.mark.parametrize(
    "load", [torchcask.load, lambda *a, **k: torchcask.load_exported(*a, **k).module()]
)
def test_a_file_from_a_device_that_is_not_here_loads_on_the_cpu(load):
    model = baking()
    data = renamed(torch.export.export(model, (X,)), "cpu", "cuda:99").getvalue()
    with pytest.raises(torchcask.UnsupportedError, match=r"'cuda:99'.*device=\"cpu\""):
        load(io.BytesIO(data))
    assert torch.equal(load(io.BytesIO(data), device="cpu")(X), model(X))
    with pytest.raises(torchcask.UsageError, match="cuda:99"):
        load(io.BytesIO(data), device="cuda:99")


def test_a_script_from_another_device_loads_on_the_cpu():
    model = baking()
    data = renamed(trace(model, X), "cpu", "cuda:99")
    assert torch.equal(torchcask.load(data, device="cpu", restore_shapes=True)(X), model(X))


@needs_cuda
def test_cuda_there_and_back():
    model = baking()
    ep = torch.export.export(model, (X,))
    want = copy.deepcopy(model).cuda()(X.cuda())
    for module in (
        loaded(ep, device="cuda"),
        loaded(ep).cuda(),
        reloaded(ep, device="cuda").module(),
    ):
        assert torch.equal(module(X.cuda()), want)
    from_gpu = torch.export.export(copy.deepcopy(model).cuda(), (X.cuda(),))
    assert torch.equal(loaded(from_gpu)(X.cuda()), want)
    assert torch.equal(loaded(from_gpu, device="cpu")(X), model(X))


@needs_cuda
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_load_to_a_gpu_casts_too(dtype, mmap, path):
    model = nn.Linear(4, 2)
    for program in (torch.export.export(model, (X,)), trace(model, X)):
        torchcask.save(program, path)
        module = torchcask.load(path, device="cuda", dtype=dtype, mmap=mmap)
        x = X.to("cuda", dtype)
        assert torch.equal(module(x), copy.deepcopy(model).to("cuda", dtype)(x))


@needs_cuda
def test_a_trace_goes_to_a_gpu_and_back():
    model = baking()
    on_gpu = copy.deepcopy(model).cuda()
    assert torch.equal(loaded(trace(model, X), device="cuda")(X.cuda()), on_gpu(X.cuda()))
    assert torch.equal(loaded(trace(on_gpu, X.cuda()), device="cpu")(X), model(X))


@needs_cuda
def test_autocast_for_a_gpu_takes_effect_once_the_model_is_there():
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            y = self.layer(x)
        return y.float()

    model = net(forward, layer=nn.Linear(4, 4))
    module = loaded(torch.export.export(model, (X,)), device="cuda")
    assert torch.equal(module(X.cuda()), model.cuda()(X.cuda()))


@needs_cuda
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_transformer_layer_runs_on_the_other_device(source, target):
    model = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval().to(source)
    x = torch.randn(2, 8, 16)
    ep = torch.export.export(model, (x.to(source),))
    moved = loaded(ep, device=target)
    modules = [moved, loaded(ep).to(target), loaded(moved)]
    want = copy.deepcopy(model).to(target)(x.to(target))
    for module in modules:
        torch.testing.assert_close(module(x.to(target)), want)


def attended(x):
    """It is contiguous from the CPU's flash kernel, and not from the math kernel."""
    heads = x.transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)


@pytest.mark.parametrize("between", [lambda y: y, lambda y: y * 2, lambda y: y.double()])
def test_views_of_attention_work_with_another_kernel(between):
    def forward(self, x):
        return between(attended(x)).contiguous().view(2, 5, 24)

    x = torch.randn(2, 5, 3, 8)
    module = loaded(export(forward, x))
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.equal(module(x), forward(None, x))


def test_a_view_of_attention_that_is_written_through_never_becomes_a_copy():
    def forward(self, x):
        y = attended(x)
        y.view(2, 5, 24).zero_()
        return y

    x = torch.randn(2, 5, 3, 8)
    module = loaded(export(forward, x))
    assert not module(x).any()
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(RuntimeError, match="view size"):
        module(x)


@pytest.mark.parametrize(
    ("old", "new", "method"),
    [(torch.bfloat16, torch.float32, "float"), (torch.float32, torch.float64, "double")],
)
def test_widening_matches_the_eager_model(old, new, method):
    model = baking().to(old)
    ep = torch.export.export(model, (X.to(old),))
    modules = [loaded(ep, dtype=new), loaded(ep).to(new), getattr(loaded(ep), method)()]
    want = copy.deepcopy(model).to(new)(X.to(new))
    for module in modules:
        assert torch.equal(module(X.to(new)), want)
        assert module.head.weight is module.layer.weight
        with pytest.raises(torchcask.InputError, match="dtype"):
            module(X.to(old))
    assert torch.equal(modules[0].to(old)(X.to(old)), model(X.to(old)))


def test_narrowing_matches_the_eager_model():
    model = net(
        lambda self, ids: self.layer(self.table((ids * 100_000) % 7))[:, 1:] * 0.5,
        table=nn.Embedding(7, 4),
        layer=nn.Linear(4, 4),
    )
    ids = torch.arange(5)
    ep = torch.export.export(model, (ids,))
    want = copy.deepcopy(model).half()(ids)
    for module in (
        loaded(ep, dtype=torch.float16),
        loaded(ep).half(),
        loaded(ep).to(torch.float16),
    ):
        assert torch.equal(module(ids), want)


@pytest.mark.parametrize(
    ("forward", "named"),
    [
        (lambda self, x: x * self.w + torch.arange(4, dtype=x.dtype), "node 'arange'"),
        (lambda self, x: x * self.w + torch.ones(4), "node 'ones'"),
        (
            lambda self, x: (x * self.w).masked_fill(x > 0, torch.finfo(x.dtype).min),
            "node 'masked_fill'",
        ),
        (lambda self, x: x * self.w - 1_000_000, "node 'sub'"),
        (lambda self, x: x * self.w + x.new_tensor([0.1]), "constant 'lifted_tensor_0'"),
        (lambda self, x: (x * self.w).view(torch.int32), "node 'view'"),
    ],
)
def test_narrowing_is_refused_where_it_would_be_wrong(forward, named):
    ep = export(forward, X, w=nn.Parameter(torch.ones(4)))
    module = loaded(ep)
    for attempt in (module.half, lambda: loaded(ep, dtype=torch.float16)):
        with pytest.raises(torchcask.UnsupportedError, match=named):
            attempt()
    assert torch.equal(module(X), ep.module()(X))


def test_a_cast_keeps_shared_memory_and_complex_weights():
    ep, calls = CASES["buffer_aliases_non_persistent_buffer"]()
    module, x = loaded(ep).double(), calls[0][0][0].double()
    assert torch.equal(module(x), x[:2] * 2)
    ep = export(
        lambda self, x: x * self.z * self.w,
        X,
        z=nn.Buffer(torch.full([4], 1j)),
        w=nn.Parameter(torch.ones(4)),
    )
    assert torch.equal(loaded(ep, dtype=torch.float64)(X.double()).imag, X.double())
    with pytest.raises(torchcask.UnsupportedError, match="different dtypes"):
        loaded(CASES["one_storage_two_dtypes"]()[0]).double()
    with pytest.raises(torchcask.UsageError, match="float"):
        loaded(mlp(), dtype=torch.int8)
