"""The manifest: what a file holds, and where each tensor's elements lie."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from torchcask.limits import MAX_SUBMODULES, MAX_TEXT_LENGTH, check_limit
from torchcask.schema.arguments import ITEM_SIZES, Argument, Float, Global, Row, Section

RAW = "raw"
# The required extension for storages whose bytes lie in other files.
SHARDS = "shards"
# The one for storages that are compressed, or that lean on those of a base.
COMPACT = "compact"


class Storage(Row, frozen=True):
    """A run of bytes. One on the device `meta` has a size and no record."""

    size: int
    device: str = "cpu"
    kept: str = RAW  # or the name of the required extension that says how to get its bytes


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


Role = Literal[
    "parameter",
    "buffer",
    "transient",  # a non-persistent buffer
    "constant",  # a tensor that is a plain attribute
    "embedded",  # a tensor that belongs to a graph
    "tensor",  # a tensor in a tree of state
    "array",  # a NumPy array or a long byte string in a tree of state
]
STATE_DICT_ROLES = ("parameter", "buffer")
STATE_TREE_ROLES = ("tensor", "array")


class Weight(Row, frozen=True):
    """A name for a tensor. Tied weights are several names for one."""

    name: str
    role: Role
    tensor: int

    @property
    def is_constant(self) -> bool:
        """Whether a module holds it as neither a parameter nor a buffer."""
        return self.role in ("constant", "embedded")


class Module(Row, frozen=True):
    """One module in the tree. The first row is the root, and `parent` is an earlier row."""

    parent: int | None
    name: str
    cls: str = ""  # the qualified name of its class, if that is known
    training: bool | None = None  # an exported program does not record it


class Entry(Section, frozen=True):
    """A program. `weights` leads from the names that it uses to the manifest's weights."""

    name: str
    kind: Literal["export", "script", "model"]
    weights: dict[str, int]
    checksum: str | None = None  # of a program that is kept outside the file


class Attachment(Row, frozen=True):
    """A file that travels with the model. Its name is data, and need not be a safe path."""

    name: str
    size: int


class Extension(Section, frozen=True):
    """A named addition to the format. A reader that does not know a required one must stop."""

    name: str
    required: bool = False
    sizes: tuple[int, ...] = ()  # of its records


class Manifest(Section, frozen=True):
    torchcask_version: str
    torch_version: str
    metadata: dict[str, Any]
    programs: tuple[Entry, ...]
    weights: tuple[Weight, ...]
    tensors: tuple[Tensor, ...]
    storages: tuple[Storage, ...]
    modules: tuple[Module, ...] = ()
    state: bool = False  # whether the file has a tree of state
    files: tuple[Attachment, ...] = ()
    extensions: tuple[Extension, ...] = ()

    @property
    def keeping(self) -> str:
        """How the storages that are not raw are kept: the name of its required extension."""
        return next((each.name for each in self.extensions if each.required), RAW)

    @property
    def optional_extensions(self) -> list[Extension]:
        return [each for each in self.extensions if not each.required]

    def views(self, tensor: int) -> list[View]:
        """The views that hold a tensor's data."""
        form = self.tensors[tensor].form
        if isinstance(form, View):
            return [form]
        return [view for part in form.parts for view in self.views(part)]

    def device_of(self, tensor: int) -> str:
        return next((self.storages[view.storage].device for view in self.views(tensor)), "cpu")

    def nbytes(self, tensor: int) -> int:
        return sum(math.prod(view.shape) * ITEM_SIZES[view.dtype] for view in self.views(tensor))

    def payload_sizes(self) -> dict[str, int]:
        """By name, the size of each record that is bytes and not schema, in the file's order."""
        sizes = {
            storage_record(index): storage.size
            for index, storage in enumerate(self.storages)
            if storage.device != "meta" and storage.kept == RAW
        }
        for index, file in enumerate(self.files):
            sizes[file_record(index)] = file.size
        for index, extension in enumerate(self.extensions):
            for part, size in enumerate(extension.sizes):
                sizes[extension_record(index, part)] = size
        return sizes


def storage_record(index: int) -> str:
    return f"storages/{index}"


def file_record(index: int) -> str:
    return f"files/{index}"


def extension_record(index: int, part: int) -> str:
    return f"extensions/{index}-{part}"


def module_paths(modules: Sequence[Module]) -> Iterator[str]:
    """The dotted path of each. They repeat their ancestors' names, so their total has a limit."""
    paths: list[str] = []
    total = 0
    for module in modules:
        path = "" if module.parent is None else module.name
        if module.parent:
            path = f"{paths[module.parent]}.{path}"
        total += len(path)
        check_limit("the length of the paths to the submodules", total, MAX_TEXT_LENGTH)
        paths.append(path)
        yield path


class ModuleTree:
    """Finds modules by their dotted paths. It never writes out the path of each ancestor."""

    def __init__(self, modules: Sequence[Module] = (Module(None, ""),)) -> None:
        self.modules = list(modules)
        self.children = {(module.parent, module.name): row for row, module in enumerate(modules)}
        self._rows: dict[str, int | None] = {"": 0}

    def find(self, path: str) -> int | None:
        if path not in self._rows:
            row: int | None = 0
            for name in path.split("."):
                row = self.children.get((row, name))
                if row is None:
                    break
            self._rows[path] = row
        return self._rows[path]

    def add_owners(self, weights: Iterable[str]) -> None:
        """Adds the modules that weights of these names belong to, and their ancestors."""
        for path in dict.fromkeys(weight.rpartition(".")[0] for weight in weights):
            row = 0
            for name in path.split(".") if path else ():
                if (row, name) not in self.children:
                    check_limit("the number of submodules", len(self.modules), MAX_SUBMODULES)
                    self.children[row, name] = len(self.modules)
                    self.modules.append(Module(row, name))
                row = self.children[row, name]
            self._rows[path] = row


def with_parts(manifest: Manifest, rows: Iterable[int]) -> list[int]:
    """The rows and all of their parts, in the table's order."""
    found = set()
    pending = list(rows)
    while pending:
        row = pending.pop()
        if row not in found:
            found.add(row)
            form = manifest.tensors[row].form
            if not isinstance(form, View):
                pending += form.parts
    return sorted(found)


def contiguous_stride(shape: Sequence[int]) -> tuple[int, ...]:
    """In C order, as torch gives it."""
    stride = [1] * len(shape)
    for dim in reversed(range(1, len(shape))):
        stride[dim - 1] = stride[dim] * max(shape[dim], 1)
    return tuple(stride)


def span(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """The number of elements from a view's first to its last."""
    count = 1
    for size, step in zip(shape, stride, strict=True):
        if not size:
            return 0
        count += (size - 1) * step
    return count
