"""`save_state(background=True)`."""

import concurrent.futures
import io
import os
import subprocess
import threading

import numpy as np
import pytest
import torch

import torchcask
from tests.support.processes import python, python_command
from tests.support.small import saved_state
from tests.support.states import exactly, plain_values
from torchcask.records import platform
from torchcask.tensors.downloading import download

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def gate(monkeypatch):
    """Holds up the first save before its file gets its name, until it is set."""
    opened = threading.Event()
    first = threading.Lock()
    replace_file = platform.replace_file

    def held_up(*paths):
        if first.acquire(blocking=False):
            assert opened.wait(60)
        replace_file(*paths)

    monkeypatch.setattr(platform, "replace_file", held_up)
    yield opened
    opened.set()


def views_and_large_tensors():
    base = torch.randn(300, 40)
    return {
        "base": base,
        "row": base[3],
        "columns": torch.randn(50, 7)[:, 1:5:2],
        "across slabs": torch.randint(0, 255, (70_000_001,), dtype=torch.uint8),
        "sparse": torch.eye(3).to_sparse(),
        "empty": torch.ones(0, 2),
        "meta": torch.ones(2, device="meta"),
    }


def test_it_writes_the_same_bytes_as_a_plain_save(tmp_path):
    state = plain_values() | views_and_large_tensors()
    (tmp_path / "log").write_bytes(os.urandom(9 << 20))
    extras = {"metadata": {"step": 1}, "files": {"log": tmp_path / "log", "empty": ""}}
    future = torchcask.save_state(state, tmp_path / "a", background=True, **extras)
    assert isinstance(future, concurrent.futures.Future)
    assert future.result() is None
    assert (tmp_path / "a").read_bytes() == saved_state(state, **extras)


def test_later_changes_never_reach_the_file(path, gate, tmp_path, monkeypatch):
    torchcask.save_state("holds up the next", path, background=True)
    state = {"w": torch.ones(5, 5), "t": torch.ones(5, 5)[:, 0], "a": np.ones(3), "l": [1]}
    state["b"] = bytearray(70_000)
    expected = exactly(state)
    (log := tmp_path / "log").write_bytes(b"a" * (2 << 20))
    metadata = {"losses": [1]}
    monkeypatch.chdir(tmp_path)
    future = torchcask.save_state(
        state, path.name, metadata=metadata, files={"log": log}, background=True
    )
    monkeypatch.chdir(tmp_path.parent)
    for value in (state["w"], state["t"], state["a"], state["l"], state["b"], metadata["losses"]):
        value[0] = 7
    log.write_bytes(b"b")
    assert not future.done() and not future.cancel()
    gate.set()
    future.result()
    assert exactly(torchcask.load_state(path)) == expected
    with torchcask.open(path) as archive:
        assert archive.metadata == {"losses": [1]}
        assert archive.files["log"] == b"a" * (2 << 20)


@pytest.mark.parametrize("last", ["background", "plain", "convert"])
def test_saves_to_one_path_land_in_order_under_any_spelling(path, gate, tmp_path, last):
    (tmp_path / "link").symlink_to(path)
    futures = [
        torchcask.save_state(step, spelling, background=True)
        for step, spelling in enumerate([path, tmp_path / "link", path.as_uri()])
    ]
    threading.Timer(0.3, gate.set).start()
    if last == "convert":
        torchcask.convert(io.BytesIO(saved_state("last")), path, force=True)
    else:
        futures.append(torchcask.save_state("last", path, background=last == "background"))
    for future in filter(None, futures):
        future.result()
    assert torchcask.load_state(path) == "last"


def test_what_cannot_be_stored_is_refused_at_once(path):
    with pytest.raises(torchcask.UnsupportedError, match="no plain form"):
        torchcask.save_state([object()], path, background=True)


def test_a_failure_is_told_once_to_whoever_asks_first(path, tmp_path):
    nowhere = tmp_path / "missing" / "a.cask"
    with pytest.raises(torchcask.AccessError, match=r"a\.cask"):
        torchcask.save_state(1, nowhere, background=True).result()
    torchcask.save_state(2, path)

    concurrent.futures.wait([torchcask.save_state(1, nowhere, background=True)])
    with pytest.raises(torchcask.AccessError, match=r"a\.cask.*an earlier save"):
        torchcask.save_state(3, path)
    assert torchcask.load_state(path) == 3
    torchcask.save_state(4, path)


def test_the_exit_finishes_a_save_and_reports_a_failure(path, tmp_path):
    code = """
        import atexit, torch, torchcask
        log = open(sys.argv[1] + ".log", "w")
        log.write("never flushed")
        atexit.register(torchcask.save_state, "late", sys.argv[1] + ".late", background=True)
        torchcask.save_state(torch.ones(30_000_000), sys.argv[1], background=True)
        torchcask.save_state(1, sys.argv[2], background=True)
    """
    for second, status in ((tmp_path / "fine", 0), (tmp_path / "missing" / "b.cask", 1)):
        done = subprocess.run(python_command(code, path, second), capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert ("b.cask: No such file" in done.stderr) == bool(status)
        assert torchcask.load_state(path).sum() == 30_000_000
        assert torchcask.load_state(f"{path}.late") == "late"
        assert (tmp_path / "model.cask.log").read_text() == "never flushed"
        path.unlink()


def test_a_forked_child_neither_waits_for_its_parents_saves_nor_drops_its_own(path):
    code = """
        import io, multiprocessing, threading, torch, torchcask
        class Stuck(io.BytesIO):
            def write(self, data):
                go.wait()
                return super().write(data)
        def child():
            torchcask.save_state(torch.arange(3), sys.argv[1], background=True)
        go = threading.Event()
        torchcask.save_state(torch.ones(9), io.BytesIO(), background=True).result()
        future = torchcask.save_state(torch.ones(9), file := Stuck(), background=True)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        go.set()
        future.result()
        file.seek(0)
        print(process.exitcode, torchcask.load_state(sys.argv[1]), torchcask.load_state(file).sum())
    """
    assert python(code, path) == "0 tensor([0, 1, 2]) tensor(9.)"


@pytest.mark.parametrize("layout", ["cask", "zip-deflated", "directory"])
def test_the_thread_imports_nothing_that_a_fork_could_catch_half_done(path, layout):
    code = """
        import threading, torch, torchcask
        def report(event, args):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                print(args[0])
        sys.addaudithook(report)
        torchcask.save_state([torch.ones(2)], sys.argv[1], background=True, layout=sys.argv[2])
    """
    assert python(code, path, layout) == ""


def test_snapshots_reuse_their_memory_and_do_not_pile_up(path):
    code = """
        import torch, torchcask
        from torchcask.tensors import snapshots
        state = [torch.ones(10_000_000) for _ in range(4)]
        for _ in range(3):
            torchcask.save_state(state, sys.argv[1], background=True).result()
        print(len(snapshots._idle[False]))
        for future in [torchcask.save_state(state, sys.argv[1], background=True) for _ in range(6)]:
            future.result()
        print(len(snapshots._idle[False]))
    """
    one_at_a_time, in_a_rush = map(int, python(code, path).split())
    assert one_at_a_time == 5  # slabs of 32 MiB
    assert in_a_rush <= 10


@pytest.mark.parametrize("size", [1, 8 << 20, (16 << 20) + 1])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_download_gives_each_byte_once(size, device):
    data = torch.randint(0, 255, (size,), dtype=torch.uint8)
    assert b"".join(map(bytes, download(data.to(device)))) == data.numpy().tobytes()


@needs_cuda
@pytest.mark.parametrize("background", [False, True])
def test_a_save_from_a_gpu_sees_what_the_callers_stream_has_queued(path, background):
    with torch.cuda.stream(torch.cuda.Stream()):
        state = [torch.zeros(20_000_001, device="cuda"), torch.zeros(9, 9, device="cuda")[:, 1]]
        torch.cuda._sleep(10**9)
        torch._foreach_add_(state, 1)
        future = torchcask.save_state(state, path, background=background)
        torch._foreach_add_(state, 1)
    assert future is None or future.result() is None
    assert all(bool((tensor == 1).all()) for tensor in torchcask.load_state(path))
