"""Converts between our layouts, from torch's formats, and out to `.pt2` and safetensors."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torchcask.archive.selecting import select_program
from torchcask.archive.store import Store
from torchcask.archive.writing import Destination, choose_destination, write_contents
from torchcask.conversion.sources import (
    Request,
    SourceFile,
    as_contents,
    as_store,
    open_source_file,
)
from torchcask.errors import UsageError, about
from torchcask.records.interface import Progress
from torchcask.records.locations import Location, StorageOptions, display_name, is_url, resolve
from torchcask.records.suffixes import check_suffix, suffix_of
from torchcask.schema.contents import Contents

if TYPE_CHECKING:
    from torchcask.conversion.checking import Checker

_FOREIGN_LAYOUTS = {".pt2": "pt2", ".safetensors": "safetensors"}


def convert(
    src: Location,
    dest: Location,
    *,
    layout: str | None = None,
    encoding: str | None = None,
    program: str | None = None,
    check: bool = False,
    example: Any = None,
    trust: bool = False,
    force: bool = False,
    allow: Iterable[str] = (),
    storage_options: StorageOptions = None,
    progress: Callable[[int], Progress] | None = None,
    report: Callable[[str], None] | None = None,
) -> None:
    """Writes `src` to `dest` in another layout or format.

    A `CaskWarning` names each thing that `dest` cannot hold.

    Args:
        src: One of our files, a `.pt2` or a TorchScript file: a path, URL or binary file object.
        dest: A path, URL or binary file object.
        layout: One of `save`'s, "pt2" or "safetensors". Left out, it follows the suffix of `dest`.
        encoding: "json" or "protobuf", for our own layouts.
        program: Keeps only the program of this name, and its weights. A `.pt2` holds only one.
            Of a model or of TorchScript, it names the method to export or to check.
        check: Loads the result, runs it and `src` on the same inputs, and keeps it only if they
            agree. TorchScript is loaded both with and without the JIT.
        example: The inputs for `check`, and for exporting to a `.pt2`: a tuple of positional
            arguments, a dict of keyword ones, or one tensor. Left out, they are random, with the
            shapes that `src` has. A scripted module has none.
        trust: Lets the pickles and the `__setstate__` methods in `src` run. To `check` a
            `.pt2`, torch's own loader must read it, and that needs trust too.
        force: Replaces `dest` if it exists.
        allow: As for `load`. Checking, or making a `.pt2`, loads the program.
        storage_options: Passed to the fsspec back end of either URL.
        progress: Called with the number of bytes to write. It returns a function that is called
            with the size of each further block.
        report: Called with a line of text for each comparison of `check`.

    Raises:
        UsageError: `dest` exists, or an argument is wrong.
        ForbiddenError: `src` needs `trust`.
        UnsupportedError: `dest` cannot hold what `src` does, or `check` has found a difference.
        CaskError: `src` cannot be read, for the reason that the subclass tells.

    Example:
        >>> torchcask.convert("model.pt2", "model.cask")
    """
    with about(display_name(dest)):
        destination = _choose_destination(dest, layout, encoding, storage_options)
        if not force and _exists(dest, storage_options):
            raise UsageError("it exists. To replace it, pass --force (in Python, force=True).")
        if check and destination.layout == "safetensors":
            raise UsageError("safetensors holds no program, so there is nothing to check.")
        if example is not None and not check and destination.layout != "pt2":
            raise UsageError("inputs are for --check, or for making a .pt2. Add --check.")
    with contextlib.ExitStack() as stack:
        with about(display_name(src)):
            source = open_source_file(src, trust, storage_options, stack)
            request = Request(program, tuple([allow] if isinstance(allow, str) else allow))
            checker = None
            if check:
                from torchcask.conversion.checking import Checker

                checker = Checker(source, request, example, report or (lambda _: None))
            found = _to_write(source, destination, request, example, checker)
        with about(display_name(dest)):
            if destination.layout in _FOREIGN_LAYOUTS.values():
                from torchcask.conversion.outgoing import write_foreign

                check_file = checker.check_pt2 if checker else None
                write_foreign(as_store(found, stack), destination, request, progress, check_file)
            else:
                contents = as_contents(found)
                if checker:
                    contents = checker.checked(contents, destination, stack)
                total = sum(contents.manifest.payload_sizes().values())
                write_contents(contents, destination, progress and progress(total))


def _to_write(
    source: SourceFile,
    destination: Destination,
    request: Request,
    example: object,
    checker: "Checker | None",
) -> Store | Contents:
    """All of the source, one program of it, or one method that torch has exported anew."""
    if not source.has_methods:
        if request.program is None or destination.layout == "pt2":
            return source.found
    elif destination.layout == "pt2":
        from torchcask.calling.calls import call_of
        from torchcask.conversion.to_pt2 import exported_anew

        store = source.store()
        call = None
        if example is not None:
            call = checker.calls[0] if checker else call_of(store, request.program, example)
        return exported_anew(store, request, call)
    elif request.program is None or checker:  # It names the method to check.
        return source.found
    return select_program(as_contents(source.found), request.program)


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
