"""`convert --check`, TorchScript to `.pt2`, and the commands on torch's own files."""

import io
import json

import numpy as np
import pytest
import torch
from torch import nn

import torchcask
from tests.cases import scripts
from tests.cases.programs import net
from tests.support.forging import edited
from tests.support.processes import command
from tests.support.small import export, jit_of, mlp, pt2_of, saved, script, trace
from torchcask import CaskWarning, ForbiddenError, InputError, UnsupportedError, UsageError

X = torch.linspace(-1, 1, 12).view(3, 4)
calls = []


@torch.library.custom_op("check_test::drifting", mutates_args=())
def drifting(x: torch.Tensor) -> torch.Tensor:
    """It stands for a fault in a conversion: no two loads give the same result."""
    calls.append(None)
    return x + len(calls) / 1000


def checked(data, dest=None, **options):
    lines = []
    torchcask.convert(
        io.BytesIO(data), dest or io.BytesIO(), check=True, report=lines.append, **options
    )
    return lines


def torch_command(*args):
    return command(*args, barred=())


@pytest.mark.parametrize("name", scripts.CASES)
def test_each_case_passes_its_check_and_keeps_its_state(name, path):
    module, ((method, args), *_) = scripts.CASES[name]()
    data = jit_of(module)
    assert checked(data, path, example=args, program=method) == [
        f"{method} with the JIT: equal, on the given inputs",
        f"{method} without the JIT: equal, on the given inputs",
    ]
    torchcask.convert(io.BytesIO(data), unchecked := io.BytesIO())
    assert path.read_bytes() == unchecked.getvalue()


def test_without_inputs_each_traced_method_gets_random_ones():
    lines = checked(jit_of(scripts.CASES["traced_two_methods"]()[0]))
    assert [line.split()[0] for line in lines] == ["forward", "embed"] * 2
    with pytest.raises(UsageError, match="--input"):
        checked(jit_of(scripts.CASES["exported_methods"]()[0]))


def test_dropout_draws_the_same_numbers_on_both_sides():
    state = torch.get_rng_state()
    assert len(checked(jit_of(script(nn.Dropout(0.5))), example=X)) == 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("layout", ["cask", "directory", "protobuf"])
def test_a_result_that_differs_is_not_kept(path, layout):
    data = jit_of(trace(net(lambda self, x: (x, torch.ops.check_test.drifting(x))), X))
    torchcask.save(mlp(), path, layout=layout)
    calls.clear()
    with pytest.raises(ForbiddenError, match="check_test::drifting"):
        checked(data, path, force=True, layout=layout)
    assert not calls
    with pytest.raises(UnsupportedError, match=r"the result\[1\] differs by up to 0.001"):
        checked(data, path, force=True, layout=layout, allow=["check_test"])
    assert torchcask.load(path)(X).shape == (3, 2)


def test_inputs_that_the_source_refuses_are_named(path):
    with pytest.raises(InputError, match="the source itself failed"):
        checked(jit_of(script(nn.Linear(5, 2))), path, example=X)
    assert not path.exists()


def test_a_file_that_needs_the_jit_is_kept_with_a_warning():
    unit = torch._C.CompilationUnit("def f(n: int):\n  return hash(n)\n")
    with pytest.warns(CaskWarning, match=r"does not load with jit=False.*aten::hash"):
        lines = checked(saved(unit.find_function("f")), example=(3,), allow=["aten::hash"])
    assert len(lines) == 1


def test_a_pt2_is_checked_only_with_trust():
    data = pt2_of(mlp())
    with pytest.raises(ForbiddenError, match=r"torch's own loader.*--trust"):
        checked(data)
    assert checked(data, trust=True) == ["forward: equal, on random inputs"]


def test_our_own_kinds_are_checked_too(tmp_path):
    several = saved({"a": export(lambda self, x: x + 1, X), "b": export(lambda self, x: -x, X)})
    assert len(checked(several, layout="zip")) == 2
    with pytest.warns(CaskWarning, match="the other programs"):
        lines = checked(several, tmp_path / "b.pt2", program="b", example=X)
    assert lines == ["b: equal, on the given inputs"]
    assert len(checked(saved(nn.Linear(4, 2), example=X))) == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.safetensors", {"check": True}, "nothing to check"),
        ("m.cask", {"example": X}, "Add --check"),
        ("m.cask", {"check": True, "program": "other"}, "no program 'other'"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, name, options, message):
    with pytest.raises(UsageError, match=message):
        torchcask.convert(io.BytesIO(jit_of(trace(nn.ReLU(), X))), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:pt2 does not keep the submodules")
@pytest.mark.parametrize("capture", ["trace", "script"])
def test_torchscript_goes_on_to_pt2_with_free_sizes(tmp_path, capture):
    model = nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2), nn.Flatten()).eval()
    x = torch.randn(2, 3, 4)
    data = jit_of(trace(model, x) if capture == "trace" else script(model))
    example = x if capture == "script" else None
    assert len(checked(data, tmp_path / "m.pt2", example=example)) == 1
    x = torch.randn(5, 3, 9)
    assert torch.equal(torch.export.load(tmp_path / "m.pt2").module()(x), model(x))


def sets_what_the_example_has(self, x):
    y = x * self.count
    self.count = x.size(0)
    return y


def returns_the_old_buffer(self, x):
    old = self.last
    self.last = x * 1
    return old


def writes_into_a_plain_tensor(self, x):
    return x + self.plain.add_(1)


def grows_a_list(self, x):
    self.seen.append(1)
    return x * len(self.seen)


@pytest.mark.parametrize(
    "forward",
    [sets_what_the_example_has, returns_the_old_buffer, writes_into_a_plain_tensor, grows_a_list],
)
def test_a_method_that_changes_an_attribute_is_not_exported(tmp_path, forward):
    state = {"count": 3, "last": nn.Buffer(torch.zeros(3)), "plain": torch.zeros(3), "seen": [0]}
    data = jit_of(script(net(forward, **state)))
    with pytest.raises(UnsupportedError, match="changes the attribute"):
        torchcask.convert(io.BytesIO(data), tmp_path / "m.pt2", example=torch.ones(3))
    assert not list(tmp_path.iterdir())


def test_a_file_from_before_storages_lost_their_views_converts():
    """torch 1.3 ended each storage's tuple with one more item."""
    layer = nn.Linear(4, 2)
    data = edited(jit_of(script(layer)), "data.pkl", lambda pickled: pickled.replace(b"tQ", b"NtQ"))
    assert len(checked(data, example=X)) == 2


def test_the_commands_on_torchs_files(tmp_path):
    scripted, exported, cask = (tmp_path / name for name in ("m.pt", "m.pt2", "m.cask"))
    scripted.write_bytes(jit_of(script(nn.Linear(4, 2))))
    exported.write_bytes(pt2_of(mlp()))
    np.save(tmp_path / "x.npy", X.numpy())
    assert torch_command("convert", scripted, cask, "--check").returncode == 2
    done = torch_command("convert", scripted, cask, "--check", "--input", tmp_path / "x.npy")
    assert done.stdout.count("equal, on the given inputs") == 2
    assert torch_command("diff", scripted, cask).stdout == "no differences\n"
    assert torch_command("diff", scripted, exported).returncode == 1
    assert f"{scripted}: TorchScript, as" in torch_command("inspect", scripted).stdout
    summary = json.loads(torch_command("inspect", exported, "--json").stdout)
    assert (summary["converted_from"], summary["weight_bytes"]) == ("pt2", 120)


def test_verify_can_load(tmp_path):
    torchcask.save(script(nn.ReLU()), tmp_path / "a.cask")
    torchcask.save_state({"x": X}, tmp_path / "b.cask")
    torchcask.save(trace(lambda x: torch.ops.check_test.drifting(x), X), tmp_path / "c.cask")
    files = sorted(tmp_path.iterdir())
    assert command("verify", *files).returncode == 0
    done = torch_command("verify", "--load", "--no-jit", *files)
    assert (done.returncode, done.stdout.count(": ok")) == (1, 2)
    assert "check_test::drifting, which is not registered" in done.stderr
    assert command("verify", "--no-jit", *files).returncode == 2
