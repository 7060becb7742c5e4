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
from torchcask.schema.compact import EXPONENT, HALVES, NIBBLES, SPARSE

Words: TypeAlias = "np.ndarray[Any, Any]"

UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}
# Of the top 16 bits of a bfloat16 or a float32, these are the sign and the mantissa.
_SIGN_AND_MANTISSA = np.uint16(0x807F).view(np.int16)
_EXPONENT_UNIT = np.uint16(0x80)
# A plane that stays above this share of its size is not worth the time to decode it.
_WORTHWHILE = 0.99
# A plane of at least so many bytes is packed before zstd sees it, if a sample shows a way.
_FEWEST_PACKED = 32 << 10
_SAMPLE_STEP = 61
# If a share between these is not zero, runs of zeros are so many that zstd is slow to match them.
_LEAST_SPARSE = 0.01
_MOST_SPARSE = 0.2
# Nibbles serve if at most one byte in so many does not fit.
_RARE_OUTLIERS = 1024
_LARGEST_NIBBLE = 15
_OUTLIER = np.dtype([("position", "<u4"), ("value", "u1")])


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
    if words.itemsize == 1:
        return _packed(words, workspace) or _compressed(words, workspace)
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
    return planes if planes.size < words.nbytes else stored_as_is(words.view(np.uint8).data)


def _compressed(plane: Words, workspace: Workspace) -> Planes:
    frame = workspace.compressor.compress(plane.data)
    return stored_as_is(frame if len(frame) < _WORTHWHILE * len(plane) else plane.data)


def _packed(plane: Words, workspace: Workspace) -> Planes | None:
    """zstd's time goes by the number of bytes, so it is given fewer."""
    if len(plane) < _FEWEST_PACKED or len(plane) % 2:
        return None
    sample = plane[::_SAMPLE_STEP].copy()
    if _LEAST_SPARSE < np.count_nonzero(sample) / len(sample) < _MOST_SPARSE:
        return _as_sparse(plane, workspace)
    return _as_nibbles(plane, sample, workspace)


def _as_sparse(plane: Words, workspace: Workspace) -> Planes | None:
    """The pairs of bytes that are not zero, as few are in the high bytes of small differences."""
    pairs = plane.view(UNSIGNED[2])
    is_kept = pairs != 0
    if 2 * np.count_nonzero(is_kept) > len(pairs):
        return None
    bitmap = _compressed(np.packbits(is_kept), workspace)
    kept = _compressed(pairs.take(np.flatnonzero(is_kept)).view(np.uint8), workspace)
    return Planes((SPARSE,), ()).followed_by(bitmap).followed_by(kept)


def _as_nibbles(plane: Words, sample: Words, workspace: Workspace) -> Planes | None:
    """If nearly all are among 16 neighbouring values."""
    lowest = max(int(sample.max()) - _LARGEST_NIBBLE, 0)
    if np.count_nonzero(sample < lowest) * _RARE_OUTLIERS > 2 * len(sample):
        return None
    nibbles = plane - np.uint8(lowest)
    positions = np.flatnonzero(nibbles > _LARGEST_NIBBLE)
    if len(positions) * _RARE_OUTLIERS > len(plane):
        return None
    outliers = np.empty(len(positions), _OUTLIER)
    outliers["position"] = positions
    outliers["value"] = plane[positions]
    nibbles[positions] = 0
    first, second = nibbles.reshape(2, -1)
    second *= 16
    first |= second
    preamble = stored_as_is(bytes([lowest]) + outliers.tobytes())
    return Planes((NIBBLES,), ()).followed_by(preamble).followed_by(_compressed(first, workspace))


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
            return self._plane(self._take(entry), count, word_size, into)
        if entry in (NIBBLES, SPARSE) and word_size == 1 and count % 2 == 0:
            unpack = self._from_nibbles if entry == NIBBLES else self._from_sparse
            return unpack(self.scratch(count, 1) if into is None else into)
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

    def _from_nibbles(self, plane: Words) -> Words:
        preamble = self._take(next(self._entries, 0))
        if len(preamble) % _OUTLIER.itemsize != 1:
            raise undecodable()
        outliers = np.frombuffer(preamble[1:], _OUTLIER)
        first, second = plane.reshape(2, -1)
        packed = self._next_plane(len(first), 1)
        np.bitwise_and(packed, _LARGEST_NIBBLE, out=first)
        np.right_shift(packed, 4, out=second)
        plane += np.uint8(preamble[0])
        try:
            plane[outliers["position"]] = outliers["value"]
        except IndexError:
            raise undecodable() from None
        return plane

    def _from_sparse(self, plane: Words) -> Words:
        pairs = plane.view(UNSIGNED[2])
        bitmap = self._next_plane((len(pairs) + 7) // 8, 1)
        positions = np.flatnonzero(np.unpackbits(bitmap, count=len(pairs)).view(bool))
        pairs.fill(0)
        pairs[positions] = self._next_plane(len(positions), 2)
        return plane

    def _next_plane(self, count: int, word_size: int) -> Words:
        return self._plane(self._take(next(self._entries, 0)), count, word_size, None)

    def _take(self, size: int) -> memoryview:
        if size <= 0:
            raise undecodable()
        taken = self._data[:size]
        self._data = self._data[size:]
        return taken

    def _plane(self, stored: memoryview, count: int, word_size: int, into: "Words | None") -> Words:
        if len(stored) == count * word_size:
            words = np.frombuffer(stored, UNSIGNED[word_size])
            if into is None:
                return words
            into[:] = words
            return into
        words = self.scratch(count, word_size) if into is None else into
        try:
            if zstandard.frame_content_size(stored) != words.nbytes:
                raise undecodable()
            # This stops where the memory ends, whatever the frame goes on to hold.
            size = self._workspace.decompressor.stream_reader(stored).readinto(words)
        except zstandard.ZstdError:
            raise undecodable() from None
        if size != words.nbytes:
            raise undecodable()
        return words
