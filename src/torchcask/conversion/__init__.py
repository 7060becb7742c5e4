"""Converts between our layouts, from torch's formats, and out to `.pt2` and safetensors."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable

from torchcask.archive.attachments import with_files
from torchcask.archive.selecting import select_program
from torchcask.archive.store import Store
from torchcask.archive.writing import (
    Destination,
    choose_destination,
    verify_contents,
    write_contents,
)
from torchcask.errors import UsageError, about
from torchcask.records.foreign import torch_zip_kind
from torchcask.records.interface import Progress
from torchcask.records.layouts import open_source, read_source
from torchcask.records.locations import Location, StorageOptions, display_name, is_url, resolve
from torchcask.records.suffixes import check_suffix, suffix_of
from torchcask.records.zips import Members
from torchcask.schema.contents import Contents

_FOREIGN_LAYOUTS = {".pt2": "pt2", ".safetensors": "safetensors"}


def convert(
    src: Location,
    dest: Location,
    *,
    layout: str | None = None,
    encoding: str | None = None,
    program: str | None = None,
    trust: bool = False,
    force: bool = False,
    allow: Iterable[str] = (),
    storage_options: StorageOptions = None,
    progress: Callable[[int], Progress] | None = None,
) -> None:
    """Writes `src` to `dest` in another layout or format.

    A `CaskWarning` names each thing that `dest` cannot hold.

    Args:
        src: One of our files, a `.pt2` or a TorchScript file: a path, URL or binary file object.
        dest: A path, URL or binary file object.
        layout: One of `save`'s, "pt2" or "safetensors". Left out, it follows the suffix of `dest`.
        encoding: "json" or "protobuf", for our own layouts.
        program: Keeps only the program of this name, and its weights. A `.pt2` holds only one.
        trust: Lets the pickles and the `__setstate__` methods in `src` run.
        force: Replaces `dest` if it exists.
        allow: As for `load`. Making a `.pt2` loads the program.
        storage_options: Passed to the fsspec back end of either URL.
        progress: Called with the number of bytes to write. It returns a function that is called
            with the size of each further block.

    Raises:
        UsageError: `dest` exists, or an argument is wrong.
        ForbiddenError: `src` needs `trust`.
        UnsupportedError: `dest` cannot hold what `src` does.
        CaskError: `src` cannot be read, for the reason that the subclass tells.

    Example:
        >>> torchcask.convert("model.pt2", "model.cask")
    """
    with about(display_name(dest)):
        destination = _choose_destination(dest, layout, encoding, storage_options)
        if not force and _exists(dest, storage_options):
            raise UsageError("it exists. To replace it, pass --force (in Python, force=True).")
    is_to_pt2 = destination.layout == "pt2"
    with contextlib.ExitStack() as stack:
        with about(display_name(src)):
            found = _read(src, trust, is_to_pt2, storage_options, stack)
            if program is not None and not is_to_pt2:
                found = select_program(_as_contents(found), program)
            if is_to_pt2 and isinstance(found, Store):
                from torchcask.conversion.to_pt2 import exported_anew

                exported = exported_anew(found, program, allow)
                if exported:
                    found = exported
                    program = None
        with about(display_name(dest)):
            if destination.layout in _FOREIGN_LAYOUTS.values():
                from torchcask.conversion.outgoing import Request, write_foreign

                write_foreign(
                    _as_store(found, stack), destination, Request(program, allow), progress
                )
            else:
                contents = _as_contents(found)
                total = sum(contents.manifest.payload_sizes().values())
                write_contents(contents, destination, progress and progress(total))


def _choose_destination(
    dest: Location, layout: str | None, encoding: str | None, options: StorageOptions
) -> Destination:
    layout = layout or _FOREIGN_LAYOUTS.get(suffix_of(dest))
    if layout is None or layout not in _FOREIGN_LAYOUTS.values():
        return choose_destination(dest, layout, encoding, options)
    check_suffix(dest, layout)
    return Destination(dest, layout, storage_options=options)


def _exists(dest: Location, options: StorageOptions) -> bool:
    target = resolve(dest, "write")
    if not isinstance(target, str):
        return False
    if is_url(target):
        from torchcask.records.uploads import exists

        return exists(target, options)
    return bool(os.listdir(target)) if os.path.isdir(target) else os.path.isfile(target)


def _read(
    src: Location,
    trust: bool,
    must_be_exported: bool,
    options: StorageOptions,
    stack: contextlib.ExitStack,
) -> Store | Contents:
    """A store for one of our files, and the contents of another format's."""
    target = resolve(src, "read")
    if isinstance(target, str) and os.path.isdir(target):
        return stack.enter_context(Store.open(target))
    source = stack.enter_context(contextlib.closing(open_source(target, options)))
    if source.read(0, min(source.size, 2)) == b"PK":
        members = Members(source)
        kind = torch_zip_kind(list(members.infos))
        if kind == "torchscript" and must_be_exported:
            raise UsageError("a .pt2 cannot hold TorchScript. Convert it to a .cask.")
        if kind in ("pt2", "torchscript"):
            return _import(members, kind, trust)
    return Store(display_name(src), read_source(source))


def _import(members: Members, kind: str, trust: bool) -> Contents:
    from torchcask.importers.torch_zip import TorchZip

    if kind == "pt2":
        from torchcask.importers.pt2.programs import import_pt2 as importer
    else:
        from torchcask.importers.torchscript import import_torchscript as importer

    archive = TorchZip(members)
    contents = with_files(importer(archive, trust), archive.extra_files())
    verify_contents(contents)
    archive.warn_of_unread()
    return contents


def _as_contents(found: Store | Contents) -> Contents:
    return found.contents() if isinstance(found, Store) else found


def _as_store(found: Store | Contents, stack: contextlib.ExitStack) -> Store:
    """From one foreign format to another goes by way of ours."""
    if isinstance(found, Store):
        return found
    file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    write_contents(found, Destination(file))
    file.seek(0)
    return stack.enter_context(Store.open(file))
