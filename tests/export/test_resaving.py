"""What `load` returned can be saved again, with its present weights and all else kept."""

import io
import json

import pytest
import torch
from torch import nn

import torchcask
from tests.cases import more_scripts, programs, scripts
from tests.support.forging import forged, setting
from tests.support.small import export, loaded, mlp, saved, trace
from tests.support.snapshots import script_behaviour

X = torch.randn(3, 4)
SCRIPTS = scripts.CASES | more_scripts.CASES


def load(data, **options):
    return torchcask.load(io.BytesIO(data), allow=programs.NAMESPACES, **options)


@pytest.mark.parametrize("name", programs.CASES)
def test_an_unchanged_module_gives_the_same_bytes(name):
    data = saved(programs.CASES[name]()[0], metadata={"run": 7}, files={"notes": "text"})
    assert saved(load(data)) == data


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_behaves_the_same(name):
    module, calls = SCRIPTS[name]()
    again = load(saved(load(saved(module, metadata={"run": 7}, files={"notes": "text"}))))
    assert torchcask.info(again) == ({"run": 7}, {"notes": b"text"})
    assert script_behaviour(again, calls) == script_behaviour(module, calls)


def test_a_trace_keeps_the_shapes_of_its_inputs():
    again = load(saved(loaded(trace(nn.Sequential(nn.Linear(4, 2)), X))), restore_shapes=True)
    assert list(again.graph.inputs())[1].type().sizes() == [3, 4]


def two_programs():
    body = nn.Linear(4, 4)
    head = nn.Linear(4, 4, bias=False)
    head.weight = body.weight
    shared = {"body": body, "head": head, "total": nn.Buffer(torch.zeros(4), persistent=False)}
    return {
        "add": export(
            lambda self, rows: self.total.add_(self.body(rows).sum(0).detach()).clone(),
            X,
            dynamic_shapes=[{0: torch.export.Dim("batch", max=9)}],
            **shared,
        ),
        "scale": export(
            lambda self, x, *, by: self.head(x) * self.total * by, X, kwargs={"by": 2}, **shared
        ),
    }


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"dtype": torch.float64}])
def test_a_trained_module_is_saved_over_its_own_file(options, path):
    torchcask.save(two_programs(), path, metadata={"run": 7}, opset_version={"mylib": 3})
    module = torchcask.load(path, **options)
    x = X.to(options.get("dtype"))
    module.add(x)
    module.scale(x, by=2).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    module.body.bias.requires_grad_(False)
    torchcask.save(module, path)

    again = torchcask.load(path, expected_opset_version={"mylib": 3})
    assert torch.equal(again.scale(x=x, by=2), module.scale(x, by=2))
    assert torch.equal(again.add(rows=x[:2]), module.add(x[:2]))
    assert again.head.weight is again.body.weight
    assert not again.body.bias.requires_grad
    assert list(again.state_dict()) == list(module.state_dict())
    assert torchcask.info(again).metadata == {"run": 7}
    with pytest.raises(torchcask.InputError, match="at most 9"):
        again.add(x.repeat(4, 1))
    lowered = torchcask.load_exported(path, "scale").run_decompositions().module()
    torch.testing.assert_close(lowered(x, by=2), torchcask.load(path).scale(x, by=2))


def test_a_cast_leaves_constants_their_dtype_in_the_exported_program_too():
    module = loaded(export(lambda self, x: x + self.table.to(x.dtype), X, table=torch.rand(4)))
    program = torchcask.load_exported(io.BytesIO(saved(module.double())))
    values = [node.meta["val"].dtype for node in program.graph.find_nodes(op="placeholder")]
    assert values == [torch.float32, torch.float64]
    assert torch.equal(program.run_decompositions().module()(X.double()), module(X.double()))


def test_what_is_given_replaces_what_was_kept():
    module = load(saved(mlp(), metadata={"run": 7}, files={"a": "1"}))
    assert torchcask.info(load(saved(module, metadata={}))) == ({}, {"a": b"1"})
    assert torchcask.info(load(saved(module, files={"b": "2"}))) == ({"run": 7}, {"b": b"2"})


def test_the_tree_of_modules_keeps_its_classes_and_flags():
    module = loaded(mlp()).train()
    module.get_submodule("2").eval()
    again = load(saved(module))
    assert [each.training for each in again.modules()] == [True, True, False]
    assert "(0): Linear()" in repr(again)


@pytest.mark.parametrize(
    "modules",
    [
        [],
        [[None, ""], [0, "0"]],
        [[None, ""], [0, "0"], [0, "2"], [0, "2"]],
        [[None, ""], [0, "0"], [0, "2"], [3, "loop"]],
        [[None, ""], [0, "0"], [0, "2"], [1, "weight"]],
        [[None, ""], [0, "0"], [0, "2"], [0, "a.b"]],
    ],
)
def test_a_forged_tree_of_modules_is_refused(modules):
    with pytest.raises(torchcask.InvalidError):
        torchcask.load(forged(mlp(), manifest=setting("modules", to=modules)))


def hooked(module):
    module.register_forward_hook(lambda _module, _inputs, output: -output)


def reshaped(module):
    module.get_submodule("0").bias.data = torch.ones(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (hooked, "has a hook"),
        (lambda module: setattr(module, "forward", abs), "replaced forward"),
        (reshaped, "'0.bias' has the shape"),
        (lambda module: module.to("meta"), "no weights"),
        (lambda module: module._modules.update({"0": nn.Linear(4, 4)}), "'0' cannot be replaced"),
    ],
)
def test_a_change_that_the_file_could_not_hold_is_refused(change, message, path):
    torchcask.save(mlp(), path)
    before = path.read_bytes()
    change(module := torchcask.load(path))
    with pytest.raises(torchcask.UnsupportedError, match=message):
        torchcask.save(module, path)
    assert path.read_bytes() == before


def test_programs_that_are_loaded_together_still_share():
    data = saved(two_programs())
    both = torchcask.load_exported(io.BytesIO(data), ["add", "scale"])
    assert list(both) == ["add", "scale"]
    assert saved(both) == data
    eager = {name: program.module() for name, program in two_programs().items()}
    for name, program in both.items():
        eager[name].load_state_dict(program.state_dict)
    both["add"].module()(X)
    eager["add"](X)
    assert torch.equal(both["scale"].module()(X, by=2), eager["scale"](X, by=2))
    with pytest.raises(torchcask.UsageError, match="no program 'sub'"):
        torchcask.load_exported(io.BytesIO(data), ["add", "sub"])


def test_the_weights_from_serialize_carry_the_checksum_of_the_json():
    text, weights = torchcask.serialize(mlp())
    restyled = json.dumps(json.loads(text), indent=2, sort_keys=True)
    assert torch.equal(torchcask.deserialize(restyled, weights).module()(X), mlp().module()(X))
    other, _ = torchcask.serialize(mlp(width=5))
    for changed in (text.replace(b",64]", b",65]"), text[:-1], other):
        assert changed != text
        with pytest.raises(torchcask.DamagedError, match="fails the checksum"):
            torchcask.deserialize(changed, weights)
