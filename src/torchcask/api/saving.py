"""The public functions that write."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from msgspec.structs import replace

from torchcask.archive import background as background_saves
from torchcask.archive.attachments import Files, given_files, stored_files, with_files
from torchcask.archive.metadata import checked_metadata
from torchcask.archive.writing import Destination, choose_destination, write_contents
from torchcask.codecs import ENCODINGS
from torchcask.errors import UnsupportedError, UsageError, about
from torchcask.records.layouts import import_writer
from torchcask.records.locations import (
    Bases,
    Location,
    StorageOptions,
    display_name,
    fixed_location,
    listed_locations,
)

if TYPE_CHECKING:
    from concurrent.futures import Future

    import torch
    from torch.export import ExportedProgram

    from torchcask.archive.store import Store
    from torchcask.schema.contents import Contents


def save(
    program: ExportedProgram | Mapping[str, ExportedProgram] | torch.nn.Module,
    dest: Location,
    *,
    example: Any = None,
    methods: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    metadata: Mapping[str, Any] | None = None,
    files: Files | None = None,
    base: Bases = None,
    compress: bool = False,
    opset_version: Mapping[str, int] | None = None,
    layout: str | None = None,
    encoding: str | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Stores a model or a program, with its weights.

    A model is traced in both modes, and checked against the original at several sizes. It is left
    as it was, but no other thread may use it meanwhile.

    Args:
        program: An `nn.Module`, with `example` or `methods`; a module that `load` returned, as it
            is now; an `ExportedProgram`; a dict of those by name, which become methods over one set
            of weights; or a TorchScript module or function.
        dest: A path, an fsspec URL or a binary file object. A path or URL keeps its old contents
            unless the whole save succeeds.
        example: Arguments for the model: a tuple of positional ones, a dict of keyword ones, or
            one tensor. A list of those stores each way of calling it. No value of it is stored.
        methods: Examples by the dotted path to another method or to a submodule, such as
            `{"encode": (x,), "vae.decode": {"z": z}}`.
        dynamic_shapes: Which sizes of the example are free, as for `torch.export.export`. With
            `methods`, a dict of those by the same keys. Left out, all that the model allows are.
        metadata: Any dict that JSON can hold. A loaded module keeps its own unless this is given.
        files: Files to attach, by name. A value is the content, as `bytes` or `str`, or a
            `pathlib.Path` of a file or folder to copy. A loaded module keeps its own unless this
            is given.
        base: A file to store this one against, or a list of all the files of its chain. Weights
            that it holds, under any name, are only referred to. A load then needs it too.
        compress: Compresses the weights without loss. With `base`, a changed weight is stored as
            its difference, where that is smaller.
        opset_version: The version of each namespace of custom operators, such as `{"mylib": 2}`.
        layout: "cask", "zip", "zip-deflated", "directory" or "protobuf". Left out, it is "zip"
            for the suffix .zip, "protobuf" for .pb, and otherwise "cask".
        encoding: "json" or "protobuf", for all that is not weights or attached files.
        storage_options: Passed to the fsspec back end of each URL.

    Raises:
        UnsupportedError: Something cannot be traced, or stored exactly. Nothing has been written.
        UsageError: An argument is wrong.
        AccessError: `dest` cannot be written, or a file to attach cannot be read.

    Example:
        >>> torchcask.save(model, "model.cask", example=(x,), files={"labels.txt": "heron otter"})
    """
    with about(display_name(dest)), contextlib.ExitStack() as stack:
        destination = choose_destination(dest, layout, encoding, storage_options)
        destination = destination.made_compact(compress, _open_base(base, destination, stack))
        origin = _origin_of(program)
        if example is not None or methods is not None:
            contents = _encode_model(program, example, methods, dynamic_shapes, opset_version)
        elif dynamic_shapes is not None:
            raise UsageError("`dynamic_shapes` describes an example. Give `example` too.")
        elif origin is None:
            contents = _encode(program, opset_version)
        else:
            contents = _encode_loaded(program, origin, opset_version)
        if origin is not None:
            contents = _with_extras_of(origin, contents)
        background_saves.wait_for_turn(dest)
        write_contents(with_extras(contents, metadata, files, dest), destination)


@overload
def save_state(
    state: object,
    dest: Location,
    *,
    metadata: Mapping[str, Any] | None = None,
    files: Files | None = None,
    base: Bases = None,
    compress: bool = False,
    background: Literal[False] = False,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> None: ...


@overload
def save_state(
    state: object,
    dest: Location,
    *,
    metadata: Mapping[str, Any] | None = None,
    files: Files | None = None,
    base: Bases = None,
    compress: bool = False,
    background: Literal[True],
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> Future[None]: ...


def save_state(
    state: object,
    dest: Location,
    *,
    metadata: Mapping[str, Any] | None = None,
    files: Files | None = None,
    base: Bases = None,
    compress: bool = False,
    background: bool = False,
    layout: str | None = None,
    storage_options: StorageOptions = None,
) -> Future[None] | None:
    """Stores a tree of tensors and plain values, as `torch.save` does, without pickle.

    Args:
        state: Tensors of any kind, NumPy arrays and scalars, numbers, strings, bytes, None,
            dtypes, devices and paths, in dicts, lists, tuples, sets, namespaces and the containers
            of `collections`. Each comes back with its own type. Ties and shared memory survive.
        dest: A path, an fsspec URL or a binary file object. A path or URL keeps its old contents
            unless the whole save succeeds.
        metadata: Any dict that JSON can hold. `open` reads it without torch.
        files: Files to attach, by name, as for `save`.
        base: As for `save`.
        compress: As for `save`.
        background: Copies the state and the files, and writes the copy on a thread. Saves to one
            destination land in the order of their calls, and the process waits for them at exit.
        layout: "cask", "zip", "zip-deflated" or "directory". Left out, it is "zip" for the suffix
            .zip, and otherwise "cask".
        storage_options: As for `save`.

    Returns:
        With `background`, a future that is done when the file is whole and on the disk. If it fails
        and nobody asks it, the next `save_state` raises its error, or else the exit reports it.

    Raises:
        UnsupportedError: A value has no plain form, or the tree has a cycle. The message gives the
            path to it, and what to store instead. Nothing has been written.
        UsageError: An argument is wrong.
        AccessError: `dest` cannot be written, or a file to attach cannot be read.

    Example:
        >>> state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}
        >>> torchcask.save_state(state, "checkpoint.cask")
    """
    from torchcask.state.encoding import encode_unnamed, with_names

    with about(display_name(dest)), contextlib.ExitStack() as stack:
        destination = choose_destination(dest, layout, None, storage_options)
        destination = destination.made_compact(compress, _open_base(base, destination, stack))
        contents = with_extras(encode_unnamed(state), metadata, files, dest)
        future = None
        if background:
            future = _write_in_background(contents, destination, stack)
        else:
            background_saves.wait_for_turn(dest)
            write_contents(with_names(contents), destination)
    # This comes last, so that an old failure does not cost the new checkpoint too.
    background_saves.raise_untold_failure(future)
    return future


def _open_base(base: Bases, dest: Destination, stack: contextlib.ExitStack) -> Store | None:
    """`stack` closes it."""
    if base is None:
        return None
    from torchcask.archive.bases import GivenBases

    for location in listed_locations(base):
        background_saves.wait_for_turn(location)
    given = stack.enter_context(GivenBases(base, dest.storage_options))
    given.refuse_overwriting(dest.location)
    return given.newest()


def _write_in_background(
    contents: Contents, dest: Destination, stack: contextlib.ExitStack
) -> Future[None]:
    """The save takes over what `stack` would close."""
    from torchcask.state.encoding import with_names
    from torchcask.tensors.snapshots import Snapshot

    name = display_name(dest.location)
    fixed = dest._replace(
        location=fixed_location(dest.location),
        storage_options=dest.storage_options and dict(dest.storage_options),
    )
    import_writer(dest.location, dest.layout)
    ENCODINGS[dest.encoding].codec()
    if dest.is_compact:
        importlib.import_module("torchcask.archive.compact.writing")
    background_saves.wait_for_room()
    snapshot = Snapshot(contents)
    bases = stack.pop_all()

    def write() -> None:
        try:
            with bases, about(name):
                write_contents(with_names(snapshot.contents), fixed)
        finally:
            snapshot.release()

    return background_saves.start(write, fixed.location, snapshot.size)


def serialize(
    ep: ExportedProgram, opset_version: Mapping[str, int] | None = None
) -> tuple[bytes, bytes]:
    """An exported program as two byte strings, for `deserialize`.

    Args:
        ep: The program.
        opset_version: The version of each namespace of custom operators.

    Returns:
        The program as JSON, and its weights. The weights carry a checksum of the JSON, which still
        holds if that is indented or has its keys sorted.

    Raises:
        UnsupportedError: Something cannot be stored exactly.

    Example:
        >>> text, weights = torchcask.serialize(torch.export.export(model, (x,)))
    """
    import torch

    from torchcask.archive.pair import encode_pair

    if not isinstance(ep, torch.export.ExportedProgram):
        raise UnsupportedError(f"a {type(ep).__name__} is not an ExportedProgram. Use `save`.")
    return encode_pair(_encode(ep, opset_version))


def with_extras(
    contents: Contents, metadata: Mapping[str, Any] | None, files: Files | None, dest: Location
) -> Contents:
    """What the caller gives takes the place of what `contents` has."""
    if metadata is not None:
        manifest = replace(contents.manifest, metadata=checked_metadata(metadata))
        contents = replace(contents, manifest=manifest)
    return contents if files is None else with_files(contents, given_files(files, dest))


def _origin_of(program: object) -> Store | None:
    """The file that a module came from, if `load` returned it."""
    import torch

    from torchcask.values.names import ORIGIN

    return vars(program).get(ORIGIN) if isinstance(program, torch.nn.Module) else None


def _encode_loaded(
    module: object, origin: Store, opset_version: Mapping[str, int] | None
) -> Contents:
    encode = origin.kind(origin.first_program()).encode_loaded.get()
    contents = encode(module, origin, opset_version)
    has_data = any(storage.device != "meta" for storage in contents.manifest.storages)
    if not has_data and any(storage.device != "meta" for storage in origin.manifest.storages):
        raise UnsupportedError(
            "the module is on the device meta, and the file would have no weights. Load it on a "
            "real device; or, to copy the file, use torchcask.convert."
        )
    return contents


def _encode_model(
    model: object,
    example: object,
    methods: object,
    dynamic_shapes: object,
    opset_version: Mapping[str, int] | None,
) -> Contents:
    import torch

    from torchcask.compat import is_torchscript
    from torchcask.tracing.saving import Request, encode_model

    if not isinstance(model, torch.nn.Module) or is_torchscript(model):
        raise UsageError(
            f"`example` and `methods` are for an nn.Module that is not TorchScript, and this is a "
            f"{type(model).__name__}. Leave them out."
        )
    return encode_model(model, Request(example, methods, dynamic_shapes, opset_version))


def _with_extras_of(origin: Store, contents: Contents) -> Contents:
    """A loaded module keeps the metadata and the attached files of its file."""
    from torchcask.archive.selecting import warn_of_extensions

    warn_of_extensions(origin.manifest)
    contents = replace(
        contents, manifest=replace(contents.manifest, metadata=origin.manifest.metadata)
    )
    return with_files(contents, stored_files(origin))


def _encode(program: object, opset_version: Mapping[str, int] | None) -> Contents:
    import torch

    from torchcask.compat import is_torchscript

    if is_torchscript(program):
        from torchcask.script.encoding import encode_script

        return encode_script(program, opset_version)
    programs: Mapping[Any, Any] = {"forward": program}
    if isinstance(program, Mapping) and program:
        programs = program
    for name, each in programs.items():
        if not isinstance(each, torch.export.ExportedProgram):
            raise UnsupportedError(_not_a_program(each))
        if not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"the program name {name!r} cannot be a method's. Use an identifier.")
    from torchcask.export.encoding import encode_programs

    return encode_programs(programs, opset_version)


def _not_a_program(value: object) -> str:
    import torch

    name = type(value).__name__
    if isinstance(value, torch.nn.Module):
        return (
            f"a {name} is traced, and so needs inputs: give it alone, with example=(x,). For its "
            "weights alone, use save_state."
        )
    return (
        f"a {name} is not a program. For a state dict, use torchcask.save_state. `save` takes an "
        "nn.Module, torch.export.export(model, args), a dict of those by name, or TorchScript."
    )
