"""The packed weights of torch's quantized layers, to plain values and back.

A packed form is native, and belongs to one quantization engine and processor. So a file has the
weights and settings, and a load packs them again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchcask.errors import InvalidError, UnsupportedError
from torchcask.schema.script import PACKED_CLASSES

_QUANTIZED: Any = torch.ops.quantized


def class_name(packed: Any) -> str:
    return str(packed._type().qualified_name())


def is_packed(value: object) -> bool:
    return isinstance(value, torch.ScriptObject) and class_name(value) in PACKED_CLASSES


def unpack(packed: Any) -> dict[str, Any]:
    """The values that `PACKED_CLASSES` names for the object's class."""
    name = class_name(packed)
    names = PACKED_CLASSES[name].values
    match name.rpartition(".")[2]:
        case "LinearPackedParamsBase":
            values = packed.unpack()
        case "EmbeddingPackedParamsBase":
            values = _unpack_embedding(packed)
        case "CellParamsBase":
            values = _unpack_cell(packed)
        case _:
            values = [*packed.unpack(), *(getattr(packed, setting)() for setting in names[2:])]
    return dict(zip(names, values, strict=True))


def _unpack_embedding(packed: Any) -> list[Any]:
    """The weight is kept as bytes, since a file has no tensors of four bits an element."""
    weight = packed.unpack()
    rows = weight.int_repr().view(len(weight), -1)
    return [
        rows,
        weight.q_per_channel_scales(),
        weight.q_per_channel_zero_points(),
        packed.bit_rate(),
    ]


def _unpack_cell(packed: Any) -> list[Any]:
    (kind, biases, _, flags, layers), _ = packed.__getstate__()
    if kind == "quantized_dynamic":
        return [*layers, *biases, bool(flags and flags[0])]
    if kind == "quantized_fp16":
        return [*layers, None, None, False]
    raise UnsupportedError(
        "its recurrent cell was quantized by torch.jit.quantized, whose weights cannot be "
        "unpacked. Quantize the float model with torch.ao.quantization.quantize_dynamic."
    )


def pack(name: str, values: Sequence[Any]) -> Any:
    """The inverse of `unpack`, for the engine that `torch.backends.quantized` has."""
    if any(isinstance(value, Tensor) and not value.is_cpu for value in values):
        raise UnsupportedError("its quantized layers run only on the CPU. Leave `device` out.")
    try:
        match name.rpartition(".")[2]:
            case "LinearPackedParamsBase":
                return _pack_linear(*values)
            case "EmbeddingPackedParamsBase":
                return _pack_embedding(*values)
            case "CellParamsBase":
                return _pack_cell(*values)
            case short_name:
                return _pack_convolution(3 if short_name.startswith("Conv3d") else 2, *values)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise UnsupportedError(
            f"the engine {torch.backends.quantized.engine!r} cannot pack a quantized layer "
            f"({str(error).strip()[:300]}). Set torch.backends.quantized.engine to the one that "
            "the model was quantized for."
        ) from error


def _check_weights(weight: object, bias: object, rank: int) -> None:
    """torch's packers divide by some sizes, and trust others."""
    has_shape = isinstance(weight, Tensor) and weight.dim() == rank and weight.numel() > 0
    has_fitting_bias = bias is None or (isinstance(bias, Tensor) and bias.dim() == 1)
    if not (has_shape and has_fitting_bias):
        raise InvalidError("the weights of a quantized layer have impossible shapes")


def _pack_linear(weight: Tensor, bias: Tensor | None) -> Any:
    _check_weights(weight, bias, rank=2)
    if bias is not None and len(bias) != len(weight):
        raise InvalidError("the bias of a quantized layer does not fit its weight")
    # Weights of 16 bits are unpacked as float32, which holds them exactly.
    packer = _QUANTIZED.linear_prepack if weight.is_quantized else _QUANTIZED.linear_prepack_fp16
    return packer(weight, bias)


def _pack_embedding(rows: Tensor, scales: Tensor, zero_points: Tensor, bits: int) -> Any:
    _check_weights(rows, None, rank=2)
    is_possible = (
        bits in (4, 8)
        and rows.dtype == torch.uint8
        and scales.dtype == zero_points.dtype == torch.float32
        and scales.shape == zero_points.shape == (len(rows),)
    )
    if not is_possible:
        raise InvalidError("a quantized embedding has impossible settings")
    weight = torch._empty_per_channel_affine_quantized(
        [len(rows), rows.size(1) * 8 // bits],
        scales=scales,
        zero_points=zero_points,
        axis=0,
        dtype=torch.quint8 if bits == 8 else torch.quint4x2,
        device="cpu",
    )
    as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(weight.untyped_storage())
    as_bytes[: rows.numel()] = rows.flatten()
    return _QUANTIZED.embedding_bag_prepack(weight)


def _pack_cell(
    input_layer: Any,
    hidden_layer: Any,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
    reduce_range: bool,
) -> Any:
    if input_bias is None:
        return _QUANTIZED.make_quantized_cell_params_fp16(input_layer, hidden_layer)
    return _QUANTIZED.make_quantized_cell_params_dynamic(
        input_layer, hidden_layer, input_bias, hidden_bias, reduce_range
    )


def _pack_convolution(
    dimensions: int,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    dilation: list[int],
    groups: int,
    transpose: bool,
) -> Any:
    """A convolution in one dimension is packed as one in two, with a height of 1."""
    _check_weights(weight, bias, rank=dimensions + 2)
    settings = (stride, padding, output_padding, dilation)
    is_possible = (
        all(len(each) == dimensions and max(each) < 2**31 for each in settings)
        and min(*stride, *dilation, groups) > 0
        and min(*padding, *output_padding) >= 0
        and len(weight) % groups == 0
    )
    if not is_possible:
        raise InvalidError("a quantized convolution has impossible settings")
    if transpose:
        packer = getattr(_QUANTIZED, f"conv_transpose{dimensions}d_prepack")
        return packer(weight, bias, stride, padding, output_padding, dilation, groups)
    packer = getattr(_QUANTIZED, f"conv{dimensions}d_prepack")
    return packer(weight, bias, stride, padding, dilation, groups)
