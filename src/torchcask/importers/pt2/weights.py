"""A `.pt2`'s weights and constants."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from torchcask.errors import InvalidError, UnsupportedError, placed
from torchcask.importers.homes import Homes
from torchcask.importers.pt2.values import DTYPES, device_name
from torchcask.importers.torch_zip import TorchZip, needs_trust
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import View, span
from torchcask.tensors.decoding import view_of
from torchcask.tensors.loading import storage_of


class WeightReader:
    """Gives each tensor on the CPU, whatever device it is for, and notes that in `homes`."""

    def __init__(self, archive: TorchZip, trust: bool, models: Iterable[str]) -> None:
        self._archive = archive
        self._trust = trust
        self._paths = set(archive.paths)
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._parameters: dict[tuple[str, View, bool], torch.Tensor] = {}
        self.homes = Homes()
        self._configs = {
            (model, kind): self._config(model, kind)
            for model in models
            for kind in ("weights", "constants")
        }

    def _config(self, model: str, kind: str) -> Mapping[str, Any] | None:
        """None if all are in one pickle, as torch 2.8 wrote them."""
        if f"data/{kind}/{model}.pt" in self._paths:
            return None
        data = self._archive.read_metadata(f"data/{kind}/{model}_{kind}_config.json")
        config: Mapping[str, Any] = json.loads(data)["config"]
        for name, stored in config.items():
            if not stored["path_name"].startswith(("weight_", "tensor_")):
                raise UnsupportedError(
                    f"weight {name!r} is a native or opaque object. Export without it."
                )
        return config

    def read(self, model: str, kind: str) -> Iterator[tuple[str, Any]]:
        """`kind` is `weights` or `constants`."""
        folder = f"data/{kind}/"
        config = self._configs[model, kind]
        if config is None:
            yield from self._unpickle(f"{folder}{model}.pt").items()
            return
        for name, stored in config.items():
            with placed(f"weight {name!r}"):
                path = folder + stored["path_name"]
                tensor = self._unpickle(path) if stored["use_pickle"] else self._raw(path, stored)
                if meta := stored.get("tensor_meta"):
                    self._note_home(tensor, device_name(meta["device"]))
            yield name, tensor

    def _note_home(self, tensor: Any, device: str) -> None:
        if hasattr(tensor, "__tensor_flatten__"):
            for name in tensor.__tensor_flatten__()[0]:
                self._note_home(getattr(tensor, name), device)
        elif tensor.layout == torch.strided:
            self.homes.note(tensor.untyped_storage(), device)

    def _unpickle(self, path: str) -> Any:
        if not self._trust:
            raise needs_trust(f"{path} exists only as a pickle, which can run any code")
        data = bytes(self._archive.read(path))
        # For a tensor subclass, torch takes no function as `map_location`.
        location: Any = "cpu" if b"_rebuild_wrapper_subclass" in data else self.homes.note
        try:
            return torch.load(io.BytesIO(data), location, weights_only=False)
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
        return tensor.requires_grad_(meta["requires_grad"])
