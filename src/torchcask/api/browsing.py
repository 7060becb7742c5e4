"""The public ways to look into a file without loading it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torchcask.archive.bases import with_bases
from torchcask.archive.store import Store
from torchcask.errors import UsageError
from torchcask.records.locations import Bases, Location, StorageOptions
from torchcask.schema.contents import AnyProgram
from torchcask.schema.manifest import Weight, file_record

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def open(src: Location, *, base: Bases = None, storage_options: StorageOptions = None) -> Archive:
    """Opens a file without importing torch, and without reading its weights.

    Args:
        src: A path, an fsspec URL or a binary file object, in any layout.
        base: As for `load`. Only reading a tensor that leans on the base needs it.
        storage_options: As for `load`.

    Returns:
        The open file, which a `with` block closes.

    Raises:
        ForeignFileError: It is not a torchcask file. The message says what it is.
        CaskError: Its index or manifest cannot be read.

    Example:
        >>> with torchcask.open("model.cask") as archive:
        ...     print(archive.metadata, list(archive.tensors), list(archive.files))
    """
    return with_bases(Archive.open(src, storage_options), base, storage_options)


class Archive(Store):
    """An open file. All but its manifest is read, and checked, when it is asked for.

    Attributes:
        name: What messages call the file.
        layout: "cask", "zip", "zip-deflated", "directory", "protobuf" or "sharded".
        encoding: "json" or "protobuf".
        format_version: The version of the format that it was written in.
        fingerprint: 32 hex digits that tell its weights from any others, however they are stored.
        needed_base: None, or the `name` and `fingerprint` of the file that it was saved over.

    Example:
        >>> with torchcask.open("model.cask") as archive:
        ...     archive.verify()
        ...     rows = archive.tensors["0.weight"][2:4]
    """

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given to `save` or `save_state` as `metadata`."""
        return self.manifest.metadata

    @property
    def programs(self) -> Mapping[str, AnyProgram]:
        """Each program by name, as plain data. A lone program is named `forward`."""
        return _OnDemand("programs", self._rows, self.program)

    @property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """Each weight by name. In a tree of state, each tensor and array by its dotted path."""
        weights = self._weights
        return _OnDemand("tensors", weights, lambda name: StoredTensor(self, weights[name]))

    @property
    def files(self) -> Mapping[str, bytes]:
        """The bytes of each attached file, by name."""
        return _attached_files(self, self._file_rows)

    @functools.cached_property
    def _weights(self) -> dict[str, Weight]:
        return {weight.name: weight for weight in self.manifest.weights}

    @functools.cached_property
    def _file_rows(self) -> dict[str, int]:
        return _file_rows(self)

    def __repr__(self) -> str:
        holds = "state" if self.manifest.state else f"programs {list(self._rows)}"
        return f"<Archive {self.name!r}: {self.layout}, {holds}>"


class StoredTensor:
    """One tensor in an open file. Reading it, or a slice of it, imports torch.

    Attributes:
        name: Its name in `Archive.tensors`.
        role: "parameter", "buffer", "transient" (a non-persistent buffer), "constant" or
            "embedded" (in a graph). In a tree of state, "tensor" or "array".
        dtype: torch's name for its dtype, such as "float32".
        shape: Its sizes.
        index: A number that is the same for tied weights.

    Example:
        >>> weight = torchcask.open("model.cask").tensors["0.weight"]
        >>> first_rows = weight[:2]
    """

    def __init__(self, store: Store, weight: Weight) -> None:
        form = store.manifest.tensors[weight.tensor].form
        self._store = store
        self.name = weight.name
        self.role = weight.role
        self.dtype = form.dtype
        self.shape = form.shape
        self.index = weight.tensor

    @property
    def nbytes(self) -> int:
        """The size of its elements."""
        return self._store.manifest.nbytes(self.index)

    def read(self) -> torch.Tensor:
        """The whole tensor, on the CPU."""
        return self[...]

    def __getitem__(self, index: Any) -> torch.Tensor:
        """The part that integers and slices select. Only its chunks are read and checked."""
        from torchcask.tensors.slices import Selection, read_tensors

        with self._store.reporting():
            (tensor,) = read_tensors(self._store, [Selection(self.index, index)])
        return tensor

    def __repr__(self) -> str:
        return f"<StoredTensor {self.name!r}: {self.dtype}{list(self.shape)}>"


class Info(NamedTuple):
    """What `info` returns.

    Attributes:
        metadata: A copy of the file's metadata.
        files: The bytes of each attached file, by name.
    """

    metadata: dict[str, Any]
    files: Mapping[str, bytes]


def info(loaded: object) -> Info:
    """The metadata and the attached files of the file that something was loaded from.

    Args:
        loaded: What `load` or `load_exported` returned, or a copy of such a module.

    Returns:
        Its file's `metadata` and `files`, as they were at the load.

    Raises:
        UsageError: `loaded` did not come from one of those functions.

    Example:
        >>> model = torchcask.load("model.cask")
        >>> labels = torchcask.info(model).files["labels.txt"].decode().split()
    """
    from torchcask.values.names import ORIGIN

    store: Store | None = getattr(loaded, "__dict__", {}).get(ORIGIN)
    if store is None:
        raise UsageError(
            f"this {type(loaded).__name__} is not what load or load_exported returned. For a "
            "file's metadata and files, use torchcask.open."
        )
    return Info(copy.deepcopy(store.manifest.metadata), _attached_files(store, _file_rows(store)))


def _file_rows(store: Store) -> dict[str, int]:
    return {file.name: row for row, file in enumerate(store.manifest.files)}


def _attached_files(store: Store, rows: Mapping[str, int]) -> Mapping[str, bytes]:
    def read(name: str) -> bytes:
        return b"".join(map(bytes, store.stream(file_record(rows[name]))))

    return _OnDemand("files", rows, read)


class _OnDemand(Mapping[str, T]):
    def __init__(self, what: str, names: Collection[str], get: Callable[[str], T]) -> None:
        self._what = what
        self._names = names
        self._get = get

    def __getitem__(self, name: str) -> T:
        if name not in self._names:
            raise KeyError(name)
        return self._get(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{self._what} {list(self._names)}>"
