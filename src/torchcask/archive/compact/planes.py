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

from torchcask.errors import DamagedError
from torchcask.records.interface import FETCH_AGAIN
from torchcask.schema.compact import EXPONENT, HALVES

Words: TypeAlias = "np.ndarray[Any, Any]"

UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}
# Of the top 16 bits of a bfloat16 or a float32, these are the sign and the mantissa.
_SIGN_AND_MANTISSA = np.uint16(0x807F).view(np.int16)
_EXPONENT_UNIT = np.uint16(0x80)
# Little more than zstd's entropy coder. In weights, matches are chance, and cost room and time.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, compression_level=1, window_log=17, hash_log=6, min_match=7
)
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


def encode_words(words: Words, has_exponent: bool = False) -> Planes:
    """`has_exponent` says that the top bit is a sign, and the next eight are an exponent."""
    as_is = stored_as_is(words.view(np.uint8).data)
    if words.itemsize == 1:
        frame = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compress(words.data)
        return stored_as_is(frame) if len(frame) < _WORTHWHILE * words.nbytes else as_is
    if has_exponent and words.itemsize == 2:
        cut = EXPONENT
        low = encode_words((words >> 8 & 0x80 | words & 0x7F).astype(np.uint8))
        high = encode_words((words >> 7).astype(np.uint8))
    else:
        cut = HALVES
        half = UNSIGNED[words.itemsize // 2]
        low = encode_words(words.astype(half))
        high = encode_words((words >> 8 * half.itemsize).astype(half), has_exponent)
    both = Planes((cut,), ()).followed_by(low).followed_by(high)
    return both if both.size < words.nbytes else as_is


def undecodable() -> DamagedError:
    return DamagedError(f"has a block that cannot be decoded. {FETCH_AGAIN}")


class PlaneReader:
    """Decodes one tree of a block's planes after another. The bytes have not been checked."""

    def __init__(self, entries: tuple[int, ...], data: memoryview) -> None:
        self._entries: Iterator[int] = iter(entries)
        self._data = data

    def decode_words(self, count: int, word_size: int, into: "Words | None" = None) -> Words:
        """Without `into`, the result may be a view of the stored bytes."""
        dtype = UNSIGNED[word_size]
        entry = next(self._entries, None)
        if entry is not None and entry > 0:
            words = np.frombuffer(self._plane(entry, count * word_size), dtype)
            if into is None:
                return words
            into[:] = words
            return into
        if not (entry == HALVES and word_size > 1) and not (entry == EXPONENT and word_size == 2):
            raise undecodable()
        low = self.decode_words(count, word_size // 2)
        high = self.decode_words(count, word_size // 2)
        if entry == EXPONENT:
            # Widening a signed byte carries its top bit to the top of the word.
            low = (low.view(np.int8) & _SIGN_AND_MANTISSA).view(dtype)
        unit = _EXPONENT_UNIT if entry == EXPONENT else dtype.type(1 << 4 * word_size)
        words = np.multiply(high, unit, out=into, dtype=dtype)
        words |= low
        return words

    def _plane(self, stored_size: int, size: int) -> bytes | memoryview:
        stored = self._data[:stored_size]
        self._data = self._data[stored_size:]
        if stored_size == size:
            return stored
        try:
            # zstd allocates the size that a frame states, and stops there.
            if zstandard.frame_content_size(stored) == size:
                return zstandard.ZstdDecompressor().decompress(stored, allow_extra_data=False)
        except zstandard.ZstdError:
            pass
        raise undecodable()
