"""Calls a program once, and shows or stores what it returns."""

import io
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch.utils import _pytree as pytree

from torchcask import api
from torchcask.archive.reading import Archive
from torchcask.cli.inputs import Given, exported_inputs, script_inputs
from torchcask.cli.terminal import complain
from torchcask.errors import CaskError, InputError, UnsupportedError, UsageError, about
from torchcask.records.destinations import open_sink
from torchcask.schema.details import Details
from torchcask.schema.program import Program
from torchcask.schema.script import Script, Shapes

_SUFFIXES = (".safetensors", ".npz", ".npy")


def run_program(
    archive: Archive,
    name: str | None,
    inputs: Sequence[str],
    output: str | None,
    device: str | None,
    allow: Sequence[str],
    seed: int,
) -> Iterator[str]:
    if output and not output.lower().endswith(_SUFFIXES):
        raise UsageError(f"the output's name must end in one of {', '.join(_SUFFIXES)}.")
    given = Given(inputs)
    torch.manual_seed(seed)
    with about(archive.name):
        name, (args, kwargs) = _call(archive, name, given, device)
        given.finish()
        started = time.perf_counter()
        module = api.load_archive(archive, device, allow=allow)
        loaded = time.perf_counter()
        try:
            with torch.no_grad():
                result = getattr(module, name)(*args, **kwargs)
            if device and torch.device(device).type not in ("cpu", "meta"):
                torch.accelerator.synchronize()
        except CaskError:
            raise
        except Exception as error:  # any operator's
            hint = "Give it real inputs with --input." if given.is_random else "Check the inputs."
            cause = str(error).strip().rpartition("\n")[2][:500]
            raise InputError(f"the program failed ({cause}). {hint}") from error
        seconds = time.perf_counter() - loaded
    outputs = {_name(path): value for path, value in pytree.tree_leaves_with_path(result)}
    if output:
        with about(output):
            _write(outputs, output)
    for key, value in outputs.items():
        if isinstance(value, torch.Tensor):
            yield f"{key}: {str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
            yield from () if output else (f"  {line}" for line in str(value).splitlines())
        else:
            yield f"{key}: {value!r}"
    random = " on random inputs" * given.is_random
    yield f"loaded in {(loaded - started) * 1e3:.1f} ms, ran{random} in {seconds * 1e3:.1f} ms"


def _call(archive: Archive, name: str | None, given: Given, device: str | None) -> tuple[str, Any]:
    """The name of the method, and its arguments."""
    first = next(iter(archive.programs))
    script = archive.programs[first]
    methods = {m.name: m for m in script.root.methods} if isinstance(script, Script) else {}
    names = list(methods or archive.programs)
    name = name or (names[0] if len(names) == 1 else "forward")
    if name not in names:
        raise UsageError(
            f"it has no program {name!r}. Choose one with --program: {', '.join(names)}."
        )
    stored = first if methods else name
    program, details = archive.programs[stored], archive.details(stored)
    if isinstance(program, Program) and isinstance(details, Details):
        return name, exported_inputs(program, details, given, device)
    assert isinstance(program, Script) and isinstance(details, Shapes)
    return name, script_inputs(program, methods[name], details, given, device)


def _name(path: Any) -> str:
    keys = [getattr(key, "idx", getattr(key, "key", getattr(key, "name", ""))) for key in path]
    return ".".join(map(str, keys if keys and isinstance(keys[0], str) else ["out", *keys]))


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
    if tensor.dtype == torch.bfloat16 or (
        tensor.is_floating_point() and tensor.element_size() == 1
    ):
        complain("note", f"{name} is written as float32, as NumPy has no {tensor.dtype}")
        tensor = tensor.float()
    return tensor.numpy()
