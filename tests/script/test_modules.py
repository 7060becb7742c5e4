import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchcask
from tests.cases.programs import net
from tests.cases.scripts import CASES, freeze
from tests.support.forging import forged, packed, records_of, setting
from tests.support.small import loaded, saved, script, trace

X = torch.linspace(-1, 1, 12).view(3, 4)


def test_the_module_is_one_that_torchscript_can_work_on():
    original, _ = CASES["traced_conv_net"]()
    module, x = loaded(original), torch.randn(2, 3, 8, 8)
    assert module.original_name == "Sequential"
    assert [n for n, _ in module.named_parameters()] == [n for n, _ in original.named_parameters()]
    torch.jit._serialization.save(module, file := io.BytesIO())
    file.seek(0)
    for derived in (
        copy.deepcopy(module),
        torch.jit._serialization.load(file),
        script(nn.Sequential(module)),
    ):
        assert torch.equal(derived(x), original(x))
    torch.testing.assert_close(freeze(module)(x), original(x))
    module(x).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
    assert loaded(CASES["typed_attributes"]()[0]).width == 3


def test_training_flags_still_switch():
    module = loaded(script(nn.Sequential(nn.Dropout(1.0), nn.Identity().eval())))
    assert [each.training for each in module.modules()] == [True, True, False]
    assert not module(X).any()
    assert torch.equal(module.eval()(X), X)


def test_a_frozen_modules_weights_go_when_it_does(path):
    torchcask.save(freeze(trace(nn.Linear(4, 4).eval(), X)), path)
    module = torchcask.load(path)
    constants = [
        n.t("value")
        for n in module.graph.nodes()
        if n.hasAttribute("value") and n.kindOf("value") == "t"
    ]
    storage = weakref.ref(constants[0].untyped_storage())
    del module, constants
    gc.collect()
    assert storage() is None


def test_loads_from_several_threads():
    original, ((_, args),) = CASES["class_and_enum"]()
    data = saved(original)
    with ThreadPoolExecutor(6) as pool:
        assert set(
            pool.map(lambda _: repr(torchcask.load(io.BytesIO(data))(*args)), range(30))
        ) == {repr(original(*args))}


@pytest.mark.parametrize("encoding", ["json", "protobuf"])
def test_shapes_are_small_and_hold_no_data(encoding):
    x = torch.full((2, 3, 8, 8), 1234.5)
    module = trace(nn.Sequential(*(nn.Conv2d(n, n + 1, 1) for n in range(3, 40))), x)
    data = saved(module, encoding=encoding)
    shapes = torchcask.open(io.BytesIO(data)).details("forward")
    count = sum(row is not None for rows in shapes.methods for row in rows)
    (record,) = (value for name, value in records_of(data).items() if name.startswith("details/"))
    assert len(record) < 400 * count
    assert bytes(x[0, 0, 0].clone().untyped_storage()) not in data


def test_a_fault_in_the_shapes_stops_only_a_load_that_asks_for_them():
    data = saved(CASES["traced_mlp"]()[0])
    damaged = bytearray(data)
    damaged[data.index(b'"shapes"')] ^= 1
    nonsense = packed({**records_of(data), "details/0.json": b"[]"}).getvalue()
    for stored, error in ((damaged, torchcask.DamagedError), (nonsense, torchcask.InvalidError)):
        assert torchcask.load(io.BytesIO(stored))(X).shape == (3, 2)
        with pytest.raises(error, match="details/0"):
            torchcask.load(io.BytesIO(stored), restore_shapes=True)


class Calls(nn.Module):
    @torch.jit.ignore
    def in_python(self, x):
        return x

    def forward(self, x):
        return self.in_python(x)


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def doubling(module, inputs: tuple[torch.Tensor], output: torch.Tensor):
    return output * 2


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(doubling)
    return script(nn.Sequential(layer))


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: script(Calls()), "in_python"),
        (lambda: trace(net(lambda self, x: Custom.apply(x)), X), "Custom"),
        (hooked, "doubling"),
    ],
)
def test_python_calls_and_hooks_are_refused_with_their_place(build, name):
    with pytest.raises(torchcask.UnsupportedError, match=name) as caught:
        saved(build())
    assert caught.match(r"test_modules\.py, line \d+")


def test_a_native_class_is_refused_by_name():
    module = script(
        net(
            Calls.forward, in_python=nn.Identity(), profile=torch.classes.profiling._ScriptProfile()
        )
    )
    with pytest.raises(
        torchcask.UnsupportedError, match=r"'profile'.*_ScriptProfile is a native class"
    ):
        saved(module)


def test_one_list_under_two_names_is_refused():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = [1], [2]

        def forward(self):
            self.b = self.a

    module = script(Net())
    module()
    with pytest.raises(torchcask.UnsupportedError, match="'b': it is the same list or dict as 'a'"):
        saved(module)


def test_printing_needs_to_be_allowed(capfd):
    class Net(nn.Module):
        def forward(self, x):
            print("hello")
            return x

    with pytest.raises(torchcask.ForbiddenError, match="prim::Print"):
        loaded(script(Net()))
    assert loaded(script(Net()), allow=["prim::Print"])(X) is X


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ((1, 0, 1), [99], "before it is defined"),
        ((1, -1, 2), [], "wrong inputs, outputs or blocks"),
        ((1, 0, 3), {"name": ["str", "absent"]}, "wrong inputs, outputs or blocks"),
        ((2,), [], "does not fit its signature"),
    ],
)
def test_a_graph_that_would_upset_the_interpreter_is_refused(keys, value, message):
    def edit(stored):
        body = next(t for t in stored["types"] if t["kind"] == "Module")["methods"][0]["body"]
        setting(*keys, to=value)(body)

    with pytest.raises(torchcask.InvalidError, match=message):
        torchcask.load(forged(trace(nn.Linear(4, 2), X), program=edit))
