"""Saves and loads beside other threads, other savers and unusual file systems."""

import errno
import fcntl
import gc
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchcask
from tests.support.processes import python
from tests.support.small import LAYOUTS, export, mlp, saved, script
from torchcask.records import staging
from torchcask.records.sources import from_path

X = torch.ones(2, 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_save_beside_a_training_thread_is_whole(path, layout):
    ep, stop = mlp(width=200_000), threading.Event()

    def train():
        while not stop.is_set():
            ep.state_dict["0.weight"].data.add_(1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(train)
        try:
            for _ in range(5):
                torchcask.save(ep, path, layout=layout)
                torchcask.open(path).verify()
        finally:
            stop.set()


def refuse(*_):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("layout", ["cask", "directory"])
def test_a_file_system_without_modes_or_locks(path, layout, monkeypatch):
    monkeypatch.setattr(os, "fchmod", refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    for seed in (1, 0):
        torchcask.save(mlp(seed=seed), path, layout=layout)
    assert torch.equal(torchcask.load(path)(X), mlp().module()(X))


@pytest.mark.parametrize("host", ["this", "another"])
def test_a_saver_that_the_lock_does_not_reach_is_left_alone(path, host, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    torchcask.save(mlp(), path, layout="directory")
    others = iter([1])

    def save_meanwhile(_count):
        for seed in others:
            with monkeypatch.context() as patch:
                if host == "another":
                    patch.setattr(staging.socket, "gethostname", lambda: "another")
                torchcask.save(mlp(seed=seed), path, layout="directory")

    source = io.BytesIO(saved(mlp()))
    torchcask.convert(
        source, path, layout="directory", force=True, progress=lambda _: save_meanwhile
    )
    assert torch.equal(torchcask.load(path)(X), mlp().module()(X))
    assert sorted(os.listdir(path)) == ["records", "torchcask.json"]


def test_savers_without_a_lock_leave_one_whole_directory(path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    programs = [mlp(seed=seed) for seed in range(3)]

    def save_all(start):
        for at in range(start, start + 6):
            torchcask.save(programs[at % 3], path, layout="directory")

    for _ in range(5):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(save_all, range(3)))
        torchcask.open(path).verify()


def test_a_directory_that_is_saved_again_under_a_reader_is_not_called_damaged(path):
    torchcask.save(mlp(), path, layout="directory")
    with torchcask.open(path) as archive:
        torchcask.save(mlp(seed=1), path, layout="directory")
        with pytest.raises(torchcask.AccessError, match=r"saved again.*Open it again"):
            archive.tensors["0.weight"].read()
    with torchcask.open(path) as archive:
        next(path.glob("records/storages/0-*")).unlink()
        with pytest.raises(torchcask.DamagedError, match="is missing"):
            archive.tensors["0.weight"].read()


def test_mappings_hold_no_descriptors_and_end_with_their_tensors(path):
    layers = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
    torchcask.save(torch.export.export(layers, (torch.ones(512),)), path, layout="directory")

    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(str(path))

    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    module = torchcask.load(path, mmap=True)
    assert (mappings(), len(os.listdir("/proc/self/fd"))) == (8, before)
    del module
    assert mappings() == 0


def test_a_file_larger_than_memory_can_be_mapped(path):
    size = 8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    with open(path, "wb") as file:
        file.truncate(size)  # a hole, which takes no disk
    source = from_path(str(path))
    assert source.mapping()[size - 1] == 0
    source.close()
    path.unlink()


def test_the_collector_runs_during_a_load_and_a_save():
    seen = set()

    class Watching(io.BytesIO):
        def read(self, size):
            seen.add(gc.isenabled())
            return super().read(size)

        def write(self, data):
            seen.add(gc.isenabled())
            return super().write(data)

    torchcask.save(mlp(), file := Watching())
    for load in (torchcask.load, torchcask.load_exported):
        file.seek(0)
        load(file)
    assert seen == {True}


@pytest.mark.parametrize("kind", ["exported", "scripted"])
def test_a_failed_load_frees_its_weights_without_the_collector(path, kind):
    model = nn.Linear(4096, 4096)
    data = bytearray(
        saved(
            script(model)
            if kind == "scripted"
            else export(nn.Linear.forward, torch.ones(4096), weight=model.weight, bias=model.bias)
        )
    )
    data[-200_000] ^= 1
    path.write_bytes(data)
    code = """
        import gc, torch, torchcask
        def megabytes():
            return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
        gc.disable()
        found = []
        for _ in range(6):
            try:
                torchcask.load(sys.argv[1])
            except torchcask.DamagedError:
                pass
            found.append(megabytes())
        print(found[-1] - found[0] < 32)
    """
    assert python(code, path) == "True"
