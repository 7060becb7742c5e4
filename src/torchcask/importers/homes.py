"""The devices that another format's tensors were saved on.

An importer reads every tensor onto the CPU, so that it works without those devices. A storage's
"home" is the device that the converted file names for it.
"""

from collections.abc import Iterable, Iterator
from pickletools import genops
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_128_digest

from torchcask.errors import InvalidError, UnsupportedError
from torchcask.importers.torch_zip import TorchZip
from torchcask.schema.manifest import Role
from torchcask.tensors.encoding import Home
from torchcask.tensors.regions import host_bytes


class Homes:
    """The home of each storage that has been read."""

    def __init__(self) -> None:
        self._by_address: dict[int, str] = {}
        self._storages: list[torch.UntypedStorage] = []  # kept alive, so no address is used again

    def note(self, storage: Any, device: str) -> Any:
        """Records a storage's home. It returns the storage, to serve as a `map_location`."""
        self._by_address[storage._cdata] = device
        self._storages.append(storage)
        return storage

    def of(self, storage: torch.UntypedStorage) -> str:
        return self._by_address.get(storage._cdata, str(storage.device))


class _Content(NamedTuple):
    """What is known of a storage both in the zip and after torch has read it."""

    folder: str  # `data` for a module's attributes, `constants` for the tensors in its graphs
    digest: bytes


class ScriptHomes(Homes):
    """The homes of a TorchScript file's storages.

    torch's reader does not say which member of the zip a tensor is from, so they are matched by
    their content.

    Attributes:
        location: The `map_location` for torch's reader. It is None if nothing has to move.
    """

    def __init__(self, archive: TorchZip) -> None:
        super().__init__()
        self.location: str | None = None
        self._devices: dict[_Content, list[str]] = {}
        tags: dict[tuple[str, str], str] = {}
        for folder in ("data", "constants"):
            for key, device in _device_tags(archive.read_metadata(f"{folder}.pkl")):
                tags[folder, key] = device
        devices = set(tags.values())
        if devices <= {"cpu", "meta"}:
            return
        # `map_location` moves every tensor, and one on `meta` has no bytes to move.
        if "meta" in devices:
            raise UnsupportedError("some of its weights have no data. Fill them, and save it.")
        self.location = "cpu"
        for (folder, key), device in tags.items():
            content = _Content(folder, xxh3_128_digest(archive.read(f"{folder}/{key}")))
            self._devices.setdefault(content, []).append(device)

    def match(self, weights: Iterable[tuple[str, Role, torch.Tensor]]) -> Home:
        """Finds the home of each weight, and returns the function that looks them up."""
        if not self._devices:
            return self.of
        for _, role, tensor in weights:
            if tensor.layout != torch.strided:
                continue
            storage = tensor.untyped_storage()
            if storage._cdata in self._by_address:
                continue
            folder = "constants" if role == "embedded" else "data"
            devices = self._devices.get(_Content(folder, xxh3_128_digest(host_bytes(storage))))
            if devices:
                # Where equal storages were on several devices, each weight takes the next of them.
                self.note(storage, devices[0])
                if len(devices) > 1:
                    del devices[0]
        return self.of


def _device_tags(data: bytes) -> Iterator[tuple[str, str]]:
    """Each storage's key and device, from the opcodes of a pickle. Nothing is unpickled."""
    memo: dict[object, object] = {}
    # The arguments since the last mark, which is as much of the pickle's stack as is needed.
    recent: list[object] = []
    try:
        for opcode, argument, _ in genops(data):
            if opcode.name in ("BINPUT", "LONG_BINPUT"):
                memo[argument] = recent[-1]
            elif opcode.name == "MARK":
                recent = []
            elif opcode.name == "BINPERSID":
                # It follows the tuple ("storage", class, key, device, size), once also with a view.
                _, _, key, device, *_ = recent
                yield str(key), str(device)
            elif opcode.name in ("BINGET", "LONG_BINGET"):
                recent.append(memo[argument])
            else:
                recent.append(argument)
    except (ValueError, LookupError) as error:
        raise InvalidError(
            f"its attributes are not as torch writes them ({error!r:.200})"
        ) from None
