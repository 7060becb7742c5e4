"""Converts between our layouts, and from and to torch's formats and safetensors."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torchcask.archive.background import wait_for_turn
from torchcask.archive.bases import GivenBases
from torchcask.archive.selecting import select_program
from torchcask.archive.store import Store
from torchcask.archive.unwritten import store_of
from torchcask.archive.writing import Destination, choose_destination, write_contents
from torchcask.conversion.sources import Request, SourceFile, open_source_file
from torchcask.errors import UsageError, about
from torchcask.records.interface import Progress
from torchcask.records.locations import (
    Bases,
    Location,
    StorageOptions,
    display_name,
    is_url,
    listed_locations,
    resolve,
)
from torchcask.records.suffixes import check_suffix, suffix_of

if TYPE_CHECKING:
    from torchcask.conversion.checking import Checker

_STATE_FORMATS = ("safetensors", "torch")
_FOREIGN_LAYOUTS = ("pt2", *_STATE_FORMATS)
_LAYOUTS_BY_SUFFIX = {".pt2": "pt2", ".safetensors": "safetensors"}
# TorchScript has these too, so they mean `torch.save` only for a tree of state.
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


def convert(
    src: Location,
    dest: Location,
    *,
    layout: str | None = None,
    encoding: str | None = None,
    program: str | None = None,
    compress: bool = False,
    base: Bases = None,
    whole: bool = False,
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
        src: One of our files or sharded checkpoints; a `.pt2`, TorchScript, `torch.save` or
            safetensors file; or the JSON index of sharded weights. A path, URL or file object.
        dest: A path, URL or binary file object.
        layout: One of `save`'s, "pt2", "safetensors", or "torch" for `torch.save`'s. Left out,
            it follows the suffix of `dest`: for state, .pt, .pth, .ckpt and .bin mean "torch".
        encoding: "json" or "protobuf", for our own layouts.
        program: Keeps only the program of this name, and its weights. A `.pt2` holds only one.
            Of a model or of TorchScript, it names the method to export or to check.
        compress: Compresses the weights of `dest`, as for `save`. Left out, they are not, even if
            those of `src` are.
        base: The base that `src` needs, if it needs one, and the one to store `dest` against. A
            chain is a list of all its files.
        whole: Uses `base` only to read `src`, so that `dest` needs none. Another format never does.
        check: Loads the result, runs it and `src` on the same inputs, and keeps it only if they
            agree. TorchScript is loaded both with and without the JIT.
        example: The inputs for `check`, and for exporting to a `.pt2`: a tuple of positional
            arguments, a dict of keyword ones, or one tensor. Left out, they are random, with the
            shapes that `src` has. A scripted module has none.
        trust: Lets the pickles and the `__setstate__` methods in `src` run. A file from
            `torch.save` needs it only for classes that a tree of state cannot hold. To `check` a
            `.pt2`, torch's own loader must read it, and that needs trust too.
        force: Replaces `dest` if it exists.
        allow: As for `load`. Checking, or making a `.pt2`, loads the program.
        storage_options: Passed to the fsspec back end of each URL.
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
        wait_for_turn(dest)
        if not force and _exists(dest, storage_options):
            raise UsageError("it exists. To replace it, pass --force (in Python, force=True).")
        if check and destination.layout in _STATE_FORMATS:
            raise UsageError(
                f"{destination.layout} holds no program, so there is nothing to check."
            )
        if example is not None and not check and destination.layout != "pt2":
            raise UsageError("inputs are for --check, or for making a .pt2. Add --check.")
    with contextlib.ExitStack() as stack:
        for location in listed_locations(base):
            wait_for_turn(location)
        bases = stack.enter_context(GivenBases(base, storage_options))
        with about(display_name(src)):
            source = open_source_file(src, trust, storage_options, stack)
            bases.link(source.store)
            is_default = layout is None and encoding is None
            if is_default and source.store.manifest.state and suffix_of(dest) in _TORCH_SUFFIXES:
                destination = destination._replace(layout="torch")
            request = Request(program, tuple([allow] if isinstance(allow, str) else allow))
            checker = None
            if check:
                from torchcask.conversion.checking import Checker

                checker = Checker(source, request, example, report or (lambda _: None))
            store = _to_write(source, destination.layout == "pt2", request, example, checker)
        with about(display_name(dest)):
            bases.refuse_overwriting(dest)
            if destination.layout in _FOREIGN_LAYOUTS:
                if compress:
                    raise UsageError(
                        f"{destination.layout} is never compressed. Leave out --compress, or "
                        "convert to a cask."
                    )
                from torchcask.conversion.outgoing import write_foreign

                check_file = checker.check_pt2 if checker else None
                write_foreign(store, destination, request, progress, check_file)
            else:
                destination = destination.made_compact(compress, None if whole else bases.newest())
                contents = store.contents()
                if checker:
                    contents = checker.checked(contents, destination, stack)
                total = sum(contents.manifest.payload_sizes().values())
                write_contents(contents, destination, progress and progress(total))


def _to_write(
    source: SourceFile, is_pt2: bool, request: Request, example: object, checker: "Checker | None"
) -> Store:
    """All of the source, one program of it, or one method that torch has exported anew."""
    store = source.store
    if is_pt2 and source.has_methods:
        from torchcask.calling.calls import call_of
        from torchcask.conversion.to_pt2 import exported_anew

        call = None
        if example is not None:
            call = checker.calls[0] if checker else call_of(store, request.program, example)
        return store_of(store.name, exported_anew(store, request, call))
    names_a_method = source.has_methods and checker is not None
    # The writer of a .pt2 picks its program itself.
    if request.program is None or is_pt2 or names_a_method:
        return store
    return store_of(store.name, select_program(store.contents(), request.program))


def _choose_destination(
    dest: Location, layout: str | None, encoding: str | None, options: StorageOptions
) -> Destination:
    layout = layout or _LAYOUTS_BY_SUFFIX.get(suffix_of(dest))
    if layout is None or layout not in _FOREIGN_LAYOUTS:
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
