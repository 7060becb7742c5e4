"""Calls a program once, and shows or stores what it returns."""

import io
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save
from torch.utils import _pytree as pytree

from torchcask.api.loading import load_module
from torchcask.archive.store import Store
from torchcask.calling.calls import (
    Call,
    Request,
    failure_cause,
    input_hint,
    invoke,
    make_stored_call,
)
from torchcask.calling.inputs import Given
from torchcask.cli.terminal import note
from torchcask.errors import CaskError, InputError, UnsupportedError, UsageError, about
from torchcask.records.destinations import open_sink
from torchcask.runtime.options import LoadOptions
from torchcask.state.decoding import load_state
from torchcask.tensors.loading import Placement

_SUFFIXES = (".safetensors", ".npz", ".npy")


class RunOptions(NamedTuple):
    program: str | None
    inputs: Sequence[str]
    output: str | None
    device: str | None
    allow: Sequence[str]
    seed: int
    jit: bool


def run_program(store: Store, options: RunOptions) -> Iterator[str]:
    output = options.output
    if output and not output.lower().endswith(_SUFFIXES):
        raise UsageError(f"the output's name must end in one of {', '.join(_SUFFIXES)}.")
    request = Request(options.program, Given(options.inputs, note), options.device)
    torch.manual_seed(options.seed)
    with store.reporting():
        load_options = LoadOptions(device=options.device, allow=options.allow, jit=options.jit)
        call = make_stored_call(store, request)
        started = time.perf_counter()
        module = load_module(store, load_options)
        loaded = time.perf_counter()
        result = _call(module, call, request)
        ended = time.perf_counter()
    outputs = {_name(path): value for path, value in pytree.tree_leaves_with_path(result)}
    if output:
        with about(output):
            _write(outputs, output)
    yield from _output_lines(outputs, with_values=not output)
    ran = "ran on random inputs" if request.given.is_random else "ran"
    yield f"loaded in {(loaded - started) * 1e3:.1f} ms, {ran} in {(ended - loaded) * 1e3:.1f} ms"


def load_once(store: Store, device: str | None, allow: Sequence[str], jit: bool) -> None:
    """Builds the file's module or state, and lets go of it."""
    with store.reporting():
        options = LoadOptions(device=device, allow=allow, jit=jit)
        if store.manifest.programs:
            load_module(store, options)
        else:
            load_state(store, Placement(options.device), None)


def _call(module: torch.nn.Module, call: Call, request: Request) -> Any:
    try:
        with torch.no_grad():
            result = invoke(module, call)
        if request.device and torch.device(request.device).type not in ("cpu", "meta"):
            torch.accelerator.synchronize()
    except CaskError:
        raise
    except Exception as error:  # An operator may raise anything.
        hint = input_hint(request.given.is_random)
        raise InputError(f"the program failed ({failure_cause(error)}). {hint}") from error
    return result


def _output_lines(outputs: dict[str, Any], with_values: bool) -> Iterator[str]:
    for name, value in outputs.items():
        if not isinstance(value, torch.Tensor):
            yield f"{name}: {value!r}"
            continue
        yield f"{name}: {str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if with_values:
            yield from (f"  {line}" for line in str(value).splitlines())


def _name(path: pytree.KeyPath) -> str:
    """A dotted name for one leaf of the result."""
    keys = [getattr(key, "idx", getattr(key, "key", getattr(key, "name", ""))) for key in path]
    if not keys or not isinstance(keys[0], str):
        keys.insert(0, "out")
    return ".".join(map(str, keys))


def _write(outputs: dict[str, Any], path: str) -> None:
    tensors = {
        name: _plain(torch.as_tensor(value))
        for name, value in outputs.items()
        if isinstance(value, torch.Tensor | int | float | complex)
    }
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".npy" and len(tensors) != 1:
        raise UsageError(f"there are {len(tensors)} outputs. Write a .npz or a .safetensors.")
    data = io.BytesIO()
    try:
        if suffix == ".safetensors":
            data.write(save(tensors))
        elif suffix == ".npy":
            np.save(data, _array(*next(iter(tensors.items()))))
        else:
            np.savez(data, **{name: _array(name, tensor) for name, tensor in tensors.items()})
    except (TypeError, KeyError, ValueError, RuntimeError) as error:
        raise UnsupportedError(
            f"{suffix} cannot hold the outputs ({error}). Try another."
        ) from None
    with open_sink(path) as sink:
        sink.write(data.getbuffer())


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().cpu().to_dense().resolve_conj()
    return dense.clone(memory_format=torch.contiguous_format)


def _array(name: str, tensor: torch.Tensor) -> Any:
    is_eight_bit_float = tensor.is_floating_point() and tensor.element_size() == 1
    if is_eight_bit_float or tensor.dtype == torch.bfloat16:
        note(f"{name} is written as float32, as NumPy has no {tensor.dtype}")
        tensor = tensor.float()
    return tensor.numpy()
