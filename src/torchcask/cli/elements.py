"""A stored tensor's elements as NumPy's numbers, without torch."""

import functools
from typing import Any

import numpy as np

from torchcask.schema.manifest import View

_NATIVE = ("bool", "float16", "float32", "float64", "complex64", "complex128")
# Exponent bits and bias.
_EIGHT_BIT = {
    "float8_e4m3fn": (4, 7),
    "float8_e4m3fnuz": (4, 8),
    "float8_e5m2": (5, 15),
    "float8_e5m2fnuz": (5, 16),
}


def numbers(block: Any, view: View) -> Any:
    """The block's values, or None for a dtype that only packs bits."""
    name = view.dtype
    if name == "bfloat16":
        values = (block.view("<u2").astype("<u4") << 16).view("<f4")
    elif name in _EIGHT_BIT:
        values = _eight_bit_values(name)[block.view("u1")]
    elif name in _NATIVE or name.removeprefix("u") in ("int8", "int16", "int32", "int64"):
        values = block.view(name)
    else:
        return None
    values = values.astype(np.result_type(values, np.float64))
    values = values.conj() if view.conjugate else values
    return -values if view.negative else values


@functools.cache
def _eight_bit_values(name: str) -> Any:
    exponent_bits, bias = _EIGHT_BIT[name]
    codes = np.arange(256)
    steps = 2 ** (7 - exponent_bits)
    exponent, fraction = np.divmod(codes & 127, steps)
    values = (fraction / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if name.endswith("uz"):
        values[128] = np.nan
    elif name.endswith("fn"):
        values[[127, 255]] = np.nan
    else:
        values[exponent == 31] = np.where(fraction[exponent == 31], np.nan, np.inf)
    return np.where(codes & 128, -values, values)
