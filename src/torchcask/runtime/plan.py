"""All that a loaded module knows besides its weights. Never changed, so copies share it."""

from collections.abc import Mapping
from typing import Any

from torchcask.runtime.executable import Executable
from torchcask.runtime.runner import Runner
from torchcask.runtime.slots import Slots
from torchcask.schema.manifest import Manifest
from torchcask.schema.program import Program


class Plan:
    """The programs, and their runners for one choice of devices and dtypes.

    `devices` and `dtypes` lead from each stored one that has changed to what it is now.
    """

    def __init__(
        self,
        manifest: Manifest,
        slots: Slots,
        executables: dict[str, Executable],
        devices: Mapping[str, str],
        dtypes: Mapping[str, str],
    ) -> None:
        self.manifest = manifest
        self.slots = slots
        self.executables = executables
        self.devices = dict(devices)
        self.dtypes = dict(dtypes)
        homes = {storage.device for storage in manifest.storages}
        is_on_meta = "meta" in (homes - devices.keys()) or "meta" in devices.values()
        self.runners = {
            name: Runner(self.retargeted(each.program), each.ops, each.weights, slots, is_on_meta)
            for name, each in executables.items()
        }

    @property
    def programs(self) -> list[Program]:
        return [executable.program for executable in self.executables.values()]

    def retargeted(self, program: Program) -> Program:
        """A stored program with this plan's devices and dtypes."""
        if not self.devices and not self.dtypes:
            return program
        from torchcask.runtime.retarget import retarget

        return retarget(program, self.devices, self.dtypes)

    def moved(self, devices: Mapping[str, str], dtypes: Mapping[str, str]) -> "Plan":
        """The plan for these changes from what was stored."""
        if devices == self.devices and dtypes == self.dtypes:
            return self
        return Plan(self.manifest, self.slots, self.executables, devices, dtypes)

    def __deepcopy__(self, _: object) -> "Plan":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.manifest, self.slots, self.executables, self.devices, self.dtypes)
