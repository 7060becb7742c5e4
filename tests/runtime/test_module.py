"""The loaded module has the habits of any other."""

import copy
import gc
import io
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchcask
from tests.cases.programs import CASES, NAMESPACES
from tests.support.processes import python
from tests.support.small import export, loaded, mlp, saved
from tests.support.snapshots import frozen

X = torch.linspace(-1, 1, 20).view(5, 4)


def test_names_and_ties_are_the_originals():
    ep, _ = CASES["tied_embedding_and_head"]()
    module = loaded(ep)
    assert isinstance(module, nn.Module)
    assert list(module.state_dict()) == ["embed.weight", "head.weight"]
    assert module.head.weight is module.embed.weight
    assert vars(module.head).keys() == vars(nn.Module()).keys()
    assert list(loaded(CASES["lifted_tensor_constants"]()[0]).state_dict()) == []


def test_neither_a_load_nor_a_call_imports_sympy_or_dynamo(tmp_path):
    names = [
        "automatic_dimensions",
        "cond_with_parameters",
        "while_loop_with_carried_state",
        "no_grad_region",
        "unbacked_nonzero",
    ]
    for name in names:
        ep, calls = CASES[name]()
        torchcask.save(ep, tmp_path / name)
        torch.save(calls[0][0], tmp_path / f"{name}.in")
    code = """
        import torchcask
        assert "torch" not in sys.modules
        import torch
        for path in sys.argv[1:]:
            torchcask.load(path)(*torch.load(path + ".in"))
        print({"sympy", "torch._dynamo", "fsspec", "onnx"} & sys.modules.keys())
    """
    assert python(code, *(tmp_path / name for name in names)) == "set()"


def test_values_are_dropped_after_their_last_use():
    def forward(self, x):
        for step in range(40):
            x = x.sin() + x.cos() * step
        return x

    class Census(TorchDispatchMode):
        made, most = [], 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.most = max(self.most, sum(ref() is not None for ref in self.made))
            self.made.append(weakref.ref(result := op(*args, **(kwargs or {}))))
            return result

    module = loaded(export(forward, X))
    with Census() as census:
        module(X)
    assert (len(census.made), census.most) == (160, 2)


def test_dropping_the_module_frees_its_weights_at_once():
    module = loaded({"first": mlp(), "forward": mlp()})
    module.first(X)
    weight = weakref.ref(next(module.parameters()))
    gc.disable()
    try:
        del module
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(assign):
    module, other = loaded(mlp()), mlp(seed=1)
    module.load_state_dict(other.state_dict, assign=assign)
    assert torch.equal(module(X), other.module()(X))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        module.load_state_dict(mlp(width=5).state_dict, assign=assign)
    with pytest.raises(RuntimeError, match="Missing key"):
        module.load_state_dict({}, assign=assign)


def test_assigning_keeps_ties_and_checks_dtypes():
    module = loaded(CASES["tied_embedding_and_head"]()[0])
    new = torch.randn(7, 4, dtype=torch.float64)
    nn.ModuleDict({"m": module}).load_state_dict(
        {"m.embed.weight": new, "m.head.weight": new.clone()}, assign=True
    )
    assert module.head.weight is module.embed.weight
    assert torch.equal(module(torch.tensor([[1, 6, 0]])), F.linear(new[None, [1, 6, 0]], new))
    for state in (
        {"embed.weight": new, "head.weight": new + 1},
        dict.fromkeys(module.state_dict(), new.long()),
    ):
        with pytest.raises(torchcask.UsageError, match="weight"):
            module.load_state_dict(state, assign=True)
    assert torch.equal(module.embed.weight, new)


def test_assigning_cannot_leave_a_constant_without_data():
    ep, _ = CASES["buffer_aliases_non_persistent_buffer"]()
    with pytest.raises(torchcask.UnsupportedError, match="'head'"):
        loaded(ep, device="meta").load_state_dict(ep.state_dict, assign=True)


@pytest.mark.parametrize(
    "name",
    [
        "buffer_aliases_non_persistent_buffer",
        "cache_buffer_mutation",
        "parameters_sliced_from_one_block",
    ],
)
def test_a_deep_copy_is_alike_and_apart(name):
    ep, calls = CASES[name]()
    module = loaded(ep)
    twin = copy.deepcopy(module)
    assert [frozen(twin(*args)) for args, _ in calls] == [
        frozen(module(*args)) for args, _ in calls
    ]
    storages = [
        {t.untyped_storage().data_ptr() for t in (*m.parameters(), *m.buffers())}
        for m in (module, twin)
    ]
    assert len(storages[0]) == len(storages[1])
    assert not storages[0] & storages[1]


def test_hooks_on_the_root():
    module = loaded(mlp())
    want = module(X * 2) + 1
    module.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
    module.register_forward_hook(lambda _, args, out: out + 1)
    assert torch.equal(module(X), want)


@pytest.mark.parametrize("mmap", [False, True])
def test_training_matches_and_leaves_the_file_alone(path, mmap):
    ep = mlp()
    torchcask.save(ep, path)
    before, modules = path.read_bytes(), [torchcask.load(path, mmap=mmap), ep.module()]
    for module in modules:
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        module(X).square().sum().backward()
        optimizer.step()
    assert torch.equal(modules[0](X), modules[1](X))
    assert not torch.equal(modules[0](X), torchcask.load(path)(X))
    assert path.read_bytes() == before


def test_functional_call_sees_the_replaced_weights():
    other = mlp(seed=1)
    assert torch.equal(
        torch.func.functional_call(loaded(mlp()), other.state_dict, (X,)), other.module()(X)
    )


@pytest.mark.parametrize(
    "name",
    [
        "automatic_dimensions", "derived_dimensions", "cond_with_parameters",
        "while_loop_with_carried_state", "no_grad_region", "keyword_and_nested_inputs",
        "functionalized_input_and_buffer_mutation", "registered_dataclass_output",
        "unregistered_namedtuple_output", "effect_token", "lifted_tensor_constants",
        "none_and_number_inputs_and_outputs", "dynamic_integer_input", "structseq_output",
    ],
)  # fmt: skip
def test_compile_with_a_full_graph(name):
    torch.compiler.reset()
    ep, calls = CASES[name]()
    module = loaded(ep, allow=NAMESPACES)
    compiled = torch.compile(loaded(ep, allow=NAMESPACES), backend="eager", fullgraph=True)
    for call in calls:
        results = [
            frozen(m(*args, **kwargs))
            for m, (args, kwargs) in zip(
                (module, compiled), (copy.deepcopy(call), call), strict=True
            )
        ]
        assert results[0] == results[1]


@pytest.mark.slow
def test_compile_folded_layers_and_a_named_program_with_the_default_backend(program_named):
    program_named("g++", "c++")
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(12)))
    module = loaded({"encode": torch.export.export(layers, (X,))})
    torch.testing.assert_close(torch.compile(module.encode, fullgraph=True)(X), layers(X))


def test_it_can_be_exported_again():
    again = torch.export.export(
        loaded(mlp()), (X,), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),)
    )
    assert torch.equal(loaded(again)(X[:2]), mlp().module()(X[:2]))


def test_a_spawned_worker_takes_the_module(path, tmp_path):
    torchcask.save({"forward": mlp(), "other": mlp(seed=1)}, path)
    (tmp_path / "parent.py").write_text("""
import sys, torch, torchcask

def work(module, want):
    x = torch.ones(2, 4, dtype=torch.float64)
    assert torch.equal(module(x) + module.other(x), want)

if __name__ == "__main__":
    module, x = torchcask.load(sys.argv[1], dtype=torch.float64), torch.ones(2, 4).double()
    want = (module(x) + module.other(x)).detach()
    worker = torch.multiprocessing.get_context("spawn").Process(target=work, args=(module, want))
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
""")
    python(
        "import subprocess; subprocess.run([sys.executable, *sys.argv[1:]], check=True)",
        tmp_path / "parent.py",
        path,
    )


def test_loads_and_calls_from_several_threads():
    ep = mlp(width=3000)
    data, shared, reference = saved(ep), loaded(ep), ep.module()

    def work(at):
        x = X[: 1 + at % 5]
        return all(
            torch.equal(m(x), reference(x)) for m in (shared, torchcask.load(io.BytesIO(data)))
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(64)))
    assert gc.isenabled()


LAYERS = {
    "dropout": lambda: nn.Dropout(0.5),
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "instance_norm": lambda: nn.InstanceNorm1d(5, track_running_stats=True),
    "lstm": lambda: nn.Sequential(nn.LSTM(4, 4, 2, dropout=0.5)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_eval_and_train_say_what_is_baked_in(name):
    live, off = (
        loaded(torch.export.export(LAYERS[name]().train(mode), (X,))) for mode in (True, False)
    )
    assert (live.training, off.training) == (True, False)
    with pytest.raises(torchcask.UnsupportedError, match=f"node '{name}'"):
        nn.Sequential(live).eval()
    assert live.train() is live
    assert off.eval() is off
    with pytest.raises(torchcask.UnsupportedError, match=f"train.*node '{name}'"):
        off.train()
    assert (live.training, off.training) == (True, False)


def test_eval_finds_dropout_in_attention_and_in_lowered_graphs():
    attention = export(
        lambda self, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), X[None]
    )
    lowered = [
        torch.export.export(LAYERS[name](), (X,)).run_decompositions()
        for name in ("dropout", "batch_norm")
    ]
    for ep in (attention, *lowered):
        with pytest.raises(torchcask.UnsupportedError, match="training mode"):
            loaded(ep).eval()


def test_layers_that_ignore_the_mode_allow_both():
    model = nn.Sequential(
        nn.Dropout(0.0), nn.BatchNorm1d(4, track_running_stats=False), nn.GRU(4, 4, 1, dropout=0.5)
    )
    module = loaded(torch.export.export(model, (X,)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert module.eval().train().training


def test_a_failure_inside_vmap_leaves_torch_as_it_was():
    module = loaded(
        export(lambda self, x, i: torch.vmap(lambda row: row[i])(x), X, torch.tensor([0]))
    )
    with pytest.raises(IndexError):
        module(X, torch.tensor([9]))
    assert torch._C._functorch.get_dynamic_layer_stack_depth() == 0
