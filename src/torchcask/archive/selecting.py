"""One program of several, with only its own weights."""

import math
import warnings
from collections.abc import Mapping

from msgspec.structs import replace

from torchcask.errors import CaskWarning, UnsupportedError, UsageError, listed, no_such_program
from torchcask.schema import manifest as m
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.contents import Contents
from torchcask.schema.details import Details
from torchcask.schema.modules import module_table


def select_program(contents: Contents, name: str) -> Contents:
    """Its weights get back the names that it uses for them."""
    manifest = contents.manifest
    names = [entry.name for entry in manifest.programs]
    if not names:
        raise UsageError("it holds a tree of state, and no program. Leave out --program.")
    if name not in names:
        raise no_such_program(name, names)
    if len(names) == 1:
        return contents
    index = names.index(name)
    entry = manifest.programs[index]
    weights = {local: manifest.weights[row] for local, row in entry.weights.items()}
    rows = m.with_parts(manifest, (weight.tensor for weight in weights.values()))
    forms = [manifest.tensors[row].form for row in rows]
    views = [form for form in forms if isinstance(form, m.View)]
    _check_storages(manifest, views, name)
    new_rows = {old: new for new, old in enumerate(rows)}
    storages = dict.fromkeys(view.storage for view in views)
    new_storages = {old: new for new, old in enumerate(storages)}
    details = contents.details[index]
    assert isinstance(details, Details)  # Only exported programs share a file.
    warn_of_extensions(manifest)
    selected = replace(
        manifest,
        extensions=(),
        programs=(replace(entry, weights={local: row for row, local in enumerate(weights)}),),
        weights=tuple(
            m.Weight(local, weight.role, new_rows[weight.tensor])
            for local, weight in weights.items()
        ),
        tensors=tuple(_renumbered(manifest.tensors[row], new_rows, new_storages) for row in rows),
        storages=tuple(manifest.storages[old] for old in storages),
        modules=module_table(weights, [details]),
    )
    moved = {m.storage_record(new): m.storage_record(old) for old, new in new_storages.items()}
    payloads = {
        record: contents.payloads[moved.get(record, record)] for record in selected.payload_sizes()
    }
    return Contents(selected, payloads, [contents.programs[index]], [details])


def warn_of_extensions(manifest: m.Manifest) -> None:
    """A changed file goes without them: what we cannot read might no longer be true of it."""
    if manifest.optional_extensions:
        names = listed(extension.name for extension in manifest.optional_extensions)
        message = f"the extension {names} is left out: it may describe the file as it was."
        warnings.warn(message, CaskWarning, stacklevel=4)


def _renumbered(tensor: m.Tensor, rows: Mapping[int, int], storages: Mapping[int, int]) -> m.Tensor:
    form = tensor.form
    if isinstance(form, m.View):
        return replace(tensor, form=replace(form, storage=storages[form.storage]))
    return replace(tensor, form=replace(form, parts=tuple(rows[part] for part in form.parts)))


def _check_storages(manifest: m.Manifest, kept: list[m.View], name: str) -> None:
    """A storage is copied whole, and must not take along what only another program sees."""
    partly_seen = {view.storage for view in kept}
    for view in kept:
        count = m.span(view.shape, view.stride)
        is_whole = count * ITEM_SIZES[view.dtype] == manifest.storages[view.storage].size
        if is_whole and count <= math.prod(view.shape):
            partly_seen.discard(view.storage)
    every = {tensor.form for tensor in manifest.tensors if isinstance(tensor.form, m.View)}
    if any(view.storage in partly_seen for view in every.difference(kept)):
        raise UnsupportedError(
            f"program {name!r} sees only part of a storage that it shares with another. Use "
            f"torchcask.save(torchcask.load_exported(src, {name!r}), dest)."
        )
