"""From an open file of exported programs to a module."""

from collections.abc import Mapping, Sequence

import torch

from torchcask.archive.contents import AnyProgram
from torchcask.archive.reading import Archive
from torchcask.operators.linking import check_opsets
from torchcask.operators.policy import Policy
from torchcask.runtime.modes import BakedMode
from torchcask.runtime.module import LoadedModule
from torchcask.runtime.plan import Plan, link_all
from torchcask.runtime.slots import Slots
from torchcask.schema.manifest import Manifest
from torchcask.schema.program import Program
from torchcask.tensors.loading import Placement, loading_tensors, require_device


def device_changes(
    manifest: Manifest, programs: Sequence[AnyProgram], device: str | None
) -> dict[str, str]:
    """What moving to `device` changes. Without one, the programs' own devices must be here."""
    homes = {storage.device for storage in manifest.storages}
    if device is None:
        # Looking through the graphs costs time, and a model on the CPU seldom names another.
        if homes != {"cpu"}:
            for name in sorted(homes.union(*(program.devices() for program in programs))):
                require_device(name)
        return {}
    from torchcask.runtime.retarget import moving_to

    return moving_to(device, manifest, programs)


def load_module(
    archive: Archive,
    device: str | None,
    dtype: torch.dtype | None,
    mmap: bool,
    policy: Policy,
    opsets: Mapping[str, int] | None,
) -> LoadedModule:
    manifest = archive.manifest
    programs = {name: p for name, p in archive.programs.items() if isinstance(p, Program)}
    for program in programs.values():
        check_opsets(program.opset_version, program.operators, opsets)
    operators = [operator for program in programs.values() for operator in program.operators]
    policy.expect(operators)
    executables = link_all(manifest, programs, policy)
    devices = device_changes(manifest, list(programs.values()), device)
    rows = [weight.tensor for weight in manifest.weights]
    slots = Slots(manifest.weights, BakedMode.of_all(each.mode() for each in executables.values()))
    with loading_tensors(archive, rows, Placement(device, devices), mmap, operators) as tensors:
        module = LoadedModule(Plan(manifest, slots, executables, devices, {}))
    slots.set(module, [tensors[row] for row in rows])
    return module if dtype is None else module.to(dtype)
