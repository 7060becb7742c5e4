"""From an open file of exported programs to a module."""

from typing import cast

from torchcask.archive.store import Store
from torchcask.runtime.modes import BakedMode
from torchcask.runtime.module import LoadedModule
from torchcask.runtime.options import LoadOptions
from torchcask.runtime.plan import Plan
from torchcask.runtime.runner import Executable
from torchcask.runtime.slots import Slots
from torchcask.schema.program import Program
from torchcask.tensors.loading import loading_tensors
from torchcask.values.names import check_name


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
    slots = Slots(manifest, BakedMode.of_all(each.mode() for each in executables.values()))
    rows = [weight.tensor for weight in manifest.weights]
    with loading_tensors(store, rows, placement) as tensors:
        module = LoadedModule(Plan(manifest, slots, executables, placement.changes or {}, {}))
    slots.set(module, [tensors[row] for row in rows])
    return module if options.dtype is None else module.to(options.dtype)
