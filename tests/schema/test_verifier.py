import io

import pytest

import torchcask
from tests.support.forging import forged, setting
from tests.support.small import mlp, saved

NODE = ("graph", "nodes", 0)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ((*NODE, 2, 0), "relu", "node 'linear': the value 'relu' is used before it is defined"),
        ((*NODE, 2, 0), ["list", ["nothing"]], "'nothing' is used before"),
        ((*NODE, 0), "input", "its name is taken"),
        ((*NODE, 1), 7, "no operator number 7"),
        ((*NODE, 1), -1, "fetches an attribute"),
        ((*NODE, 2), ["input"], "no argument 'weight'"),
        ((*NODE, 2), ["input"] * 4, "4 positional arguments"),
        ((*NODE, 2, 1), ["str", "w"], "'weight' that is not of type Tensor"),
        ((*NODE, 3), {"bias": None}, "'bias' twice"),
        ((*NODE, 3), {"gain": 1}, "unknown argument 'gain'"),
        (("graph", "nodes", 2, 2, 1), ["float", "one"], "not a float"),
        (("graph", "output"), ["tuple", []], "differ in outputs"),
        (("graph", "output"), ["tuple", ["relu"]], "out of place"),
        (("inputs", 0, 2), "absent", "missing weight 'absent'"),
        (("inputs", 0, 1, 1), "other", "'other' for the input"),
        (("outputs", 0, 0), "buffer_mutation", "not an input"),
        (("convention", "outputs"), {"kind": "tuple"}, "call structure"),
        (("convention", "inputs"), {}, "positional and keyword"),
        (("guards",), [["call", "eval", [1]]], "calls 'eval'"),
        (("guards",), [["input", 0, "size", 2]], "no dimension number 2"),
        (("surprise",), 1, "unknown field"),
    ],
)
def test_a_program_that_breaks_a_rule_is_refused_with_the_place(keys, value, message):
    file = forged(mlp(), program=setting(*keys, to=value)).getvalue()
    for read in (torchcask.load, torchcask.load_exported, lambda src: torchcask.open(src).verify()):
        with pytest.raises(torchcask.InvalidError, match=message):
            read(io.BytesIO(file))


def test_the_verifier_runs_on_save():
    ep = mlp()
    next(node for node in ep.graph.nodes if node.name == "relu").update_kwarg("slope", 1)
    with pytest.raises(torchcask.InvalidError, match=r"node 'relu'.*'slope'"):
        saved(ep)


def test_faulty_details_stop_load_exported_and_not_load():
    for keys, value in [
        (("graphs", 0, "notes", 0, 0), 99),
        (("symbols",), {}),
        (("modules", 0, 0), 0),
    ]:
        assert torchcask.load(forged(mlp(), details=setting(*keys, to=value)))
        with pytest.raises(torchcask.InvalidError):
            torchcask.load_exported(forged(mlp(), details=setting(*keys, to=value)))
