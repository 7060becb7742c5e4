"""Attached files: into a file, back out of it, and along with a loaded module."""

import copy
import io
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import torchcask
from tests.support.small import FORMATS, mlp, saved, saved_state, script
from torchcask.archive import attachments

LARGE = os.urandom(1 << 20) * 17  # more than a load keeps in memory


def files_of(source):
    with torchcask.open(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
        return dict(archive.files)


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "tokenizer"
    (root / "extra").mkdir(parents=True)
    (root / "vocab.txt").write_bytes(b"a\r\nb")
    (root / "extra" / ".größe").write_bytes(b"")
    (tmp_path / "blob").write_bytes(b"linked")
    (root / "merges.txt").symlink_to("../blob")
    return root


@pytest.mark.parametrize(("layout", "encoding"), FORMATS)
def test_bytes_text_files_and_folders(layout, encoding, folder, path):
    files = {"a": b"\xff", "../b": "größe", "c": folder / "vocab.txt", "t": folder}
    torchcask.save(mlp(), path, files=files, layout=layout, encoding=encoding)
    expected = {
        "a": b"\xff",
        "../b": "größe".encode(),
        "c": b"a\r\nb",
        "t/extra/.größe": b"",
        "t/merges.txt": b"linked",
        "t/vocab.txt": b"a\r\nb",
    }
    assert list(files_of(path).items()) == list(expected.items())
    assert torchcask.info(torchcask.load(path)).files == expected


def test_a_folder_without_a_name_has_no_prefix_and_never_holds_the_destination(folder):
    for _ in range(2):
        torchcask.save_state({}, folder / "state.cask", files={"": folder})
    assert list(files_of(folder / "state.cask")) == ["extra/.größe", "merges.txt", "vocab.txt"]


def test_what_cannot_be_attached_is_named_and_nothing_is_written(folder, path):
    os.mkfifo(folder.parent / "pipe")
    for files, error, message in [
        (["a"], torchcask.UsageError, "Give a dict"),
        ({1: b""}, torchcask.UsageError, "not a string"),
        ({"": b""}, torchcask.UsageError, "without a name"),
        ({"a": {"b": 1}}, torchcask.UsageError, r"files\['a'\]: it is a dict"),
        ({"a": "\udc80"}, torchcask.UnsupportedError, "not Unicode"),
        ({"a": folder / "none"}, torchcask.AccessError, r"files\['a'\]: .*none' cannot be"),
        ({"a": folder.parent / "pipe"}, torchcask.UsageError, "not a regular file"),
        ({"t": folder, "t/vocab.txt": b""}, torchcask.UsageError, "two files"),
        ({"a" * 5000: b""}, torchcask.LimitError, "length"),
    ]:
        with pytest.raises(error, match=message):
            torchcask.save(mlp(), path, files=files)
    (folder / "extra" / "up").symlink_to("..")
    with pytest.raises(torchcask.UsageError, match="links to a folder"):
        torchcask.save(mlp(), path, files={"t": folder})
    assert not path.exists()


@pytest.mark.parametrize("size", [1 << 20, 3 << 20])
def test_a_file_that_changes_size_meanwhile_is_refused(size, tmp_path):
    (log := tmp_path / "log").write_bytes(bytes(2 << 20))
    (file,) = attachments.given_files({"log": log}, io.BytesIO())
    log.write_bytes(bytes(size))
    with pytest.raises(torchcask.AccessError, match="changed while"):
        list(file.blocks())


@pytest.mark.parametrize("program", [mlp, lambda: script(torch.nn.Linear(4, 2))])
@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
def test_info_outlives_the_file_and_follows_copies(program, content, path):
    torchcask.save(program(), path, metadata={"run": [7]}, files={"notes": content})
    module = torchcask.load(path)
    torchcask.save(program(), path)
    torchcask.info(module).metadata["run"].append(8)
    for each in (module, copy.deepcopy(module)):
        assert torchcask.info(each) == ({"run": [7]}, {"notes": content})


def test_info_outlives_the_callers_file_object_and_a_small_directory(path):
    with io.BytesIO(saved(mlp(), files={"notes": LARGE})) as file:
        module = torchcask.load(file)
    assert torchcask.info(module).files["notes"] == LARGE
    torchcask.save(mlp(), path, files={"notes": b"small"}, layout="directory")
    program = torchcask.load_exported(path)
    shutil.rmtree(path)
    assert torchcask.info(program).files == {"notes": b"small"}


def test_a_load_keeps_its_file_open_only_for_large_attachments(path):
    def is_open():
        links = [Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd")]
        return any(link.resolve() == path for link in links)

    torchcask.save(mlp(), path, files={"notes": b"small"})
    module = torchcask.load(path)
    assert not is_open()
    torchcask.save(mlp(), path, files={"notes": LARGE})
    module = torchcask.load(path)
    assert is_open()
    sent = pickle.loads(pickle.dumps(module))
    del module
    assert not is_open()
    assert torchcask.info(sent).files["notes"] == LARGE


@pytest.mark.parametrize("layout", ["cask", "zip"])
def test_a_damaged_attachment_stops_only_those_who_ask_for_it(layout, path):
    data = saved(mlp(), files={"labels": b"heron otter", "other": b"whole"}, layout=layout)
    module = torchcask.load(io.BytesIO(data.replace(b"heron", b"herons"[1:])))
    files = torchcask.info(module).files
    assert files["other"] == b"whole"
    for ask in (lambda: files["labels"], lambda: torchcask.save(module, path)):
        with pytest.raises(torchcask.DamagedError, match="the file 'labels' fails its checksum"):
            ask()
    assert not path.exists()
    torchcask.save(module, path, files={})


def test_info_of_anything_else_points_to_open():
    state = torchcask.load_state(io.BytesIO(saved_state({})))
    for value in (state, torch.nn.Linear(1, 1), "model.cask"):
        with pytest.raises(torchcask.UsageError, match=r"torchcask\.open"):
            torchcask.info(value)


def test_a_closed_archive_says_so(path):
    torchcask.save_state({"w": torch.ones(3)}, path, files={"notes": "text"})
    with torchcask.open(path) as archive:
        weight = archive.tensors["w"]
    for read in weight.read, lambda: archive.files["notes"]:
        with pytest.raises(torchcask.UsageError, match="it has been closed"):
            read()
