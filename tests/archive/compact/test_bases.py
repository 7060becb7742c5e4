"""`base=`: what is stored, how it is read, and what is refused."""

import copy
import io
import itertools
import json
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchcask
from tests.support.compact import MIB, Counting, methods_in, size_of, tuned, weights
from tests.support.processes import command
from tests.support.servers import Files
from tests.support.sharded import grid, save_split
from tests.support.small import mlp, saved, saved_state, script
from tests.support.states import exactly
from torchcask import limits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def base(tmp_path):
    torchcask.save_state(weights(), tmp_path / "base.cask")
    return tmp_path / "base.cask"


def loads_as(state, src, base, **options):
    return exactly(torchcask.load_state(src, base=base, **options)) == exactly(state)


def test_unchanged_weights_are_referred_to_under_any_name(base, path):
    state = {f"x{number}": each for number, each in enumerate(reversed(weights().values()))}
    state["adapter"] = torch.randn(1000)
    torchcask.save_state(state, path, base=base)
    assert path.stat().st_size < 4000 + 3000
    assert loads_as(state, path, base)
    assert str(base.parent).encode() not in path.read_bytes()


def test_one_changed_bit_is_not_taken_for_the_base(base, path):
    state = weights()
    state["large"].view(torch.int32)[-1, -1] ^= 1
    torchcask.save_state(state, path, base=base)
    assert path.stat().st_size > state["large"].nbytes
    assert loads_as(state, path, base)
    torchcask.save_state(state, path, base=base, compress=True)
    assert path.stat().st_size < 3000
    assert loads_as(state, path, base)


def test_equal_checksums_do_not_make_a_match(base, path, monkeypatch):
    from torchcask.archive import storages
    from torchcask.archive.compact import references

    for module in storages, references:
        monkeypatch.setattr(module, "digest_of", lambda _: "0")
    torchcask.save_state(weights(seed=1), path, base=base)
    assert loads_as(weights(seed=1), path, None)


@pytest.mark.parametrize(
    "rename",
    ["{}".format, "module._orig_mod.{}".format, lambda name: f"peft.{name}.base_layer.w", ascii],
)
@pytest.mark.parametrize(("share", "most"), [(1, 0.7), (0.01, 0.02)])
def test_changed_weights_are_stored_as_differences(base, path, rename, share, most):
    items = list(tuned(weights(), share).items())
    # Names that have nothing in common with the base's leave only the order to go by.
    state = {rename(name): each for name, each in (items if rename is ascii else items[::-1])}
    torchcask.save_state(state, path, base=base, compress=True)
    assert path.stat().st_size < most * size_of(state)
    assert "whole" not in methods_in(path.read_bytes())
    assert loads_as(state, path, base)


@pytest.mark.parametrize("form", [{}, {"compress": True}, {"layout": "zip-deflated"}])
@pytest.mark.parametrize("rows", [100, 1024, 1100, 1299, 1301, 1536, 2000])
def test_an_embedding_of_another_length_costs_only_its_new_rows(base, path, rows, form):
    torchcask.save_state(weights(), base, **form)
    state = {"large": torch.cat([weights()["large"], torch.randn(700, 1024)])[:rows].clone()}
    torchcask.save_state(state, path, base=base, compress=True)
    assert path.stat().st_size < state["large"][1300:].nbytes + 3000
    assert loads_as(state, path, base)
    with torchcask.open(path, base=base) as archive:
        assert torch.equal(archive.tensors["large"][-2:], state["large"][-2:])


def test_a_file_with_nothing_of_its_base_needs_none(base, path):
    torchcask.save_state(weights(seed=1), path, base=base)
    assert path.read_bytes() == saved_state(weights(seed=1))
    assert loads_as(weights(seed=1), path, base)


@pytest.mark.parametrize("mmap", [False, True])
def test_copies_of_one_weight_share_nothing(base, path, mmap):
    state = {"model": weights(), "average": weights()}
    torchcask.save_state(state, path, base=base)
    assert path.stat().st_size < 4000
    found = torchcask.load_state(path, base=base, mmap=mmap)
    found["model"]["large"].zero_()
    assert exactly(found["average"]) == exactly(weights())
    assert loads_as(state, path, base, mmap=mmap)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_mapped_weights_lie_in_the_first_file_of_the_chain(base, path, tmp_path):
    middle = tmp_path / "middle.cask"
    torchcask.save_state(weights() | {"a": torch.randn(9)}, middle, base=base)
    torchcask.save_state(
        weights() | {"b": torch.randn(999)}, path, base=[base, middle], compress=True
    )
    found = torchcask.load_state(path, base=[base, middle], mmap=True)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(base) in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(any(found[name].data_ptr() in each for each in mapped) for name in weights())


@pytest.mark.parametrize("kind", ["model", "exported", "script"])
def test_every_kind_of_program_is_stored_over_a_file_of_state(kind, base, path, tmp_path):
    x = torch.randn(2, 1024)
    model = nn.Sequential(nn.Linear(1024, 1300)).eval()
    model[0].weight.data = weights()["large"]
    program = {
        "model": model,
        "exported": torch.export.export(model, (x,)),
        "script": script(model),
    }
    torchcask.save(program[kind], path, base=base, example=x if kind == "model" else None)
    assert path.stat().st_size < 20_000
    module = torchcask.load(path, base=base)
    assert torch.equal(module(x), model(x))
    assert torch.equal(
        torchcask.load(path, base=base, dtype=torch.float64)(x.double()),
        copy.deepcopy(model).double()(x.double()),
    )
    if kind != "script":
        assert torch.equal(torchcask.load_exported(path, base=base).module()(x), model(x))
        assert torch.equal(pickle.loads(pickle.dumps(module))(x), model(x))
    assert all(each.is_meta for each in torchcask.load(path, device="meta").parameters())
    base.unlink()
    torchcask.save(module, tmp_path / "whole.cask")
    assert torch.equal(torchcask.load(tmp_path / "whole.cask")(x), model(x))


def chain_of(states, folder, **options):
    files = []
    for number, state in enumerate(states):
        torchcask.save_state(state, folder / f"{number}.cask", base=files[::-1], **options)
        files.append(folder / f"{number}.cask")
    return files


def test_a_chain_is_given_in_any_order(tmp_path):
    states = [weights()]
    for share in 0.01, 1, 0.01:
        states.append(tuned(states[-1], share) | {"half": weights()["half"]})
    files = chain_of(states, tmp_path, compress=True)
    assert files[-1].stat().st_size < 0.02 * size_of(states[0])
    for state, file in zip(states, files, strict=True):
        assert loads_as(state, file, files)
        assert loads_as(state, file, files[::-1])
    with pytest.raises(torchcask.UsageError, match=r"2\.cask: it needs its base, '1\.cask'"):
        torchcask.load_state(files[3], base=[files[0], files[2]])
    with pytest.raises(torchcask.UsageError, match=r"2\.cask: it needs its base, '1\.cask'"):
        saved_state(weights(), base=[files[2], files[0]])


def test_a_chain_may_stand_still_and_go_back(tmp_path):
    states = [weights(), weights(), tuned(weights(), 0.01), weights(), tuned(weights())]
    files = chain_of(states, tmp_path, compress=True)
    for state, file in zip(states, files, strict=True):
        assert loads_as(state, file, files[::-1])


@pytest.mark.parametrize("steps", ["aaba", "abcb", "abac"])
def test_such_a_chain_is_given_in_any_order_too(steps, tmp_path):
    kept = torch.randn(500)
    known = {step: {"kept": kept, "moved": torch.randn(500)} for step in steps}
    states = [known[step] for step in steps]
    files = chain_of(states, tmp_path)
    for order in itertools.permutations(files):
        assert all(loads_as(state, file, order) for state, file in zip(states, files, strict=True))
        assert loads_as(states[1], io.BytesIO(saved_state(states[1], base=order)), order)


def test_two_files_that_need_each_other_are_refused(base, path, tmp_path):
    torchcask.save_state(tuned(weights(), 0.01), path, base=base, compress=True)
    torchcask.save_state(weights(), back := tmp_path / "back", base=[base, path], compress=True)
    with pytest.raises(torchcask.UsageError, match="it needs its base"):
        torchcask.load_state(back, base=[path, back])


@pytest.mark.slow
def test_the_longest_chain_loads_and_a_longer_one_is_not_written(tmp_path):
    noise = torch.randn(500)
    states = [
        {"a": noise + (torch.arange(500) < step), "b": noise}
        for step in range(limits.MAX_BASES + 1)
    ]
    files = chain_of(states, tmp_path, compress=True)
    assert loads_as(states[-1], files[-1], files[:-1])
    with pytest.raises(torchcask.UsageError, match="at most 128 bases"):
        saved_state(states[0], base=files)


def test_a_chain_goes_on_after_a_step_that_took_nothing_from_it(tmp_path):
    chain = []
    for step, seed in enumerate([0, 0, 1, 2, 2]):
        state = weights(seed, rows=10) | {"step": torch.tensor(step)}
        torchcask.save_state(state, file := tmp_path / str(step), base=chain)
        assert loads_as(state, file, chain)
        chain.append(file)
    needed = [torchcask.open(file).needed_base for file in chain]
    assert [each and each.name for each in needed] == [None, "0", None, None, "3"]


def test_one_buffer_serves_many_saves_and_loads_at_once(tmp_path):
    base = io.BytesIO(saved_state(weights()))
    states = {tmp_path / str(number): tuned(weights(), 0.01) for number in range(4)}
    saves = [
        torchcask.save_state(state, file, base=base, compress=True, background=True)
        for file, state in states.items()
    ]
    assert [each.result() for each in saves] == [None] * 4
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda file: loads_as(states[file], file, base), states))


@pytest.mark.parametrize(
    "options", [{"layout": "zip-deflated"}, {"layout": "directory"}, {"compress": True}]
)
def test_a_base_serves_in_any_form(base, path, tmp_path, options):
    state = tuned(weights()) | {"half": weights()["half"]}
    torchcask.save_state(state, path, base=base, compress=True)
    torchcask.convert(base, other := tmp_path / "other", **options)
    assert loads_as(state, path, other)
    assert len(saved_state(state, base=other, compress=True)) < path.stat().st_size + 64


def test_a_sharded_checkpoint_serves_as_a_base(path, tmp_path):
    save_split(weights(), {"large": grid((1300, 1024), [9], [5])}, base := tmp_path / "run")
    state = tuned(weights(), 0.01) | {"half": weights()["half"]}
    torchcask.save_state(state, path, base=base, compress=True)
    assert path.stat().st_size < 0.02 * size_of(state)
    assert loads_as(state, path, base)


def test_parts_read_only_their_blocks_of_both_files():
    whole = saved_state(weights(rows=6000))
    state = tuned(weights(rows=6000)) | {"half": weights(rows=6000)["half"], "step": 7}
    data = saved_state(state, base=io.BytesIO(whole), compress=True)
    with torchcask.open(file := Counting(data), base=(base := Counting(whole))) as archive:
        assert torch.equal(archive.tensors["large"][700:800, 3], state["large"][700:800, 3])
        assert torch.equal(archive.tensors["half"][5], state["half"][5])
    assert file.count < 2 * MIB
    assert base.count < 2.5 * MIB
    assert torchcask.load_state(io.BytesIO(data), keys=["step"]) == {"step": 7}


def test_a_rank_reads_through_the_base(base, path):
    state = tuned(weights(), 0.01)
    torchcask.save_state(state, path, base=base, compress=True)
    target = {name: torch.zeros_like(each) for name, each in state.items()}
    with pytest.raises(dcp.CheckpointException, match=r"its base, 'base\.cask'"):
        dcp.load(target, storage_reader=torchcask.distributed.Reader(path))
    assert not any(each.any() for each in target.values())
    dcp.load(target, storage_reader=torchcask.distributed.Reader(path, base=base))
    assert exactly(target) == exactly(state)


@pytest.mark.tools
def test_both_files_may_be_remote(base):
    state = tuned(weights(), 0.01)
    whole = base.read_bytes()
    with Files(lambda _: whole) as bases:
        data = saved_state(state, base=bases.url + "?token=secret", compress=True)
        assert b"secret" not in data
        with Files(lambda _: data) as files:
            assert loads_as(state, files.url, bases.url)


def test_background_saves_wait_for_their_base(tmp_path):
    states = [weights(), tuned(weights(), 0.01)]
    files = chain_of(states, tmp_path, compress=True, background=True)
    torchcask.save_state(states[1], last := tmp_path / "last.cask", base=files)
    assert loads_as(states[1], last, files)


def test_a_missing_base_is_named_and_never_looked_for(base, path, monkeypatch):
    monkeypatch.chdir(base.parent)
    torchcask.save_state(weights(), path, base=base, metadata={"a": 1})
    fingerprint = torchcask.open(base).fingerprint
    with torchcask.open(path) as archive:
        assert archive.metadata == {"a": 1}
        assert archive.needed_base.fingerprint == fingerprint
        actions = [archive.verify, archive.tensors["bias"].read, lambda: torchcask.load_state(path)]
        actions += [lambda to=to: torchcask.convert(path, to) for to in ("a.cask", "a.safetensors")]
        for action in actions:
            with pytest.raises(
                torchcask.UsageError, match=rf"model\.cask.*'base\.cask'.*{fingerprint}"
            ):
                action()
    assert sorted(os.listdir()) == ["base.cask", "model.cask"]


@pytest.mark.parametrize("changed", ["large", "bias"])
def test_a_changed_base_is_refused(base, path, changed):
    torchcask.save_state({"w": weights()["large"]}, path, base=base)
    other = weights()
    other[changed].view(-1)[-1] += 1
    torchcask.save_state(other, base)
    with pytest.raises(torchcask.UsageError, match="no file that was given serves as that"):
        torchcask.load_state(path, base=base)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("share", [0, 0.01])
def test_damage_to_the_base_is_laid_to_the_base(base, path, mmap, share):
    state = weights() | {"half": tuned(weights(), share)["half"]}
    torchcask.save_state(state, path, base=base, compress=True)
    data = bytearray(base.read_bytes())
    data[-50_000] ^= 1
    base.write_bytes(data)
    for action in (
        lambda: torchcask.load_state(path, base=base, mmap=mmap),
        torchcask.open(path, base=base).verify,
        lambda: saved_state(state, base=base, compress=True),
    ):
        with pytest.raises(torchcask.DamagedError, match=r"base\.cask: weight 'half' fails"):
            action()


def spellings(file):
    os.symlink(file, file.with_name("symbolic"))
    os.link(file, file.with_name("hard"))
    os.symlink(file.parent, file.with_name("folder"))
    return [
        file, file.name, f"./{file.name}", f"~/{file.name}", os.fsencode(file), file.as_uri(),
        f"local://{file}", f"simplecache::file://{file}", "symbolic", "hard", f"folder/{file.name}",
    ]  # fmt: skip


def test_a_save_over_its_own_base_is_refused_under_any_name(base, path, monkeypatch):
    monkeypatch.chdir(base.parent)
    monkeypatch.setenv("HOME", str(base.parent))
    torchcask.save_state(tuned(weights(), 0.01), path, base=base, compress=True)
    before = base.read_bytes()
    program = mlp()
    with open(base, "r+b") as file:
        for name in [*spellings(base), file]:
            for action in (
                lambda dest, base: torchcask.save_state(weights(), dest, base=base),
                lambda dest, base: torchcask.save_state(
                    {}, dest, base=[path, base], background=True
                ),
                lambda dest, base: torchcask.save(program, dest, base=base),
                lambda dest, base: torchcask.convert(path, dest, base=base, whole=True, force=True),
            ):
                for pair in (name, base), (base, name):
                    file.seek(0)
                    with pytest.raises(torchcask.UsageError, match="its own base"):
                        action(*pair)
    assert base.read_bytes() == before


def test_nor_in_an_object_store_a_folder_or_a_buffer(tmp_path):
    torchcask.save_state(weights(), url := f"memory://{tmp_path}/base.cask")
    torchcask.save_state(weights(), folder := tmp_path / "base", layout="directory")
    torchcask.save_state(weights(), file := tmp_path / "base.cask")
    buffer = io.BytesIO(file.read_bytes())
    for dest, base in (
        (url.replace("memory:///", "memory://"), url),
        (url, fsspec.open(url).open()),
        (folder, folder),
        (folder / "torchcask.json", folder),
        (buffer, buffer),
        (url, buffer),
        (file, buffer),
    ):
        with pytest.raises(torchcask.UsageError, match="its own base"):
            torchcask.save_state(
                {}, dest, base=base, layout="directory" if dest == folder else None
            )
    assert loads_as(weights(), url, None)
    assert loads_as(weights(), folder, None)


@pytest.mark.parametrize("scheme", ["", "local://"])
@pytest.mark.parametrize("name", ["", "/index.cask"])
def test_nor_over_a_shard_of_it(tmp_path, scheme, name):
    save_split(weights(), {"large": grid((1300, 1024), [9])}, folder := tmp_path / "run")
    for file, dest_scheme in itertools.product(folder.iterdir(), ["", "local://"]):
        with pytest.raises(torchcask.UsageError, match="its own base"):
            torchcask.save_state({}, f"{dest_scheme}{file}", base=f"{scheme}{folder}{name}")
    torchcask.save_state({}, f"local://{tmp_path}/beside", base=f"{scheme}{folder}{name}")
    assert loads_as(weights(), folder, None)


def test_a_copy_of_the_base_may_be_replaced(base, path):
    shutil.copy(base, path)
    torchcask.save_state(weights(), path, base=base)
    assert path.stat().st_size < 3000


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_base_stays_open(base, path):
    program = mlp(3000)
    torchcask.save(program, base)
    before = len(os.listdir("/proc/self/fd"))
    torchcask.save(program, path, base=base)
    module = torchcask.load(path, base=base)
    with pytest.raises(torchcask.AccessError, match="absent") as caught:
        torchcask.load(path, base=[base, "absent"])
    assert len(os.listdir("/proc/self/fd")) <= before, (module, caught)


def test_the_commands_without_torch(base, path, tmp_path):
    def run(line):
        return command(*line.split(), cwd=tmp_path)

    torchcask.save_state(tuned(weights(), 0.01), path)
    assert run("convert model.cask small.cask --base base.cask --compress").returncode == 0
    facts = json.loads(run("inspect small.cask --json").stdout)
    fingerprint = json.loads(run("inspect base.cask --json").stdout)["fingerprint"]
    assert facts["base"] == {"name": "base.cask", "fingerprint": fingerprint}
    assert facts["weight_bytes_in_file"] < 0.02 * facts["weight_bytes"]
    text = run("inspect small.cask").stdout
    assert f"base.cask, with the fingerprint {fingerprint}" in text
    assert "% of their size" in text
    for line in "verify small.cask", "diff model.cask small.cask":
        assert run(f"{line} --base base.cask").returncode == 0
        refused = run(line)
        assert refused.returncode == 2
        assert fingerprint in refused.stderr
    assert run("convert small.cask whole.cask --base base.cask --whole").returncode == 0
    assert (tmp_path / "whole.cask").read_bytes() == path.read_bytes()


def test_run_and_a_checked_conversion_take_the_base(base, path, tmp_path):
    torchcask.save(mlp(3000), base)
    torchcask.convert(io.BytesIO(saved(mlp(3000))), path, base=base, check=True)
    assert path.stat().st_size < 10_000
    assert "float32[3, 2]" in command("run", path, "--base", base, barred=()).stdout
