"""The inputs that a command is given in files."""

import os
import re
from collections.abc import Callable, Sequence

import numpy as np
import torch
from safetensors.torch import load_file

from torchcask.errors import InputError, UsageError, about


class Given:
    """The tensors in the files. One without a name goes to the next input that has none."""

    def __init__(self, specs: Sequence[str] = (), note: Callable[[str], None] = print) -> None:
        """Without `specs`, inputs are random. `note` is told of any that is rounded."""
        self._note = note
        self.is_random = not specs
        self._named: dict[str, torch.Tensor] = {}
        self._unnamed: list[torch.Tensor] = []
        for spec in specs:
            name, _, path = spec.partition("=")
            if not path or os.path.exists(spec):
                self._add_file("", spec)
            else:
                self._add_file(name, path)

    def _add_file(self, name: str, path: str) -> None:
        with about(path):
            tensors = _read(path)
            if name and len(tensors) != 1:
                raise UsageError(f"it holds {len(tensors)} arrays. Give it without a name.")
        for key, tensor in tensors.items():
            # `np.savez` calls its positional arrays arr_0, arr_1 and so on.
            has_own_name = key and not re.fullmatch(r"arr_\d+", key)
            if name or has_own_name:
                self._named[name or key] = tensor
            else:
                self._unnamed.append(tensor)

    def take(self, *names: str) -> torch.Tensor | None:
        name = next((name for name in names if name in self._named), None)
        if name is not None:
            return self._named.pop(name)
        return self._unnamed.pop(0) if self._unnamed else None

    def need(self, *names: str) -> torch.Tensor:
        tensor = self.take(*names)
        if tensor is None:
            found = f"; the files have {', '.join(map(repr, self._named))}" if self._named else ""
            raise UsageError(
                f"there is no value for the input {names[0]!r}{found}. Add --input {names[0]}=FILE."
            )
        return tensor

    def fitted(self, tensor: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
        """NumPy makes float64 and int64 by default, and has no bfloat16."""
        if tensor.dtype == dtype or tensor.is_complex():
            return tensor
        cast = tensor.to(dtype)
        if torch.equal(cast.to(tensor.dtype), tensor):
            return cast
        if not (tensor.is_floating_point() and dtype.is_floating_point):
            return tensor  # The program will refuse it.
        self._note(f"input {name} was rounded from {tensor.dtype} to {dtype}")
        return cast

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
        return {
            name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
            for name, array in arrays.items()
        }
    except Exception as error:  # Each library has its own classes.
        raise InputError(
            f"it is not a .safetensors, .npy or .npz file of numbers ({error}). Save it as one."
        ) from None
