"""A file's state dict, or the tensors of its tree of state, as safetensors."""

import functools
import json

import torch
from safetensors.torch import save, save_file

from torchcask.archive.store import Store
from torchcask.conversion.ties import describe_ties
from torchcask.errors import listed
from torchcask.schema import state as s
from torchcask.schema.manifest import STATE_DICT_ROLES, STATE_TREE_ROLES, Manifest, View, Weight
from torchcask.tensors.slices import Selection, read_tensors

# safetensors keeps its own metadata under this name.
_RESERVED = "__metadata__"


def write_safetensors(store: Store, path: str) -> list[str]:
    """Returns what was lost."""
    manifest = store.manifest
    roles = STATE_DICT_ROLES + STATE_TREE_ROLES
    wanted = [weight for weight in manifest.weights if weight.role in roles]
    state = store.state()
    as_bytes = set() if state is None else _stored_as_bytes(state)
    kept = [each for each in wanted if _fits(each, manifest) and each.tensor not in as_bytes]
    with store.reporting():
        read = read_tensors(store, [Selection(weight.tensor) for weight in kept])
        tensors = {
            weight.name: tensor.resolve_conj().resolve_neg().contiguous()
            for weight, tensor in zip(kept, read, strict=True)
        }
    metadata = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in manifest.metadata.items()
    }
    save_file(tensors, path, {"format": "pt", **metadata})
    losses = []
    if state is None:
        losses.append("the program: it holds weights only")
    elif not _is_flat(state):
        losses.append("the tree and its plain values: it holds tensors by their dotted paths")
    losses += [f"{tie}: each is a copy now" for tie in describe_ties(manifest, kept)]
    others = [weight.name for weight in manifest.weights if weight.role not in roles]
    if others:
        losses.append(f"what is not in the state dict: {listed(others)}")
    unfit = [weight.name for weight in wanted if weight.name not in tensors]
    if unfit:
        losses.append(f"tensors of a kind that it lacks: {listed(unfit)}")
    if manifest.files:
        losses.append(f"the attached files: {listed(file.name for file in manifest.files)}")
    return losses


def _fits(weight: Weight, manifest: Manifest) -> bool:
    form = manifest.tensors[weight.tensor].form
    has_data = isinstance(form, View) and manifest.storages[form.storage].device != "meta"
    return has_data and _has_dtype(form.dtype) and weight.name != _RESERVED


@functools.cache
def _has_dtype(name: str) -> bool:
    try:
        save({"": torch.empty(2, dtype=getattr(torch, name))})
    except Exception:  # Its versions refuse a dtype in different ways.
        return False
    return True


def _stored_as_bytes(state: s.State) -> set[int]:
    """The tensors whose elements mean nothing without the tree."""
    return {
        leaf.tensor
        for leaf in state.stored_leaves(state.root)
        if isinstance(leaf, s.LongBytes) or (isinstance(leaf, s.ArrayLeaf) and leaf.dtype)
    }


def _is_flat(state: s.State) -> bool:
    """Whether it is a state dict: tensors by name, and nothing else."""
    if not isinstance(state.root, s.Reference):
        return False
    root = state.containers[state.root.row]
    has_names = root.kind in s.DICT_KINDS and all(isinstance(key, str) for key in root.keys)
    return has_names and all(isinstance(item, s.TensorLeaf) for item in root.items)
