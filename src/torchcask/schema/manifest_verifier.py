"""The rules for a manifest. They run on every save and load."""

import math
from collections.abc import Iterable

from torchcask import limits
from torchcask.errors import InvalidError, VersionError, listed
from torchcask.kinds import KINDS
from torchcask.limits import check_limit
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import (
    COMPACT,
    RAW,
    SHARDS,
    STATE_TREE_ROLES,
    Manifest,
    ModuleTree,
    Quantized,
    Sparse,
    Subclass,
    View,
    span,
)
from torchcask.schema.verifier import (
    require,
    verify_argument,
    verify_device,
    verify_dtype,
    verify_index,
    verify_path,
)

_INT64 = 2**63


def refuse_required_extensions(names: Iterable[str]) -> None:
    """Refuses those that this version of torchcask does not know."""
    unknown = [name[:200] for name in names if name not in (SHARDS, COMPACT)]
    if unknown:
        raise VersionError(
            f"it needs the extension {listed(unknown)}, which this torchcask does not know. "
            "Upgrade torchcask."
        )


def verify_manifest(manifest: Manifest) -> None:
    refuse_required_extensions(each.name for each in manifest.extensions if each.required)
    # As the last, it can be dropped without renumbering the records of the others.
    is_early = any(each.required for each in manifest.extensions[:-1])
    require(not is_early, "a required extension is not its last")
    ways = (RAW, manifest.keeping)
    require(manifest.state or SHARDS not in ways, "it has shards, and no tree of state")
    for storage in manifest.storages:
        require(0 <= storage.size < _INT64, "a storage has an impossible size")
        require(storage.kept in ways, "a storage is kept in a way that no required extension gives")
        verify_device(storage.device)
    _verify_tensors(manifest)
    _verify_programs(manifest)
    _verify_weights(manifest)
    _verify_names([file.name for file in manifest.files], "attached file")
    _verify_names([extension.name for extension in manifest.extensions], "extension")


def _verify_names(names: list[str], what: str) -> None:
    longest = max(map(len, names), default=0)
    check_limit(f"the length of a name among its {what}s", longest, limits.MAX_NAME_LENGTH)
    seen = set()
    for name in names:
        if name in seen:
            raise InvalidError(f"two {what}s are named {name!r}")
        seen.add(name)


# Tensors


def _verify_tensors(manifest: Manifest) -> None:
    depths: list[int] = []
    counts: list[int] = []  # of each tensor and its parts, at any depth
    for row, tensor in enumerate(manifest.tensors):
        form = tensor.form
        depth = 0
        count = 1
        verify_dtype(form.dtype)
        check_limit("the rank of a tensor", len(form.shape), limits.MAX_RANK)
        if isinstance(form, View):
            fault = _view_fault(form, manifest)
        else:
            for part in form.parts:
                verify_index(part, row, "earlier tensor")
                depth = max(depth, depths[part] + 1)
                count += counts[part]
            check_limit("the nesting of a tensor", depth, limits.MAX_SUBCLASS_NESTING)
            check_limit("the number of parts of a tensor", count, limits.MAX_TENSOR_PARTS)
            fault = _composite_fault(form, manifest)
        if fault:
            raise InvalidError(f"{describe_tensor(manifest, row)} {fault}")
        depths.append(depth)
        counts.append(count)


def describe_tensor(manifest: Manifest, row: int) -> str:
    """What messages call a row of the tensor table."""
    for weight in manifest.weights:
        if weight.tensor == row:
            return f"weight {weight.name!r}"
    return f"tensor {row}"


def _are_sizes(numbers: tuple[int, ...]) -> bool:
    return not numbers or (min(numbers) >= 0 and max(numbers) < _INT64)


def _view_fault(view: View, manifest: Manifest) -> str | None:
    verify_index(view.storage, manifest.storages, "storage")
    numbers = (view.offset, *view.shape, *view.stride)
    if len(view.shape) != len(view.stride) or not _are_sizes(numbers):
        return "has an impossible shape, stride or offset"
    if math.prod(view.shape) >= _INT64 or view.dtype.startswith("q"):
        return "has an impossible size or dtype"
    count = span(view.shape, view.stride)
    end = (view.offset + count) * ITEM_SIZES[view.dtype]
    size = manifest.storages[view.storage].size
    if count and end > size:
        return f"reaches byte {end:,} of a storage of {size:,} bytes"
    return None


def _composite_fault(form: Sparse | Quantized | Subclass, manifest: Manifest) -> str | None:
    if not _are_sizes(form.shape):
        return "has an impossible shape"
    if isinstance(form, Subclass):
        verify_argument(form.context)
        fits = len(form.names) == len(form.parts) and len(form.shape) == len(form.stride)
        return None if fits and _are_sizes(form.stride) else "has parts that do not fit together"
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


# Programs, weights and modules


def _verify_programs(manifest: Manifest) -> None:
    programs = manifest.programs
    require(programs or manifest.state, "it holds no program and no state")
    require(not (programs and manifest.state), "it holds both programs and state")
    _verify_names([entry.name for entry in programs], "program")
    for entry in programs:
        require(entry.name.isidentifier(), f"the program name {entry.name!r} is no identifier")
        uses_modules = KINDS[entry.kind].uses_module_table
        require(uses_modules or len(programs) == 1, "a script is not the only program")
        require(
            uses_modules == bool(manifest.modules), "its table of modules does not fit its kind"
        )
        for index in entry.weights.values():
            verify_index(index, manifest.weights, "weight")


def _verify_weights(manifest: Manifest) -> None:
    for weight in manifest.weights:
        verify_index(weight.tensor, manifest.tensors, "tensor")
        if (weight.role in STATE_TREE_ROLES) != manifest.state:
            raise InvalidError(f"weight {weight.name[:200]!r} cannot have the role {weight.role}")
        # In a tree of state a name is only a label. Elsewhere it is a path of attributes.
        if not manifest.state:
            verify_path(weight.name, "weight")
    _verify_names([weight.name for weight in manifest.weights], "weight")
    if manifest.modules:
        _verify_owners(manifest, _verified_tree(manifest))


def _verified_tree(manifest: Manifest) -> ModuleTree:
    root, *submodules = manifest.modules
    check_limit("the number of submodules", len(submodules), limits.MAX_SUBMODULES)
    require(root.parent is None, "its first module is not the root")
    depths = [0]
    for module in submodules:
        if module.parent is None or not 0 <= module.parent < len(depths):
            raise InvalidError("a submodule does not come after its parent")
        if not module.name or "." in module.name:
            raise InvalidError(f"{module.name[:200]!r} is not the name of a submodule")
        depths.append(depths[module.parent] + 1)
    check_limit("the depth of a submodule", max(depths), limits.MAX_PATH_DEPTH)
    longest = max(len(module.name) + len(module.cls) for module in manifest.modules)
    check_limit("the length of a module's name and class", longest, limits.MAX_NAME_LENGTH)
    tree = ModuleTree(manifest.modules)
    require(len(tree.children) == len(manifest.modules), "two submodules have one name")
    return tree


def _verify_owners(manifest: Manifest, tree: ModuleTree) -> None:
    for weight in manifest.weights:
        path, _, name = weight.name.rpartition(".")
        owner = tree.find(path)
        if owner is None:
            raise InvalidError(f"weight {weight.name!r} belongs to no module")
        if (owner, name) in tree.children:
            raise InvalidError(f"{weight.name!r} names both a weight and a module")
        if weight.role == "parameter" and not manifest.tensors[weight.tensor].parameter:
            raise InvalidError(f"the parameter {weight.name!r} is not a Parameter")
