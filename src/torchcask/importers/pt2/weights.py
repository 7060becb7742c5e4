"""A `.pt2`'s weights and constants."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torchcask.errors import InvalidError, UnsupportedError, placed
from torchcask.importers.homes import Homes
from torchcask.importers.pt2.json_types import JsonObject
from torchcask.importers.pt2.values import DTYPES, device_name
from torchcask.importers.torch_zip import TorchZip, needs_trust
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import View, span
from torchcask.tensors.decoding import view_of
from torchcask.tensors.loading import storage_of


class _ParameterKey(NamedTuple):
    """Two parameters that agree in all of this were one `Parameter` under two names."""

    path: str
    view: View
    requires_grad: bool


class WeightReader:
    """Reads each tensor onto the CPU, and notes in `homes` which device it was saved on."""

    def __init__(self, archive: TorchZip, trust: bool, models: Iterable[str]) -> None:
        self.homes = Homes()
        self._archive = archive
        self._trust = trust
        self._paths = set(archive.paths)
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._parameters: dict[_ParameterKey, torch.Tensor] = {}
        # All are read now, so that what cannot be converted is refused before trust is asked for.
        self._configs: dict[tuple[str, str], JsonObject | None] = {}
        for model in models:
            for kind in ("weights", "constants"):
                self._configs[model, kind] = self._config(model, kind)

    def _config(self, model: str, kind: str) -> JsonObject | None:
        """How each tensor is stored. None if all are in one pickle, as torch 2.8 wrote them."""
        if f"data/{kind}/{model}.pt" in self._paths:
            return None
        data = self._archive.read_metadata(f"data/{kind}/{model}_{kind}_config.json")
        config: JsonObject = json.loads(data)["config"]
        for name, stored in config.items():
            if not stored["path_name"].startswith(("weight_", "tensor_")):
                raise UnsupportedError(
                    f"weight {name!r} is a native or opaque object. Export without it."
                )
        return config

    def read(self, model: str, kind: str) -> Iterator[tuple[str, Any]]:
        """Each of a model's tensors, with its name. `kind` is `weights` or `constants`."""
        folder = f"data/{kind}/"
        config = self._configs[model, kind]
        if config is None:
            yield from self._unpickle(f"{folder}{model}.pt").items()
            return
        for name, stored in config.items():
            with placed(f"weight {name!r}"):
                path = folder + stored["path_name"]
                tensor = self._unpickle(path) if stored["use_pickle"] else self._raw(path, stored)
                meta = stored.get("tensor_meta")
                if meta:
                    self._note_home(tensor, device_name(meta["device"]))
            yield name, tensor

    def _note_home(self, tensor: Any, device: str) -> None:
        if hasattr(tensor, "__tensor_flatten__"):
            inner_names = tensor.__tensor_flatten__()[0]
            for name in inner_names:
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
            return torch.load(io.BytesIO(data), map_location=location, weights_only=False)
        except Exception as error:  # whatever the pickle runs
            raise UnsupportedError(
                f"its pickle does not load ({error!r:.300}). Install the package that it is from."
            ) from None

    def _raw(self, path: str, stored: JsonObject) -> torch.Tensor:
        """A tensor whose storage is a member of the zip, byte for byte."""
        meta = stored["tensor_meta"]
        view = _view(meta)
        count = span(view.shape, view.stride)
        is_on_meta = device_name(meta["device"]) == "meta"
        end = (view.offset + count) * ITEM_SIZES[view.dtype]
        storage = torch.UntypedStorage(end, device="meta") if is_on_meta else self._storage(path)
        has_negative = min((view.offset, *view.shape, *view.stride)) < 0
        if has_negative or (count and end > storage.nbytes()):
            raise InvalidError(f"it needs {end:,} bytes, and {path} has {storage.nbytes():,}")
        tensor = view_of(storage, view)
        requires_grad = meta["requires_grad"]
        if stored["is_param"]:
            tensor = torch.nn.Parameter(tensor, requires_grad)
            if count and not is_on_meta:  # without data, nothing shows that two are tied
                key = _ParameterKey(path, view, requires_grad)
                tensor = self._parameters.setdefault(key, tensor)
        return tensor.requires_grad_(requires_grad)

    def _storage(self, path: str) -> torch.UntypedStorage:
        if path not in self._storages:
            self._storages[path] = storage_of(self._archive.read(path))
        return self._storages[path]


def _view(meta: JsonObject) -> View:
    return View(
        shape=tuple(size["as_int"] for size in meta["sizes"]),
        stride=tuple(step["as_int"] for step in meta["strides"]),
        dtype=DTYPES[meta["dtype"]],
        offset=meta["storage_offset"]["as_int"],
        storage=0,  # unused: the caller has the storage itself
    )
