"""From and to safetensors. The oracle is its own library."""

import codecs
import io
import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import torchcask
from tests.support.processes import command
from tests.support.servers import Files
from tests.support.states import exactly
from torchcask.importers.safetensors import DTYPES


def of_every_dtype():
    data = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    tensors = {code: data.clone().view(getattr(torch, dtype)) for code, dtype in DTYPES.items()}
    return tensors | {"größe": torch.tensor(1.5), "empty": torch.ones(2, 0)}


def test_every_dtype_comes_in_and_goes_out_without_torch(tmp_path):
    save_file(of_every_dtype(), tmp_path / "a.safetensors", {"format": "pt", "step": "7"})
    for pair in (("a.safetensors", "b.cask"), ("b.cask", "c.safetensors")):
        assert command("convert", *pair, cwd=tmp_path).stderr == ""
    expected = load_file(tmp_path / "a.safetensors")
    assert exactly(torchcask.load_state(tmp_path / "b.cask")) == exactly(expected)
    back = load_file(tmp_path / "c.safetensors")
    assert exactly({name: back[name] for name in expected}) == exactly(expected)
    assert safe_open(tmp_path / "c.safetensors", "pt").metadata() == {"format": "pt", "step": "7"}


def file_of(header, data=b"", size=0):
    text = (header if isinstance(header, str) else json.dumps(header)).encode().ljust(size)
    return io.BytesIO(len(text).to_bytes(8, "little") + text + data)


def entry(start, end, shape=(1,), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize("start", [b"PK", b"{", b"\x80\x02"])
def test_the_size_of_a_header_may_look_like_another_format(start, path):
    size = int.from_bytes(start, "little")
    torchcask.convert(file_of({"w": entry(0, 1)}, b"\7", size), path)
    assert torchcask.load_state(path) == {"w": 7}


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (file_of({"w": entry(0, 1)}), "its header describes"),
        (file_of({"w": entry(0, 1)}, b"ab"), "its header describes"),
        (file_of({"a": entry(0, 1), "b": entry(0, 1)}, b"ab"), "does not fit its place"),
        (file_of({"w": entry(0, 1, [2**40, 2**40])}, b"a"), "does not fit its place"),
        (file_of({"w": entry(0, 1, [-1, -1])}, b"a"), "unreadable"),
        (file_of('{"w": {}, "w": {}}'), "a name twice"),
        (io.BytesIO(save({"w": torch.ones(1)})[:30]), "cut short"),
    ],
)
def test_damage_is_refused(file, message, path):
    with pytest.raises(torchcask.DamagedError, match=message):
        torchcask.convert(file, path)


@pytest.fixture
def index(tmp_path):
    files = {"a": "m-1.safetensors", "b": "m-2.safetensors", "c": "m-1.safetensors"}
    save_file({"a": torch.ones(2), "c": torch.ones(3)}, tmp_path / "m-1.safetensors")
    save_file({"b": torch.zeros(1)}, tmp_path / "m-2.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 24}, "weight_map": files}, indent=2))
    return index


def test_shards_are_joined_in_the_order_of_their_index(index, path):
    expected = exactly({"a": torch.ones(2), "b": torch.zeros(1), "c": torch.ones(3)})
    index.write_bytes(codecs.BOM_UTF8 + b"\r\n" + index.read_bytes().replace(b"\n", b"\r\n"))
    for src in (index, index.parent):
        torchcask.convert(src, path, force=True)
        assert exactly(torchcask.load_state(path)) == expected


def test_a_folder_with_both_forms_is_not_guessed_at(index, path):
    save_file({"a": torch.zeros(2)}, index.parent / "model.safetensors")
    with pytest.raises(torchcask.ForeignFileError, match="on their file"):
        torchcask.convert(index.parent, path)


def test_a_missing_foreign_or_unfetched_shard_is_named(index, path):
    second = index.parent / "m-2.safetensors"
    for harm, error, message in (
        (second.unlink, torchcask.DamagedError, "is missing"),
        (lambda: save_file({"z": torch.ones(1)}, second), torchcask.DamagedError, "lacks 'b'"),
        (lambda: second.write_text("version git-lfs"), torchcask.ForeignFileError, "git lfs pull"),
    ):
        harm()
        with pytest.raises(error, match=rf"m-2\.safetensors.*{message}"):
            torchcask.convert(index, path)


@pytest.mark.parametrize("name", ["../m.safetensors", "/etc/passwd", "..", "a\\b", "s3://a/b"])
def test_an_index_names_nothing_outside_its_folder(index, path, name):
    index.write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(torchcask.ForeignFileError, match="no plain file names"):
        torchcask.convert(index, path)


@pytest.mark.tools
def test_a_remote_file_takes_few_requests():
    data = save({str(number): torch.ones(5000) for number in range(200)})
    with Files(lambda _: data) as server:
        torchcask.convert(server.url, io.BytesIO())
    assert len(server.log) <= 4


@pytest.mark.slow
@pytest.mark.tools
def test_what_transformers_shards_and_reads(tmp_path):
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(hidden_size=48, intermediate_size=64, num_hidden_layers=2))
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    torchcask.convert(tmp_path / "sharded", tmp_path / "bert.cask")
    model.config.save_pretrained(tmp_path / "whole")
    torchcask.convert(tmp_path / "bert.cask", tmp_path / "whole/model.safetensors")
    back = BertModel.from_pretrained(tmp_path / "whole")
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=0)
