"""Whatever happens to a save, the old file is there, or all of the new one."""

import io
import os
import shutil
import signal
import stat
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchcask
from tests.support.processes import python, python_command
from tests.support.small import FORMATS, LAYOUTS, export, mlp, saved
from torchcask.records.interface import CHUNK
from torchcask.records.layouts import open_reader, open_writer

X = torch.ones(2, 4)


def snapshot(folder):
    return {str(f.relative_to(folder)): f.is_file() and f.read_bytes() for f in folder.rglob("*")}


@settings(max_examples=40)
@given(
    st.sampled_from(["cask", "zip", "zip-deflated", "protobuf"]),
    st.lists(
        st.lists(st.sampled_from([0, 1, 63, CHUNK - 1, CHUNK, CHUNK + 1]), max_size=4), max_size=4
    ),
    st.randoms(use_true_random=True),
)
def test_records_come_back_however_they_were_cut_up(layout, sizes, chance):
    records = {f"r/{at}": [chance.randbytes(n) for n in blocks] for at, blocks in enumerate(sizes)}
    with open_writer(file := io.BytesIO(), layout) as writer:
        for name, blocks in records.items():
            writer.write(name, sum(map(len, blocks)), blocks)
    reader = open_reader(io.BytesIO(file.getvalue()))
    reader.verify_framing()
    assert {name: reader.read_metadata(name) for name in reader.records} == {
        k: b"".join(v) for k, v in records.items()
    }


# Writes a copy of a file, and does something once the first weight is out.
COPY = """
    import os, resource, signal, torchcask
    def progress(total):
        return lambda count: {action}
    {before}
    try:
        torchcask.convert(*sys.argv[1:3], layout=sys.argv[3], force=True, progress=progress)
    except torchcask.AccessError as error:
        print(error)
"""


@pytest.fixture
def old_and_new(tmp_path, layout):
    (folder := tmp_path / "out").mkdir()
    torchcask.save(mlp(), folder / "model", layout=layout)
    torchcask.save(mlp(width=50_000), tmp_path / "new")
    return tmp_path / "new", folder / "model", layout


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_kill_midway_leaves_the_old_file(old_and_new):
    _, dest, layout = old_and_new
    before = snapshot(dest.parent)
    code = COPY.format(action="os.kill(os.getpid(), signal.SIGKILL)", before="")
    assert subprocess.run(python_command(code, *old_and_new)).returncode == -signal.SIGKILL
    after = snapshot(dest.parent)
    assert after == before or (layout == "directory" and before.items() < after.items())
    torchcask.open(dest).verify()
    torchcask.save(mlp(), dest, layout=layout)
    assert snapshot(dest.parent) == before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lack_of_space_leaves_the_old_file_and_no_litter(old_and_new):
    before = snapshot(old_and_new[1].parent)
    code = COPY.format(
        action="None", before="resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))"
    )
    assert "model: File too large" in python(code, *old_and_new)
    assert "fresh: File too large" in python(
        code, old_and_new[0], old_and_new[1].with_name("fresh"), old_and_new[2]
    )
    assert snapshot(old_and_new[1].parent) == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_device_is_reported():
    with pytest.raises(torchcask.AccessError, match="No space left"):
        torchcask.save(mlp(), "/dev/full")


@pytest.mark.parametrize("step", range(1, 9))
def test_a_kill_while_a_directory_changes_over_leaves_one_whole_program(tmp_path, step):
    torchcask.save(mlp(), dest := tmp_path / "model", layout="directory")
    clean = snapshot(dest)
    torchcask.save(mlp(seed=1), tmp_path / "new")
    hook = (
        f"n = iter(range({step}, -99, -1)); sys.addaudithook(lambda e, _: "
        f"e in ('os.rename', 'os.remove') and next(n) == -{step // 2} and os._exit(9))"
    )
    assert (
        subprocess.run(
            python_command(
                COPY.format(action="None", before=hook), tmp_path / "new", dest, "directory"
            )
        ).returncode
        == 9
    )
    torchcask.open(dest).verify()
    assert any(torch.equal(torchcask.load(dest)(X), mlp(seed=seed).module()(X)) for seed in (0, 1))
    torchcask.save(mlp(), dest, layout="directory")
    assert snapshot(dest) == clean


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_savers_at_once_leave_one_whole_file(path, layout):
    programs = [mlp(width=20_000, seed=seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda ep: [torchcask.save(ep, path, layout=layout) for _ in range(5)], programs
            )
        )
    torchcask.open(path).verify()
    assert any(torch.equal(torchcask.load(path)(X), ep.module()(X)) for ep in programs)
    assert os.listdir(path.parent) == [path.name]


def test_saving_keeps_permissions_and_follows_a_link(path, tmp_path):
    torchcask.save(mlp(), path)
    os.umask(mask := os.umask(0))
    assert stat.S_IMODE(path.stat().st_mode) == 0o666 & ~mask
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path.name)
    torchcask.save(mlp(seed=1), link)
    assert link.is_symlink()
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (0o640, saved(mlp(seed=1)))


@pytest.mark.parametrize("layout", ["cask", "zip", "directory"])
def test_a_loaded_module_outlives_its_file(path, layout):
    ep = mlp(width=100_000)
    torchcask.save(ep, path, layout=layout)
    mapped = torchcask.load(path, mmap=True)
    assert str(path) in open("/proc/self/maps").read()  # noqa: SIM115
    torchcask.save(mlp(seed=1), path, layout=layout)
    assert torch.equal(mapped(X), ep.module()(X))
    torchcask.save(ep, other := path.with_name("other"))
    read = torchcask.load(other)
    with open(other, "wb") as file:  # as `cp` does it
        shutil.copyfileobj(io.BytesIO(b"short"), file)
    assert torch.equal(read(X), ep.module()(X))


def test_a_directory_save_touches_only_its_own_files(tmp_path):
    zipfile.ZipFile(io.BytesIO(saved(mlp(width=9), layout="zip"))).extractall(tmp_path)
    theirs = {
        "README.md": b"mine",
        "records/notes.txt": b"mine too",
        "records/storages/0": b"edited",
    }
    for name, data in theirs.items():
        (tmp_path / name).write_bytes(data)
    for seed in range(2):
        torchcask.save(mlp(seed=seed), tmp_path, layout="directory")
    found = {name: data for name, data in snapshot(tmp_path).items() if data}
    assert theirs.items() < found.items()
    assert len(found) == len(theirs) + 1 + len(torchcask.open(tmp_path).reader.records)
    (tmp_path / "torchcask.json").write_text("{}")
    with pytest.raises(torchcask.AccessError, match="not ours"):
        torchcask.save(mlp(), tmp_path, layout="directory")


def test_a_wrong_destination_is_refused_and_unharmed(path, tmp_path):
    path.write_bytes(b"mine")
    for dest, options, error in [
        (tmp_path, {}, torchcask.AccessError),
        (path, {"layout": "directory"}, torchcask.AccessError),
        (tmp_path / "no" / "such", {}, torchcask.AccessError),
        (io.StringIO(), {}, torchcask.UsageError),
        (path, {"layout": "tar"}, torchcask.UsageError),
        (path, {"layout": "protobuf", "encoding": "json"}, torchcask.UsageError),
        (io.BytesIO(), {"layout": "directory"}, torchcask.UsageError),
        (path, {"opset_version": 3}, torchcask.UsageError),
        (path, {"metadata": {"a": "\ud800"}}, torchcask.UnsupportedError),
        (tmp_path / "a.onnx", {}, torchcask.UsageError),
        (tmp_path / "a.PT2", {}, torchcask.UsageError),
        (tmp_path / "a.safetensors", {"layout": "cask"}, torchcask.UsageError),
    ]:
        with pytest.raises(error):
            torchcask.save(mlp(), dest, **options)
    assert snapshot(tmp_path) == {path.name: b"mine"}


def test_the_suffix_picks_the_layout_and_readers_ignore_it(tmp_path):
    for name, expected in [
        ("a.ZIP", ("zip", "json")),
        ("a.pb", ("protobuf", "protobuf")),
        ("a.bin", ("cask", "json")),
    ]:
        torchcask.save(mlp(), tmp_path / name)
        archive = torchcask.open((tmp_path / name).rename(tmp_path / "other.cask"))
        assert (archive.layout, archive.encoding) == expected


class Trickle(io.RawIOBase):
    """Takes and gives a few bytes at a time, as sockets may."""

    def __init__(self, data=b""):
        self.data = io.BytesIO(data)

    def write(self, data):
        return self.data.write(data[:100])

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:100])


@pytest.mark.parametrize("layout", ["cask", "zip", "zip-deflated", "protobuf"])
def test_pipes_and_short_reads_and_writes(path, layout):
    ep = mlp(width=9000)
    torchcask.save(ep, trickle := Trickle(), layout=layout)
    assert trickle.data.getvalue() == saved(ep, layout=layout)
    os.mkfifo(path)
    (
        saver := threading.Thread(target=torchcask.save, args=(ep, path), kwargs={"layout": layout})
    ).start()
    behind = io.BytesIO(b"other" + trickle.data.getvalue())
    behind.seek(5)
    for src in (path, Trickle(trickle.data.getvalue()), behind):
        assert torch.equal(torchcask.load(src)(X), ep.module()(X))
    saver.join()


@pytest.mark.parametrize(("layout", "encoding"), [each for each in FORMATS if "zip" in each[0]])
def test_unzip_passes_our_zips(path, program_named, layout, encoding):
    torchcask.save(mlp(), path, layout=layout, encoding=encoding)
    subprocess.run([program_named("unzip"), "-tq", path], check=True)


def test_a_bare_message_past_2_gib_is_refused_before_writing():
    ep = export(lambda self, x: x, X, big=nn.Buffer(torch.empty(2**31, dtype=torch.uint8)))
    with pytest.raises(torchcask.UnsupportedError, match=r"2 GiB.*'cask', 'zip'"):
        torchcask.save(ep, file := io.BytesIO(), layout="protobuf")
    assert file.tell() == 0


def test_zeros_deflate_within_the_inflation_limit(path):
    torchcask.save(
        export(lambda self, x: x, X, big=nn.Buffer(torch.zeros(10**8))), path, layout="zip-deflated"
    )
    assert not torchcask.load(path).big.any()


@pytest.mark.slow
@pytest.mark.tools
@pytest.mark.parametrize("layout", ["cask", "zip"])
def test_a_record_over_4_gib(path, program_named, layout):
    big = torch.empty(2**32 + 2**20, dtype=torch.uint8)  # untouched pages take no memory
    big[:: 2**28] = torch.arange(1, 18, dtype=torch.uint8)
    try:
        torchcask.save(
            export(
                lambda self, x: self.big[:: 2**28] + self.after,
                X,
                big=nn.Buffer(big),
                after=nn.Buffer(torch.ones(1)),
            ),
            path,
            layout=layout,
        )
        assert torchcask.load(path)(X).tolist() == list(range(2, 19))
        if layout == "zip":
            subprocess.run([program_named("unzip"), "-tq", path], check=True)
    finally:
        path.unlink(missing_ok=True)
