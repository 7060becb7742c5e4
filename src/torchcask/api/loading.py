"""The public functions that load."""

from __future__ import annotations

import codecs
import contextlib
import functools
import gc
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from torchcask.errors import UsageError
from torchcask.records.locations import Bases, Location, StorageOptions

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    from torchcask.archive.store import Store
    from torchcask.runtime.options import LoadOptions
    from torchcask.tensors.loading import DeviceLike


def load(
    src: Location,
    *,
    device: DeviceLike = None,
    dtype: torch.dtype | None = None,
    mmap: bool = False,
    restore_shapes: bool = False,
    jit: bool = True,
    allow: Iterable[str] = (),
    expected_opset_version: Mapping[str, int] | None = None,
    base: Bases = None,
    storage_options: StorageOptions = None,
) -> torch.nn.Module:
    """Loads a file's model or programs as a module, and checks every weight.

    Args:
        src: A path, an fsspec URL or a binary file object, in any layout.
        device: Where to put the weights, and the devices that the graph names. Left out, each
            stays where it was saved. "meta" reads no weights.
        dtype: A float dtype to cast the module to, as `module.to(dtype)` would.
        mmap: Maps the weights copy-on-write, so that the processes that load one file share its
            memory. Nothing may write into the file while the module lives.
        restore_shapes: Puts a traced TorchScript module's shapes back on its graphs.
        jit: False loads TorchScript as plain modules in generated Python, which need no JIT. That
            also happens where this torch cannot make a `ScriptModule`.
        allow: Operators or namespaces that the file may call, although they are not among those
            known to touch only their tensors.
        expected_opset_version: Refuses a file that was saved for other versions of these
            namespaces, unless it is older and has upgraders.
        base: The file that `src` was saved over, or a list of all the bases of its chain.
        storage_options: Passed to the fsspec back end of each URL.

    Returns:
        For a model, the same tree of submodules, in the modes that it was saved in. For exported
        programs, a module whose `forward` is the one program, or whose methods are the named ones.
        For TorchScript, a `ScriptModule` or the same tree of plain modules.

    Raises:
        DamagedError: The file's bytes are not those that were saved.
        UsageError: It needs a base, and that was not given.
        ForbiddenError: It calls an operator that `allow` does not name.
        CaskError: It cannot be loaded for another reason, which the subclass tells.

    Example:
        >>> model = torchcask.load("model.cask", device="cpu")
        >>> y = model(x)
    """
    with _opening(src, base, storage_options) as store:
        from torchcask.runtime.options import LoadOptions

        options = LoadOptions(
            device=device,
            dtype=dtype,
            mmap=mmap,
            restore_shapes=restore_shapes,
            jit=jit,
            allow=allow,
            expected_opset_version=expected_opset_version,
        )
        module = load_module(store, options)
        _keep_origin([module], store, src)
    return module


def load_module(store: Store, options: LoadOptions) -> torch.nn.Module:
    return store.kind(store.first_program()).load.get()(store, options)


@overload
def load_exported(
    src: Location,
    name: str | None = None,
    *,
    device: DeviceLike = None,
    allow: Iterable[str] = (),
    expected_opset_version: Mapping[str, int] | None = None,
    base: Bases = None,
    storage_options: StorageOptions = None,
) -> ExportedProgram: ...


@overload
def load_exported(
    src: Location,
    name: list[str] | tuple[str, ...],
    *,
    device: DeviceLike = None,
    allow: Iterable[str] = (),
    expected_opset_version: Mapping[str, int] | None = None,
    base: Bases = None,
    storage_options: StorageOptions = None,
) -> dict[str, ExportedProgram]: ...


def load_exported(
    src: Location,
    name: str | Iterable[str] | None = None,
    *,
    device: DeviceLike = None,
    allow: Iterable[str] = (),
    expected_opset_version: Mapping[str, int] | None = None,
    base: Bases = None,
    storage_options: StorageOptions = None,
) -> ExportedProgram | dict[str, ExportedProgram]:
    """Loads a program as an `ExportedProgram`, for torch's own tools.

    A model or a traced TorchScript module is exported anew.

    Args:
        src: A path, an fsspec URL or a binary file object.
        name: The program or method to load, if the file has several; or a list of names.
        device: As for `load`.
        allow: As for `load`.
        expected_opset_version: As for `load`.
        base: As for `load`.
        storage_options: As for `load`.

    Returns:
        The program. For a list of names, a dict of programs, which share the tensors that they
        shared when they were saved.

    Raises:
        UsageError: The file has no such program, holds state, or holds TorchScript without the
            shapes of its inputs.
        CaskError: As for `load`.

    Example:
        >>> steps = torchcask.load_exported("model.cask", ["prefill", "decode"])
        >>> lowered = steps["decode"].run_decompositions()
    """
    with _opening(src, base, storage_options) as store:
        from torchcask.export.decoding import decode_programs, stored_program
        from torchcask.runtime.options import LoadOptions

        options = LoadOptions(
            device=device, allow=allow, expected_opset_version=expected_opset_version
        )
        is_one = name is None or isinstance(name, str)
        names: list[Any] = [name] if is_one else _listed(name, "name")
        if not all(each is None or isinstance(each, str) for each in names):
            raise UsageError(f"{name!r} is not a program's name, or a list of names. Give one.")
        names = list(dict.fromkeys(names))
        export = store.kind(store.first_program()).export
        if export:
            programs = export.get()(store, names, options)
        else:
            chosen = [stored_program(store, each) for each in names]
            names = [stored.entry.name for stored in chosen]
            programs = decode_programs(store, chosen, options)
        _keep_origin(programs, store, src)
    return programs[0] if is_one else dict(zip(names, programs, strict=True))


def load_state(
    src: Location,
    *,
    device: DeviceLike = None,
    mmap: bool = False,
    keys: Iterable[Any] | None = None,
    base: Bases = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Loads what `save_state` stored, and checks every byte that it reads. It runs no pickle.

    Args:
        src: A path, an fsspec URL or a binary file object.
        device: Where to put every tensor. Left out, each goes where it was saved. NumPy arrays
            stay on the host.
        mmap: Maps the tensors copy-on-write. Nothing may write into the file while they live.
        keys: The top-level entries to load, of a state that is a dict. Only their tensors are read.
        base: As for `load`.
        storage_options: As for `load`.

    Returns:
        The tree, with the types that it was saved with. For a file of programs, their state dict.

    Raises:
        UsageError: One of `keys` is not in the state.
        DamagedError: The file's bytes are not those that were saved.
        CaskError: It cannot be loaded for another reason, which the subclass tells.

    Example:
        >>> state = torchcask.load_state("checkpoint.cask", keys=["model"], device="cpu")
        >>> model.load_state_dict(state["model"])
    """
    with _opening(src, base, storage_options) as store, store:
        from torchcask.state import decoding
        from torchcask.tensors.loading import Placement, chosen_device

        placement = Placement(chosen_device(device), mmap=mmap)
        return decoding.load_state(
            store, placement, None if keys is None else _listed(keys, "keys")
        )


def deserialize(
    program: bytes | str,
    state: bytes,
    expected_opset_version: Mapping[str, int] | None = None,
    *,
    device: DeviceLike = None,
    allow: Iterable[str] = (),
) -> ExportedProgram:
    """The reverse of `serialize`.

    Args:
        program: The JSON that `serialize` returned.
        state: The weights that it returned.
        expected_opset_version: As for `load`.
        device: As for `load`.
        allow: As for `load`.

    Returns:
        The program.

    Raises:
        DamagedError: Either part was changed, or the weights are those of another graph.
        CaskError: As for `load`.

    Example:
        >>> program = torchcask.deserialize(text, weights)
    """
    from torchcask.archive.pair import decode_document
    from torchcask.export.decoding import Stored, decode_programs
    from torchcask.runtime.options import LoadOptions

    if isinstance(program, str):
        program = program.encode(errors="replace")
    if not all(isinstance(part, bytes | bytearray | memoryview) for part in (program, state)):
        raise UsageError("deserialize takes the two byte strings that serialize returns.")
    file = io.BytesIO(state)
    file.name = "<serialized program>"
    with _opening(file, None, None) as store, store:
        options = LoadOptions(
            device=device, allow=allow, expected_opset_version=expected_opset_version
        )
        document = decode_document(bytes(program).removeprefix(codecs.BOM_UTF8), store.manifest)
        stored = Stored(store.manifest.programs[0], document, document.details)
        return decode_programs(store, [stored], options)[0]


@contextlib.contextmanager
def _opening(src: Location, base: Bases, storage_options: StorageOptions) -> Iterator[Store]:
    """The store is closed if the block fails. If it succeeds, what was loaded may keep it."""
    _postpone_full_collection()  # before the imports, which would set it off
    from torchcask.archive.bases import with_bases
    from torchcask.archive.store import Store

    store = with_bases(Store.open(src, storage_options), base, storage_options)
    try:
        with store.reporting():
            yield store
    except BaseException:
        store.close()
        raise


def _keep_origin(loaded: Sequence[object], store: Store, src: Location) -> None:
    from torchcask.values.names import ORIGIN

    # The caller may close a file object of their own at any time.
    store.keep_for_saving(may_stay_open=isinstance(src, str | bytes | os.PathLike))
    for each in loaded:
        vars(each)[ORIGIN] = store


def _listed(values: Any, argument: str) -> list[Any]:
    """A lone string is one value, and not its letters."""
    if isinstance(values, str):
        return [values]
    if not isinstance(values, Iterable):
        raise UsageError(f"`{argument}` is {values!r:.80}. Give a list.")
    return list(values)


@functools.cache
def _postpone_full_collection() -> None:
    """Importing torch leaves a full garbage collection due, which takes longer than a whole load.

    This restarts the count towards it, once in a process. The collector stays on, with the same
    thresholds.
    """
    # If the program has frozen objects of its own, `unfreeze` would thaw them.
    if gc.isenabled() and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
