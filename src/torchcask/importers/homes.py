"""The devices that another format's tensors were saved on. We read them all onto the CPU."""

from collections.abc import Iterable, Iterator
from pickletools import genops
from typing import Any

import torch
from xxhash import xxh3_128_digest

from torchcask.errors import InvalidError, UnsupportedError
from torchcask.importers.torch_zip import TorchZip
from torchcask.schema.manifest import Role
from torchcask.tensors.encoding import Home
from torchcask.tensors.regions import host_bytes


class Homes:
    def __init__(self) -> None:
        self._known: dict[int, tuple[str, torch.UntypedStorage]] = {}  # holding it keeps its key

    def note(self, storage: Any, device: str) -> Any:
        """Also serves as the `map_location` of `torch.load`."""
        self._known[storage._cdata] = device, storage
        return storage

    def of(self, storage: torch.UntypedStorage) -> str:
        return self._known.get(storage._cdata, (str(storage.device),))[0]


class ScriptHomes(Homes):
    """torch's reader does not say which record a tensor is from, so they match by content."""

    def __init__(self, archive: TorchZip) -> None:
        super().__init__()
        self._devices: dict[tuple[str, bytes], list[str]] = {}
        tags = {
            (folder, key): device
            for folder in ("data", "constants")
            for key, device in _device_tags(archive.read_metadata(f"{folder}.pkl"))
        }
        # What to give torch's reader. Tensors on `meta` have no bytes to put anywhere.
        self.location = "cpu" if set(tags.values()) - {"cpu", "meta"} else None
        if self.location:
            if "meta" in tags.values():
                raise UnsupportedError("some of its weights have no data. Fill them, and save it.")
            for (folder, key), device in tags.items():
                digest = xxh3_128_digest(archive.read(f"{folder}/{key}"))
                self._devices.setdefault((folder, digest), []).append(device)

    def match(self, weights: Iterable[tuple[str, Role, torch.Tensor]]) -> Home:
        """Of equal records on several devices, each tensor in turn takes the next."""
        for _, role, tensor in weights if self._devices else ():
            storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
            if storage is None or storage._cdata in self._known:
                continue
            folder = "constants" if role == "embedded" else "data"
            if devices := self._devices.get((folder, xxh3_128_digest(host_bytes(storage)))):
                self.note(storage, devices.pop(0) if len(devices) > 1 else devices[0])
        return self.of


def _device_tags(data: bytes) -> Iterator[tuple[str, str]]:
    """Each storage's key and device, from the opcodes of a pickle. Nothing is unpickled."""
    memo: dict[Any, Any] = {}
    pushed: list[Any] = []
    try:
        for opcode, argument, _ in genops(data):
            if opcode.name in ("BINPUT", "LONG_BINPUT"):
                memo[argument] = pushed[-1]
            elif opcode.name == "BINPERSID":  # after ("storage", class, key, device, size)
                key, device, _size, _tuple = pushed[-4:]
                yield str(key), str(device)
            elif opcode.name in ("BINGET", "LONG_BINGET"):
                pushed = [*pushed[-3:], memo[argument]]
            else:
                pushed = [*pushed[-3:], argument]
    except (ValueError, LookupError) as error:
        raise InvalidError(
            f"its attributes are not as torch writes them ({error!r:.200})"
        ) from None
