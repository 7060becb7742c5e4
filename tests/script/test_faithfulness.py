"""Scripted modules on which a loaded one must agree with the original, whatever the process."""

import copy
import io
import re
import warnings
from pathlib import Path
from typing import Any, List, Optional, Union  # noqa: UP035

import pytest
import torch
from torch import nn
from torch.jit._await import _awaitable, _awaitable_nowait, _awaitable_wait
from torch.jit._fuser import optimized_execution
from torch.nn.utils import parametrize, prune

import torchcask
from tests.cases.scripts import freeze
from tests.support.processes import python
from tests.support.small import loaded, saved, script, trace
from torchcask.script.types import KINDS

X = torch.linspace(-1, 1, 12).view(3, 4)


class Affine(nn.Module):
    gain: Optional[torch.Tensor]  # noqa: UP045
    shift: Optional[torch.Tensor]  # noqa: UP045
    floor: Optional[torch.Tensor]  # noqa: UP045

    def __init__(self, gain=None, shift=None, floor=None):
        super().__init__()
        self.register_parameter("gain", gain and nn.Parameter(torch.tensor(gain)))
        self.register_parameter("shift", shift and nn.Parameter(torch.tensor(shift)))
        self.register_buffer("floor", floor and torch.tensor(floor))

    def forward(self, x):
        gain, shift, floor = self.gain, self.shift, self.floor
        if gain is not None:
            x = x * gain
        if shift is not None:
            x = x + shift
        if floor is not None:
            x = x.clamp(min=floor)
        return x


def optional_weights():
    shared = Affine(floor=-0.5)
    return nn.Sequential(
        Affine(floor=-9.0),
        Affine(),
        Affine(gain=2.0),
        nn.Sequential(shared, Affine(shift=5.0), nn.Conv1d(3, 3, 1, bias=False)),
        Affine(3.0, 1.0, 0.25),
        nn.Conv1d(3, 3, 1),
        shared,
    )


def test_optional_weights_keep_their_slots_and_roles():
    model = optional_weights()
    module = loaded(script(model))
    assert torch.equal(module(X), model(X))
    assert list(module.state_dict()) == list(script(model).state_dict())
    assert list(dict(module.named_parameters())) == list(dict(model.named_parameters()))


@pytest.mark.parametrize("layout", ["cask", "protobuf"])
def test_optional_weights_that_format_1_misplaced_load_right(layout):
    path = Path(__file__).parent.parent / f"frozen/misplaced/optional_weights.{layout}"
    torchcask.convert(path, converted := io.BytesIO())
    converted.seek(0)
    model = optional_weights()
    with torchcask.open(path) as archive:
        assert archive.format_version == 1
        model.load_state_dict({k: v.read() for k, v in archive.tensors.items()}, strict=False)
    for module in (torchcask.load(path), torchcask.load(converted)):
        assert torch.equal(module(X), model(X))
        assert list(module.state_dict()) == list(script(model).state_dict())


class Grumbler:
    def __init__(self):
        warnings.warn("made")  # noqa: B028


def grumble(x):
    warnings.warn("forked")  # noqa: B028
    return x


class Warns(nn.Module):
    def forward(self, x, fail: bool = False):
        for _ in range(3):
            warnings.warn("looped")  # noqa: B028
        Grumbler()
        if fail:
            raise ValueError("as asked")
        return _awaitable_wait(_awaitable(grumble, x))


def warnings_of(module):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        module(X)
    return [str(each.message).partition(" (")[0] for each in seen]


def test_warnings_errors_and_profiles_find_a_source_range():
    original = script(Warns())
    module = loaded(original)
    assert warnings_of(module) == warnings_of(original) == ["looped", "made", "forked"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with pytest.raises(torch.jit.Error, match="as asked"):
            module(X, True)
        with torch.autograd.profiler.profile(with_stack=True, with_modules=True) as profile:
            loaded(script(nn.Softmax()))(X)
    assert "aten::softmax" in {event.name for event in profile.function_events}


class Sorter(nn.Module):
    def forward(self, x: Union[torch.Tensor, List[torch.Tensor]], extra: Any = None):  # noqa: UP006, UP007
        if isinstance(x, list):
            return _awaitable_wait(_awaitable_nowait(x[0] + 1))
        return x + 2 if isinstance(extra, tuple) else x


def test_any_list_any_tuple_and_await():
    module, x = loaded(script(Sorter())), torch.ones(1)
    assert (module([x]), module(x, (1, 2)), module(x, [1]), module(x)) == (2, 3, 1, 1)


def test_each_of_torchs_kinds_of_type_is_stored_or_known_not_to_be():
    header = Path(torch.__file__).parent / "include/ATen/core/jit_type_base.h"
    kinds = set(re.findall(r"^ +_\((\w+Type)\)", header.read_text(), re.MULTILINE))
    named = {"ClassType", "EnumType", "InterfaceType"}
    inlined = {"FunctionType"}
    only_in_schemas_or_on_mobile = {"VarType", "DynamicType"}
    handles = {"CapsuleType", "PyObjectType", "QuantizerType", "RRefType", "StorageType"}
    assert kinds - KINDS.keys() == named | inlined | only_in_schemas_or_on_mobile | handles


class Product(nn.Module):
    def forward(self, x):
        return nn.functional.normalize(square(x))


def square(x):
    return x @ x.t()


@pytest.mark.parametrize(
    "setting",
    [
        "torch.jit._fuser.optimized_execution(False)",
        "torch.autocast('cpu')",
        "torch.inference_mode()",
        "torch.device('meta')",
    ],
)
def test_saving_gives_the_same_bytes_under_any_setting(setting, tmp_path):
    torch.jit._serialization.save(
        script(nn.Sequential(Product(), nn.BatchNorm1d(3))), tmp_path / "m"
    )
    code = f"""
        import io, torch, torchcask
        def saved(module):
            torchcask.save(module, file := io.BytesIO())
            return file.getvalue()
        first, second = (torch.jit._serialization.load(sys.argv[1]) for _ in range(2))
        with {setting}:
            under = saved(first)
            module = torchcask.load(io.BytesIO(under))
        torch.set_grad_enabled(False)
        x = torch.randn(3, 4)
        print(under == saved(second), torch.equal(module.eval()(x), second.eval()(x)))
    """
    assert python(code, tmp_path / "m") == "True True"


def test_a_module_that_ran_without_the_optimizer_saves():
    torch.jit._serialization.save(script(nn.BatchNorm1d(4)), file := io.BytesIO())
    file.seek(0)
    original = torch.jit._serialization.load(file)  # whose functions have never run
    with optimized_execution(False):
        want = original(X)
    assert torch.equal(loaded(original)(X), want)


def test_a_frozen_module_refuses_what_cannot_reach_its_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()
    frozen = freeze(script(model))
    module = loaded(frozen, dtype=torch.float32)
    for change in (
        lambda: loaded(frozen, dtype=torch.float64),
        module.half,
        copy.deepcopy(module).double,
        lambda: module.to("meta"),
        module.train,
    ):
        with pytest.raises(torchcask.UnsupportedError, match="frozen"):
            change()
    torch.testing.assert_close(module.to("cpu").eval()(X), model(X))
    partly = freeze(script(model), preserved_attrs=["training", "0.bias"])
    with pytest.raises(torchcask.UnsupportedError, match="frozen"):
        loaded(partly, dtype=torch.float64)


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(4)])
@pytest.mark.parametrize("training", [True, False])
def test_a_trace_refuses_the_other_mode(layer, training):
    module = loaded(trace(nn.Sequential(layer()).train(training), X, check_trace=False))
    for target in (module, module.get_submodule("0")):
        with pytest.raises(torchcask.UnsupportedError, match="trace that again"):
            target.train(not training)
    assert module.train(training).training == training


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "0", nn.Linear(4, 4)),
        lambda m: setattr(m, "extra", nn.ReLU()),
        lambda m: setattr(m, "scale", 2.0),
        lambda m: delattr(m, "0"),
        lambda m: m.get_submodule("0").register_forward_hook(print),
        lambda m: prune.l1_unstructured(m.get_submodule("0"), "weight", 0.5),
        lambda m: parametrize.register_parametrization(m.get_submodule("0"), "weight", nn.Tanh()),
        lambda m: m.to_empty(device="cpu"),
    ],
)
def test_what_torchscript_cannot_do_is_a_cask_error(change):
    model = nn.Sequential(nn.Linear(4, 4))
    module = loaded(script(model))
    with pytest.raises(torchcask.UnsupportedError, match="original model"):
        change(module)
    assert torch.equal(module(X), model(X))
    assert saved(module) == saved(loaded(script(model)))
