"""One block of a storage to its smallest form, and back."""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from torchcask.archive.compact.planes import (
    UNSIGNED,
    PlaneReader,
    Planes,
    Words,
    encode_words,
    stored_as_is,
    undecodable,
)
from torchcask.archive.compact.workspaces import Workspace
from torchcask.errors import DamagedError
from torchcask.records.interface import FETCH_AGAIN
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.compact import Block, Method

_GAP_SIZE = 4
# The changed words are listed if at most one in so many has changed.
_RARE = 4
# A sample of a block is one in so many stripes, each of so many words.
_SAMPLED = 16
_STRIPE = 2048
_CLEARLY_LESS = 0.9
_PAIRS = {"complex32": "float16", "bcomplex32": "bfloat16", "complex64": "float32"}


class WordType(NamedTuple):
    size: int = 1
    has_exponent: bool = False  # of eight bits, after a sign


def word_type(dtype: str, storage_size: int) -> WordType:
    """How to cut up a storage whose elements have this dtype."""
    dtype = _PAIRS.get(dtype, dtype)
    size = min(ITEM_SIZES[dtype], max(UNSIGNED))
    return WordType() if storage_size % size else WordType(size, dtype in ("bfloat16", "float32"))


class Encoded(NamedTuple):
    method: Method
    planes: Planes
    changes: int = 0

    def block(self, decoded: memoryview) -> Block:
        checksum = xxh3_64()
        for data in (*self.planes.data, decoded):
            checksum.update(data)
        return Block(self.method, checksum.digest(), self.planes.entries, self.changes)


def unencoded(data: memoryview) -> Encoded:
    return Encoded("whole", stored_as_is(data))


def encode_block(
    data: memoryview, base: memoryview | None, kind: WordType, workspace: Workspace
) -> Encoded:
    """`base` is as long as `data`."""
    words = np.frombuffer(data, UNSIGNED[kind.size])
    if base is None:
        return Encoded("whole", encode_words(words, workspace, kind.has_exponent))
    against = _against(words, np.frombuffer(base, words.dtype), workspace)
    if against.method == "same":
        return against
    if len(words) >= _SAMPLED * _STRIPE:
        # A sample often shows that the block would be much larger by itself.
        stripes = words[: len(words) - len(words) % _STRIPE].reshape(-1, _STRIPE)
        sample = stripes[::_SAMPLED].flatten()
        share = encode_words(sample, workspace, kind.has_exponent).size / sample.nbytes
        if against.planes.size < _CLEARLY_LESS * share * len(data):
            return against
    whole = encode_block(data, None, kind, workspace)
    return against if against.planes.size < whole.planes.size else whole


def _against(words: Words, base: Words, workspace: Workspace) -> Encoded:
    differs = words != base
    count = int(np.count_nonzero(differs))
    if not count:
        return Encoded("same", Planes((), ()))
    if count * _RARE > len(words):
        return Encoded("difference", encode_words(_zigzag(words - base), workspace))
    positions = np.flatnonzero(differs)
    gaps = encode_words(np.diff(positions, prepend=0).astype(UNSIGNED[_GAP_SIZE]), workspace)
    steps = encode_words(_zigzag(words[positions] - base[positions]), workspace)
    return Encoded("changes", gaps.followed_by(steps), count)


def decode_block(
    block: Block, stored: memoryview, word_size: int, target: memoryview, workspace: Workspace
) -> None:
    """Fills `target`, and checks it. If the block uses a base, `target` holds the base's bytes."""
    words = np.frombuffer(target, UNSIGNED[word_size])
    checksum = xxh3_64(stored)  # first, since decoding may work in these bytes
    reader = PlaneReader(block.planes, stored, workspace)
    if block.method == "whole":
        reader.decode_words(len(words), word_size, into=words)
    elif block.method == "difference":
        words += _read_steps(reader, len(words), word_size)
    elif block.method == "changes":
        positions = np.cumsum(reader.decode_words(block.changes, _GAP_SIZE), dtype=np.int64)
        if not block.changes or positions[-1] >= len(words):
            raise undecodable()
        words[positions] += _read_steps(reader, block.changes, word_size)
    checksum.update(target)
    if checksum.digest() != block.checksum:
        raise DamagedError(f"has a block that fails its checksum. {FETCH_AGAIN}")


def _zigzag(steps: Words) -> Words:
    """0, -1, 1, -2 become 0, 1, 2, 3, so that a small step either way has no high bits."""
    signs = steps.view(f"<i{steps.itemsize}") >> 8 * steps.itemsize - 1
    steps += steps
    steps ^= signs.view(steps.dtype)
    return steps


def _read_steps(reader: PlaneReader, count: int, word_size: int) -> Words:
    """Decodes them, and undoes `_zigzag`."""
    steps = reader.decode_words(count, word_size)
    signs = np.bitwise_and(steps, 1, out=reader.scratch(count, word_size))
    np.negative(signs, out=signs)
    steps >>= 1
    steps ^= signs
    return steps
