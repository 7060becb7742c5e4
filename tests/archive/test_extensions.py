"""A reader skips an optional extension and carries it along, and refuses a required one by name."""

import io

import pytest
import torch

import torchcask
from tests.support.forging import EXTENSION_RECORDS, forged, records_of, setting, with_extension
from tests.support.small import FORMATS, mlp, saved, saved_state
from torchcask.cli.diff import differences
from torchcask.cli.report import summary_lines
from torchcask.cli.summary import summarize

X = torch.ones(3, 4)


@pytest.mark.parametrize(("layout", "encoding"), FORMATS)
def test_an_optional_extension_loads_and_survives_convert(layout, encoding, path):
    data = with_extension(saved(mlp(), files={"notes": "text"}))
    torchcask.convert(io.BytesIO(data), path, layout=layout, encoding=encoding)
    assert torch.equal(torchcask.load(path)(X), mlp().module()(X))
    torchcask.convert(path, back := io.BytesIO())
    assert records_of(back.getvalue()).items() >= EXTENSION_RECORDS.items()
    with torchcask.open(path) as archive, torchcask.open(io.BytesIO(data)) as original:
        archive.verify()
        assert "  example.made-up  12 B" in summary_lines(summarize(archive), False)
        assert not list(differences(original, archive, lambda _: None))


def test_state_can_have_one_too():
    assert torchcask.load_state(io.BytesIO(with_extension(saved_state({"step": 7})))) == {"step": 7}


def test_a_changed_file_goes_without_it_and_says_so(path):
    data = with_extension(saved({"forward": mlp(), "other": mlp(seed=1)}))
    for change in (
        lambda: torchcask.save(torchcask.load(io.BytesIO(data)), path),
        lambda: torchcask.convert(io.BytesIO(data), path, program="other", force=True),
    ):
        with pytest.warns(torchcask.CaskWarning, match="'example.made-up' is left out"):
            change()
        assert not EXTENSION_RECORDS.keys() & records_of(path.read_bytes()).keys()


def test_damage_to_it_is_found_by_verify_and_convert_and_stops_no_load():
    data = with_extension(saved(mlp())).replace(b"some kernels", b"same kernels")
    torchcask.load(io.BytesIO(data))
    with pytest.raises(torchcask.DamagedError, match="extensions/0-0"):
        torchcask.open(io.BytesIO(data)).verify()
    with pytest.raises(torchcask.DamagedError, match="extensions/0-0"):
        torchcask.convert(io.BytesIO(data), io.BytesIO())


@pytest.mark.parametrize(
    "changes",
    [{}, {"dictionaries": []}, {"storages": [[64, "cpu", "example.made-up", {"level": 3}]]}],
    ids=["alone", "with a new field", "with another way to keep storages"],
)
def test_a_required_extension_is_refused_by_name(changes):
    data = with_extension(saved(mlp()), required=True, **changes)
    readers = [torchcask.open, torchcask.load, torchcask.load_exported, torchcask.load_state]
    for read in (*readers, lambda file: torchcask.convert(file, io.BytesIO())):
        with pytest.raises(torchcask.VersionError, match=r"'example\.made-up'.*Upgrade torchcask"):
            read(io.BytesIO(data))


def test_an_optional_extension_cannot_change_what_a_reader_must_understand():
    data = with_extension(saved(mlp()))
    for edit in (
        setting("storages", 0, 2, to="example.made-up"),
        setting("dictionaries", to=[]),
        setting("extensions", 0, "sizes", to=[13, 0]),
    ):
        with pytest.raises(torchcask.InvalidError):
            torchcask.open(forged(data, manifest=edit))
