"""One block of a storage to its smallest form, and back."""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from torchcask.archive.compact.planes import (
    UNSIGNED,
    PlaneReader,
    Planes,
    Words,
    encode_words,
    stored_as_is,
    undecodable,
)
from torchcask.errors import DamagedError
from torchcask.records.interface import FETCH_AGAIN
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.compact import Block, Method

_GAP_SIZE = 4
# The changed words are listed if at most one in so many has changed.
_RARE = 4
# If the difference is at most one in so many of a block's bytes, nothing else is tried.
_SMALL_ENOUGH = 16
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
        return Block(self.method, xxh3_64_digest(decoded), self.planes.entries, self.changes)


def unencoded(data: memoryview) -> Encoded:
    return Encoded("whole", stored_as_is(data))


def encode_block(data: memoryview, base: memoryview | None, kind: WordType) -> Encoded:
    """`base` is as long as `data`."""
    words = np.frombuffer(data, UNSIGNED[kind.size])
    forms = []
    if base is not None:
        forms.append(_against(words, np.frombuffer(base, words.dtype)))
    if not forms or forms[0].planes.size * _SMALL_ENOUGH > len(data):
        forms.insert(0, Encoded("whole", encode_words(words, kind.has_exponent)))
    return min(forms, key=lambda form: form.planes.size)


def _against(words: Words, base: Words) -> Encoded:
    differs = words != base
    count = int(np.count_nonzero(differs))
    if not count:
        return Encoded("same", Planes((), ()))
    if count * _RARE > len(words):
        return Encoded("difference", encode_words(_zigzag(words - base)))
    positions = np.flatnonzero(differs)
    gaps = np.diff(positions, prepend=0).astype(UNSIGNED[_GAP_SIZE])
    steps = _zigzag(words[positions] - base[positions])
    return Encoded("changes", encode_words(gaps).followed_by(encode_words(steps)), count)


def decode_block(block: Block, stored: memoryview, word_size: int, target: memoryview) -> None:
    """Fills `target`, and checks it. If the block uses a base, `target` holds the base's bytes."""
    words = np.frombuffer(target, UNSIGNED[word_size])
    reader = PlaneReader(block.planes, stored)
    if block.method == "whole":
        reader.decode_words(len(words), word_size, into=words)
    elif block.method == "difference":
        words += _unzigzag(reader.decode_words(len(words), word_size))
    elif block.method == "changes":
        positions = np.cumsum(reader.decode_words(block.changes, _GAP_SIZE), dtype=np.int64)
        if not block.changes or positions[-1] >= len(words):
            raise undecodable()
        words[positions] += _unzigzag(reader.decode_words(block.changes, word_size))
    if xxh3_64_digest(target) != block.checksum:
        raise DamagedError(f"has a block that fails its checksum. {FETCH_AGAIN}")


def _zigzag(steps: Words) -> Words:
    """0, -1, 1, -2 become 0, 1, 2, 3, so that a small step either way has no high bits."""
    signs = steps.view(f"<i{steps.itemsize}") >> 8 * steps.itemsize - 1
    folded: Words = steps + steps
    folded ^= signs.view(steps.dtype)
    return folded


def _unzigzag(folded: Words) -> Words:
    steps: Words = folded & 1
    np.negative(steps, out=steps)
    steps ^= folded >> 1
    return steps
