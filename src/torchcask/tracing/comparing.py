"""Whether the stored model has done what the original did."""

from collections.abc import Mapping
from typing import Any

import torch

from torchcask.modules.builtins import equals

# As a share of the largest element. The stored code makes the model's own calls, but a library may
# take another route while it is traced, such as attention with a mask in place of a flag.
_TOLERANCE = 1e-3
_TOLERANCE_OF_16_BITS = 0.1


def difference(
    found: Mapping[str, Any], expected: Mapping[str, Any], leeway: float = 1.0
) -> str | None:
    """`leeway` scales the tolerance."""
    for name in found.keys() ^ expected.keys():
        return f"{name} is {'missing' if name in expected else 'not in the original'}"
    for name, value in expected.items():
        fault = _difference(found[name], value, leeway)
        if fault:
            return f"{name} {fault}"
    return None


def _difference(found: Any, expected: Any, leeway: float) -> str | None:
    if isinstance(expected, torch.nn.Module):
        return None
    if isinstance(expected, float) and isinstance(found, float):
        found, expected = torch.tensor([found, expected], dtype=torch.float64)
    if not isinstance(expected, torch.Tensor):
        return None if equals(found, expected) else f"is {found!r:.80}, and not {expected!r:.80}"
    if not isinstance(found, torch.Tensor):
        return "is no tensor"
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"is {_type(found)}, and not {_type(expected)}"
    found, expected = _dense(found), _dense(expected)
    if torch.equal(found, expected):
        return None
    if not (expected.is_floating_point() or expected.is_complex()):
        return "has other values"
    tolerance = leeway * (_TOLERANCE if expected.element_size() > 2 else _TOLERANCE_OF_16_BITS)
    wide = torch.promote_types(expected.dtype, torch.float32)
    found, expected = found.to(wide), expected.to(wide)
    # A mask's huge values must not hide an error in the others.
    ordinary = expected.abs().nan_to_num(0, 0, 0)
    scale = ordinary.masked_fill(ordinary > 1e30, 0).max().item()
    if torch.allclose(found, expected, tolerance, tolerance * scale, equal_nan=True):
        return None
    return f"differs by up to {(found - expected).abs().nan_to_num().max().item():.3g}"


def _type(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return dense.float() if dense.is_floating_point() and dense.element_size() == 1 else dense
