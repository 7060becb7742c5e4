"""The commands on files of state, and `extract`."""

import io
import itertools
import json
from collections import deque

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import torchcask
from tests.support.processes import command
from tests.support.small import mlp, saved_state
from tests.support.states import exactly, plain_values
from torchcask.cli.diff import differences
from torchcask.cli.extract import extract


def checkpoint(**changes):
    model = {"fc.weight": torch.ones(2, 3), "fc.bias": torch.zeros(2)}
    return {"model": model, "step": 7, "groups": [{"lr": 0.1}], "best": np.float32(0.5), **changes}


def test_inspect_verify_view_and_convert_need_no_torch(path, tmp_path):
    state = checkpoint(values=plain_values())
    files = {"small": b"a", "large": bytes(2000)}
    torchcask.save_state(state, path, metadata={"card": "word " * 1000}, files=files)
    text = command("inspect", path).stdout
    rows = [line.split() for line in text.splitlines()]
    assert ["step", "7"] in rows
    assert ["groups", "[{'lr':", "0.1}]"] in rows
    assert rows.index(["large", "2.0", "kB"]) < rows.index(["small", "1", "B"])
    assert "5,002 characters" in text and text.count("word") < 20
    summary = json.loads(command("inspect", path, "--json").stdout)
    assert summary["metadata"] == {"card": "word " * 1000}
    assert summary["weights"][0]["name"] == "model.fc.weight"
    assert command("verify", path).returncode == 0
    assert command("view", path, "-o", tmp_path / "page.html").returncode == 0
    assert command("convert", path, copy := tmp_path / "copy.zip").returncode == 0
    assert command("diff", path, copy).stdout == "no differences\n"
    assert exactly(torchcask.load_state(copy)) == exactly(state)


def test_what_needs_a_program_says_so(path, tmp_path):
    torchcask.save_state(checkpoint(), path)
    for line in (
        ["run", path],
        ["inspect", path, "--graph"],
        ["convert", path, tmp_path / "a.pt2"],
        ["convert", path, tmp_path / "a.cask", "--program", "forward"],
    ):
        done = command(*line, barred=())
        assert done.returncode == 2
        assert "model.cask: it holds a tree of state" in done.stderr


def test_state_goes_out_to_safetensors_and_the_losses_are_named(path, tmp_path):
    torchcask.save_state(checkpoint(names=np.array(["a"])), path)
    with pytest.warns(torchcask.CaskWarning) as caught:
        torchcask.convert(path, out := tmp_path / "out.safetensors")
    assert "plain values" in str(caught[0].message) and "'names'" in str(caught[1].message)
    assert sorted(load_file(out)) == ["model.fc.bias", "model.fc.weight"]
    torchcask.save_state(checkpoint()["model"], path)
    torchcask.convert(path, out, force=True)
    assert torch.equal(load_file(out)["fc.weight"], torch.ones(2, 3))


@pytest.mark.parametrize(
    ("new", "line"),
    [
        (checkpoint(step=8), "step: 7 -> 8"),
        (checkpoint(step=7.0), "step: 7 -> 7.0"),
        (checkpoint(groups=[{"lr": 0.2}]), "groups.0.lr: 0.1 -> 0.2"),
        (checkpoint(groups=({"lr": 0.1},)), "groups: list -> tuple"),
        (checkpoint(groups=[]), "groups.0: removed, {'lr': 0.1}"),
        (checkpoint(note="new"), "note: added, 'new'"),
        (checkpoint(step=torch.tensor(7)), "step: 7 -> <tensor>"),
        (checkpoint(best=np.float32(0.25)), f"best: {np.float32(0.5)!r} -> {np.float32(0.25)!r}"),
        (dict(reversed(checkpoint().items())), "the root: its keys are in another order"),
        (
            checkpoint(model={"fc.weight": torch.ones(2, 3), "fc.bias": torch.tensor([0, 0.5])}),
            "model.fc.bias: 1 of 2 elements differ, by at most 0.5",
        ),
    ],
)
def test_diff_names_what_changed(new, line, tmp_path):
    torchcask.save_state(checkpoint(), tmp_path / "old")
    torchcask.save_state(new, tmp_path / "new")
    with torchcask.open(tmp_path / "old") as before, torchcask.open(tmp_path / "new") as after:
        assert list(differences(before, after, lambda _: None))[1] == f"  {line}"


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ({0: torch.ones(1)}, {"0": torch.ones(1)}, "0: removed, <tensor>"),
        ([torch.ones(1)], [torch.nn.Parameter(torch.ones(1), False)], "0: Tensor -> Parameter"),
        ([deque(maxlen=2)], [deque(maxlen=3)], "0.maxlen: 2 -> 3"),
    ],
)
def test_diff_sees_what_the_names_and_data_of_tensors_do_not_show(old, new, line):
    before, after = (torchcask.open(io.BytesIO(saved_state(state))) for state in (old, new))
    assert f"  {line}" in differences(before, after, lambda _: None)


def test_diff_tells_any_two_plain_values_apart(tmp_path):
    values = [item for value in plain_values().values() if type(value) is list for item in value]
    for index, value in enumerate(values):
        torchcask.save_state({"value": value}, tmp_path / str(index))
    archives = [torchcask.open(tmp_path / str(index)) for index in range(len(values))]
    for before, after in itertools.pairwise(archives):
        assert list(differences(before, after, lambda _: None)), before.name
        assert not list(differences(before, before, lambda _: None))


def tree(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_extract_overwrites_nothing_unasked(path, tmp_path):
    files = {"config.json": b"{}", "tokenizer/größe.txt": b"a\r\n"}
    torchcask.save(mlp(), path, files=files)
    out = tmp_path / "new" / "out"
    assert command("extract", path, out, "--name", "tokenizer/größe.txt").returncode == 0
    assert list(tree(out)) == ["tokenizer/größe.txt"]
    (out / "tokenizer/größe.txt").write_bytes(b"mine")
    refused = command("extract", path, out)
    assert refused.returncode == 2 and "größe.txt: it exists" in refused.stderr
    assert tree(out) == {"tokenizer/größe.txt": b"mine"}
    assert command("extract", path, out, "--force").returncode == 0
    assert tree(out) == files
    assert "It has: 'config.json'" in command("extract", path, out, "--name", "conf").stderr


@pytest.mark.parametrize(
    "name",
    [
        "../up",
        "a/../../up",
        "{outside}/up",
        "..\\up",
        "C:up",
        "a\0",
        "\x1b[2J",
        ".",
        "fine/below",
        "./fine",
        "link/up",
        "link",
    ],
)
def test_no_name_leaves_the_folder(name, path, tmp_path):
    (out := tmp_path / "out").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (out / "link").symlink_to(outside)
    torchcask.save_state({}, path, files={"fine": b"", name.format(outside=outside): b"x"})
    with torchcask.open(path) as archive:
        with pytest.raises(torchcask.ForbiddenError):
            list(extract(archive, str(out), (), force=True))
        assert list(tree(tmp_path)) == ["model.cask"]
        list(extract(archive, str(out), ["fine"], force=False))
    assert tree(out) == {"fine": b""}


def test_a_damaged_attachment_is_not_extracted(path, tmp_path):
    torchcask.save_state({}, path, files={"labels": b"heron"})
    path.write_bytes(path.read_bytes().replace(b"heron", b"otter"))
    done = command("extract", path, tmp_path / "out")
    assert done.returncode == 1 and "model.cask: the file 'labels' fails" in done.stderr
    assert not tree(tmp_path / "out")
