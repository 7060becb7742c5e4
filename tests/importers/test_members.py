"""What else torch's files hold, where they come from, and the ones that we cannot convert."""

import io
import zipfile

import onnx
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import torchcask
from tests.cases.programs import CASES, net
from tests.importers.test_convert import Stateful, losses
from tests.script.test_modules import hooked
from tests.support.forging import edited, forged, setting
from tests.support.processes import command
from tests.support.small import (
    FORMATS,
    converted,
    export,
    jit_of,
    mlp,
    pt2_of,
    saved,
    script,
    trace,
)

X = torch.ones(2, 4)
FILES = {"labels.txt": "heron,otter", ".config": "größe", "a/archive_format": "", "b/data.pkl": "1"}
AS_BYTES = {name: text.encode() for name, text in FILES.items()}


def opened(data):
    return torchcask.open(io.BytesIO(data))


def with_member(data, name, content=b"1"):
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as archive:
        archive.writestr(f"{archive.namelist()[0].partition('/')[0]}/{name}", content)
    return file.getvalue()


def test_extra_files_are_kept_in_every_layout_and_go_back_out(tmp_path):
    torch.jit._serialization.save(script(nn.ReLU()), file := io.BytesIO(), _extra_files=dict(FILES))
    assert dict(opened(converted(file.getvalue())).files) == AS_BYTES
    data = saved(mlp(), files=FILES)
    onnx.checker.check_model(converted(data, layout="protobuf"))
    for layout, encoding in FORMATS:
        path = tmp_path / f"{layout}-{encoding}"
        torchcask.convert(io.BytesIO(data), path, layout=layout, encoding=encoding)
        assert dict(torchcask.open(path).files) == AS_BYTES
    assert losses(data, tmp_path / "m.pt2") == ""
    torch.export.load(tmp_path / "m.pt2", extra_files=(found := dict.fromkeys(FILES, "?")))
    assert found == FILES
    assert "'labels.txt'" in losses(data, tmp_path / "m.safetensors")


def test_a_file_that_a_pt2_cannot_hold_is_named(tmp_path):
    data = converted(with_member(pt2_of(mlp()), "extra/picture", b"\xff"))
    assert "'picture'" in losses(data, tmp_path / "a.pt2")
    climbing = forged(saved(mlp(), files={"a": "1"}), manifest=setting("files", 0, 0, to="../../a"))
    assert "'../../a'" in losses(climbing.getvalue(), tmp_path / "b.pt2")


def test_attached_files_are_checked_listed_and_compared(tmp_path):
    data = saved(mlp(), files=FILES)
    damaged = data.replace(b"heron", b"Heron")
    assert torch.equal(torchcask.load(io.BytesIO(damaged))(X), mlp().module()(X))
    for read in (opened(damaged).verify, lambda: opened(damaged).files["labels.txt"]):
        with pytest.raises(torchcask.DamagedError, match=r"the file 'labels\.txt'"):
            read()
    for keys, value, error in (
        ((0, 1), 99, torchcask.InvalidError),
        ((1, 0), "labels.txt", torchcask.InvalidError),
        ((0, 0), "n" * 5000, torchcask.LimitError),
    ):
        with pytest.raises(error):
            torchcask.open(forged(data, manifest=setting("files", *keys, to=value)))
    (tmp_path / "a").write_bytes(data)
    (tmp_path / "b").write_bytes(saved(mlp(), files={"labels.txt": "heron", "new": ""}))
    assert "labels.txt" in command("inspect", "a", cwd=tmp_path).stdout
    lines = command("diff", "a", "b", cwd=tmp_path).stdout.splitlines()
    assert {"  labels.txt: changed", "  new: added", "  .config: removed"} < set(lines)


@pytest.mark.parametrize("build", [lambda: pt2_of(mlp()), lambda: jit_of(script(nn.ReLU()))])
def test_any_other_member_that_is_dropped_is_named(build):
    assert "'notes/card.md'" in losses(with_member(build(), "notes/card.md"), io.BytesIO())


def test_torchscript_from_a_gpu_converts_without_one_and_remembers_it():
    model = net(lambda self, x: self.layer(x) + torch.zeros(2), layer=nn.Linear(4, 2))
    nn.init.zeros_(model.layer.bias)  # the same bytes as the constant, which stays on the host
    data = jit_of(trace(model, X))
    for name in ("/data.pkl", "/traced_inputs.pkl"):
        data = edited(data, name, lambda old: old.replace(b"X\3\0\0\0cpu", b"X\7\0\0\0cuda:99"))
    data = converted(data)
    manifest = opened(data).manifest
    homes = {weight.name: manifest.device_of(weight.tensor) for weight in manifest.weights}
    assert (homes["layer.weight"], homes["layer.bias"]) == ("cuda:99", "cuda:99")
    assert opened(data).details("forward").shapes[0].device == "cuda:99"
    with pytest.raises(torchcask.UnsupportedError, match="cuda:99"):
        torchcask.load(io.BytesIO(data))
    assert torch.equal(torchcask.load(io.BytesIO(data), device="cpu")(X), model(X))


def zip_of(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "1")
    return file.getvalue()


def package():
    with torch.package.PackageExporter(file := io.BytesIO()) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "data.pkl", nn.Linear(4, 2))
    return file.getvalue()


def flatbuffer():
    torch.jit._serialization.save_jit_module_to_flatbuffer(script(nn.ReLU()), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("read", [converted, opened])
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (package, r"torch\.package.*PackageImporter"),
        (flatbuffer, "flatbuffer"),
        (lambda: zip_of("m/version", "m/model.json", "m/tensors/0"), r"model\.json"),
        (lambda: zip_of("version", "serialized_exported_program.json"), r"torch 2\.7 or earlier"),
    ],
)
def test_formats_that_we_cannot_convert_are_named(read, make, named):
    with pytest.raises(torchcask.ForeignFileError, match=named):
        read(make())


def test_the_way_out_of_a_flatbuffer_works():
    data = saved(torch.jit._serialization.load(io.BytesIO(flatbuffer())))
    assert torch.equal(torchcask.load(io.BytesIO(data))(-X), X * 0)


def test_trust_is_not_asked_for_where_it_would_not_help():
    quantized = jit_of(
        script(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2))))
    )
    mobile = edited(
        quantized, "data.pkl", lambda data: data.replace(b".quantized\n", b".xnnpack\n")
    )
    with pytest.raises(torchcask.UnsupportedError, match=r"xnnpack.*native class"):
        converted(mobile)
    stateful = jit_of(script(Stateful()))
    with pytest.raises(torchcask.UnsupportedError, match="has a hook"):
        converted(jit_of(hooked()))
    calling = edited(stateful, ".py", lambda code: code.replace(b"torch.mul(", b"ops.pyg.mul("))
    with pytest.raises(torchcask.UnknownOperatorError, match="import pyg_lib"):
        converted(calling)
    pickled = pt2_of(CASES["tensor_subclass_weight"]()[0])
    calling = edited(pickled, "model.json", lambda text: text.replace(b".aten.", b".fbgemm."))
    with pytest.raises(torchcask.UnknownOperatorError, match="--import fbgemm_gpu"):
        converted(calling)


def test_one_program_of_several_is_kept_with_its_own_weights(tmp_path):
    data = saved({"first": mlp(), "second": mlp(width=9, seed=1)})
    assert converted(data, program="second") == saved({"second": mlp(width=9, seed=1)})
    losses(data, tmp_path / "m.safetensors", program="second")
    torch.testing.assert_close(
        load_file(tmp_path / "m.safetensors"), dict(mlp(width=9, seed=1).state_dict)
    )
    with pytest.raises(torchcask.UsageError, match="'first', 'second'"):
        converted(data, program="third")
    block = torch.arange(8.0)
    halves = {
        name: export(lambda self, x: x + self.half_, X, half_=nn.Buffer(part))
        for name, part in (("low", block[:4]), ("high", block[4:]))
    }
    with pytest.raises(torchcask.UnsupportedError, match="only part of a storage"):
        converted(saved(halves), program="low")


@pytest.mark.parametrize(
    ("name", "layout"), [("m.onnx", None), ("m.pt2", "zip"), ("m.safetensors", "pt2")]
)
def test_no_format_is_written_under_anothers_suffix(tmp_path, name, layout):
    with pytest.raises(torchcask.UsageError, match="another suffix"):
        torchcask.convert(io.BytesIO(saved(mlp())), tmp_path / name, layout=layout)
    assert not list(tmp_path.iterdir())
