"""The kinds of program that a file can hold, and all that differs between them.

Each layer implements its own part of a kind, and looks that part up here. The parts are named and
not imported, so that a file never pays for the imports of another kind, nor `open` for torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec import Struct

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    import torch
    from torch.export import ExportedProgram

    from torchcask.archive.store import Store
    from torchcask.calling.calls import Call, Request
    from torchcask.cli.view.boxes import Drawing
    from torchcask.runtime.options import LoadOptions
    from torchcask.schema.contents import AnyDetails, AnyProgram, Contents
    from torchcask.schema.manifest import Entry, Manifest

T = TypeVar("T")


class Part(Generic[T]):
    """A class or function of this package, imported when it is first needed."""

    def __init__(self, module: str, name: str) -> None:
        self._module = f"torchcask.{module}"
        self._name = name

    def get(self) -> T:
        found: T = getattr(importlib.import_module(self._module), self._name)
        return found


class Description(Struct, frozen=True):
    """What the commands tell of a program."""

    signature: dict[str, Any]  # plain data, for JSON
    calls: list[str]  # for each node, what it calls
    optional_packages: set[str]  # those whose classes have stand-ins


class Kind(Struct, frozen=True):
    title: str
    # Whether the manifest has its tree of modules. If not, it has its own and is the only program.
    uses_module_table: bool
    program_type: Part[type[AnyProgram]]
    details_type: Part[type[AnyDetails]]
    verify: Part[Callable[[Any, Entry, Manifest], None]]
    verify_details: Part[Callable[[Any, Any], None]]
    load: Part[Callable[[Store, LoadOptions], torch.nn.Module]]
    # From a module that `load` returned, the file that it came from, and any new opset versions.
    encode_loaded: Part[Callable[[Any, Store, Any], Contents]]
    describe: Part[Callable[[Any], Description]]
    listing: Part[Callable[[str, Any, Any], Iterator[str]]]
    drawings: Part[Callable[[Store, str], Iterator[Drawing]]]
    call: Part[Callable[[Store, Request], Call]]  # from files, or random
    # For a kind that torch must export anew: its programs of these names.
    export: (
        Part[Callable[[Store, Sequence[str | None], LoadOptions], list[ExportedProgram]]] | None
    ) = None


KINDS = {
    "export": Kind(
        title="exported",
        uses_module_table=True,
        program_type=Part("schema.program", "Program"),
        details_type=Part("schema.details", "Details"),
        verify=Part("schema.verifier", "verify_entry"),
        verify_details=Part("schema.details_verifier", "verify_details"),
        load=Part("runtime.loading", "load_module"),
        encode_loaded=Part("export.resaving", "encode_loaded_module"),
        describe=Part("cli.exported", "describe"),
        listing=Part("cli.exported", "listing"),
        drawings=Part("cli.view.exported", "drawings"),
        call=Part("calling.calls", "exported_call"),
    ),
    "script": Kind(
        title="TorchScript",
        uses_module_table=False,
        program_type=Part("schema.script", "Script"),
        details_type=Part("schema.script", "Shapes"),
        verify=Part("schema.script_verifier", "verify_script"),
        verify_details=Part("schema.script_verifier", "verify_shapes"),
        load=Part("script.loading", "load_script"),
        encode_loaded=Part("script.loading", "encode_loaded_script"),
        describe=Part("cli.scripted", "describe"),
        listing=Part("cli.scripted", "listing"),
        drawings=Part("cli.view.scripted", "drawings"),
        call=Part("calling.calls", "script_call"),
        export=Part("calling.exporting", "export_script"),
    ),
    "model": Kind(
        title="model",
        uses_module_table=True,
        program_type=Part("schema.model", "Model"),
        details_type=Part("schema.model", "NoDetails"),
        verify=Part("schema.model_verifier", "verify_model"),
        verify_details=Part("schema.model_verifier", "verify_no_details"),
        load=Part("modules.loading", "load_model"),
        encode_loaded=Part("tracing.saving", "encode_loaded_model"),
        describe=Part("cli.models", "describe"),
        listing=Part("cli.models", "listing"),
        drawings=Part("cli.view.models", "drawings"),
        call=Part("calling.calls", "model_call"),
        export=Part("modules.exporting", "export_model"),
    ),
}
