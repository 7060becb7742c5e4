"""The manifest: what a file holds, and where each tensor's elements lie."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from torchcask.schema.arguments import ITEM_SIZES, Argument, Float, Global, Row, Section


class Storage(Row, frozen=True):
    """A run of bytes. One on the device `meta` has a size and no record."""

    size: int
    device: str = "cpu"


class View(Row, frozen=True, tag="view"):
    """Where one tensor's elements lie in a storage that others may share."""

    dtype: str
    shape: tuple[int, ...]
    storage: int
    stride: tuple[int, ...]
    offset: int = 0  # in elements of `dtype`
    conjugate: bool = False
    negative: bool = False


class Sparse(Row, frozen=True, tag="sparse"):
    dtype: str
    shape: tuple[int, ...]
    layout: Literal["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"]
    parts: tuple[int, ...]  # indices and values; or compressed indices, plain indices and values
    coalesced: bool = False


class Quantized(Row, frozen=True, tag="quantized"):
    dtype: str
    shape: tuple[int, ...]
    parts: tuple[int, ...]  # the integers; then scales and zero points, if they go by channel
    axis: int | None = None
    scale: Float | None = None
    zero_point: int = 0


class Subclass(Row, frozen=True, tag="subclass"):
    """A tensor subclass, as its `__tensor_flatten__` describes it."""

    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    cls: Global
    names: tuple[str, ...]
    parts: tuple[int, ...]
    context: Argument


Form = View | Sparse | Quantized | Subclass


class Tensor(Row, frozen=True):
    """One tensor object. Its form's `parts` are earlier rows of the tensor table."""

    form: Form
    parameter: bool = False
    requires_grad: bool = False


# A `transient` buffer is not in the state dict. An `embedded` tensor belongs to a graph.
Role = Literal["parameter", "buffer", "transient", "constant", "embedded"]


class Weight(Row, frozen=True):
    """A name for a tensor. Tied weights are several names for one."""

    name: str
    role: Role
    tensor: int

    @property
    def is_constant(self) -> bool:
        """Whether it is neither a parameter nor a buffer."""
        return self.role in ("constant", "embedded")


class Entry(Section, frozen=True):
    """A program. `weights` leads from the names that it uses to the manifest's weights."""

    name: str
    kind: Literal["export", "script"]
    weights: dict[str, int]


class Attachment(Row, frozen=True):
    """A file that travels with the model. Its name is data, and need not be a safe path."""

    name: str
    size: int


class Manifest(Section, frozen=True):
    torchcask_version: str
    torch_version: str
    metadata: dict[str, Any]
    programs: tuple[Entry, ...]
    weights: tuple[Weight, ...]
    tensors: tuple[Tensor, ...]
    storages: tuple[Storage, ...]
    files: tuple[Attachment, ...] = ()

    def views(self, tensor: int) -> list[View]:
        """The views that hold a tensor's data."""
        form = self.tensors[tensor].form
        if isinstance(form, View):
            return [form]
        return [view for part in form.parts for view in self.views(part)]

    def device_of(self, tensor: int) -> str:
        return next((self.storages[view.storage].device for view in self.views(tensor)), "cpu")

    def nbytes(self, tensor: int) -> int:
        return sum(math.prod(v.shape) * ITEM_SIZES[v.dtype] for v in self.views(tensor))


def with_parts(manifest: Manifest, rows: Iterable[int]) -> list[int]:
    """The rows and all of their parts, in the table's order."""
    found = set()
    pending = list(rows)
    while pending:
        if (row := pending.pop()) not in found:
            found.add(row)
            form = manifest.tensors[row].form
            if not isinstance(form, View):
                pending += form.parts
    return sorted(found)


def span(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """The number of elements from a view's first to its last."""
    count = 1
    for size, step in zip(shape, stride, strict=True):
        if not size:
            return 0
        count += (size - 1) * step
    return count


def storage_record(index: int) -> str:
    return f"storages/{index}"


def file_record(index: int) -> str:
    return f"files/{index}"
