"""All that a loaded module knows besides its weights. Never changed, so copies share it."""

from collections.abc import Mapping
from typing import Any

from torchcask.operators.policy import Policy
from torchcask.runtime.attributes import check_name
from torchcask.runtime.runner import Executable
from torchcask.runtime.slots import Slots
from torchcask.schema.manifest import Manifest
from torchcask.schema.program import Program


class Plan:
    """The programs, and their runners for one choice of devices and dtypes."""

    def __init__(
        self,
        manifest: Manifest,
        slots: Slots,
        executables: dict[str, Executable],
        devices: Mapping[str, str],
        dtypes: Mapping[str, str],
    ) -> None:
        self.manifest, self.slots, self.executables = manifest, slots, executables
        self.devices, self.dtypes = dict(devices), dict(dtypes)
        programs = {name: each.program for name, each in executables.items()}
        if devices or dtypes:
            from torchcask.runtime.retarget import retarget

            programs = {name: retarget(each, devices, dtypes) for name, each in programs.items()}
        homes = {storage.device for storage in manifest.storages}
        is_on_meta = "meta" in (homes - devices.keys()) | set(devices.values())
        self.runners = {
            name: executables[name].runner(each, slots, is_on_meta)
            for name, each in programs.items()
        }

    @property
    def programs(self) -> list[Program]:
        return [executable.program for executable in self.executables.values()]

    def moved(self, devices: Mapping[str, str], dtypes: Mapping[str, str]) -> "Plan":
        """The plan for these changes from what was stored."""
        if (devices, dtypes) == (self.devices, self.dtypes):
            return self
        return Plan(self.manifest, self.slots, self.executables, devices, dtypes)

    def __deepcopy__(self, _: object) -> "Plan":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.manifest, self.slots, self.executables, self.devices, self.dtypes)


def link_all(
    manifest: Manifest, programs: Mapping[str, Program], policy: Policy
) -> dict[str, Executable]:
    for name in programs.keys() - {"forward"}:
        check_name(name, "program")
    return {e.name: Executable(programs[e.name], policy, e.weights) for e in manifest.programs}
