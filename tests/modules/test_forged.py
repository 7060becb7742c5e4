"""Files of models that no `save` would write."""

import io

import pytest
import torch

import torchcask
from tests.cases.modules import CASES, linear, model
from tests.support.forging import forged, records_of, renamed, setting
from tests.support.small import saved
from torchcask import ForbiddenError, InvalidError, LimitError, UnsupportedError, VersionError
from torchcask.cli.view.page import render
from torchcask.operators.functions import find_function

X = torch.ones(2, 4)


@pytest.fixture(scope="module")
def data():
    return saved(model(lambda self, x: self.head(x).relu(), head=linear()), example=X)


def method(*keys, to):
    return setting("classes", 0, "methods", 0, *keys, to=to)


def steps(*new, result=None):
    return method("body", to=[["self", "x"], list(new), result])


def text(value):
    return ["str", value]


def nested(depth):
    block = [[], [], None]
    for _ in range(depth):
        block = [[], [["branch", "x", [[["tensor"], block]], ""]], None]
    return block[1]


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (steps(["call", "y", "torch.save", ["x", text("f")]]), ForbiddenError, "torch.save"),
        (steps(["call", "y", "torch.from_file", [text("f")]]), ForbiddenError, "from_file"),
        (steps(["call", "y", "get.__class__", ["x"]]), ForbiddenError, "__class__"),
        (steps(["call", "y", "aten::_print", [text("f")]]), InvalidError, "whose schema"),
        (steps(["call", "y", "Tensor.new", ["x"], {"cdata": 1}]), InvalidError, "an address"),
        (steps(["call", "y", "module.call", ["x"]]), InvalidError, "as a module"),
        (steps(["call", "y", "module.member", ["x", text("T")]]), InvalidError, "as a module"),
        (steps(["call", "y", "module.member", ["self", "x"]]), InvalidError, "has no name"),
        (steps(["call", "y", "module.member", ["self", text("__dict__")]]), ForbiddenError, "dict"),
        (steps(["call", "y", "module.store", ["self", text("_modules"), 1]]), ForbiddenError, "_m"),
        (steps(["call", "y", "torch.neg", ["z"]]), InvalidError, "before it is defined"),
        (steps(["call", "y", "context.leave"]), InvalidError, "has not entered"),
        (steps(["call", "y", "flow.cond", ["x"]]), InvalidError, "number of blocks"),
        (steps(*nested(41)), LimitError, "nesting of branches"),
        (steps(*(["call", f"v{n}", "context.grad", [True]] for n in range(17))), LimitError, "con"),
        (method("name", to="train"), ForbiddenError, "'train'"),
        (method("parameters", 0, 0, to="x=print()"), InvalidError, "impossible name"),
        (method("parameters", to=[[f"p{n}"] for n in range(1025)]), LimitError, "parameters"),
        (setting("classes", to=[{}] * 20_001), LimitError, "number of classes"),
        (setting("classes", 1, "base", to="DataParallel"), VersionError, "no layer"),
        (setting("classes", 0, "aliases", to={"a": "__class__"}), ForbiddenError, "__class__"),
        (setting("instances", 1, "settings", "forward", to=1), ForbiddenError, "forward"),
        (setting("instances", 1, "settings", "reset_parameters", to=1), InvalidError, "a method"),
        (setting("modules", 1, to=9), InvalidError, "no instance number 9"),
        (setting("shared", to=[[1, 0]]), InvalidError, "no first place"),
    ],
)
def test_refused_at_the_load(data, edit, error, message):
    file = forged(data, program=edit)
    with pytest.raises(error, match=message):
        torchcask.load(file)


def test_a_method_of_a_layer_cannot_be_read(data):
    head = ["call", "head", "module.submodule", ["self", text("head")]]
    read = ["call", "y", "module.member", ["head", text("reset_parameters")]]
    with pytest.raises(UnsupportedError, match="no tensor or plain value"):
        torchcask.load(forged(data, program=steps(head, read, result="y")))(X)


def test_text_from_the_file_stays_text(data, tmp_path):
    code = f"'); open({str(tmp_path / 'ran')!r}, 'w'); ('"
    loaded = torchcask.load(renamed(renamed(data, "v1", code).getvalue(), "Model", code))
    assert torch.equal(loaded(X), torchcask.load(io.BytesIO(data))(X))
    assert list(tmp_path.iterdir()) == []


def test_the_deepest_code_compiles(data):
    contexts = [["call", f"v{n}", "context.grad", [True]] for n in range(16)]
    assert torchcask.load(forged(data, program=steps(*contexts, *nested(40))))(X) is None


def test_a_drawing_of_endless_calls_is_refused(data):
    calls = [["call", f"v{n}", "module.call", ["self", "x"]] for n in range(9)]
    with pytest.raises(LimitError, match="depth of the calls"):
        render(torchcask.open(forged(data, program=steps(*calls))))


@pytest.mark.parametrize(
    "name",
    """
    torch.load torch.manual_seed torch.set_grad_enabled torch.device torch.cuda torch.frombuffer
    Tensor.backward Tensor.apply_ Tensor.data_ptr Tensor.numpy Tensor.register_hook Tensor.__class__
    Tensor.__reduce_ex__ Tensor.share_memory_ native._reshape_alias native._unsafe_index
    torch.sparse_coo_tensor functional.triplet_margin_with_distance_loss functional.torch os.system
    """.split(),  # noqa: SIM905
)
def test_functions_that_reach_past_their_tensors_are_not_found(name):
    assert find_function(name) is None


def test_any_changed_byte_of_the_code_is_noticed():
    eager, examples = CASES["follows_dtypes"]()
    whole = saved(eager, example=examples[0])
    code = records_of(whole)["programs/0.json"]
    for offset in range(whole.index(code), whole.index(code) + len(code), 37):
        damaged = whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :]
        with pytest.raises(torchcask.DamagedError, match="programs/0"):
            torchcask.load(io.BytesIO(damaged))
