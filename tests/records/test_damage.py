"""No changed, missing or added byte gets through."""

import gzip
import io
import os
import random
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import save
from torch import nn

import torchcask
from tests.support.small import LAYOUTS, mlp, saved, trace
from tests.support.snapshots import frozen

# What a changed byte can look like: in the magic, another kind of file; in the version, a newer
# one; and in a zip's own fields, encryption or a vast member.
DAMAGE = (torchcask.DamagedError, torchcask.ForeignFileError, torchcask.VersionError)
ZIP_DAMAGE = (*DAMAGE, torchcask.AccessError, torchcask.LimitError)
X = torch.ones(2, 4)


def everything(path):
    """All that a user can get from the file."""
    with torchcask.open(path) as archive:
        details = archive.details("forward")
        return (
            archive.manifest,
            archive.programs["forward"],
            details,
            [frozen(t.read()) for t in archive.tensors.values()],
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bit_flips_truncations_and_additions(path, layout):
    torchcask.save(mlp(width=40), path, layout=layout, metadata={"a": 1})
    files = {
        f: f.read_bytes()
        for f in ([path] if path.is_file() else sorted(path.rglob("*")))
        if f.is_file()
    }
    want, result, chance = everything(path), frozen(torchcask.load(path)(X)), random.Random(0)
    for trial in range(2300):
        (file,) = chance.choices(list(files), [len(data) for data in files.values()])
        data = bytearray(files[file])
        at = chance.randrange(len(data))
        if trial < 2000:
            data[at] ^= 1 << chance.randrange(8)
        else:
            data = (
                data[:at]
                if trial < 2200
                else data[: at + 1] + bytes([chance.randrange(256)]) + data[at + 1 :]
            )
        file.write_bytes(data)
        errors = ZIP_DAMAGE if layout.startswith("zip") else DAMAGE
        try:
            assert frozen(torchcask.load(path, mmap=trial % 2 == 0)(X)) == result
        except errors as error:
            assert str(error).startswith(str(path))
        try:
            torchcask.open(path).verify()
        except errors:
            pass
        else:  # a zip has fields of its own, such as dates, that mean nothing to us
            assert layout.startswith("zip")
            assert everything(path) == want
        file.write_bytes(files[file])


@pytest.mark.parametrize("layout", ["cask", "protobuf"])
def test_verify_covers_every_byte(layout):
    data = saved(torch.export.export(nn.PReLU(), (X,)), layout=layout)
    for at in range(len(data)):
        with pytest.raises(DAMAGE):
            torchcask.open(
                io.BytesIO(data[:at] + bytes([data[at] ^ 0x20]) + data[at + 1 :])
            ).verify()


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("where", [0, 2**18, 2**23 + 5, -1])
def test_the_damaged_weight_is_named(path, mmap, where):
    ep = mlp(width=2**20)
    data, weight = bytearray(saved(ep)), ep.state_dict["0.weight"]
    data[64 + where % weight.nbytes] ^= 4
    path.write_bytes(data)
    with pytest.raises(
        torchcask.DamagedError, match=r"model\.cask: weight '0\.weight' fails its checksum"
    ):
        torchcask.load(path, mmap=mmap)


def written_by(writer, value):
    writer(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: b"", "empty"),
        (
            lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
            "git lfs pull",
        ),
        (lambda: b"\xef\xbb\xbf\n<!DOCTYPE html><title>403</title>", "HTML"),
        (lambda: written_by(torch.export.save, mlp()), r"\.pt2.*torchcask convert"),
        (
            lambda: written_by(torch.jit._serialization.save, trace(nn.ReLU(), X)),
            "TorchScript.*convert",
        ),
        (lambda: written_by(torch.save, {}), "torch.save.*weights_only=True.*save_state"),
        (lambda: b"\x80\x02}.", "pickle that torch.save did not write.*save_state"),
        (lambda: save({"w": X}), "safetensors.*load_file.*save_state"),
        (lambda: gzip.compress(saved(mlp())), "Decompress"),
        (lambda: saved(mlp()).replace(b"\r\n", b"\n"), "text-mode"),
        (lambda: saved(mlp()).replace(b"\n", b"\r\n"), "text-mode"),
        (lambda: saved(mlp()).replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"), "text-mode"),
        (lambda: saved(mlp()).decode(errors="replace").encode(), "text-mode"),
        (lambda: bytes(byte & 127 for byte in saved(mlp())), "text-mode"),
        (lambda: saved(mlp())[:-100], "cut short"),
        (lambda: saved(mlp())[:5], "cut short"),
        (lambda: b"hello", "not a torchcask file"),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(path, make, named):
    path.write_bytes(make())
    is_ours = named in ("text-mode", "cut short")
    error = torchcask.DamagedError if is_ours else torchcask.ForeignFileError
    with pytest.raises(error, match=rf"model\.cask: .*{named}"):
        torchcask.load(path)


def test_what_is_no_file_at_all(tmp_path):
    torchcask.save(mlp(), just_written := io.BytesIO())
    for src, error, message in [
        (just_written, torchcask.UsageError, "Rewind"),
        (tmp_path / "absent", torchcask.AccessError, "No such file"),
        (tmp_path, torchcask.ForeignFileError, "folder without"),
        (io.StringIO(), torchcask.UsageError, "'rb'"),
        (3, torchcask.UsageError, "not int"),
        (saved(mlp()), torchcask.UsageError, "BytesIO"),
        ("", torchcask.UsageError, "not a path"),
    ]:
        with pytest.raises(error, match=message):
            torchcask.open(src)


@pytest.mark.parametrize(
    "compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_a_zip_that_was_packed_again_still_loads(tmp_path, compression):
    ep = mlp(width=70_000)
    zipfile.ZipFile(io.BytesIO(saved(ep, layout="zip"))).extractall(
        folder := tmp_path / "My model é"
    )
    (folder / "records" / ".DS_Store").write_text("litter")
    with zipfile.ZipFile(tmp_path / "again.zip", "w", compression) as archive:
        for file in sorted(folder.rglob("*"), reverse=True):
            archive.write(file, file.relative_to(tmp_path))
            archive.writestr(f"__MACOSX/{file.parent.relative_to(tmp_path)}/._{file.name}", "fork")
    for src in (folder, tmp_path / "again.zip"):
        torchcask.open(src).verify()
        assert torch.equal(torchcask.load(src)(X), ep.module()(X))
    with (
        pytest.warns(torchcask.CaskWarning, match="read, not mapped")
        if compression
        else torch.no_grad()
    ):
        assert (
            torchcask.load(tmp_path / "again.zip", mmap=True).get_parameter("0.weight").data_ptr()
            % 64
            == 0
        )


def test_a_zipped_directory_loads_and_an_added_or_missing_record_is_found(path, tmp_path):
    torchcask.save(mlp(), path, layout="directory")
    zipped = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, path.name)
    torchcask.open(zipped).verify()
    with zipfile.ZipFile(zipped, "a") as archive:
        archive.writestr("model.cask/records/extra", "x")
    with pytest.raises(torchcask.DamagedError, match="unlisted record"):
        torchcask.open(zipped).verify()
    os.remove(next((path / "records" / "storages").glob("0-*")))
    with pytest.raises(torchcask.DamagedError, match=r"weight '0\.weight'.*is missing"):
        torchcask.load(path)
