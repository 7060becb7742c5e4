"""What `inspect` tells of a file, as the plain data that `--json` prints."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from torchcask.archive.store import Store
from torchcask.cli.packages import packages_named_in
from torchcask.codecs import ENCODINGS
from torchcask.kinds import Description
from torchcask.limits import limited_text
from torchcask.operators.policy import TORCH_NAMESPACES, is_listed
from torchcask.schema.manifest import SHARDS, Manifest, storage_record
from torchcask.schema.state import Reference, State
from torchcask.state.spelling import children, spell_value

if TYPE_CHECKING:
    from torchcask.archive.shards import ShardFile


def summarize(store: Store) -> dict[str, Any]:
    manifest = store.manifest
    state = store.state()
    described = {entry.name: describe(store, entry.name) for entry in manifest.programs}
    largest_first = sorted(manifest.files, key=lambda file: -file.size)
    return {
        "file": store.name,
        "converted_from": store.converted_from,
        "layout": store.layout,
        "shards": _shard_sizes(store),
        "encoding": store.encoding,
        "format_version": store.format_version,
        "torchcask_version": manifest.torchcask_version,
        "torch_version": manifest.torch_version,
        "metadata": manifest.metadata,
        "programs": {name: program_summary(store, name, described[name]) for name in described},
        "state": None if state is None else _state_summary(state),
        "weight_bytes": sum(storage.size for storage in manifest.storages),
        "weight_bytes_in_file": _weight_bytes_in_file(store),
        "fingerprint": None if store.converted_from else store.fingerprint,
        "base": store.needed_base and asdict(store.needed_base),
        "weights": describe_weights(manifest),
        "files": {file.name: file.size for file in largest_first},
        "extensions": {each.name: sum(each.sizes) for each in manifest.optional_extensions},
        "needs": _needs(store, described),
    }


def _shard_sizes(store: Store) -> dict[str, int]:
    """Each is opened, so that a checkpoint that lacks one does not look whole."""
    if not store.shards:
        return {}
    files = zip(store.shards.table.shards, store.shards.open_all(), strict=True)
    return {
        shard.name: sum(record.size for record in file.reader.records.values())
        for shard, file in files
    }


def _weight_bytes_in_file(store: Store) -> int:
    """After compression, with those in any shards and without those in a base."""
    files: list[Store | ShardFile] = [store, *(store.shards.open_all() if store.shards else ())]
    return sum(
        file.reader.records[storage_record(row)].size
        for file in files
        for row, storage in enumerate(file.manifest.storages)
        if storage.device != "meta" and storage.kept != SHARDS
    )


def describe(store: Store, name: str) -> Description:
    return store.kind(name).describe.get()(store.program(name))


def program_summary(store: Store, name: str, description: Description) -> dict[str, Any]:
    program = store.program(name)
    counts = Counter(description.calls)
    return {
        "kind": store.entry(name).kind,
        **description.signature,
        "nodes": len(description.calls),
        "operators": dict(counts.most_common()),
        "opset_version": program.opset_version,
    }


def listing(store: Store, name: str, with_types: bool) -> Iterator[str]:
    """A program as readable code."""
    details = store.details(name) if with_types else None
    lines = store.kind(name).listing.get()(name, store.program(name), details)
    return limited_text("the listing", lines)


def _state_summary(state: State) -> dict[str, Any]:
    """A preview of each top-level entry."""
    if not isinstance(state.root, Reference):
        return {"type": "value", "entries": [["", spell_value(state.containers, state.root)]]}
    root = state.containers[state.root.row]
    entries = [
        [child.step, spell_value(state.containers, child.value)]
        for child in children(state.containers, root)
        if child.step is not None
    ]
    return {"type": root.kind, "entries": entries}


def describe_weights(manifest: Manifest) -> list[dict[str, Any]]:
    """`stored_bytes` counts each storage for the first weight on it."""
    first_of_tensor: dict[int, str] = {}
    first_on_storage: dict[int, str] = {}
    found = []
    for weight in manifest.weights:
        name = weight.name
        form = manifest.tensors[weight.tensor].form
        first = first_of_tensor.setdefault(weight.tensor, name)
        owners = {
            view.storage: first_on_storage.setdefault(view.storage, name)
            for view in manifest.views(weight.tensor)
        }
        own = [storage for storage, owner in owners.items() if owner == name]
        others = [owner for owner in owners.values() if owner != name]
        described = {
            "name": name,
            "role": weight.role,
            "dtype": form.dtype,
            "shape": list(form.shape),
            "device": manifest.device_of(weight.tensor),
            "bytes": manifest.nbytes(weight.tensor),
            "stored_bytes": sum(manifest.storages[storage].size for storage in own),
            "tied_to": None if first == name else first,
            "shares_memory_with": others[0] if others else None,
        }
        found.append(described)
    return found


def _needs(store: Store, described: Mapping[str, Description]) -> dict[str, list[str]]:
    operators = [operator for name in described for operator in store.program(name).operators]
    needed = packages_named_in(tensor.form for tensor in store.manifest.tensors)
    optional = {package for each in described.values() for package in each.optional_packages}
    return {
        "packages": ["torch", *ENCODINGS[store.encoding].packages, *sorted(needed)],
        "operator_namespaces": sorted({each.namespace for each in operators} - TORCH_NAMESPACES),
        "optional_packages": sorted(optional - needed),
        "allow": sorted({each.name for each in operators if not is_listed(each.name)}),
    }
