"""Sharded checkpoints, with all ranks in one process."""

import collections
import functools
import http.server
import io
import json
import os
import pickle
import resource
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import torchcask
from tests.support.forging import packed, records_of, setting
from tests.support.processes import command
from tests.support.servers import Files, ftp_server
from tests.support.sharded import Boxes, grid, save_split, write_shards
from tests.support.small import saved_state
from tests.support.states import exactly, plain_values
from torchcask.distributed import Reader, Writer
from torchcask.schema.shards import Tile, Tiling, covers

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(state, dest, **options):
    dcp.save(state, storage_writer=Writer(dest), **options)


def load(state, src, **options):
    dcp.load(state, storage_reader=Reader(src), **options)
    return state


def failure_of(action, *args, **options):
    with pytest.raises(dcp.CheckpointException) as raised:
        action(*args, **options)
    ((error, _),) = raised.value.failures.values()
    return error


@pytest.fixture
def state():
    return {"rows": torch.randn(700, 300), "columns": torch.randn(300, 700), "step": 7}


@pytest.fixture
def folder(state, tmp_path):
    boxes = {"rows": grid((700, 300), [333]), "columns": grid((300, 700), [], [1])}
    save_split(state, boxes, tmp_path / "run", metadata={"epoch": 1}, files={"note": "text"})
    return tmp_path / "run"


def shard(folder, rank):
    (path,) = folder.glob(f"shard-{rank:05}-*")
    return path


@st.composite
def tilings(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 17, 130]), max_size=3))
    shape.insert(draw(st.integers(0, len(shape))), 300_000 // int(np.prod(shape)) + 1)

    def boxes():
        return grid(shape, *(draw(st.lists(st.integers(0, size), max_size=2)) for size in shape))

    return shape, boxes(), boxes()


@settings(max_examples=40)
@given(tilings(), st.sampled_from([torch.uint8, torch.bfloat16, torch.float64]))
def test_any_tiling_is_read_whole_in_slices_and_as_any_other(tmp_path_factory, tiling, dtype):
    shape, saved_boxes, loaded_boxes = tiling
    whole = torch.randint(0, 200, shape).to(dtype)
    folder = tmp_path_factory.mktemp("run")
    save_split({"w": whole}, {"w": saved_boxes}, folder, ranks=3)
    assert torch.equal(torchcask.load_state(folder)["w"], whole)
    with torchcask.open(folder) as archive:
        assert torch.equal(archive.tensors["w"][loaded_boxes[-1]], whole[loaded_boxes[-1]])
    loaded = load({"w": Boxes(torch.zeros_like(whole), loaded_boxes)}, folder)["w"]
    assert exactly(loaded.parts) == exactly(Boxes(whole, loaded_boxes).parts)
    shutil.rmtree(folder)


def test_tiles_larger_than_a_block_are_joined_into_the_bytes_of_a_plain_save(tmp_path):
    state = {"rows": torch.randn(2100, 2501), "both": torch.randn(3, 1301, 1501)}
    boxes = {"rows": grid((2100, 2501), [1001]), "both": grid((3, 1301, 1501), [], [3], [1500])}
    save_split(state, boxes, tmp_path / "run")
    torchcask.convert(tmp_path / "run", joined := io.BytesIO())
    assert joined.getvalue() == saved_state(state)


def test_an_overlap_as_large_as_a_gap_is_no_cover():
    assert covers(Tiling((4, 2), (Tile(0, (0, 0), (2, 2)), Tile(1, (2, 0), (2, 2)))))
    assert not covers(Tiling((4, 2), (Tile(0, (0, 0), (2, 2)), Tile(1, (1, 0), (2, 2)))))


def test_the_tree_comes_back_with_its_keys_and_plain_values(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    values = plain_values()
    for kept_as_text in ("keys", "more keys", "default dict"):
        del values[kept_as_text]
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "fresh": torch.optim.SGD(model.parameters()).state_dict(),
        "scheduler": scheduler.state_dict(),
        "others": [torch.eye(2).to_sparse(), torch.ones(0, 3), ("pair", torch.ones(2))],
        **values,
    }
    save(state, tmp_path)
    assert exactly(torchcask.load_state(tmp_path)) == exactly(state)


def test_a_load_fills_plain_values_without_pickle(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("it pickles")

    for module, name in ((torch, "save"), (torch, "load"), (pickle, "dumps"), (pickle, "loads")):
        monkeypatch.setattr(module, name, refuse)
    state = {
        "counts": collections.Counter({3: 5}),
        "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}],
        "rng": ("MT", np.arange(5), torch.arange(3)),
        "w": torch.nn.Buffer(torch.ones(2, 3)).t(),
    }
    save(state, tmp_path / "sharded")
    torchcask.save_state(state, tmp_path / "one file")
    for name in ("sharded", "one file"):
        blank = {
            "counts": collections.Counter({3: 0}),
            "groups": [{"lr": 0, "betas": None}],
            "rng": None,
            "w": torch.zeros(2, 3).t(),
        }
        assert exactly(load(blank, tmp_path / name)) == exactly(state)


def test_torchs_own_tools_read_it_without_a_state_to_fill(tmp_path):
    state = {"a": {"b": [torch.ones(2), 3]}, "c": "text"}
    save(state, tmp_path)
    assert exactly(_load_state_dict_from_keys(storage_reader=Reader(tmp_path))) == exactly(state)


def test_a_load_casts_to_the_dtype_that_it_is_given(state, folder):
    loaded = load({"rows": torch.zeros(700, 300, dtype=torch.float64)}, folder)
    assert torch.equal(loaded["rows"], state["rows"].double())


@pytest.mark.filterwarnings("ignore:.*Sparse", "ignore:.*quantize")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: torch.quantize_per_tensor(x, float(x.max()) / 50, int(x.max()), torch.qint8),
        lambda x: torch.quantize_per_channel(x, x.amax(1) / 50, torch.arange(2), 0, torch.qint8),
    ],
)
def test_a_sparse_or_quantized_target_gets_the_indices_and_scales_too(make, path, tmp_path):
    # The planner of torch 2.16 cannot save a CSR tensor with any writer.
    torchcask.save_state({"w": (saved := make(torch.tensor([[1.0, 0], [0, 3]])))}, path)
    load({"w": (target := make(torch.full((2, 2), 9.0)))}, path)
    assert exactly(target) == exactly(saved)
    assert "different kinds" in str(failure_of(load, {"w": torch.ones(2, 2)}, path))
    save({"w": torch.ones(2, 2)}, tmp_path)
    assert isinstance(failure_of(load, {"w": target}, tmp_path), torchcask.UnsupportedError)


def test_planners_that_cast_rename_or_cache(tmp_path):
    class Halving(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            super().set_up_planner({"new": state_dict}, storage_meta, is_coordinator)

        def transform_object(self, item, value):
            return super().transform_object(item, value.half() if item.tensor_data else value * 2)

    class Negating(dcp.DefaultLoadPlanner):
        def load_bytes(self, item, value):
            self.original_state_dict["new"]["n"] = -torch.load(value)

    for step in (1, 2):
        state = {"w": torch.full([2], float(step)), "n": step}
        save(state, tmp_path, planner=Halving(enable_plan_caching=True))
        expected = {"new": {"w": state["w"].half(), "n": 2 * step}}
        assert exactly(torchcask.load_state(tmp_path)) == exactly(expected)
    assert load({"new": {"n": 0}}, tmp_path, planner=Negating()) == {"new": {"n": -4}}


def test_async_save_and_checkpoint_ids(tmp_path):
    state = {"w": torch.ones(3), "by number": {1: 2}}
    future = dcp.async_save(state, storage_writer=Writer(tmp_path), checkpoint_id=tmp_path / "a/b")
    state["w"].zero_()
    future.result()
    assert exactly(torchcask.load_state(tmp_path / "a/b")) == exactly(state | {"w": torch.ones(3)})


def test_ranks_keep_their_own_values_and_write_shared_ones_once(tmp_path):
    shared = {name: torch.randn(100_000) for name in "abcd"}
    write_shards([shared | {"loader": {f"rank{r}": [r]}} for r in range(3)], tmp_path)()
    loaded = torchcask.load_state(tmp_path)
    assert loaded["loader"] == {"rank0": [0], "rank1": [1], "rank2": [2]}
    assert 1_600_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 1_610_000


def test_every_command_takes_the_folder_as_one_file(state, folder, tmp_path):
    torchcask.save_state(state, tmp_path / "one", metadata={"epoch": 1}, files={"note": "text"})
    summary = json.loads(command("inspect", folder, "--json").stdout)
    assert (summary["layout"], len(summary["shards"])) == ("sharded", 2)
    assert [each["shape"] for each in summary["weights"]] == [[700, 300], [300, 700]]
    assert shard(folder, 1).name in command("inspect", folder).stdout
    assert command("verify", folder, folder / "index.cask").stdout.count(": ok") == 2
    assert command("diff", folder, tmp_path / "one").stdout == "no differences\n"
    for line in (
        ("convert", folder, tmp_path / "joined.cask"),
        ("convert", folder, tmp_path / "joined.safetensors"),
        ("extract", folder, tmp_path),
        ("view", folder, "-o", tmp_path / "page.html"),
    ):
        command(*line).check_returncode()
    assert (tmp_path / "joined.cask").read_bytes() == (tmp_path / "one").read_bytes()
    assert torch.equal(load_file(tmp_path / "joined.safetensors")["columns"], state["columns"])
    assert torchcask.load_state(folder, device="meta")["rows"].shape == (700, 300)
    with pytest.warns(torchcask.CaskWarning, match="torch.save does not keep"):
        torchcask.convert(folder, tmp_path / "joined.pt")
    assert exactly(torch.load(tmp_path / "joined.pt")) == exactly(state)
    with pytest.warns(torchcask.CaskWarning, match="not mapped"):
        save({"w": torch.ones(1 << 20)}, tmp_path / "large")
        assert torchcask.load_state(tmp_path / "large", mmap=True)["w"].all()


def test_a_reader_sees_the_latest_save_and_ranks_never_mix_two(tmp_path):
    save({"step": 0}, tmp_path)
    reader = Reader(tmp_path)
    plans = []
    for step in (1, 2):
        save({"step": step}, tmp_path)
        dcp.load(state := {"step": None}, storage_reader=reader)
        assert state == {"step": step}
        plans.append(reader.prepare_local_plan(dcp.LoadPlan([])))
    with pytest.raises(torchcask.AccessError, match="different checkpoints"):
        reader.prepare_global_plan(plans)


@pytest.mark.tools
def test_over_ftp_and_http(state, tmp_path):
    with ftp_server(tmp_path) as url:
        for _ in range(2):
            save_split(state, {"rows": grid((700, 300), [333])}, f"{url}/a/run")
        assert exactly(torchcask.load_state(f"{url}/a/run")) == exactly(state)
    assert len(list((tmp_path / "a/run").iterdir())) == 3
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with Files(None) as server:
        server.RequestHandlerClass = handler
        url = server.url.replace("model.cask", "a/run/?token=1")
        assert exactly(torchcask.load_state(url)) == exactly(state)
        (lost := shard(tmp_path / "a/run", 0)).unlink()
        with pytest.raises(torchcask.DamagedError, match=f"{lost.name}' is missing"):
            torchcask.load_state(url)


def test_more_shards_than_descriptors(tmp_path):
    whole = torch.randn(150, 3)
    save_split({"w": whole}, {"w": grid((150, 3), range(150))}, tmp_path, ranks=150)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 30, hard))
    try:
        assert torch.equal(torchcask.load_state(tmp_path)["w"], whole)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


# Damage


def flip(path):
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)


def from_another_save(path):
    other = path.parent.parent / "other"
    save_split({"rows": torch.ones(700, 300)}, {"rows": grid((700, 300), [333])}, other)
    shutil.copy(shard(other, 1), path)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (os.unlink, "is missing"),
        (from_another_save, "not the shard that this checkpoint was saved with"),
        (lambda path: shutil.copy(shard(path.parent, 0), path), "another rank's"),
        (lambda path: os.truncate(path, 5000), "cut short"),
        (flip, r"weight 'rows\[333:700, 0:300\]' fails its checksum"),
    ],
)
def test_a_bad_shard_is_named(state, folder, harm, message, tmp_path):
    harm(path := shard(folder, 1))
    for action in (
        torchcask.load_state,
        lambda src: torchcask.open(src).verify(),
        lambda src: torchcask.convert(src, tmp_path / "joined.cask"),
    ):
        with pytest.raises(torchcask.DamagedError, match=message) as raised:
            action(folder)
        assert path.name in str(raised.value)
    assert not (tmp_path / "joined.cask").exists()
    blank = {"rows": torch.zeros(700, 300)}
    assert path.name in str(failure_of(load, blank, folder))
    if harm is not flip:
        assert not blank["rows"].any()
        assert path.name in command("inspect", folder).stderr
    assert torchcask.load_state(folder, keys=["step"]) == {"step": 7}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("shards", 0, 0, to="../shard-00000-0123456789abcdef.cask"), "bad name"),
        (setting("tilings", 0, 1, 1, 1, to=[332, 0]), "do not cover"),
        (setting("tilings", 0, 1, 1, 0, to=2), "no shard number 2"),
        (setting("storages", 0, 2, to=[0]), "does not fit its tiles"),
        (setting("storages", 0, 2, to=[0, 1]), "is not the tile"),
        (setting("storages", 0, 2, to=[0, -1]), "is not the tile"),
        (setting("storages", 0, 0, to=1), "does not list"),
    ],
)
def test_a_forged_table_is_refused(folder, edit, message):
    records = records_of((folder / "index.cask").read_bytes())
    edit(table := json.loads(records["extensions/0-0"]))
    records["extensions/0-0"] = json.dumps(table).encode()
    manifest = json.loads(records["manifest.json"])
    manifest["extensions"][0]["sizes"] = [len(records["extensions/0-0"])]
    records["manifest.json"] = json.dumps(manifest).encode()
    (folder / "index.cask").write_bytes(packed(records).getvalue())
    with pytest.raises(torchcask.InvalidError, match=message):
        torchcask.load_state(folder)


def test_a_small_shard_cannot_fill_the_memory(tmp_path):
    tied = torch.ones(1 << 18)
    error = failure_of(save, {str(number): tied for number in range(600)}, tmp_path)
    assert isinstance(error, torchcask.LimitError)
    assert not (tmp_path / "index.cask").exists()


def test_an_index_without_its_folder(folder):
    with pytest.raises(torchcask.UsageError, match="Give its path"):
        torchcask.load_state(io.BytesIO((folder / "index.cask").read_bytes()))


# Saves that fail


def test_an_unfinished_save_is_not_seen_and_the_next_clears_it_away(state, folder, tmp_path):
    (folder / "notes.txt").write_text("the user's")
    for _ in range(3):
        write_shards([{"w": torch.ones(3)}], folder)
        assert len(list(folder.glob("shard-*"))) == 3
    assert exactly(torchcask.load_state(folder)) == exactly(state)
    save({"w": torch.ones(3)}, folder)
    assert {path.name for path in folder.iterdir()} == {
        "index.cask",
        "notes.txt",
        shard(folder, 0).name,
    }
    write_shards([{"w": torch.ones(3)}], tmp_path / "first")
    with pytest.raises(torchcask.DamagedError, match="did not finish"):
        torchcask.load_state(tmp_path / "first")


def test_a_save_that_another_has_overtaken_does_not_commit(folder):
    commit = write_shards([{"w": torch.zeros(3)}], folder)
    save({"w": torch.ones(3)}, folder)
    with pytest.raises(torchcask.AccessError, match="does not see the shard"):
        commit()
    assert torchcask.load_state(folder)["w"].all()


def test_a_full_disk_leaves_the_last_checkpoint(state, folder):
    before = sorted(folder.iterdir())
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, hard))
    try:
        error = failure_of(save, {"w": torch.ones(1 << 20)}, folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert isinstance(error, torchcask.AccessError)
    assert sorted(folder.iterdir()) == before
    assert exactly(torchcask.load_state(folder)) == exactly(state)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"a": {"b": object()}}, {}, r'state\["a.b"\]: it is a object'),
        ({"w": Boxes(torch.ones(4), [(slice(0, 2),)])}, {}, "each element of 'w' exactly once"),
        ({"w": 1}, {"use_collectives": False}, "use_collectives"),
    ],
)
def test_what_would_not_come_back_is_refused(state, options, message, tmp_path):
    with pytest.raises((dcp.CheckpointException, torchcask.CaskError), match=message):
        save(state, tmp_path, **options)
    assert not (tmp_path / "index.cask").exists()


def test_other_files_in_its_place_are_left_alone(tmp_path):
    torchcask.save_state(1, tmp_path / "index.cask")
    torchcask.save_state(1, tmp_path / "directory", layout="directory")
    for dest in (tmp_path, tmp_path / "index.cask", tmp_path / "directory"):
        assert isinstance(failure_of(save, {"w": torch.ones(1)}, dest), torchcask.AccessError)
        assert torchcask.load_state(dest) == 1


def test_torchs_own_checkpoint_is_named(tmp_path):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path)
    with pytest.raises(torchcask.ForeignFileError, match="dcp_to_torch_save"):
        Reader(tmp_path)
