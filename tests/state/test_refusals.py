"""What has no plain form is refused with its path, and a bad file with its fault."""

import argparse
import collections
import dataclasses
import enum
import io
import re

import numpy as np
import pytest
import torch
from torch import nn

import torchcask
from tests.support.forging import forged, setting
from tests.support.small import saved_state
from tests.support.states import with_attribute
from torchcask import limits


@dataclasses.dataclass
class Config:
    width: int = 3


class Level(enum.IntEnum):
    LOW = 1


class Settings(dict):
    pass


class Marked(torch.Tensor):
    pass


# Each value, and the advice for it.
WITHOUT_PLAIN_FORM = [
    (lambda: 0, "its name"),
    (nn.Linear, "its name"),
    (nn.Linear(1, 1), "its state_dict()"),
    (torch.Generator(), "its get_state()"),
    (np.random.default_rng(), "its bit_generator.state"),
    (Config(), "dataclasses.asdict"),
    (Level.LOW, "its name or its value"),
    (Settings(), "dict(...)"),
    (collections.namedtuple("Pair", "a b")(1, 2), "_asdict()"),
    (collections.defaultdict(lambda: 0), "dict(...)"),
    (np.array([None]), "tolist()"),
    (np.ma.masked_array([1]), "its data and its mask"),
    (np.zeros(1, np.dtype("f4", metadata={"unit": "m"})), "Cast it"),
    (torch.ones(1).as_subclass(Marked), "plain tensor"),
    (nn.LazyLinear(1).weight, "Call its module once"),
    (torch._efficientzerotensor(2), "Store a clone"),
    (torch.ones(1).untyped_storage(), "a tensor of its elements"),
    (torch.per_tensor_affine, "its name"),
    (object(), "the tensors, numbers and strings"),
]


@pytest.mark.parametrize(("value", "advice"), WITHOUT_PLAIN_FORM, ids=lambda x: type(x).__name__)
def test_a_value_without_a_plain_form_is_named_and_nothing_is_written(value, advice, path):
    path.write_bytes(b"old")
    with pytest.raises(torchcask.UnsupportedError) as caught:
        torchcask.save_state({"ok": torch.ones(2), "run": [0, {"hook": value}]}, path)
    assert str(caught.value).startswith(f'{path}: state["run"][1]["hook"]: it')
    assert advice in str(caught.value)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("state", "where"),
    [
        (print, "state"),
        ({(1, 2): argparse.Namespace(log=print)}, "state[(1, 2)].log"),
        ({"a": {print: 1}}, 'a key of state["a"]'),
        ({"a": {(1, torch.ones(1)): 1}}, 'a key of state["a"]'),
        ([{print}], "an item of state[0]"),
        ([with_attribute(torch.ones(1), loader=print)], "state[0].loader"),
        (with_attribute(collections.OrderedDict(), _metadata={"": print}), 'state._metadata[""]'),
    ],
)
def test_the_path_is_spelled_as_python_would_reach_it(state, where):
    with pytest.raises(torchcask.UnsupportedError, match=f": {re.escape(where)}: it "):
        saved_state(state)


def test_a_cycle_is_refused_with_both_paths():
    state = {"run": [0, {}]}
    state["run"][1]["parent"] = (state["run"],)
    message = 'state["run"][1]["parent"][0]: it is state["run"] again'
    with pytest.raises(torchcask.UnsupportedError, match=re.escape(message)):
        saved_state(state)
    tensor = torch.ones(1)
    tensor.owner = tensor
    with pytest.raises(torchcask.UnsupportedError, match="cycle"):
        saved_state(tensor)


def nested(depth, width=1):
    state = torch.ones(1)
    for _ in range(depth):
        state = [state] * width
    return state


def test_what_is_within_the_limits_loads_and_what_is_past_them_is_not_saved():
    assert torchcask.load_state(io.BytesIO(saved_state(nested(limits.MAX_STATE_DEPTH))))
    colliding = dict.fromkeys(range(0, 1000 * (2**61 - 1), 2**61 - 1))
    for state in (nested(limits.MAX_STATE_DEPTH + 1), nested(10**4), nested(60, 2), colliding):
        with pytest.raises(torchcask.LimitError):
            saved_state(state)


@pytest.mark.parametrize("name", ["state.pb", "state.safetensors"])
def test_a_layout_that_cannot_hold_state_names_one_that_can(name, tmp_path):
    with pytest.raises((torchcask.UnsupportedError, torchcask.UsageError), match="cask"):
        torchcask.save_state({}, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_any_changed_byte_is_noticed():
    data = saved_state({"model": {"weight": torch.full((8,), 1.5)}, "step": 7, "rng": np.ones(2)})
    for offset in range(len(data)):
        damaged = bytearray(data)
        damaged[offset] ^= 1
        with pytest.raises(torchcask.CaskError), torchcask.open(io.BytesIO(damaged)) as archive:
            archive.verify()
    damaged = data.replace(torch.full((8,), 1.5).numpy().tobytes(), bytes(32))
    with pytest.raises(torchcask.DamagedError, match=r"'model\.weight' fails its checksum"):
        torchcask.load_state(io.BytesIO(damaged))
    with pytest.raises(torchcask.DamagedError, match=r"state\.json"):
        torchcask.load_state(io.BytesIO(data.replace(b",7,", b",8,")))


def chain(count, width):
    rows = [["list", [["container", row]] * width] for row in range(count)]
    return {"root": ["container", count], "containers": [["list"], *rows]}


def holding(*row):
    return {"root": ["container", 0], "containers": [list(row)]}


def leaf(*value):
    return {"root": list(value), "containers": []}


FORGED = {
    "a cycle": (holding("list", [["container", 0]]), torchcask.InvalidError),
    "a missing tensor": (leaf("tensor", 9), torchcask.InvalidError),
    "a negative tensor": (leaf("tensor", -1), torchcask.InvalidError),
    "too few keys": (holding("dict", [1, 2], ["a"]), torchcask.InvalidError),
    "a key that is no key": (holding("dict", [1], [["array", 0]]), torchcask.InvalidError),
    "a factory": (holding("default_dict", [], [], "eval"), torchcask.InvalidError),
    "a path of a number": (holding("posix_path", [1]), torchcask.InvalidError),
    "addresses": (leaf("array", 0, ["array_type", "|O8"], [1]), torchcask.InvalidError),
    "too few bytes": (leaf("array", 0, ["array_type", "<f8"], [9]), torchcask.InvalidError),
    "no dtype": (leaf("array_type", "<f3"), torchcask.InvalidError),
    "no digits": (leaf("int", "xyz"), torchcask.InvalidError),
    "copies": (
        holding("list", [["long_bytes", 0], ["long_bytes", 0, True]]),
        torchcask.InvalidError,
    ),
    "deep": (chain(1000, 1), torchcask.LimitError),
    "wide": (chain(100, 2), torchcask.LimitError),
    "colliding": (
        holding("set", [["int", f"{number * (2**61 - 1):x}"] for number in range(1000)]),
        torchcask.LimitError,
    ),
}


@pytest.mark.parametrize("name", FORGED)
def test_a_forged_tree_is_refused(name):
    tree, error = FORGED[name]
    file = forged(saved_state(np.zeros(8, "u1")), state=lambda state: state.update(tree))
    with pytest.raises(error):
        torchcask.load_state(file)


def test_state_from_a_missing_device_names_the_way_out():
    file = forged(saved_state([torch.ones(2)]), manifest=setting("storages", 0, 1, to="cuda:99"))
    data = file.getvalue()
    with pytest.raises(torchcask.UnsupportedError, match='device="cpu"'):
        torchcask.load_state(io.BytesIO(data))
    assert torchcask.load_state(io.BytesIO(data), device="cpu")[0].tolist() == [1, 1]


def test_a_zip_with_more_members_than_a_load_takes_is_not_written(path, monkeypatch):
    monkeypatch.setattr("torchcask.records.zipped.MAX_ZIP_DIRECTORY_BYTES", 1000)
    with pytest.raises(torchcask.LimitError, match="layout 'cask'"):
        torchcask.save_state([torch.ones(1) for _ in range(20)], path, layout="zip")
    assert not path.exists()
