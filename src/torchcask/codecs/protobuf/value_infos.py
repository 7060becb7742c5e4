"""The schema's types as ONNX's, for viewers to show. A load takes the exact ones from tables."""

from collections.abc import Sequence

from onnx import TensorProto, TypeProto

from torchcask.codecs.protobuf.operators import DOMAIN
from torchcask.schema import program as p
from torchcask.schema.expressions import Expression, spell

ELEMENT_TYPES: dict[str, int] = {
    "bool": TensorProto.BOOL,
    "int8": TensorProto.INT8,
    "int16": TensorProto.INT16,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "uint8": TensorProto.UINT8,
    "uint16": TensorProto.UINT16,
    "uint32": TensorProto.UINT32,
    "uint64": TensorProto.UINT64,
    "float8_e4m3fn": TensorProto.FLOAT8E4M3FN,
    "float8_e4m3fnuz": TensorProto.FLOAT8E4M3FNUZ,
    "float8_e5m2": TensorProto.FLOAT8E5M2,
    "float8_e5m2fnuz": TensorProto.FLOAT8E5M2FNUZ,
    "bfloat16": TensorProto.BFLOAT16,
    "float16": TensorProto.FLOAT16,
    "float32": TensorProto.FLOAT,
    "float64": TensorProto.DOUBLE,
    "complex64": TensorProto.COMPLEX64,
    "complex128": TensorProto.COMPLEX128,
}
# ONNX has no scalars, so a symbolic number is shown as a tensor of this dtype with no dimensions.
_NUMBER_DTYPES = {"int": "int64", "float": "float64", "bool": "bool"}


def opaque_type(name: str) -> TypeProto:
    return TypeProto(opaque_type=TypeProto.Opaque(domain=DOMAIN, name=name))


def tensor_type(dtype: str, shape: Sequence[Expression | None]) -> TypeProto:
    if dtype not in ELEMENT_TYPES:
        return opaque_type(f"{dtype} tensor")
    proto = TypeProto()
    proto.tensor_type.elem_type = ELEMENT_TYPES[dtype]
    # To ONNX, a missing shape is an unknown one. This makes that of a scalar present and empty.
    proto.tensor_type.shape.SetInParent()
    for size in shape:
        dim = proto.tensor_type.shape.dim.add()
        if isinstance(size, int) and 0 <= size < 2**63:
            dim.dim_value = size
        elif size is not None:
            dim.dim_param = spell(size)
    return proto


def value_type(value: p.Type | None) -> TypeProto:
    tensor = p.tensor_type(value)
    if tensor is not None:
        return tensor_type(tensor.dtype, tensor.shape)
    if isinstance(value, p.SymbolicType):
        return tensor_type(_NUMBER_DTYPES[value.kind], ())
    if isinstance(value, p.SequenceType):
        items = list(map(value_type, value.items))
        # The items of an ONNX sequence all have one type.
        if items and all(item == items[0] for item in items):
            return TypeProto(sequence_type=TypeProto.Sequence(elem_type=items[0]))
        return opaque_type(value.kind)
    return opaque_type("constant" if value else "unknown")
