import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchcask.archive.compact.blocks import WordType, decode_block, encode_block
from torchcask.archive.compact.workspaces import Workspace
from torchcask.schema.compact import NIBBLES, SPARSE

KINDS = [WordType(size) for size in (1, 2, 4, 8)] + [WordType(2, True), WordType(4, True)]


def through(words, base, kind):
    """The block, after checking that it decodes to the words."""
    data = words.view("u1").data
    encoded = encode_block(data, None if base is None else base.view("u1").data, kind, Workspace())
    block = encoded.block(data)
    target = bytearray(base.tobytes() if block.uses_base else b"\xa5" * words.nbytes)
    stored = memoryview(bytearray(b"".join(encoded.planes.data)))
    decode_block(block, stored, kind.size, memoryview(target), Workspace())
    assert target == words.tobytes()
    assert len(stored) == block.stored_size <= words.nbytes
    return block


@settings(max_examples=300)
@given(
    kind=st.sampled_from(KINDS),
    count=st.sampled_from([1, 2, 3, 999, 32768, 65536, 70001]),
    spreads=st.lists(st.sampled_from([1, 2, 16, 17, 256]), min_size=8, max_size=8),
    changed=st.sampled_from([None, 0, 0.0005, 0.01, 0.24, 0.26, 1]),
    step=st.sampled_from([1, 100, 2**62]),
    seed=st.integers(0, 1000),
)
def test_any_words_come_back(kind, count, spreads, changed, step, seed):
    random = np.random.default_rng(seed)
    planes = [random.integers(0, spread, count) + random.integers(256) for spread in spreads]
    words = np.stack(planes[: kind.size], 1).astype("u1").view(f"u{kind.size}").ravel()
    steps = random.integers(-step, step + 1, count).astype(words.dtype)
    moved = words + steps * (random.random(count) < (changed or 0))
    through(moved, None if changed is None else words, kind)


def test_every_bfloat16_comes_back_among_ordinary_ones():
    ordinary = (np.random.default_rng(0).normal(size=1 << 20).astype("f4").view("u4") >> 16).astype(
        "u2"
    )
    for part in np.arange(1 << 16, dtype="u2").reshape(512, -1).T:
        words = ordinary.copy()
        words[1 : 61 * len(part) : 61] = part  # where the sample does not look
        assert NIBBLES in through(words, None, WordType(2, True)).planes


@given(
    count=st.integers(32768, 40000).map(lambda pairs: 2 * pairs),
    share=st.floats(0.05, 0.15),
    seed=st.integers(0, 1000),
)
def test_bytes_that_are_mostly_zero_come_back(count, share, seed):
    random = np.random.default_rng(seed)
    words = random.integers(1, 256, count, "u1") * (random.random(count) < share)
    assert through(words, None, WordType()).planes[0] == SPARSE


def test_noise_does_not_grow_where_its_sample_is_mostly_zero():
    words = np.random.default_rng(0).integers(0, 256, (2000, 61), "u1")
    words[200:, 0] = 0
    assert through(words.ravel(), None, WordType()).planes == (words.size,)


@pytest.mark.parametrize("kind", KINDS)
def test_a_difference_is_kept_only_where_it_is_smaller(kind):
    noise = np.random.default_rng(0).integers(0, 256, 1 << 19, "u1").view(f"u{kind.size}")
    sparse = noise.copy()
    sparse[::100] -= 1
    assert through(noise, noise, kind).method == "same"
    assert through(noise + 1, noise, kind).method == "difference"
    assert through(sparse, noise, kind).method == "changes"
    assert through(np.zeros_like(noise), noise, kind).method == "whole"
    assert through(noise, None, kind).planes == (noise.nbytes,)
