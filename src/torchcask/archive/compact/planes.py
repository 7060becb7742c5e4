"""Unsigned words as planes of bytes, each compressed where that shrinks it.

A weight's exponent takes few values and its mantissa is noise, so the two compress well only apart.
Words are cut in two until they are bytes. Where no byte of a word shrinks, the word is kept uncut,
and then costs nothing to put together.

The code multiplies where it could shift, because NumPy's shifts of short words are slower.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import zstandard

from torchcask.archive.compact.workspaces import Workspace
from torchcask.errors import DamagedError
from torchcask.records.interface import FETCH_AGAIN
from torchcask.schema.compact import EXPONENT, HALVES

Words: TypeAlias = "np.ndarray[Any, Any]"

UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}
# Of the top 16 bits of a bfloat16 or a float32, these are the sign and the mantissa.
_SIGN_AND_MANTISSA = np.uint16(0x807F).view(np.int16)
_EXPONENT_UNIT = np.uint16(0x80)
# A plane that stays above this share of its size is not worth the time to decode it.
_WORTHWHILE = 0.99


class Planes(NamedTuple):
    """Encoded words."""

    entries: tuple[int, ...]  # for `Block.planes`
    data: tuple[bytes | memoryview, ...]  # for each size among them

    @property
    def size(self) -> int:
        return sum(map(len, self.data))

    def followed_by(self, other: "Planes") -> "Planes":
        return Planes(self.entries + other.entries, self.data + other.data)


def stored_as_is(data: bytes | memoryview) -> Planes:
    return Planes((len(data),), (data,))


def encode_words(words: Words, workspace: Workspace, has_exponent: bool = False) -> Planes:
    """`has_exponent` says that the top bit is a sign, and the next eight are an exponent."""
    as_is = stored_as_is(words.view(np.uint8).data)
    if words.itemsize == 1:
        frame = workspace.compressor.compress(words.data)
        return stored_as_is(frame) if len(frame) < _WORTHWHILE * words.nbytes else as_is
    half = UNSIGNED[words.itemsize // 2]
    low = words.astype(half)
    if has_exponent and words.itemsize == 2:
        cut = EXPONENT
        # The sign takes the place of the exponent's lowest bit.
        low &= 0x7F
        low |= (words >= 0x8000).view(half) * half.type(0x80)
        high = (words >> 7).astype(half)
    else:
        cut = HALVES
        high = (words >> 8 * half.itemsize).astype(half)
    planes = Planes((cut,), ()).followed_by(encode_words(low, workspace))
    planes = planes.followed_by(encode_words(high, workspace, has_exponent))
    return planes if planes.size < words.nbytes else as_is


def undecodable() -> DamagedError:
    return DamagedError(f"has a block that cannot be decoded. {FETCH_AGAIN}")


class PlaneReader:
    """Decodes one tree of a block's planes after another. The bytes have not been checked."""

    def __init__(self, entries: tuple[int, ...], data: memoryview, workspace: Workspace) -> None:
        self._entries: Iterator[int] = iter(entries)
        self._data = data
        self._workspace = workspace

    def scratch(self, count: int, word_size: int) -> Words:
        return np.frombuffer(self._workspace.scratch(count * word_size), UNSIGNED[word_size])

    def decode_words(self, count: int, word_size: int, into: "Words | None" = None) -> Words:
        """Without `into`, the result is in scratch memory or in the stored bytes."""
        entry = next(self._entries, None)
        if entry is not None and entry > 0:
            return self._plane(entry, count, word_size, into)
        if not (entry == HALVES and word_size > 1) and not (entry == EXPONENT and word_size == 2):
            raise undecodable()
        words = self.scratch(count, word_size) if into is None else into
        low = self.decode_words(count, word_size // 2)
        high = self.decode_words(count, word_size // 2)
        if entry == EXPONENT:
            # Widening a signed byte carries its top bit to the top of the word.
            widened = self.scratch(count, word_size)
            signed = widened.view(np.int16)
            np.bitwise_and(low.view(np.int8), _SIGN_AND_MANTISSA, out=signed, dtype=signed.dtype)
            low = widened
        unit = _EXPONENT_UNIT if entry == EXPONENT else words.dtype.type(1 << 4 * word_size)
        np.multiply(high, unit, out=words, dtype=words.dtype)
        words |= low
        return words

    def _plane(self, stored_size: int, count: int, word_size: int, into: "Words | None") -> Words:
        stored = self._data[:stored_size]
        self._data = self._data[stored_size:]
        if stored_size == count * word_size:
            words = np.frombuffer(stored, UNSIGNED[word_size])
            if into is None:
                return words
            into[:] = words
            return into
        words = self.scratch(count, word_size) if into is None else into
        try:
            # This stops where the memory ends, whatever size the frame states.
            size = self._workspace.decompressor.stream_reader(stored).readinto(words)
        except zstandard.ZstdError:
            raise undecodable() from None
        if size != words.nbytes:
            raise undecodable()
        return words
