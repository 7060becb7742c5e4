"""A tree of state comes back with its own types, bits, ties and shared memory."""

import argparse
import collections
import io
import pathlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from torch import nn

import torchcask
from tests.cases import programs
from tests.support.processes import python
from tests.support.small import mlp, saved, saved_state, script
from tests.support.states import exactly, plain_values, with_attribute


def reloaded(state, **options):
    return torchcask.load_state(io.BytesIO(saved_state(state)), **options)


@pytest.mark.parametrize("name", plain_values())
def test_each_kind_of_plain_value(name):
    value = plain_values()[name]
    assert exactly(reloaded(value)) == exactly(value)


@pytest.mark.parametrize("root", [None, 7, "text", torch.ones(2), np.ones(2)], ids=repr)
def test_the_root_need_not_be_a_container(root):
    assert exactly(reloaded(root)) == exactly(root)


def tensors():
    dense = torch.randn(4, 6)
    return {
        "strided": [dense.t(), dense[1::2, 1:], dense[0].expand(3, 6), torch.empty(0, 2)],
        "dtypes": [dense.bfloat16(), dense.to(torch.float8_e4m3fn), dense > 0, torch.tensor(3)],
        "views with flags": [torch.randn(2, dtype=torch.cfloat).conj(), torch._neg_view(dense)],
        "gradients": [
            nn.Parameter(dense),
            nn.Parameter(dense, False),
            dense.clone().requires_grad_(),
        ],
        "sparse": [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))],
        "quantized": torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
        "meta": torch.empty(3, device="meta"),
        "attributes": [nn.Buffer(dense.clone()), with_attribute(dense * 2, scale=torch.ones(1))],
        "subclass": programs.CASES["tensor_subclass_weight"]()[0].state_dict,
    }


@pytest.mark.filterwarnings("ignore:.*(beta state|deprecated):UserWarning")
@pytest.mark.parametrize("layout", ["cask", "zip", "zip-deflated", "directory"])
def test_every_kind_of_tensor_in_every_layout(layout, path):
    state = tensors() | plain_values()
    torchcask.save_state(state, path, layout=layout)
    assert exactly(torchcask.load_state(path)) == exactly(state)


_TEXT = st.text(st.characters(exclude_categories=()), max_size=6)
_KEYS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXT | st.binary(max_size=4),
    lambda keys: st.tuples(keys, keys) | st.frozensets(keys, max_size=2),
    max_leaves=3,
)
_ARRAYS = numpy_strategies.arrays(
    numpy_strategies.scalar_dtypes() | numpy_strategies.unicode_string_dtypes(),
    numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3),
)
_TENSORS = st.builds(
    lambda shape, dtype: torch.randn(shape).to(dtype).permute(*reversed(range(len(shape)))),
    st.lists(st.integers(0, 3), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
)
_LEAVES = st.one_of(
    _KEYS,
    _TENSORS,
    _ARRAYS,
    _ARRAYS.filter(lambda array: array.size).map(lambda array: array.flat[0]),
    st.complex_numbers(),
    st.integers(-(2**200), 2**200),
    st.sets(_KEYS, max_size=3),
    _TEXT.map(pathlib.PurePosixPath),
)


def _containers(values):
    dicts = st.dictionaries(_KEYS, values, max_size=4)
    lists = st.lists(values, max_size=4)
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(lambda items: items + items),  # each item twice, as one object
        dicts,
        dicts.map(collections.OrderedDict),
        st.dictionaries(_TEXT, values, max_size=3).map(lambda fields: argparse.Namespace(**fields)),
    )


@settings(max_examples=400)
@given(st.recursive(_LEAVES, _containers, max_leaves=20))
def test_random_trees(state):
    assert exactly(reloaded(state)) == exactly(state)


def test_what_was_one_object_or_one_memory_still_is():
    weight = nn.Parameter(torch.randn(4, 4))
    base = torch.arange(8.0)
    array = np.arange(6)
    shared = [1]
    state = reloaded(
        {
            "tied": (weight, weight, weight.detach()),
            "views": (base[:6], base[2:], base.numpy()[4:]),
            "arrays": (array, array, array[1::2]),
            "lists": (shared, shared, [1]),
        }
    )
    first, second, detached = state["tied"]
    assert first is second and detached.data_ptr() == first.data_ptr()
    state["views"][0][5] = -1
    assert state["views"][1][3] == state["views"][2][1] == -1
    state["arrays"][0][1] = -1
    assert state["arrays"][0] is state["arrays"][1] and state["arrays"][2][0] == -1
    assert state["lists"][0] is state["lists"][1] is not state["lists"][2]


@pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
def test_quantized_tensors_keep_their_strides_and_sharing():
    dense = torch.randn(2, 3, 4, 5)
    whole = torch.quantize_per_tensor(dense[0, 0], 0.1, 3, torch.qint8)
    by_channel = torch.quantize_per_channel(
        dense, torch.rand(2) + 1, torch.arange(2), 0, torch.qint8
    )
    state = [whole, whole.t()[1:], by_channel.contiguous(memory_format=torch.channels_last)]
    found = reloaded(state)
    assert exactly(found) == exactly(state)
    assert all(map(torch.equal, found, state))
    assert found[1].data_ptr() == found[0].data_ptr() + 1
    with pytest.raises(torchcask.UnsupportedError, match="no quantized tensors on the device meta"):
        reloaded(state, device="meta")


def test_only_the_bytes_that_the_state_sees_are_stored():
    secret = b"do not publish"
    tensor = torch.frombuffer(bytearray(b"ab" + secret), dtype=torch.uint8)
    array = np.frombuffer(bytearray(b"ab" + secret + b"c"), np.uint8)
    padded = np.dtype({"names": ["a"], "formats": ["u1"], "itemsize": 17})
    data = saved_state([tensor[:2], array[::16], array.view(padded)])
    assert secret not in data


def test_the_same_state_gives_the_same_bytes_in_any_process(tmp_path):
    code = """
        import torchcask
        words = frozenset("abcdefgh")
        torchcask.save_state({"set": {*words, (1, words), 2}}, sys.argv[1])
    """
    for seed in "12":
        python(code, tmp_path / seed, PYTHONHASHSEED=seed)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_tensors_are_named_by_their_dotted_paths():
    one = torch.arange(4.0)
    layer = {"weight": one}
    state = {
        "model": {"fc": layer, "fc.weight": one + 1, "": one},
        "again": layer,
        "optimizer": {"state": {0: {"step": one}, "0": {"step": one}}, "groups": [(one,)]},
        "args": argparse.Namespace(mean=np.ones(2)),
        (1, "a"): one,
    }
    with torchcask.open(io.BytesIO(saved_state(state))) as archive:
        assert list(archive.tensors) == [
            "model.fc.weight", "model.fc.weight#2", "model.", "again.weight",
            "optimizer.state.0.step", "optimizer.state.0.step#2", "optimizer.groups.0.0",
            "args.mean", "(1, 'a')",
        ]  # fmt: skip
        assert torch.equal(archive.tensors["model.fc.weight#2"][1:], one[1:] + 1)
        assert archive.tensors["args.mean"].role == "array"
        assert not archive.programs


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        return data


def test_keys_reads_only_their_bytes():
    model = nn.BatchNorm1d(3).state_dict()
    large = {"moments": torch.ones(1 << 20), "rng": np.ones(1 << 20), "blob": bytes(1 << 20)}
    file = Counting(saved_state({"step": 7, **large, "model": model, 3: None}))
    state = torchcask.load_state(file, keys=[3, "model", "step"])
    assert exactly(state) == exactly({"step": 7, "model": model, 3: None})
    assert file.count < 10_000
    assert reloaded(model, keys="bias")._metadata == model._metadata
    assert reloaded(model, keys=[]) == {}


def test_wrong_keys_are_named():
    with pytest.raises(torchcask.UsageError, match=r"no key 'modle'.*'model', 'step'"):
        reloaded({"model": {}, "step": 1}, keys=["modle"])
    with pytest.raises(torchcask.UsageError, match="not a dict"):
        reloaded([1, 2], keys=[0])
    with pytest.raises(torchcask.UsageError, match="Give a list"):
        reloaded({0: 1}, keys=0)


def test_a_device_moves_tensors_and_leaves_arrays_on_the_host():
    tensor = torch.arange(3.0)
    state = reloaded([tensor, tensor.numpy(), torch.device("cpu"), bytes(1 << 17)], device="meta")
    assert state[0].is_meta
    assert exactly(state[1:]) == exactly([tensor.numpy(), torch.device("cpu"), bytes(1 << 17)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_state_on_a_gpu():
    state = {"weight": torch.randn(1 << 22, device="cuda"), "step": torch.tensor(3)}
    assert [each.device.type for each in reloaded(state).values()] == ["cuda", "cpu"]
    assert torch.equal(reloaded(state, device="cpu")["weight"], state["weight"].cpu())
    assert reloaded(state, device="cuda")["step"].is_cuda


def test_a_mapped_state_can_be_changed_and_saved_over_its_file(path):
    torchcask.save_state({"weight": torch.ones(1 << 20), "array": np.ones(3)}, path)
    state = torchcask.load_state(path, mmap=True)
    assert str(path) in pathlib.Path("/proc/self/maps").read_text()
    state["weight"] += 1
    state["array"] += 1
    assert torchcask.load_state(path)["weight"].max() == 1
    torchcask.save_state(state, path)
    assert exactly(torchcask.load_state(path)) == exactly(state)


@pytest.mark.parametrize("capture", [script, lambda m: torch.export.export(m, (torch.ones(2, 4),))])
def test_a_file_of_programs_gives_their_state_dict(capture):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()
    model[2].weight = model[0].weight
    model[0].register_buffer("cache", torch.ones(1), persistent=capture is script)
    data = saved(capture(model))
    state = torchcask.load_state(io.BytesIO(data))
    assert {k: exactly(v) for k, v in state.items()} == {
        k: exactly(v) for k, v in model.state_dict().items()
    }
    assert state["0.weight"].data_ptr() == state["2.weight"].data_ptr()
    assert list(torchcask.load_state(io.BytesIO(data), keys=["2.bias"])) == ["2.bias"]


def test_each_function_points_to_the_right_one(path):
    with pytest.raises(torchcask.UnsupportedError, match="save_state"):
        torchcask.save(nn.Linear(2, 2).state_dict(), path)
    with pytest.raises(torchcask.UnsupportedError, match=r"torchcask\.save\b"):
        torchcask.save_state(mlp(), path)
    torchcask.save_state({}, path)
    for load in (torchcask.load, torchcask.load_exported):
        with pytest.raises(torchcask.UsageError, match=r"model\.cask: .*load_state"):
            load(path)


def test_a_load_of_state_imports_neither_programs_nor_the_compiler(path):
    torchcask.save_state(nn.Linear(2, 2).state_dict(), path)
    code = """
        import torchcask
        torchcask.load_state(sys.argv[1])
        heavy = ("sympy", "torch._dynamo", "torchcask.runtime", "torchcask.operators")
        print([name for name in heavy if name in sys.modules])
    """
    assert python(code, path) == "[]"
