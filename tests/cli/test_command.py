import json
import os
import pty
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torchcask
from tests.cases import programs, scripts
from tests.support.processes import command, python_command
from tests.support.small import export, mlp, saved
from torchcask.cli.diff import differences
from torchcask.cli.elements import numbers
from torchcask.cli.report import summary_lines
from torchcask.cli.summary import listing, summarize
from torchcask.cli.view.page import render
from torchcask.schema.manifest import View

X = torch.linspace(-1, 1, 8).view(2, 4)


def run(*args):
    return command("run", *args, barred=())


@pytest.mark.parametrize("name", ["inspect", "verify", "diff", "convert", "run", "view"])
def test_each_help_has_an_example_and_a_wrong_call_exits_2(name):
    assert f"Example: torchcask {name}" in command(name, "--help").stdout
    assert command(name).returncode == 2


def test_python_dash_m():
    done = subprocess.run(
        [sys.executable, "-m", "torchcask", "--version"], capture_output=True, text=True
    )
    assert done.stdout == f"torchcask {torchcask.__version__}\n"


def test_inspect(path):
    tied = programs.CASES["tied_embedding_and_head"]()[0]
    others = {"custom": "nested_number_lists", "quantized": "tensor_subclass_weight"}
    everything = {
        "forward": mlp(),
        "tied": tied,
        **{k: programs.CASES[v]()[0] for k, v in others.items()},
    }
    torchcask.save(everything, path, metadata={"note": "[red]\x1b[2J"})
    text = command("inspect", path).stdout
    for words in (
        "float32[s",
        "0 to 64",
        "aten::linear 2",
        "head.weight is tied to embed.weight",
        torch.__version__,
        "[red]\\u001b[2J",
    ):
        assert words in text
    found = json.loads(command("inspect", path, "--json").stdout)
    assert found["needs"]["packages"] == ["torch", "tests"]
    assert found["needs"]["operator_namespaces"] == ["case_nested_numbers"]
    assert list(found["programs"]["forward"]["ranges"].values()) == [[0, 64]]
    assert "relu = aten.relu(linear)  # float32[s" in command("inspect", path, "--graph").stdout


def test_text_from_the_file_stays_text_in_the_terminal(path):
    torchcask.save(
        export(lambda self, x: {"\x1b]0;title\x07": x}, X, **{"\x1b[2J": nn.Buffer(X)}), path
    )
    torchcask.save(mlp(), other := path.with_name("other"))
    for args in (
        ("inspect", path),
        ("inspect", path, "--graph"),
        ("diff", path, other),
        ("run", path),
    ):
        text = command(*args, barred=()).stdout
        assert "\\x1b" in text or "--graph" in args
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", [*list(programs.CASES)[::3], *scripts.CASES])
def test_every_kind_of_program_can_be_shown_and_equals_itself(path, name):
    program = (programs.CASES | scripts.CASES)[name]()[0]
    torchcask.save(program, path)
    torchcask.save(program, other := path.with_suffix(".pb"))
    archive = torchcask.open(path)
    assert len(list(summary_lines(summarize(archive), True))) > 8
    assert "def " in "\n".join(listing(archive, "forward", with_types=True))
    assert b'"boxes":[[' in render(archive)
    assert list(differences(archive, torchcask.open(other), lambda _: None)) == []


def test_verify(tmp_path):
    data = saved(mlp())
    (tmp_path / "good").write_bytes(data)
    (tmp_path / "bad").write_bytes(data[:70] + b"\xff" + data[71:])
    assert [
        command("verify", *names, cwd=tmp_path).returncode
        for names in (["good"], ["bad", "good"], ["absent"])
    ] == [0, 1, 2]
    done = command("verify", "bad", "good", cwd=tmp_path)
    assert done.stdout == "good: ok\n"
    assert done.stderr.startswith("error: bad: weight '0.weight' fails its checksum")
    assert done.stderr.count("\n") == 1


def test_diff(tmp_path):
    ep = mlp()
    torchcask.save(ep, tmp_path / "a")
    ep.state_dict["0.weight"].data = ep.state_dict["0.weight"].data.T.contiguous().T
    torchcask.save(ep, tmp_path / "same", layout="directory", encoding="protobuf")
    ep.state_dict["0.weight"].data[1, 2] += 0.25
    torchcask.save(ep, tmp_path / "nudged")
    torchcask.save(
        torch.export.export(nn.Sequential(nn.Linear(4, 5), nn.Tanh()), (X,)),
        tmp_path / "other",
        metadata={"v": 2},
    )
    assert [
        command("diff", "a", name, cwd=tmp_path).returncode for name in ("same", "nudged", "absent")
    ] == [0, 1, 2]
    assert command("diff", "a", "nudged", cwd=tmp_path).stdout.startswith(
        "weights:\n  0.weight: 1 of 16 elements differ, by at most 0.25,"
    )
    text = command("diff", "a", "other", cwd=tmp_path).stdout
    for words in (
        "+v: 2",
        "+input input float32[2, 4]",
        "+    tanh = aten.tanh(linear)",
        "shape [4, 4] -> [5, 4]",
        "2.bias: removed",
    ):
        assert words in text


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
def test_diff_reads_the_floats_that_numpy_lacks(dtype):
    raw = torch.arange(256, dtype=torch.uint8)
    with np.errstate(all="ignore"):
        found = numbers(raw.numpy(), View(dtype, (), 0, ()))
    np.testing.assert_array_equal(found, raw.view(getattr(torch, dtype)).double().numpy())


def test_convert_overwrites_only_with_force(tmp_path):
    torchcask.save(mlp(), tmp_path / "a")
    (tmp_path / "b.zip").write_bytes(b"mine")
    refused = command("convert", "a", "b.zip", cwd=tmp_path)
    assert (refused.returncode, "--force" in refused.stderr, (tmp_path / "b.zip").read_bytes()) == (
        2,
        True,
        b"mine",
    )
    done = command("convert", "a", "b.zip", "--force", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert torchcask.open(tmp_path / "b.zip").layout == "zip"
    assert (
        "warning: safetensors does not keep the program"
        in command("convert", "a", "c.safetensors", barred=(), cwd=tmp_path).stderr
    )


@pytest.mark.parametrize("layout", ["zip-deflated", "directory"])
def test_a_terminal_gets_a_progress_bar_and_ctrl_c_leaves_nothing(tmp_path, layout):
    torchcask.save(mlp(width=8_000_000), tmp_path / "a")
    ours, theirs = pty.openpty()
    # Held at its first write, so that the signal cannot come too late.
    code = """
        import time, torchcask.records.destinations as d
        d.Sink.write = lambda *_: (print("writing", flush=True), time.sleep(60))
        from torchcask.cli.main import main; main()
    """
    line = python_command(code, "convert", "a", "b", "--layout", layout)
    with subprocess.Popen(
        line,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    shown = os.read(ours, 1 << 16)
    assert b"converting" in shown
    assert b"Traceback" not in shown
    assert os.listdir(tmp_path) == ["a"]


def test_run_takes_inputs_as_people_save_them(path, tmp_path):
    ep = export(
        lambda self, x, *, ids, flag: {"y": x[ids] * 2, "n": ids.sum()},
        X,
        kwargs={"ids": torch.tensor([1, 0]), "flag": True},
    )
    torchcask.save(ep, path)
    save_file({"ids": torch.tensor([1, 1]), "x": X}, tmp_path / "a.safetensors")
    np.savez(tmp_path / "named.npz", ids=np.array([1, 1], ">i4"), x=np.asfortranarray(X.double()))
    np.savez_compressed(tmp_path / "unnamed.npz", X.numpy(), [1, 1])
    np.save(tmp_path / "x.npy", X.numpy())
    np.save(tmp_path / "ids.npy", [1, 1])
    for inputs in (["a.safetensors"], ["named.npz"], ["unnamed.npz"], ["ids=ids.npy", "x.npy"]):
        done = command(
            "run",
            path,
            *(f"--input={each}" for each in inputs),
            "-o",
            "out.safetensors",
            barred=(),
            cwd=tmp_path,
        )
        assert done.stdout.startswith("y: float32[2, 4]\nn: int64[]\nloaded in")
        assert torch.equal(load_file(tmp_path / "out.safetensors")["y"], X[[1, 1]] * 2)
    assert "no value for the input 'ids'" in run(path, "-i", tmp_path / "x.npy").stderr
    np.save(tmp_path / "ids.npy", [9, 9])
    assert (
        "the program failed"
        in run(path, "-i", tmp_path / "x.npy", "-i", tmp_path / "ids.npy").stderr
    )
    np.save(tmp_path / "x.npy", np.array([print], object))
    assert (
        "not a .safetensors, .npy or .npz file of numbers"
        in run(path, "-i", tmp_path / "x.npy").stderr
    )


def test_run_makes_random_inputs_that_fit(path, tmp_path):
    torchcask.save({"a": programs.CASES["derived_dimensions"]()[0], "b": mlp()}, path)
    assert "--program: a, b" in run(path).stderr
    assert "out: float32[4]\n  tensor([" in run(path, "--program", "a").stdout
    torchcask.save(scripts.CASES["traced_two_methods"]()[0], path)
    assert run(path, "--program", "embed", "-o", tmp_path / "out.npy").returncode == 0
    assert np.load(tmp_path / "out.npy").shape == (2, 4)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("verify m >/dev/full", 2),
        ("diff m m >/dev/full", 2),
        ("inspect m --json >/dev/full", 2),
        ("--help >/dev/full", 2),
        ("convert m /dev/full", 2),
        ("view m --output /dev/full", 2),
        ("verify absent 2>/dev/full", 2),
        ("verify m >&-", 0),
        ("verify m >&- 2>&-", 0),
    ],
)
def test_a_full_or_closed_output_is_not_taken_for_damage(tmp_path, line, status):
    torchcask.save(mlp(), tmp_path / "m")
    done = subprocess.run(
        f"{sys.executable} -m torchcask {line}", shell=True, cwd=tmp_path, stderr=subprocess.PIPE
    )
    assert (done.returncode, b"Traceback" in done.stderr) == (status, False)


def test_a_reader_that_leaves_ends_the_command_quietly(path):
    torchcask.save(mlp(), path)
    read_end, write_end = os.pipe()
    os.close(read_end)
    line = [sys.executable, "-m", "torchcask", "inspect", path]
    done = subprocess.run(line, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (done.returncode, done.stderr) == (2, b"")
