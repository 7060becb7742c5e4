"""The inputs for `run`: from files, or random ones that fit the signature."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from torchcask.cli.terminal import complain
from torchcask.errors import InputError, UsageError, about
from torchcask.runtime.structure import builder
from torchcask.schema import program as p
from torchcask.schema.arguments import Float, decode_float
from torchcask.schema.details import Details
from torchcask.schema.expressions import evaluator
from torchcask.schema.script import ItemShapes, Method, Script, Shapes, TensorShape
from torchcask.values.arguments import decode_argument, decode_dtype


class Given:
    """The tensors in the files. One without a name goes to the next input that has none."""

    def __init__(self, specs: Sequence[str]) -> None:
        self.is_random = not specs
        self._named: dict[str, torch.Tensor] = {}
        self._unnamed: list[torch.Tensor] = []
        for spec in specs:
            name, _, path = ("", "", spec) if os.path.exists(spec) else spec.partition("=")
            with about(path or spec):
                tensors = _read(path or spec)
                if path and name and len(tensors) != 1:
                    raise UsageError(f"it holds {len(tensors)} arrays. Give it without a name.")
            for key, tensor in tensors.items():
                is_numbered = re.fullmatch(r"arr_\d+", key)  # as `np.savez` names positional arrays
                if key := name if path and name else "" if is_numbered else key:
                    self._named[key] = tensor
                else:
                    self._unnamed.append(tensor)

    def take(self, *names: str) -> torch.Tensor | None:
        name = next((name for name in names if name in self._named), None)
        if name is not None:
            return self._named.pop(name)
        return self._unnamed.pop(0) if self._unnamed else None

    def need(self, *names: str) -> torch.Tensor:
        if (tensor := self.take(*names)) is None:
            found = f"; the files have {', '.join(map(repr, self._named))}" if self._named else ""
            raise UsageError(
                f"there is no value for the input {names[0]!r}{found}. Add --input {names[0]}=FILE."
            )
        return tensor

    def finish(self) -> None:
        if self._named or self._unnamed:
            left = ", ".join(map(repr, self._named)) or "an unnamed array"
            raise UsageError(f"the program has no input for {left}. `inspect` lists its inputs.")


def _read(path: str) -> dict[str, torch.Tensor]:
    """By content. The one array of a .npy has an empty name."""
    with open(path, "rb") as file:
        is_numpy = file.read(6).startswith((b"\x93NUMPY", b"PK\3\4"))
    try:
        if not is_numpy:
            return load_file(path)
        found = np.load(path, allow_pickle=False)
        arrays = {"": found} if isinstance(found, np.ndarray) else dict(found)
        tensors = {
            k: torch.from_numpy(v.astype(v.dtype.newbyteorder("="), order="C"))
            for k, v in arrays.items()
        }
    except Exception as error:  # each reader has its own
        raise InputError(
            f"it is not a .safetensors, .npy or .npz file of numbers ({error}). Save it as one."
        ) from None
    return tensors


def _fitted(tensor: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """NumPy makes float64 and int64 by default, and has no bfloat16."""
    if tensor.dtype == dtype or tensor.is_complex():
        return tensor
    cast = tensor.to(dtype)
    if torch.equal(cast.to(tensor.dtype), tensor):
        return cast
    if not (tensor.is_floating_point() and dtype.is_floating_point):
        return tensor  # for the program to refuse
    complain("note", f"input {name} was rounded from {tensor.dtype} to {dtype}")
    return cast


def _random(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Integers are 0 or 1, which suits masks and any table of indices."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=torch.complex64 if dtype.is_complex else None).to(dtype)
    return torch.randint(0, 2, tuple(shape)).to(dtype)


def exported_inputs(program: p.Program, details: Details, given: Given, device: str | None) -> Any:
    """The call's positional and keyword arguments."""
    hints = {
        k: decode_float(s.hint) if isinstance(s.hint, Float) else s.hint
        for k, s in details.symbols.items()
    }
    paths = [
        path for name, tree in program.convention.parameters() for path in tree.leaf_paths(name)
    ]

    def values() -> Iterator[Any]:
        for path, each in zip(paths, program.user_inputs(), strict=True):
            names = path, each.port.name
            if tensor := p.tensor_type(each.type):
                dtype = decode_dtype(tensor.dtype)
                if given.is_random:
                    value = _random([evaluator(size)(hints, ()) for size in tensor.shape], dtype)
                else:
                    value = _fitted(given.need(*names), dtype, path)
                yield value.to(device or tensor.device)
            elif isinstance(each.type, p.SymbolicType):
                yield (
                    evaluator(each.type.expression)(hints, ())
                    if given.is_random
                    else given.need(*names).item()
                )
            elif isinstance(each.type, p.ConstantType):
                yield decode_argument(each.type.value)

    return builder(program.convention.inputs)(values())


def script_inputs(
    script: Script, method: Method, shapes: Shapes, given: Given, device: str | None
) -> Any:
    rows = next(
        rows
        for (_, each, _), rows in zip(script.bodies(), shapes.methods, strict=True)
        if each is method
    )

    def random(row: int | None, kind: int) -> Any:
        shape, found = None if row is None else shapes.shapes[row], script.types[kind]
        if isinstance(shape, TensorShape) and shape.dtype and shape.shape is not None:
            return _random([n or 1 for n in shape.shape], decode_dtype(shape.dtype)).to(
                device or shape.device
            )
        if isinstance(shape, ItemShapes) and found.kind == "Tuple":
            return tuple(map(random, shape.items, found.items))
        raise UsageError(
            "the module does not say what shapes its inputs have. Give them with --input."
        )

    kwargs = {}
    for at, each in enumerate(method.parameters, start=1):
        row = rows[at] if rows else None
        if given.is_random:
            if not each.default:
                kwargs[each.name] = random(row, each.type)
        elif (
            value := given.take(each.name) if each.default else given.need(each.name)
        ) is not None:
            shape = None if row is None else shapes.shapes[row]
            if isinstance(shape, TensorShape) and shape.dtype:
                value = _fitted(value, decode_dtype(shape.dtype), each.name)
            is_number = script.types[each.type].kind in ("int", "float", "bool")
            kwargs[each.name] = value.item() if is_number else value.to(device)
    return (), kwargs
