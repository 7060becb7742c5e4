"""A `.pt2`'s weights and constants."""

import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchcask.errors import InvalidError, UnsupportedError, placed
from torchcask.importers.pt2.values import DTYPES, device_name
from torchcask.importers.torch_zip import TorchZip, needs_trust
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import View, span
from torchcask.tensors.decoding import view_of
from torchcask.tensors.loading import storage_of


class WeightReader:
    """Gives each tensor on the CPU, whatever device it is for, and notes that in `devices`."""

    def __init__(self, archive: TorchZip, trust: bool) -> None:
        self._archive, self._trust, self._paths = archive, trust, set(archive.paths)
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._parameters: dict[tuple[str, View, bool], torch.Tensor] = {}
        self.devices: dict[int, str] = {}  # by the tensor's id

    def read(self, model: str, kind: str) -> Iterator[tuple[str, Any]]:
        """`kind` is `weights` or `constants`."""
        folder = f"data/{kind}/"
        if f"{folder}{model}.pt" in self._paths:
            yield from self._unpickle(f"{folder}{model}.pt").items()
            return
        config = json.loads(self._archive.read_metadata(f"{folder}{model}_{kind}_config.json"))
        for name, stored in config["config"].items():
            with placed(f"weight {name!r}"):
                if not stored["path_name"].startswith(("weight_", "tensor_")):
                    raise UnsupportedError("it is a native or opaque object. Export without it.")
                path = folder + stored["path_name"]
                tensor = self._unpickle(path) if stored["use_pickle"] else self._raw(path, stored)
            yield name, tensor

    def _unpickle(self, path: str) -> Any:
        if not self._trust:
            raise needs_trust(f"{path} exists only as a pickle, which can run any code")
        data = io.BytesIO(self._archive.read(path))
        try:
            return torch.load(data, weights_only=False)
        except Exception as error:  # whatever the pickle runs
            raise UnsupportedError(
                f"its pickle does not load ({error!r:.300}). Install the package that it is from."
            ) from None

    def _raw(self, path: str, stored: Mapping[str, Any]) -> torch.Tensor:
        meta = stored["tensor_meta"]
        shape, stride = (
            tuple(size["as_int"] for size in meta[key]) for key in ("sizes", "strides")
        )
        view = View(DTYPES[meta["dtype"]], shape, 0, stride, meta["storage_offset"]["as_int"])
        count, device = span(shape, stride), device_name(meta["device"])
        end = (view.offset + count) * ITEM_SIZES[view.dtype]
        if device == "meta":
            storage = torch.UntypedStorage(end, device="meta")
        else:
            if path not in self._storages:
                self._storages[path] = storage_of(self._archive.read(path))
            storage = self._storages[path]
        if min((view.offset, *shape, *stride)) < 0 or (count and end > storage.nbytes()):
            raise InvalidError(f"it needs {end:,} bytes, and {path} has {storage.nbytes():,}")
        tensor = view_of(storage, view)
        if stored["is_param"]:  # the same view twice was one Parameter under two names
            key = path, view, meta["requires_grad"]
            parameter = torch.nn.Parameter(tensor, meta["requires_grad"])
            tensor = (
                self._parameters.setdefault(key, parameter)
                if count and device != "meta"
                else parameter
            )
        self.devices[id(tensor)] = device
        return tensor.requires_grad_(meta["requires_grad"])
