"""Makes inputs for a stored way of calling a model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchcask.errors import UsageError, no_such_program
from torchcask.runtime.structure import builder
from torchcask.schema.arguments import spell_argument
from torchcask.schema.model import Model, Usage, Value
from torchcask.values.arguments import decode_argument, decode_dtype

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def find_usage(model: Model, path: str | None) -> Usage:
    """The first for the method or submodule. Without a path, for the only one or for `forward`."""
    paths = list(dict.fromkeys(usage.path for usage in model.usages))
    wanted = path or (paths[0] if len(paths) == 1 else "forward")
    for usage in model.usages:
        if usage.path in (wanted, f"{wanted}.forward"):
            return usage
    raise no_such_program(wanted, paths)


def shape_of(usage: Usage, value: Value, least: int = 0) -> list[int]:
    """Each free size is at least `least`."""
    return [
        size if isinstance(size, int) else max(usage.sizes[size], least) for size in value.shape
    ]


def make_call(
    usage: Usage,
    make_tensor: Callable[[str, Value], Any],
    make_number: Callable[[str, Any], Any] = lambda _, stored: stored,
) -> Arguments:
    """The functions get an input's path, and its type or a number that would do."""
    flat = []
    for path, value in zip(usage.input_paths(), usage.inputs, strict=True):
        if value.kind == "object":
            raise UsageError(
                f"the input {path} of {usage.path} is a {spell_argument(value.constant)}, which "
                "only the model can make. Load the model, and call it in Python."
            )
        if value.kind == "tensor":
            flat.append(make_tensor(path, value))
        elif value.kind == "number":
            flat.append(make_number(path, decode_argument(value.constant)))
        else:
            flat.append(decode_argument(value.constant))
    arguments = list(builder(usage.arguments)(iter(flat)).items())
    positional = tuple(value for _, value in arguments[: usage.positional])
    return positional, dict(arguments[usage.positional :])


def random_tensor(
    shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Integers are 0 or 1, which suits masks and any table of indices."""
    if dtype.is_floating_point or dtype.is_complex:
        drawn = torch.complex64 if dtype.is_complex else None
        return torch.randn(shape, dtype=drawn, generator=generator).to(dtype)
    return torch.randint(0, 2, tuple(shape), generator=generator).to(dtype)


def stand_in_call(usage: Usage, least: int = 0, device: str | None = None) -> Arguments:
    """Inputs for a trace. No mask hides anything, and torch's own generator is left alone."""
    generator = torch.Generator().manual_seed(0)

    def make_tensor(_: str, value: Value) -> torch.Tensor:
        tensor = random_tensor(shape_of(usage, value, least), decode_dtype(value.dtype), generator)
        is_float = tensor.is_floating_point() or tensor.is_complex()
        return (tensor if is_float else torch.ones_like(tensor)).to(device or value.device)

    return make_call(usage, make_tensor)
