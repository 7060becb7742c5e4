"""Converts between our layouts, from torch's formats, and out to `.pt2` and safetensors."""

import contextlib
import os
from collections.abc import Callable, Iterable

from torchcask import api
from torchcask.archive.contents import Contents
from torchcask.archive.reading import Archive
from torchcask.archive.selecting import select_program
from torchcask.archive.writing import check_suffix, choose_format, suffix_of, write_contents
from torchcask.errors import UsageError, about
from torchcask.records.foreign import torch_zip_kind
from torchcask.records.interface import Progress
from torchcask.records.layouts import open_source, read_source
from torchcask.records.locations import Location, StorageOptions, display_name, is_url, resolve

_FOREIGN = {".pt2": "pt2", ".safetensors": "safetensors"}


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
    """Writes `src` to `dest`. A `CaskWarning` names each thing that `dest` cannot hold.

    `src` is one of our files, a `.pt2` or a TorchScript file; `trust` lets their pickles and their
    `__setstate__` run. `layout` is one of `save`'s, "pt2" or "safetensors"; left out, it follows
    the suffix. `program` keeps only that one, and its weights. A `.pt2` holds no more than one, and
    making it loads that, with `allow`. `dest` is replaced only with `force`. `progress` is told the
    bytes to write, and returns a function that is told each further number of them.
    """
    with about(name := display_name(dest)):
        layout = layout or _FOREIGN.get(suffix_of(dest))
        if layout in _FOREIGN.values():
            check_suffix(dest, str(layout))
        else:
            layout, encoding = choose_format(dest, layout, encoding)
        if not force and _exists(dest, storage_options):
            raise UsageError("it exists. To replace it, pass --force (in Python, force=True).")
    with contextlib.ExitStack() as stack:
        with about(display_name(src)):
            found = _read(src, trust, layout == "pt2", storage_options, stack)
            if program is not None and layout != "pt2":
                contents = found.contents() if isinstance(found, Archive) else found
                found = select_program(contents, program)
        with about(name):
            if layout in _FOREIGN.values():
                from torchcask.conversion.outgoing import write_foreign

                archive = found if isinstance(found, Archive) else _staged(found, stack)
                return write_foreign(
                    archive, dest, str(layout), program, allow, storage_options, progress
                )
            contents = found.contents() if isinstance(found, Archive) else found
            total = sum(payload.size for payload in contents.payloads().values())
            advance = progress and progress(total)
            write_contents(contents, dest, str(layout), str(encoding), storage_options, advance)


def _exists(dest: Location, options: StorageOptions) -> bool:
    target = resolve(dest, "write")
    if isinstance(target, str) and is_url(target):
        from torchcask.records.uploads import exists

        return exists(target, options)
    if isinstance(target, str) and os.path.isdir(target):
        return bool(os.listdir(target))
    return isinstance(target, str) and os.path.isfile(target)


def _read(
    src: Location,
    trust: bool,
    must_be_exported: bool,
    options: StorageOptions,
    stack: contextlib.ExitStack,
) -> Archive | Contents:
    target = resolve(src, "read")
    if isinstance(target, str) and os.path.isdir(target):
        return stack.enter_context(api.open(target))
    source = stack.enter_context(contextlib.closing(open_source(target, options)))
    if source.read(0, min(source.size, 2)) == b"PK":
        from torchcask.records.zips import Members

        members = Members(source)
        if (kind := torch_zip_kind(list(members.infos))) in ("pt2", "torchscript"):
            from torchcask.archive.writing import verify_contents
            from torchcask.importers.torch_zip import TorchZip

            if kind == "pt2":
                from torchcask.importers.pt2.programs import import_pt2 as importer
            elif must_be_exported:
                raise UsageError("a .pt2 cannot hold TorchScript. Convert it to a .cask.")
            else:
                from torchcask.importers.torchscript import import_torchscript as importer
            archive = TorchZip(members)
            contents = archive.with_extra_files(importer(archive, trust))
            verify_contents(contents)
            archive.warn_of_unread()
            return contents
    return Archive(display_name(src), read_source(source), api.read_tensor)


def _staged(contents: Contents, stack: contextlib.ExitStack) -> Archive:
    """From one foreign format to another goes by way of ours."""
    import tempfile

    file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    write_contents(contents, file, "cask", "json")
    file.seek(0)
    return stack.enter_context(api.open(file))
