"""The public functions: wiring only.

Each imports what it needs, so that `open` needs no torch.
"""

from __future__ import annotations

import codecs
import functools
import gc
import io
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torchcask.errors import UnsupportedError, UsageError, about
from torchcask.records.locations import Location, StorageOptions, display_name

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    from torchcask.archive.contents import Contents
    from torchcask.archive.reading import Archive
    from torchcask.operators.handlers import OpHandler
    from torchcask.tensors.loading import DeviceLike


def save(
    program: ExportedProgram | Mapping[str, ExportedProgram] | torch.nn.Module,
    dest: Location,
    *,
    metadata: Mapping[str, Any] | None = None,
    opset_version: Mapping[str, int] | None = None,
    layout: str | None = None,
    encoding: str | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Stores an exported program, a dict of them by name, or a TorchScript module.

    `dest` is a path, a binary file object or an fsspec URL. A path or URL keeps its old contents
    unless the whole save succeeds. `layout` is "cask", "zip", "zip-deflated", "directory" or
    "protobuf", and `encoding` is "json" or "protobuf"; left out, they follow the file's suffix.
    """
    from torchcask.archive.writing import choose_format, write_contents

    with about(display_name(dest)):
        layout, encoding = choose_format(dest, layout, encoding)
        contents = encode(program, metadata, opset_version)
        write_contents(contents, dest, layout, encoding, storage_options)


def encode(
    program: object, metadata: Mapping[str, Any] | None, opset_version: Mapping[str, int] | None
) -> Contents:
    import torch

    if isinstance(program, torch.jit._script.ScriptModule):
        from torchcask.script.encoding import encode_script

        return encode_script(program, metadata, opset_version)
    programs: Any = program if isinstance(program, Mapping) and program else {"forward": program}
    for name, each in programs.items():
        if not isinstance(each, torch.export.ExportedProgram):
            raise UnsupportedError(
                f"a {type(each).__name__} is not a program. Give torch.export.export(model, args), "
                "a dict of those by name, or one TorchScript module."
            )
        if not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"the program name {name!r} cannot be a method's. Use an identifier.")
    from torchcask.export.encoding import encode_programs

    return encode_programs(programs, metadata, opset_version)


def load(
    src: Location,
    *,
    device: DeviceLike = None,
    dtype: torch.dtype | None = None,
    mmap: bool = False,
    restore_shapes: bool = False,
    allow: Iterable[str] = (),
    expected_opset_version: Mapping[str, int] | None = None,
    storage_options: StorageOptions = None,
) -> torch.nn.Module:
    """The file's programs as a module, with every weight checked.

    One program is the module's `forward`, and named programs are its methods. A TorchScript module
    comes back as one; `restore_shapes` puts its traced shapes back. `mmap` maps the weights
    copy-on-write, for workers that share a file. `allow` names operators or namespaces that the
    file may call although they could reach outside their tensors.
    """
    _postpone_full_collection()
    with open(src, storage_options=storage_options) as archive:
        return load_archive(
            archive, device, dtype, mmap, restore_shapes, allow, expected_opset_version
        )


def load_archive(
    archive: Archive,
    device: DeviceLike = None,
    dtype: torch.dtype | None = None,
    mmap: bool = False,
    restore_shapes: bool = False,
    allow: Iterable[str] = (),
    expected_opset_version: Mapping[str, int] | None = None,
) -> torch.nn.Module:
    with about(archive.name):
        import torch

        from torchcask.operators.policy import Policy
        from torchcask.tensors.loading import chosen_device

        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise UsageError(f"dtype is {dtype!r}. Give a float dtype, such as torch.float32.")
        options = chosen_device(device), dtype, mmap, Policy(allow), expected_opset_version
        if archive.manifest.programs[0].kind == "script":
            from torchcask.script.decoding import load_script

            return load_script(archive, *options, restore_shapes)
        from torchcask.runtime.loading import load_module

        return load_module(archive, *options)


def load_exported(
    src: Location,
    name: str | None = None,
    *,
    device: DeviceLike = None,
    allow: Iterable[str] = (),
    expected_opset_version: Mapping[str, int] | None = None,
    storage_options: StorageOptions = None,
) -> ExportedProgram:
    """One of the file's programs as an `ExportedProgram`. `name` says which, if it has several."""
    with open(src, storage_options=storage_options) as archive, about(archive.name):
        from torchcask.export.decoding import decode_stored

        return decode_stored(archive, name, device, allow, expected_opset_version)


def open(src: Location, *, storage_options: StorageOptions = None) -> Archive:
    """Opens a file without torch, and without reading its weights."""
    from torchcask.archive.reading import Archive
    from torchcask.records.layouts import open_reader

    with about(name := display_name(src)):
        return Archive(name, open_reader(src, storage_options), read_tensor)


def read_tensor(archive: Archive, row: int, index: Any) -> torch.Tensor:
    from torchcask.tensors.slices import Selection, read_tensors

    (tensor,) = read_tensors(archive, [Selection(row, index)])
    return tensor


def serialize(
    ep: ExportedProgram, opset_version: Mapping[str, int] | None = None
) -> tuple[bytes, bytes]:
    """The program as JSON, and its weights as bytes."""
    import torch

    from torchcask.archive.pair import encode_pair

    if not isinstance(ep, torch.export.ExportedProgram):
        raise UnsupportedError(f"a {type(ep).__name__} is not an ExportedProgram. Use `save`.")
    return encode_pair(encode(ep, None, opset_version))


def deserialize(
    program: bytes | str,
    state: bytes,
    expected_opset_version: Mapping[str, int] | None = None,
    *,
    device: DeviceLike = None,
    allow: Iterable[str] = (),
) -> ExportedProgram:
    """The reverse of `serialize`."""
    from torchcask.archive.pair import decode_document
    from torchcask.export.decoding import decode_program

    program = program.encode(errors="replace") if isinstance(program, str) else program
    if not all(isinstance(part, bytes | bytearray | memoryview) for part in (program, state)):
        raise UsageError("deserialize takes the two byte strings that serialize returns.")
    file = io.BytesIO(state)
    file.name = "<serialized program>"
    with open(file) as archive, about(archive.name):
        entry = archive.manifest.programs[0]
        document = decode_document(bytes(program).removeprefix(codecs.BOM_UTF8), entry)
        return decode_program(
            archive, entry, document, document.details, device, allow, expected_opset_version
        )


def register_op_handler(handler: OpHandler) -> None:
    """Lets programs call operators of a type that torch does not know.

    `handler` is any object with `namespace`, `op_type`, `to_name(op)`, `from_name(name)` and
    `schema(op)`. Register it before both saving and loading.
    """
    from torchcask.operators.handlers import register

    register(handler)


def register_upgrader(
    operator: str,
    upgrader: Callable[..., Any],
    *,
    schema: str | None = None,
    opset_version: int | None = None,
) -> None:
    """Runs `upgrader` in the place of `operator` in files that were saved with an older form of it.

    It takes the stored operator's arguments, defaults included, and returns its result. It applies
    to files that store this `schema` for the operator, or this `opset_version` for its namespace.
    """
    from torchcask.operators.upgraders import register

    register(operator, upgrader, schema, opset_version)


@functools.cache
def _postpone_full_collection() -> None:
    """Once in a process. Importing torch leaves one due, and it takes longer than a whole load.

    This only restarts the count towards it: the collector stays on, with the same thresholds.
    """
    if gc.isenabled() and not gc.get_freeze_count():  # or it would thaw what the program froze
        gc.freeze()
        gc.unfreeze()
