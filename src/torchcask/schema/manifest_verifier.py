"""The rules for a manifest. They run on every save and load."""

import math
from collections.abc import Iterable

from torchcask import limits
from torchcask.errors import InvalidError
from torchcask.limits import check_limit
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import Manifest, Quantized, Sparse, Subclass, View, span
from torchcask.schema.verifier import (
    require,
    verify_argument,
    verify_device,
    verify_dtype,
    verify_index,
    verify_path,
)

_INT64 = 2**63


def verify_manifest(manifest: Manifest) -> None:
    for storage in manifest.storages:
        require(0 <= storage.size < _INT64, "a storage has an impossible size")
        verify_device(storage.device)
    depths: list[int] = []
    reach: list[int] = []
    for index, tensor in enumerate(manifest.tensors):
        form, depth, count = tensor.form, 0, 1
        verify_dtype(form.dtype)
        check_limit("the rank of a tensor", len(form.shape), limits.MAX_RANK)
        if isinstance(form, View):
            fault = _view_fault(form, manifest)
        else:
            for part in form.parts:
                verify_index(part, index, "earlier tensor")
                depth, count = max(depth, depths[part] + 1), count + reach[part]
            check_limit("the nesting of a tensor", depth, limits.MAX_SUBCLASS_NESTING)
            check_limit("the number of parts of a tensor", count, limits.MAX_TENSOR_PARTS)
            fault = _composite_fault(form, manifest)
        if fault:
            name = next((w.name for w in manifest.weights if w.tensor == index), None)
            raise InvalidError(f"{f'weight {name!r}' if name else f'tensor {index}'} {fault}")
        depths.append(depth)
        reach.append(count)
    _verify_names(manifest)
    for file in manifest.files:
        check_limit("the length of the name of a file", len(file.name), limits.MAX_NAME_LENGTH)
    names = {file.name for file in manifest.files}
    require(len(names) == len(manifest.files), "two attached files have one name")


def _countable(numbers: tuple[int, ...]) -> bool:
    return not numbers or (min(numbers) >= 0 and max(numbers) < _INT64)


def _view_fault(view: View, manifest: Manifest) -> str | None:
    verify_index(view.storage, manifest.storages, "storage")
    numbers = (view.offset, *view.shape, *view.stride)
    if len(view.shape) != len(view.stride) or not _countable(numbers):
        return "has an impossible shape, stride or offset"
    if math.prod(view.shape) >= _INT64 or view.dtype.startswith("q"):
        return "has an impossible size or dtype"
    count = span(view.shape, view.stride)
    end = (view.offset + count) * ITEM_SIZES[view.dtype]
    if count and end > (size := manifest.storages[view.storage].size):
        return f"reaches byte {end:,} of a storage of {size:,} bytes"
    return None


def _composite_fault(form: Sparse | Quantized | Subclass, manifest: Manifest) -> str | None:
    if not _countable(form.shape):
        return "has an impossible shape"
    if isinstance(form, Subclass):
        verify_argument(form.context)
        fit = len(form.names) == len(form.parts) and len(form.shape) == len(form.stride)
        return None if fit and _countable(form.stride) else "has parts that do not fit together"
    if isinstance(form, Sparse):
        count = 2 if form.layout == "sparse_coo" else 3
    else:
        count = 3 if form.scale is None else 1
    for part in form.parts:
        view = manifest.tensors[part].form
        # An expanded part could be vastly larger than the file, and is read through on load.
        if (
            not isinstance(view, View)
            or math.prod(view.shape) > manifest.storages[view.storage].size
        ):
            return "has a part that is not a plain tensor"
    return None if len(form.parts) == count else f"has {len(form.parts)} parts, not {count}"


def _verify_names(manifest: Manifest) -> None:
    names = set()
    for weight in manifest.weights:
        name = weight.name
        verify_path(name, "weight")
        verify_index(weight.tensor, manifest.tensors, "tensor")
        if weight.role == "parameter" and not manifest.tensors[weight.tensor].parameter:
            require(
                manifest.programs and manifest.programs[0].kind == "script",
                f"the parameter {name!r} is not a Parameter",
            )
        if name in names:
            raise InvalidError(f"two weights are named {name!r}")
        names.add(name)
    _verify_modules(weight.name for weight in manifest.weights)
    programs = manifest.programs
    require(programs, "it holds no program")
    require(len({e.name for e in programs}) == len(programs), "two programs have one name")
    for entry in programs:
        verify_path(entry.name, "program")
        require(entry.name.isidentifier(), f"the program name {entry.name!r} is no identifier")
        require(entry.kind == "export" or len(programs) == 1, "a script is not the only program")
        for index in entry.weights.values():
            verify_index(index, manifest.weights, "weight")


def _verify_modules(weights: Iterable[str]) -> None:
    """Checks the tree that the weights' names imply. No module's whole path is written out."""
    modules: dict[tuple[int, str], int] = {}  # each one's number, by its parent's and its name
    numbers = {"": 0}  # of those that hold weights, by path
    slots = {}
    for weight in weights:
        path, _, name = weight.rpartition(".")
        if path not in numbers:
            number = 0
            for part in path.split("."):
                number = modules.setdefault((number, part), len(modules) + 1)
            check_limit("the number of submodules", len(modules), limits.MAX_SUBMODULES)
            numbers[path] = number
        slots[numbers[path], name] = weight
    if clashes := slots.keys() & modules.keys():
        raise InvalidError(f"{slots[min(clashes)]!r} names both a weight and a module")
