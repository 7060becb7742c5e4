"""Compact files that were damaged, or that no `save` would write."""

import io
import json
from base64 import b64encode

import pytest
import torch
import zstandard
from xxhash import xxh3_64_digest

import torchcask
from tests.support.compact import TABLE, table_of, tuned, with_table
from tests.support.forging import packed, records_of, setting
from tests.support.small import saved_state
from tests.support.states import exactly
from torchcask import DamagedError, InvalidError, LimitError
from torchcask.schema.compact import COMPACT_BLOCK

torch.manual_seed(0)
OLD = {name: torch.randn(600) for name in ("same", "moved", "stepped")}
BASE = saved_state(OLD)
NEW = OLD | {
    "moved": tuned(OLD)["moved"],
    "stepped": tuned(OLD, 0.02)["stepped"],
    "new": torch.randn(1200).bfloat16(),
}
FILE = saved_state(NEW, base=io.BytesIO(BASE), compress=True)


def load(file):
    return torchcask.load_state(file, base=io.BytesIO(BASE))


def test_the_file_has_every_method():
    blocks = [storage[3] for storage in table_of(FILE)["storages"]]
    assert [each[0][0] if each else None for each in blocks] == [
        None,
        "difference",
        "changes",
        "whole",
    ]


def test_no_changed_byte_gives_a_wrong_weight_or_passes_verify():
    expected = exactly(NEW)
    for at in range(len(FILE)):
        data = bytearray(FILE)
        data[at] ^= 1 << at % 8
        with pytest.raises(torchcask.CaskError):
            torchcask.open(io.BytesIO(data), base=io.BytesIO(BASE)).verify()
        try:
            found = load(io.BytesIO(data))
        except torchcask.CaskError:
            continue
        assert FILE[at] == 0  # It was padding.
        assert exactly(found) == expected


def test_damage_names_the_weight():
    data = bytearray(FILE)
    data[FILE.index(records_of(FILE)["storages/3"]) + 5] ^= 1
    with pytest.raises(DamagedError, match="weight 'new' has a block that fails its checksum"):
        load(io.BytesIO(data))


@pytest.mark.parametrize(
    ("keys", "value", "error", "message"),
    [
        (("base",), None, InvalidError, "refers to a base, and it has none"),
        (("base", 0), "x" * 5000, LimitError, "name of its base"),
        (("storages",), [], InvalidError, "does not list them"),
        (("storages", 0, 1), 3, InvalidError, "no storage of the base number 3"),
        (("storages", 0, 1), -1, InvalidError, "no storage of the base number -1"),
        (("storages", 0, 1), None, InvalidError, "does not fit its blocks"),
        (("storages", 1, 1), 0, DamagedError, "fails its checksum"),
        (("storages", 1, 1), None, InvalidError, "no base to use"),
        (("storages", 1, 2), 3, InvalidError, "impossible size of word"),
        (("storages", 1, 2), 2, DamagedError, "cannot be decoded"),
        (("storages", 1, 3, 0, 0), "other", InvalidError, "does not fit the schema"),
        (("storages", 1, 3, 0, 2), [2**70], InvalidError, "larger than what it stands for"),
        (("storages", 1, 3, 0, 2), [0] * 99, InvalidError, "larger than what it stands for"),
        (("storages", 1, 3, 0, 2), [1], InvalidError, "no record for its blocks"),
        (("storages", 2, 3, 0, 3), 2**40, InvalidError, "larger than what it stands for"),
        (("storages", 2, 3, 0, 3), 0, DamagedError, "cannot be decoded"),
        (("storages", 2, 3, 0, 3), 600, DamagedError, "cannot be decoded"),
    ],
)
def test_a_forged_table_is_refused(keys, value, error, message):
    setting(*keys, to=value)(table := table_of(FILE))
    with pytest.raises(error, match=message):
        load(with_table(records_of(FILE), json.dumps(table).encode()))


def forged_zeros(size, frame):
    """A file of one storage of `size` bytes, each block of which is this frame."""
    records = records_of(saved_state(torch.zeros(COMPACT_BLOCK, dtype=torch.uint8), compress=True))
    count = size // COMPACT_BLOCK
    table = json.loads(records[TABLE])
    checksum = b64encode(xxh3_64_digest(frame + bytes(COMPACT_BLOCK))).decode()
    table["storages"][0][3] = [["whole", checksum, [len(frame)]]] * count
    records["storages/0"] = frame * count
    records["manifest.json"] = records["manifest.json"].replace(b"%d" % COMPACT_BLOCK, b"%d" % size)
    return with_table(records, json.dumps(table).encode())


def test_a_small_file_cannot_claim_much_memory():
    frame = zstandard.compress(bytes(COMPACT_BLOCK))
    assert not torchcask.load_state(forged_zeros(3 * COMPACT_BLOCK, frame)).any()
    with pytest.raises(LimitError, match="the size of its compressed storages"):
        torchcask.open(forged_zeros(1 << 34, frame))


@pytest.mark.parametrize("size", [COMPACT_BLOCK - 1, COMPACT_BLOCK + 1, 1 << 28])
def test_a_frame_must_have_its_blocks_size(size):
    with pytest.raises(DamagedError, match="cannot be decoded"):
        torchcask.load_state(forged_zeros(COMPACT_BLOCK, zstandard.compress(bytes(size))))


def test_a_small_file_cannot_multiply_its_base():
    base = saved_state(torch.randn(1 << 20))
    weight = torchcask.load_state(io.BytesIO(base))
    records = records_of(saved_state(weight, base=io.BytesIO(base)))
    table = json.loads(records[TABLE])
    manifest = json.loads(records["manifest.json"])
    table["storages"] *= 1000
    manifest["storages"] *= 1000
    records |= {f"storages/{row}": b"" for row in range(1000)}
    records["manifest.json"] = json.dumps(manifest, separators=(",", ":")).encode()
    with pytest.raises(LimitError, match="what it takes from its base"):
        torchcask.open(with_table(records, json.dumps(table).encode()), base=io.BytesIO(base))


@pytest.mark.slow
@pytest.mark.parametrize("compress", [False, True])
def test_a_save_stays_within_that_limit(compress):
    base = saved_state(weight := torch.randn(8 << 20))
    state = [weight.clone() for _ in range(7)]
    data = saved_state(state, base=io.BytesIO(base), compress=compress)
    found = torchcask.load_state(io.BytesIO(data), base=io.BytesIO(base))
    assert all(torch.equal(each, weight) for each in found)


def test_verify_checks_the_digest_that_later_files_rely_on():
    setting("storages", 3, 0, to="0" * 32)(table := table_of(FILE))
    file = with_table(records_of(FILE), json.dumps(table).encode())
    with pytest.raises(DamagedError, match="weight 'new' fails its digest"):
        torchcask.open(file, base=io.BytesIO(BASE)).verify()


def test_a_reference_must_have_the_size_of_the_bases_storage():
    records = records_of(FILE)
    records["manifest.json"] = records["manifest.json"].replace(b"[2400,", b"[2404,", 1)
    with pytest.raises(InvalidError, match="does not fit the one that it has in the base"):
        load(packed(records))


def test_a_block_must_start_inside_the_bases_storage():
    old = {"long": torch.randn(COMPACT_BLOCK // 2), "short": torch.randn(COMPACT_BLOCK // 4)}
    base = io.BytesIO(saved_state(old))
    data = saved_state({"long": tuned(old, 0.01)["long"]}, base=base, compress=True)
    setting("storages", 0, 1, to=1)(table := table_of(data))
    with pytest.raises(InvalidError, match="does not fit the one that it has in the base"):
        torchcask.load_state(with_table(records_of(data), json.dumps(table).encode()), base=base)


def test_a_missing_table_is_refused():
    records = records_of(FILE)
    del records[TABLE]
    with pytest.raises(InvalidError, match="has no record"):
        load(packed(records))
