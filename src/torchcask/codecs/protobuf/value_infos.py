"""The schema's types as ONNX's, for viewers. A reader takes the exact ones from the tables."""

from collections.abc import Sequence

from onnx import TensorProto, TypeProto

from torchcask.codecs.protobuf.operators import DOMAIN
from torchcask.schema import program as p
from torchcask.schema.expressions import Expression, spell

# fmt: off
ELEMENT_TYPES: dict[str, int] = {
    "float32": TensorProto.FLOAT, "float64": TensorProto.DOUBLE,
    "float8_e4m3fn": TensorProto.FLOAT8E4M3FN, "float8_e4m3fnuz": TensorProto.FLOAT8E4M3FNUZ,
    "float8_e5m2": TensorProto.FLOAT8E5M2, "float8_e5m2fnuz": TensorProto.FLOAT8E5M2FNUZ,
    **{
        name: getattr(TensorProto, name.upper())
        for name in (
            "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
            "float16", "bfloat16", "complex64", "complex128",
        )
    },
}
# fmt: on
_NUMBERS = {"int": "int64", "float": "float64", "bool": "bool"}


def opaque_type(name: str) -> TypeProto:
    return TypeProto(opaque_type=TypeProto.Opaque(domain=DOMAIN, name=name))


def tensor_type(dtype: str, shape: Sequence[Expression | None]) -> TypeProto:
    if dtype not in ELEMENT_TYPES:
        return opaque_type(f"{dtype} tensor")
    proto = TypeProto()
    proto.tensor_type.elem_type = ELEMENT_TYPES[dtype]
    proto.tensor_type.shape.SetInParent()
    for size in shape:
        dim = proto.tensor_type.shape.dim.add()
        if isinstance(size, int) and 0 <= size < 2**63:
            dim.dim_value = size
        elif size is not None:
            dim.dim_param = spell(size)
    return proto


def value_type(value: p.Type | None) -> TypeProto:
    if tensor := p.tensor_type(value):
        return tensor_type(tensor.dtype, tensor.shape)
    if isinstance(value, p.SymbolicType):
        return tensor_type(_NUMBERS[value.kind], ())
    if isinstance(value, p.SequenceType):
        items = list(map(value_type, value.items))
        if items and all(item == items[0] for item in items):
            return TypeProto(sequence_type=TypeProto.Sequence(elem_type=items[0]))
        return opaque_type(value.kind)
    return opaque_type("constant" if value else "unknown")
