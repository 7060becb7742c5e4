"""A wrong call says which input is wrong, and what is allowed."""

import collections
import dataclasses
import enum
import math

import pytest
import torch
from torch.export import Dim

import torchcask
from tests.cases.programs import CASES
from tests.support.processes import python
from tests.support.small import both, export, loaded

X, MASK = torch.ones(4, 3), torch.ones(4, dtype=torch.bool)


@pytest.fixture(scope="module")
def module():
    n = Dim("n", max=8)
    ep = export(
        lambda self, x, extras, *, mask, use_cache: x[mask.long()] * extras["gain"][0],
        X,
        {"gain": [torch.ones(())]},
        kwargs={"mask": MASK, "use_cache": False},
        dynamic_shapes={"x": {0: n}, "extras": {"gain": [None]}, "mask": {0: n}, "use_cache": None},
    )
    return loaded(ep)


GOOD = {"x": X, "extras": {"gain": [torch.ones(())]}, "mask": MASK, "use_cache": False}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X.double()}, "x has dtype torch.float64; it must be torch.float32"),
        ({"x": X[0]}, r"x has shape \[3\]; it must be \[s\d+, 3\]"),
        ({"x": X.tolist()}, "x is a list; it must be a tensor"),
        ({"x": X[:, :2]}, "dimension 1 of x is 2; it must be 3"),
        ({"x": X[:3]}, "dimension 0 of mask is 4; it must be 3 .*comes from dimension 0 of x"),
        (
            {"x": X.repeat(3, 1), "mask": MASK.repeat(3)},
            "dimension 0 of x is 12; it must be at most 8",
        ),
        ({"extras": {"gain": []}}, r"extras\['gain'\] is a list of 0; it must be a list of 1"),
        ({"extras": {"gian": [X]}}, r"keys \['gian'\]; it must be a dict with the keys \['gain'\]"),
        ({"use_cache": True}, "use_cache is True; it must be False"),
        ({"use_cache": 0}, "use_cache is 0; it must be False"),
        ({"use_cache": X}, "use_cache is tensor"),
        (
            {"msak": MASK},
            r"'msak' is unknown; the program takes \(x, extras, \*, mask, use_cache\)",
        ),
    ],
)
def test_a_wrong_input_is_named(module, change, message):
    with pytest.raises(torchcask.InputError, match=message):
        module(**{**GOOD, **change})


def test_arguments_bind_as_in_python_and_none_may_be_left_out(module):
    want = module(X, GOOD["extras"], mask=MASK, use_cache=False)
    assert torch.equal(module(**GOOD), want)
    for args, kwargs, message in [
        ((X,), GOOD, "'x' is given twice"),
        ((X, GOOD["extras"]), {}, "'mask' is missing"),
        ((X, GOOD["extras"]), {"mask": MASK}, "'use_cache' is missing.*Pass use_cache=False"),
        ((X, GOOD["extras"]), {"msak": MASK}, "'msak' is unknown"),
        ((X, GOOD["extras"], MASK), {}, "3 positional arguments"),
    ]:
        with pytest.raises(torchcask.InputError, match=message):
            module(*args, **kwargs)


@pytest.mark.parametrize("value", [5.0, None, (), {"gain": [2]}])
def test_an_omitted_constant_does_not_take_its_value_at_export(value):
    for module in both(export(lambda self, x, option=1.0: x * 2, X, value)):
        with pytest.raises(torchcask.InputError) as caught:
            module(X)
        assert f"Pass option={value!r}" in str(caught.value)


def test_sizes_0_and_1_pass_where_a_range_starts_at_2():
    for module in both(export(lambda self, x: x * 2, X, dynamic_shapes=[{0: Dim.DYNAMIC}])):
        assert [len(module(X[:n])) for n in (0, 1)] == [0, 1]


def test_derived_sizes_are_solved_for():
    n = Dim("n", max=9)
    for module in both(
        export(lambda self, x: x[1:].view(2, -1), torch.ones(9), dynamic_shapes=[{0: 2 * n + 1}])
    ):
        assert module(torch.ones(7)).shape == (2, 3)
        for size in (8, 21):
            with pytest.raises(torchcask.InputError, match=f"dimension 0 of x is {size}"):
                module(torch.ones(size))


@pytest.mark.parametrize(
    ("constant", "other"),
    [(math.nan, 1.0), (0.0, -0.0), (1, 1.0), (1, True), ("it's", "its"), (None, 0)],
)
def test_a_constant_must_be_the_very_same(constant, other):
    for module in both(export(lambda self, x, c: x + 1, X, constant)):
        module(X, float("nan") if constant != constant else constant)
        with pytest.raises(torchcask.InputError, match="as it was at export"):
            module(X, other)


def test_a_callers_own_namedtuple_matches_by_its_fields():
    theirs, mine, other = (collections.namedtuple("P", fields) for fields in ("a b", "a b", "b a"))
    for module in both(export(lambda self, p: p.a - p.b, theirs(X, X * 3))):
        assert torch.equal(module(mine(X, X * 3)), X * -2)
        with pytest.raises(torchcask.InputError, match="fields"):
            module(other(X, X))


@dataclasses.dataclass
class State:
    logits: torch.Tensor
    keys: torch.Tensor
    loss: object = None


torch.export.register_dataclass(State, serialized_type_name="tests.State")
Side = enum.IntEnum("Side", "LEFT RIGHT", module=__name__)


def test_stand_ins_replace_classes_that_are_not_imported(tmp_path):
    programs = {
        "step": export(lambda self, s: State(s.logits + 1, s.keys), State(X, X * 2)),
        "sides": export(lambda self, x: {Side.LEFT: x, Side.RIGHT: -x}, X),
        "pair": CASES["unregistered_namedtuple_output"]()[0],
    }
    torchcask.save(programs, tmp_path / "all.cask")
    torchcask.save(programs["step"], tmp_path / "step.cask")
    code = """
        import io, pickle, types, torch, torchcask
        x, module = torch.ones(4, 3), torchcask.load(sys.argv[1])
        ep = torchcask.load_exported(sys.argv[2])
        for step in module.step, ep.module(), ep.run_decompositions().module():
            out = step(step(types.SimpleNamespace(logits=x, keys=x)))
            assert out.logits is out["logits"] is out[0] and out.keys is out[1] and out.loss is None
            assert type(out).__name__ == "State" and out.logits[0, 0] == 3
            assert step(pickle.loads(pickle.dumps(out))).logits[0, 0] == 4
        assert [side.name for side in module.sides(x)] == ["LEFT", "RIGHT"]
        assert module.sides(x)[2][0, 0] == -1
        pair = pickle.loads(pickle.dumps(module.pair(torch.ones(5))))
        assert (pair.mean, pair._fields, pair[1]) == (1, ("mean", "spread"), 0)
        torchcask.save(ep, again := io.BytesIO())
        print(again.getvalue() == open(sys.argv[2], "rb").read())
    """
    assert python(code, tmp_path / "all.cask", tmp_path / "step.cask") == "True"
