"""From an open file of exported programs to a module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from torchcask.archive.store import Store
from torchcask.runtime.executable import Executable
from torchcask.runtime.options import LoadOptions
from torchcask.schema.manifest import Manifest
from torchcask.schema.program import Program
from torchcask.tensors.loading import loading_tensors
from torchcask.values.names import check_name

if TYPE_CHECKING:
    from torchcask.runtime.module import LoadedModule
    from torchcask.runtime.slots import Slots


def load_module(store: Store, options: LoadOptions) -> LoadedModule:
    manifest = store.manifest
    programs = [cast("Program", store.program(entry.name)) for entry in manifest.programs]
    options.expect(programs)
    executables = {}
    for entry, program in zip(manifest.programs, programs, strict=True):
        if entry.name != "forward":
            check_name(entry.name, "program")
        executables[entry.name] = Executable(program, options.policy, entry.weights)
    placement = options.placement(manifest, programs)
    rows = [weight.tensor for weight in manifest.weights]
    with loading_tensors(store, rows, placement) as tensors:
        module, slots = _weightless_module(manifest, executables, placement.changes or {})
    slots.set(module, [tensors[row] for row in rows])
    return module if options.dtype is None else module.to(options.dtype)


def _weightless_module(
    manifest: Manifest, executables: dict[str, Executable], devices: Mapping[str, str]
) -> tuple[LoadedModule, Slots]:
    # Importing these is a tenth of a small load. Here, threads read the weights meanwhile.
    from torchcask.runtime.modes import BakedMode, baked_mode
    from torchcask.runtime.module import LoadedModule
    from torchcask.runtime.plan import Plan
    from torchcask.runtime.slots import Slots

    mode = BakedMode.of_all(baked_mode(each.program, each.ops) for each in executables.values())
    slots = Slots(manifest, mode)
    return LoadedModule(Plan(manifest, slots, executables, devices, {})), slots
