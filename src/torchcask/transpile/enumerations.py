"""TorchScript has integers for dtypes, layouts, memory formats and quantization schemes."""

from typing import Any

import torch

# In the order of c10's enums, which files fix for good.
_NAMES = {
    "ScalarType": """
        uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool
        qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16
        float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64
        uint1 uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7
        float8_e8m0fnu float4_e2m1fn_x2 bcomplex32 float8_e5m3fnu
    """,
    "Layout": "strided sparse_coo sparse_csr _mkldnn sparse_csc sparse_bsr sparse_bsc jagged",
    "MemoryFormat": "contiguous_format preserve_format channels_last channels_last_3d",
    "QScheme": """
        per_tensor_affine per_channel_affine per_tensor_symmetric per_channel_symmetric
        per_channel_affine_float_qparams
    """,
}

# For each of these types in an operator's schema, torch's object for each number. None stays None.
MEMBERS: dict[str, dict[int | None, Any]] = {
    kind: {None: None}
    | {
        number: vars(torch)[name]
        for number, name in enumerate(names.split())
        if name in vars(torch)
    }
    for kind, names in _NAMES.items()
}
DTYPES = MEMBERS["ScalarType"]
NUMBERS = {member: number for table in MEMBERS.values() for number, member in table.items()}


def to_number(member: Any) -> Any:
    """Some operators already return the number."""
    return NUMBERS.get(member, member)
