"""Chooses between the two ways of loading TorchScript: as a `ScriptModule`, or without the JIT."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn

from torchcask.archive.store import Store
from torchcask.compat import is_torchscript
from torchcask.errors import CaskError, VersionError
from torchcask.runtime.options import LoadOptions
from torchcask.schema.contents import Contents
from torchcask.schema.script import Script
from torchcask.values.names import check_name


def load_script(store: Store, options: LoadOptions) -> nn.Module:
    script = cast("Script", store.program(store.first_program()))
    options.expect([script])
    _check_names(script)
    module = _with_jit(store, script, options) if options.jit else None
    if module is None:
        from torchcask.transpile.loading import load_plain_module

        module = load_plain_module(store, script, options)
    return module if options.dtype is None else module.to(options.dtype)


def _check_names(script: Script) -> None:
    """Of the weights and submodules, which become attributes of an `nn.Module`."""
    for stored in script.types:
        for field in stored.fields if stored.kind == "Module" else ():
            if script.is_submodule(field) or field.role != "attribute":
                check_name(field.name, "attribute")


def _with_jit(store: Store, script: Script, options: LoadOptions) -> nn.Module | None:
    """None if this torch cannot make a `ScriptModule` of it, through no fault of the file's."""
    try:
        if not torch.jit._state._enabled:  # as PYTORCH_JIT=0 makes it
            return None
        from torchcask.script.decoding import load_script_module

        return load_script_module(store, script, options)
    except VersionError:  # The interpreter may have lost an operator that has an equivalent.
        return None
    except Exception as error:
        is_from_torch = not isinstance(error, CaskError) or error.__cause__ is not None
        if is_from_torch and not _has_working_jit():
            return None
        raise


def _has_working_jit() -> bool:
    try:
        from torchcask.script.decoding import build_trivial_module

        build_trivial_module()
    except Exception:  # Any of a dozen private functions may be gone, or be a stub that raises.
        return False
    return True


def encode_loaded_script(
    module: Any, origin: Store, opset_version: Mapping[str, int] | None
) -> Contents:
    if is_torchscript(module):
        from torchcask.script.resaving import encode_script_module

        return encode_script_module(module, origin, opset_version)
    from torchcask.transpile.resaving import encode_plain_module

    return encode_plain_module(module, origin, opset_version)
