"""One program of several, with only its own weights."""

import math

from msgspec.structs import replace

from torchcask.archive.contents import Contents
from torchcask.errors import UnsupportedError, no_such_program
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import Entry, Manifest, Tensor, View, Weight, span, with_parts


def select_program(contents: Contents, name: str) -> Contents:
    """Its weights get back the names that it uses for them."""
    manifest = contents.manifest
    names = [entry.name for entry in manifest.programs]
    if name not in names:
        raise no_such_program(name, names)
    if len(names) == 1:
        return contents
    at = names.index(name)
    entry = manifest.programs[at]
    weights = {local: manifest.weights[index] for local, index in entry.weights.items()}
    rows = with_parts(manifest, (weight.tensor for weight in weights.values()))
    new_rows = {row: new for new, row in enumerate(rows)}
    views = [form for row in rows if isinstance(form := manifest.tensors[row].form, View)]
    new_storages = {old: new for new, old in enumerate(dict.fromkeys(v.storage for v in views))}
    _check_storages(manifest, views, name)

    def renumbered(tensor: Tensor) -> Tensor:
        form = tensor.form
        if isinstance(form, View):
            return replace(tensor, form=replace(form, storage=new_storages[form.storage]))
        return replace(tensor, form=replace(form, parts=tuple(new_rows[p] for p in form.parts)))

    selected = replace(
        manifest,
        programs=(Entry(name, entry.kind, {local: index for index, local in enumerate(weights)}),),
        weights=tuple(Weight(local, w.role, new_rows[w.tensor]) for local, w in weights.items()),
        tensors=tuple(renumbered(manifest.tensors[row]) for row in rows),
        storages=tuple(manifest.storages[old] for old in new_storages),
    )
    return replace(
        contents,
        manifest=selected,
        programs=[contents.programs[at]],
        details=[contents.details[at]],
        storages={
            new: contents.storages[old]
            for old, new in new_storages.items()
            if old in contents.storages
        },
    )


def _check_storages(manifest: Manifest, kept: list[View], name: str) -> None:
    """A storage is copied whole, and must not take along what only another program sees."""
    partly_seen = {view.storage for view in kept}
    for view in kept:
        count = span(view.shape, view.stride)
        is_whole = count * ITEM_SIZES[view.dtype] == manifest.storages[view.storage].size
        if is_whole and count <= math.prod(view.shape):
            partly_seen.discard(view.storage)
    dropped = {tensor.form for tensor in manifest.tensors if isinstance(tensor.form, View)}
    if any(view.storage in partly_seen for view in dropped.difference(kept)):
        raise UnsupportedError(
            f"program {name!r} sees only part of a storage that it shares with another. Use "
            f"torchcask.save(torchcask.load_exported(src, {name!r}), dest)."
        )
