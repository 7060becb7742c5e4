"""What can be done with a loaded model, and what it raises on."""

import copy
import inspect
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchcask
from tests.cases.modules import CASES, linear, model
from tests.support.as_module import Shifted, call, same, tensors, through
from tests.support.processes import command, python
from tests.support.small import needs_cuda, saved
from torchcask import UnsupportedError
from torchcask.modules.layers import LAYERS

X = torch.randn(3, 5, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc, self.drop = nn.LayerNorm(4), linear(), nn.Dropout(0.3)
        self.scale = 0.5

    def forward(self, x, gate=None):
        y = self.drop(self.fc(self.norm(x)))
        y = nn.functional.dropout(y, self.drop.p if self.training else 0.0)
        return x + self.scale * y.view(*x.shape[:2], -1).to(x.dtype)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(4, 2)
        self.num_classes = 2
        self.folder = "/home/somebody"

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x).view(len(x), -1)


@pytest.fixture
def pair():
    eager = Net().eval()
    return through(eager, X[:1]), eager


def agree(pair, x=X):
    torch.testing.assert_close(*(call(each, (x,)) for each in pair), rtol=0, atol=0)


def test_the_tree_looks_like_the_original(pair):
    loaded, eager = pair
    assert repr(loaded) == repr(eager)
    assert len(loaded.layers[1:]) == 2 and type(loaded.layers[0]) is type(loaded.layers[2])
    assert inspect.signature(loaded.layers[0].forward) == inspect.signature(eager.layers[0].forward)
    assert loaded.num_classes == 2 and not hasattr(loaded, "folder")
    assert torch.equal(loaded.layers[1](X), eager.layers[1](X))


def changes(name):
    """Each is made to the loaded model and to the original alike."""
    return {
        "train": lambda m: m.get_submodule(name).train(),
        "eval": lambda m: m.get_submodule(name).eval(),
        "hook": lambda m: m.get_submodule(name).register_forward_hook(lambda _, __, y: y * 2),
        "pre_hook": lambda m: m.layers[1].register_forward_pre_hook(lambda _, a: (a[0] + 1,)),
        "new_head": lambda m: setattr(m, "head", nn.Linear(4, 7)),
        "no_layer": lambda m: m.layers.__setitem__(2, nn.Identity()),
        "swap": lambda m: m.layers.insert(0, m.layers.pop(1)),
        "rate": lambda m: setattr(m.get_submodule("layers.1").drop, "p", 0.6),
        "wrap": lambda m: m.set_submodule("head", Shifted(m.head)),
        "prune": lambda m: prune.l1_unstructured(m.layers[0].fc, "weight", 0.5),
        "weight_norm": lambda m: parametrizations.weight_norm(m.layers[1].norm),
    }


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(["", "layers.0", "head"]), st.sampled_from(list(changes("")))),
        unique_by=lambda step: step[1],
        max_size=5,
    )
)
def test_any_changes_give_what_they_give_the_original_and_can_be_saved(steps):
    eager = Net().eval()
    loaded = through(eager, X[:1])
    for name, change in sorted(steps, key=lambda step: step[1] == "no_layer"):
        for each in loaded, eager:
            torch.manual_seed(2)
            changes(name)[change](each)
    agree((loaded, eager))
    agree((through(loaded), eager))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.layers.pop(1), r"children\(self.layers\) is \('0', '1', '2'\)"),
        (lambda m: m.layers.append(nn.Identity()), "Undo that change"),
        (lambda m: setattr(m, "head", None), "submodule 'head'"),
        (lambda m: setattr(m.layers[0], "scale", 2.0), "Block.scale is part of the stored code"),
    ],
)
def test_a_change_that_the_code_cannot_follow_raises(pair, change, message):
    with pytest.raises(UnsupportedError, match=message):
        change(pair[0])
        pair[0](X)


def test_one_place_of_a_shared_module_cannot_be_replaced_unnoticed():
    shared = linear()

    def forward(self, x):
        first, second = self.layers
        return second(first(x))

    loaded = through(model(forward, layers=nn.ModuleList([shared, shared])), X)
    loaded.layers[1] = nn.Identity()
    with pytest.raises(UnsupportedError, match=r"is_same\(self.layers\[0\], self.layers\[1\]"):
        loaded(X)


@pytest.mark.parametrize("place", ["fc", "layers.0", "layers.2"])
def test_each_name_of_a_shared_module_is_replaced_by_itself(place):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.fc(x)

    shared = linear()
    eager = model(forward, fc=shared, layers=nn.ModuleList([shared, nn.Tanh(), shared]))
    loaded = through(eager, X)
    for each in loaded, eager:
        each.set_submodule(place, nn.Identity())
    agree((loaded, eager))


def test_a_module_that_the_model_holds_in_a_plain_list_cannot_be_replaced():
    eager = model(lambda self, x: self.steps[0](x), fc=linear())
    eager.steps = [eager.fc]
    loaded = through(through(eager, X))
    agree((loaded, eager))
    loaded.fc = linear()  # The original would go on calling the old one.
    with pytest.raises(UnsupportedError, match="plain list or a closure"):
        loaded(X)


def over_children(self, x):
    for child in self.children():
        x = child(x)
    return x


def with_penalty(self, x):
    return self.fc(x), sum(each.square().sum() for each in self.parameters())


def by_class(self, x):
    return self.fc(x).relu() if isinstance(self.fc, nn.Linear) else self.fc(x)


@pytest.mark.parametrize(
    ("forward", "change"),
    [
        (over_children, lambda m: m.add_module("head", linear())),
        (with_penalty, lambda m: m.fc.register_parameter("more", nn.Parameter(X))),
        (with_penalty, lambda m: setattr(m, "fc", Shifted(m.fc))),
        (by_class, lambda m: setattr(m, "fc", nn.Identity())),
        (lambda self, x: x * getattr(self, "gain", 1), lambda m: setattr(m, "gain", 3)),
        (lambda self, x: x + hasattr(self, "pool"), lambda m: m.add_module("pool", nn.ReLU())),
        (lambda self, x: x + (self.fc.bias is None), lambda m: setattr(m.fc, "bias", None)),
    ],
)
def test_what_python_has_seen_of_the_modules_cannot_change_unnoticed(forward, change):
    eager = model(forward, fc=linear())
    loaded = through(eager, X)
    agree((loaded, eager))
    with pytest.raises(UnsupportedError, match="original model"):
        change(loaded)
        loaded(X)


def test_asking_for_the_dtype_of_the_first_weight_hinders_no_change():
    def forward(self, x):
        dtypes = [each.dtype for each in self.parameters() if each.is_floating_point()]
        return self.head(self.fc(x.to(dtypes[0])))

    eager = model(forward, fc=linear(), head=linear())
    loaded = through(eager, X)
    for each in loaded, eager:
        each.head = Shifted(each.head)
    agree((loaded.double(), eager.double()))


def test_a_cast_of_the_models_own_is_not_done_otherwise():
    class Wide(nn.Linear):
        def _apply(self, fn, recurse=True):
            return self

    with pytest.raises(UnsupportedError, match="a cast of its own"):
        through(Wide(4, 4), X).cpu().half()

    class Forgetful(nn.Linear):
        def _apply(self, fn, recurse=True):
            self.cache = {}
            return super()._apply(fn, recurse)

    eager = Forgetful(4, 4)
    eager(X).sum().backward()
    assert through(eager, X).half().weight.dtype == torch.float16
    assert eager.weight.dtype == eager.weight.grad.dtype == torch.float32


def test_a_cast_model_is_saved_again_for_its_new_dtype(pair, path):
    torchcask.save(pair[0].bfloat16(), path)
    agree((torchcask.load(path), pair[1].bfloat16()), X.bfloat16())
    assert "out: bfloat16[1, 10]" in command("run", path, barred=()).stdout


def test_meta_then_weights(pair):
    empty = torchcask.load(io.BytesIO(saved(pair[0])), device="meta")
    assert empty(X.to("meta")).shape == (3, 10)
    empty.load_state_dict(torchcask.load_state(io.BytesIO(saved(pair[0]))), assign=True)
    agree((empty, pair[1]))


def test_threads(pair):
    batches = [torch.randn(size, 2, 4) for size in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(pair[0], batches)), list(map(pair[1], batches)))


COMPILED = [
    "sizes_in_python", "follows_dtypes", "regions_without_gradients_or_autocast", "containers",
    "passes_a_cache", "cond", "structured_arguments", "updates_buffers", "constants",
]  # fmt: skip


@pytest.mark.parametrize("name", COMPILED)
def test_compile_sees_one_graph(name):
    eager, examples = CASES[name]()
    torch.compiler.reset()
    compiled = torch.compile(through(eager, examples[0]), backend="eager", fullgraph=True)
    for example in examples[1:]:
        same(call(compiled, example), call(eager, example))


@pytest.mark.parametrize("strict", [False, True])
def test_export(pair, strict):
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    program = torch.export.export(pair[0], (X,), dynamic_shapes=shapes, strict=strict)
    agree((program.module(), pair[1]), torch.randn(2, 9, 4))


def test_load_exported_and_convert_to_pt2(pair, path):
    torchcask.save(pair[0], path)
    program = torchcask.load_exported(path)
    assert list(program.state_dict) == list(pair[1].state_dict())
    agree((program.module(), pair[1]), torch.randn(4, 9, 4))
    with pytest.warns(torchcask.CaskWarning, match="does not keep the submodules"):
        torchcask.convert(path, path.with_suffix(".pt2"))
    agree((torch.export.load(path.with_suffix(".pt2")).module(), pair[1]))
    torchcask.save(program, path)
    agree((torchcask.load(path), pair[1]))


def test_a_load_imports_neither_sympy_nor_dynamo(pair, path):
    torchcask.save(pair[0], path)
    code = """
        import torch, torchcask
        torchcask.load(sys.argv[1]).train()(torch.ones(2, 3, 4)).sum().backward()
        print(list({"sympy", "torch._dynamo", "torchcask.tracing"} & sys.modules.keys()))
    """
    assert python(code, path) == "[]"


WORKERS = """
import sys, torch, torchcask, torch.distributed as dist

def work(rank, model, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped(torch.full((1, 2, 4), rank + 1.0).cumsum(2)).sum().backward()
    if rank == 0:
        torchcask.save_state([each.grad for each in model.parameters()], f"{folder}/grads.cask")
    dist.destroy_process_group()

if __name__ == "__main__":
    # These children skip Python's shutdown, in which gloo's threads can abort a process.
    arguments = (torchcask.load(sys.argv[1]), sys.argv[2])
    torch.multiprocessing.start_processes(work, arguments, nprocs=2, start_method="forkserver")
"""


@pytest.mark.slow
def test_pickled_to_two_workers_under_ddp(pair, path, tmp_path):
    from tests.support.processes import script

    torchcask.save(pair[0], path)
    (tmp_path / "workers.py").write_text(WORKERS)
    script(tmp_path / "workers.py", path, tmp_path)
    for value in 1.0, 2.0:
        (pair[1](torch.full((1, 2, 4), value).cumsum(2)).sum() / 2).backward()
    want = [each.grad for each in pair[1].parameters()]
    torch.testing.assert_close(torchcask.load_state(tmp_path / "grads.cask"), want)


@pytest.mark.tools
def test_torchao_quantizes_it(pair):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    for each in pair:
        quantize_(each, Int8WeightOnlyConfig())
    assert type(pair[0].head.weight) is not nn.Parameter
    agree(pair)
    agree((through(pair[0]), pair[1]))
    agree((through(pair[1], X), pair[1]))


def test_the_commands(pair, path, tmp_path):
    torchcask.save(pair[0], path)
    text = command("inspect", path).stdout
    assert "x    float32[batch, length, 4]" in text and "nn.Linear 4" in text
    assert "class Block(nn.Module):" in command("inspect", path, "--graph").stdout
    assert command("view", path, "-o", tmp_path / "page.html").returncode == 0
    pair[0].layers[0].drop.p = 0.9
    pair[0].head = nn.Linear(4, 9)
    torchcask.save(pair[0], tmp_path / "tuned.cask")
    changed = command("diff", path, tmp_path / "tuned.cask", barred=()).stdout
    assert "layers.0.drop: nn.Dropout(p=0.3, inplace=False) -> nn.Dropout(p=0.9," in changed
    assert "out_features=9" in changed


def layer_cases():
    """For each of torch.nn's layers that takes one tensor, an instance and an input."""
    arguments = [(), (2,), (2, 2), (2, 2, 1), ((2, 2),), (1, (1, 2))]
    shapes = [(3, 2), (3, 2, 4), (3, 2, 4, 4), (3, 4, 4, 4), (3, 2, 4, 4, 4)]
    for name, cls in LAYERS.items():
        for args, shape in ((args, shape) for args in arguments for shape in shapes):
            try:
                layer = cls(*args)
                layer(x := torch.rand(shape))
            except Exception:  # These arguments do not suit this layer.
                continue
            yield name, layer, x
            break


def test_torchs_layers_come_back_as_themselves():
    cases = list(layer_cases())
    assert len(cases) > 90
    for name, layer, x in cases:
        loaded = through(layer, x)
        assert type(loaded) is type(layer) and repr(loaded) == repr(layer), name
        got, want = (tensors(call(each, (x,))) for each in (loaded, copy.deepcopy(layer)))
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@needs_cuda
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("constants", "caches_a_table")]
)
def test_to_a_gpu_and_from_one(name):
    eager, examples = CASES[name]()
    on_gpu = copy.deepcopy(eager).cuda()
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, examples)
    from_cpu = saved(eager, example=examples[0])
    from_gpu = saved(on_gpu, example=moved[0])
    for data in from_cpu, from_gpu:
        same(
            call(torchcask.load(io.BytesIO(data), device="cpu"), examples[1]),
            call(copy.deepcopy(eager), examples[1]),
        )
        for training in False, True:
            pair = torchcask.load(io.BytesIO(data), device="cuda"), copy.deepcopy(on_gpu)
            with torch.autocast("cuda", enabled=training):
                same(*(call(each.train(training), moved[1]) for each in pair))


@needs_cuda
def test_a_size_past_a_table_does_not_cost_the_gpu():
    forward = lambda self, x: x + self.table(torch.arange(x.shape[1], device=x.device))  # noqa: E731
    eager = model(forward, table=nn.Embedding(5, 4)).cuda()
    assert torch.equal(through(eager, X.cuda())(X.cuda()), eager(X.cuda()))
