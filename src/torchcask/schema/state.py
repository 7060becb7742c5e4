"""A tree of plain values with tensors as leaves. A bare string or number is itself."""

from collections.abc import Iterator
from typing import Literal, Union

from torchcask.schema.arguments import Complex, Device, Dots, DType, Float, Option, Row, Section


class BigInt(Row, frozen=True, tag="int"):
    """An integer past 64 bits. Hexadecimal, unlike decimal, is parsed in linear time."""

    digits: str


class EscapedText(Row, frozen=True, tag="str"):
    """A string with lone surrogates, which UTF-8 cannot hold, in Python's `unicode_escape`."""

    escaped: str


class Bytes(Row, frozen=True, tag="bytes"):
    data: bytes
    mutable: bool = False


class TensorLeaf(Row, frozen=True, tag="tensor"):
    tensor: int  # a row of the manifest's table


class LongBytes(Row, frozen=True, tag="long_bytes"):
    """A byte string that is kept as a tensor of bytes."""

    tensor: int
    mutable: bool = False


class ArrayField(Row, frozen=True):
    name: str
    dtype: "ArrayType"
    offset: int


class ArrayType(Row, frozen=True, tag="array_type"):
    """A NumPy dtype."""

    code: str  # as in NumPy's array interface: `<f4`, `|S5`, `<M8[ns]`, `|V12`
    fields: tuple[ArrayField, ...] | None = None  # of a structured dtype
    shape: tuple[int, ...] = ()  # of a field that is itself an array
    aligned: bool = False  # whether its fields lie where a C compiler would put them


class ArrayLeaf(Row, frozen=True, tag="array"):
    """A NumPy array. If torch lacks its dtype, the tensor has its bytes in C order."""

    tensor: int
    dtype: ArrayType | None = None
    shape: tuple[int, ...] = ()


class ArrayScalar(Row, frozen=True, tag="array_scalar"):
    dtype: ArrayType
    data: bytes


class Reference(Row, frozen=True, tag="container"):
    """A row of `State.containers`. A container that is in the tree twice is one row."""

    row: int


Value = Union[  # noqa: UP007
    None, bool, int, float, str, BigInt, Float, Complex, EscapedText, Bytes, Dots, DType, Device,
    Option, TensorLeaf, LongBytes, ArrayLeaf, ArrayType, ArrayScalar, Reference,
]  # fmt: skip
StoredLeaf = TensorLeaf | LongBytes | ArrayLeaf
# `isinstance` is slow on structs, and a tree may have millions of values.
STORED_LEAF_TYPES = frozenset((TensorLeaf, LongBytes, ArrayLeaf))
BARE_TYPES = frozenset((type(None), bool, int, float, str))

ContainerKind = Literal[
    "list", "tuple", "size", "deque", "range", "slice", "set", "frozenset",
    "dict", "ordered_dict", "default_dict", "counter", "namespace", "simple_namespace",
    "posix_path", "windows_path", "pure_posix_path", "pure_windows_path", "torch_version",
    "tensor_with_attributes",
]  # fmt: skip
DICT_KINDS = ("dict", "ordered_dict", "default_dict", "counter")
NAMESPACE_KINDS = ("namespace", "simple_namespace")
SET_KINDS = ("set", "frozenset")


class Container(Row, frozen=True):
    """A value that is made of others. The containers among them are earlier rows."""

    kind: ContainerKind
    items: tuple[Value, ...] = ()
    keys: tuple[Value, ...] = ()  # of a dict or a namespace, one for each item
    # A deque's maximum length, the name of a defaultdict's factory, or a dict of attributes.
    extra: Value = None

    def values(self) -> tuple[Value, ...]:
        return (*self.keys, *self.items, self.extra)

    def tagged_values(self) -> list[Value]:
        """Those of its values that do not stand for themselves."""
        return [value for value in self.values() if type(value) not in BARE_TYPES]


class State(Section, frozen=True):
    root: Value
    containers: tuple[Container, ...]

    def stored_leaves(self, *roots: Value) -> Iterator[StoredLeaf]:
        """The leaves below these values that have their data in a tensor."""
        seen = set()
        pending = list(roots)
        while pending:
            value = pending.pop()
            if type(value) is Reference and value.row not in seen:
                seen.add(value.row)
                pending += self.containers[value.row].tagged_values()
            elif type(value) in STORED_LEAF_TYPES:
                yield value  # type: ignore[misc]
