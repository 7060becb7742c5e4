"""From and to the files of `torch.save`. The oracle is `torch.load`."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import json
import pickle
import random
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import torchcask
from tests.support.forging import edited
from tests.support.processes import command, python
from tests.support.servers import Files
from tests.support.small import mlp, saved, saved_state
from tests.support.states import exactly, plain_values, with_attribute

pytestmark = pytest.mark.filterwarnings("ignore:.*Sparse.*beta", "ignore:.*quantize")
KINDS = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def pickled(state, is_zip=True, **options):
    torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip, **options)
    return file.getvalue()


def imported(data, **options):
    torchcask.convert(io.BytesIO(data), file := io.BytesIO(), **options)
    return torchcask.load_state(io.BytesIO(file.getvalue()), device="cpu")


def by_torch(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def dense_tensors():
    base = torch.randn(6, 5)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
    dtypes = [torch.float64, torch.bfloat16, torch.float16, torch.bool, torch.int8, torch.complex64]
    return {
        "model": model.to(memory_format=torch.channels_last).state_dict(),
        "parameters": [*model.parameters(), with_attribute(torch.nn.Parameter(base[0] + 1), a=1)],
        "views": [base, base, base.t(), base[2:4], base[0].expand(3, 5)],
        "parts": [torch.randn(100)[10:20], torch.randn(9, 9)[:, 3], torch.randn(9)[:0]],
        "dtypes": [base.to(dtype) for dtype in dtypes],
        "flags": [torch.randn(3, dtype=torch.complex64).conj(), torch.ones(2, requires_grad=True)],
        "others": [torch.tensor(1), torch.ones(0, 2), torch.ones(2, 3, device="meta").t()],
        "buffer": torch.nn.Buffer(torch.ones(2)),
        "several blocks": torch.randn(2_500_000)[1:],
    }


def composite_tensors():
    x = torch.randn(4, 4).relu()
    scales = torch.tensor([0.1, 0.2, 0.3, 0.4])
    return [
        x.to_sparse(),
        x.to_sparse_csr(),
        torch.quantize_per_tensor(x, 0.1, 3, torch.quint8),
        torch.quantize_per_channel(x, scales, torch.arange(4), 1, torch.qint8),
    ]


def picklable_values():
    values = plain_values()
    values["torch"].remove(torch.channels_last)
    return values


@KINDS
@pytest.mark.parametrize("make", [dense_tensors, composite_tensors, picklable_values])
def test_a_checkpoint_matches_what_torch_loads(make, is_zip):
    data = pickled(make(), is_zip)
    assert exactly(imported(data)) == exactly(by_torch(data))


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_later_protocols(protocol):
    data = pickled([picklable_values(), torch.ones(2)], pickle_protocol=protocol)
    assert exactly(imported(data)) == exactly(by_torch(data))


def test_dtypes_on_untyped_storages():
    state = [torch.arange(4).to(dtype) for dtype in (torch.float8_e4m3fn, torch.uint16)]
    assert exactly(imported(pickled(state))) == exactly(state)


@KINDS
def test_ties_survive_and_a_slice_leaves_its_storage_behind(is_zip):
    base = torch.zeros(4, 4)
    data = pickled([base, base, base[1], torch.ones(1_000_000)[:2]], is_zip)
    first, second, row, part = imported(data)
    row += 1
    assert first is second and first.sum() == 4
    assert part.untyped_storage().nbytes() == 8


def test_a_gpus_checkpoint_converts_without_one(path):
    data = edited(
        pickled([torch.ones(2)]), "data.pkl", lambda d: d.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:7")
    )
    torchcask.convert(io.BytesIO(data), path)
    assert torchcask.open(path).manifest.storages[0].device == "cuda:7"
    torchcask.convert(path, back := io.BytesIO(), layout="torch")
    tags = []
    torch.load(io.BytesIO(back.getvalue()), lambda storage, tag: tags.append(tag) or storage)
    assert tags == ["cuda:7"]


# Other classes


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Settings:
    rate: float
    mode: Mode


class Meter:
    def __init__(self):
        self.total = torch.ones(2)


Pair = collections.namedtuple("Pair", "first second")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@KINDS
def test_nothing_runs_without_trust(is_zip, tmp_path):
    with pytest.raises(torchcask.ForbiddenError, match=r"io\.open.*--trust"):
        imported(pickled({"w": torch.ones(1), "trap": Trap(tmp_path / "sprung")}, is_zip))
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(torchcask.ForbiddenError, match="array of Python objects"):
        imported(pickled(np.array([{}]), is_zip))


@KINDS
def test_with_trust_other_classes_become_their_data(is_zip, tmp_path):
    layer = torch.nn.Linear(2, 2)
    state = {
        "settings": Settings(0.1, Mode.FAST),
        "layer": layer,
        "random": random.Random(1),
        "partial": functools.partial(int, base=2),
        "more": [Meter(), Pair(1, 2), np.array([{}, 1]), datetime.date(2020, 1, 2)],
        torch.nn.ReLU: torch.nn.functional.gelu,
    }
    (tmp_path / "old.pt").write_bytes(pickled(state, is_zip))
    with pytest.warns(torchcask.CaskWarning) as caught:
        torchcask.convert(tmp_path / "old.pt", tmp_path / "new.cask", trust=True)
    assert exactly(torchcask.load_state(tmp_path / "new.cask")) == exactly(
        {
            "settings": {"rate": 0.1, "mode": "fast"},
            "layer": layer.state_dict(),
            "random": random.Random(1).getstate(),
            "partial": {"func": "builtins.int", "args": (), "keywords": {"base": 2}},
            "more": [{"total": torch.ones(2)}, (1, 2), [{}, 1], "2020-01-02"],
            "torch.nn.modules.activation.ReLU": "torch._C._nn.gelu",
        }
    )
    told = [str(each.message) for each in caught if each.category is torchcask.CaskWarning]
    assert len(told) == 11
    assert "state['layer']: a torch.nn.modules.linear.Linear is stored as its state_dict()." in told


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        ({"a": re.compile("a")}, torchcask.UnsupportedError, r"state\['a'\] is a re.Pattern"),
        ({Mode.FAST: 1, "fast": 2}, torchcask.UnsupportedError, "no plain forms that differ"),
        ([decimal.Decimal(1)], torchcask.UnsupportedError, r"state\[0\] is a decimal"),
    ],
)
def test_what_has_no_plain_form_is_refused_even_with_trust(state, error, message):
    with pytest.raises(error, match=message):
        imported(pickled(state), trust=True)


def test_a_missing_package_is_named():
    data = edited(pickled(Meter()), "data.pkl", lambda d: d.replace(__name__.encode(), b"absent"))
    with pytest.raises(torchcask.UnknownClassError, match=r"absent.*--import"):
        imported(data, trust=True)


# Damage


def with_pickle(data):
    return edited(pickled({}), "data.pkl", lambda _: data)


def doubling(times):
    """A tuple that holds another twice, and so on, as the key of a dict."""
    return b"\x80\x02})" + b"2\x86" * times + b"Ns."


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (doubling(100), torchcask.LimitError, "number of values"),
        (b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.", torchcask.LimitError, "nesting"),
        (b"\x80\x02]q\0h\0a.", torchcask.UnsupportedError, "holds itself"),
        (
            b"\x80\x02c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R.",
            torchcask.DamagedError,
            "not as",
        ),
        (b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"), torchcask.DamagedError, "cut short"),
        (
            pickle.dumps(dict.fromkeys(range(0, 1000 * (2**61 - 1), 2**61 - 1)), 2),
            torchcask.LimitError,
            "one hash",
        ),
    ],
    ids=["doubling", "deep", "cycle", "allocation", "length", "collisions"],
)
def test_a_small_pickle_cannot_take_much(data, error, message):
    legacy = pickled(None, False).replace(b"\x80\x02N.", data)
    for file in (with_pickle(data), legacy):
        with pytest.raises(error, match=message):
            imported(file)


@KINDS
def test_a_file_that_is_cut_short_leaves_nothing(is_zip, path, tmp_path):
    data = pickled({"w": torch.ones(1000)}, is_zip)
    for size in range(20, len(data), 97):
        (tmp_path / "old.pt").write_bytes(data[:size])
        with pytest.raises(torchcask.DamagedError, match=r"old\.pt"):
            torchcask.convert(tmp_path / "old.pt", path)
    assert not path.exists()


@pytest.mark.parametrize("name", ["new.cask", "new.safetensors", "new.pt"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 1:], lambda x: x[:1]])
def test_a_changed_weight_fails_the_zips_checksum(name, view, tmp_path):
    data = bytearray(pickled({"w": view(torch.ones(3000, 1000))}))
    data[10_000_000] ^= 1
    (tmp_path / "old.pt").write_bytes(data)
    with pytest.raises(torchcask.DamagedError, match=r"old\.pt: 'data/0' fails its checksum"):
        torchcask.convert(tmp_path / "old.pt", tmp_path / name)
    assert not (tmp_path / name).exists()


def test_a_tensor_past_its_storage_is_refused():
    data = edited(pickled(torch.ones(7)), "data.pkl", lambda d: d.replace(b"K\7\x85", b"K\x08\x85"))
    with pytest.raises(torchcask.DamagedError, match="past the end"):
        imported(data)


# Back out


@pytest.mark.parametrize("make", [dense_tensors, composite_tensors, picklable_values])
def test_torch_loads_what_goes_back_out(make, tmp_path):
    state = make()
    torchcask.convert(io.BytesIO(saved_state(state)), tmp_path / "back.pth")
    assert zipfile.ZipFile(tmp_path / "back.pth").testzip() is None
    options = {"weights_only": make is not picklable_values}
    expected = exactly(by_torch(pickled(state)))
    for mmap in (False, True):
        assert exactly(torch.load(tmp_path / "back.pth", mmap=mmap, **options)) == expected


def test_a_memory_format_goes_out():
    state = io.BytesIO(saved_state([torch.channels_last]))
    torchcask.convert(state, file := io.BytesIO(), layout="torch")
    assert by_torch(file.getvalue()) == imported(file.getvalue()) == [torch.channels_last]


def test_ties_go_back_out_unless_their_dtypes_differ():
    base = torch.zeros(4)
    with pytest.warns(torchcask.CaskWarning, match="the tie between '0', '1', '2'"):
        state = saved_state([base, base[1:], base.view(torch.int16)[1:]])
        torchcask.convert(io.BytesIO(state), file := io.BytesIO(), layout="torch")
    whole, part, halves = by_torch(file.getvalue())
    part += 1
    assert whole.sum() == 3 and halves.tolist() == [0] * 7


def test_a_program_goes_out_as_its_state_dict_only_when_that_is_asked_for(tmp_path):
    data = saved(ep := mlp())
    torchcask.convert(io.BytesIO(data), tmp_path / "a.pt")
    assert (tmp_path / "a.pt").read_bytes() == data
    with pytest.warns(torchcask.CaskWarning, match="weights only"):
        torchcask.convert(io.BytesIO(data), tmp_path / "b.pt", layout="torch")
    torch.testing.assert_close(torch.load(tmp_path / "b.pt"), ep.state_dict, rtol=0, atol=0)


# Around it


def test_shards_with_an_index(tmp_path):
    state = {name: torch.randn(3) for name in "abc"}
    files = {"a": "one.bin", "b": "two.bin", "c": "one.bin"}
    for file in files.values():
        torch.save({name: state[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": files}))
    torchcask.convert(tmp_path / "index.json", tmp_path / "whole.cask")
    assert exactly(torchcask.load_state(tmp_path / "whole.cask")) == exactly(state)


def test_the_commands_read_it_as_it_is(tmp_path):
    state = {"w": torch.ones(3, 2).t(), "step": 7}
    torch.save(state, tmp_path / "old.pt")
    torchcask.save_state(state | {"step": 8}, tmp_path / "new.cask")
    lines = command("inspect", "old.pt", barred=(), cwd=tmp_path).stdout.splitlines()
    assert lines[0] == "old.pt: torch.save, as `convert` would store it"
    assert command("diff", "old.pt", "new.cask", barred=(), cwd=tmp_path).stdout.endswith(
        "7 -> 8\n"
    )


@KINDS
@pytest.mark.tools
def test_a_remote_checkpoint_takes_few_requests(is_zip):
    tensors = [torch.ones(5000) for _ in range(200)]
    random.Random(0).shuffle(tensors)  # The old format orders them by address.
    data = pickled(tensors, is_zip)
    with Files(lambda _: data) as server:
        torchcask.convert(server.url, io.BytesIO())
    assert len(server.log) <= 8


@pytest.mark.slow
@pytest.mark.parametrize("start", ["zip.pt", "legacy.pt", "weights.safetensors"])
def test_memory_stays_near_one_tensor(start, tmp_path):
    state = {str(number): torch.ones(1000, 4000).t() for number in range(24)}
    if start.endswith(".pt"):
        (tmp_path / start).write_bytes(pickled(state, start == "zip.pt"))
    else:
        torchcask.convert(io.BytesIO(saved_state(state)), tmp_path / start)
    code = """
        import os, re, torch, torchcask
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        os.chdir(sys.argv[1])
        before = peak()
        for src in (sys.argv[2], "a.cask"):
            for dest in {"a.cask", "a.pt", "a.safetensors"} - {src}:
                torchcask.convert(src, dest, force=True)
        print(peak() - before)
    """
    assert int(python(code, tmp_path, start)) < 6 * 16_000_000


@pytest.mark.slow
@pytest.mark.tools
def test_the_checkpoints_of_public_packages(tmp_path):
    from omegaconf import OmegaConf

    line = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    subprocess.run([sys.executable, *line, "lpips==0.1.4", "pesto-pitch==2.0.1"], check=True)
    files = [*tmp_path.glob("lpips/**/*.pth"), *tmp_path.glob("pesto/**/*.ckpt")]
    assert len(files) == 8
    for file in files:
        expected = torch.load(file, map_location="cpu", weights_only=False)
        if file.name != "mir-1k_g7.ckpt":
            assert exactly(imported(file.read_bytes())) == exactly(expected)
            continue
        with pytest.raises(torchcask.ForbiddenError, match="omegaconf"):
            imported(file.read_bytes())
        with pytest.warns(torchcask.CaskWarning, match="Config is stored as plain dicts"):
            found = imported(file.read_bytes(), trust=True)
        assert exactly(found.pop("state_dict")) == exactly(expected.pop("state_dict"))
        assert found == OmegaConf.to_container(OmegaConf.create(expected))
