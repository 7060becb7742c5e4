"""From an open file of a TorchScript module to a tree of plain modules."""

import torch
from torch import nn

from torchcask.archive.store import Store
from torchcask.runtime.options import LoadOptions
from torchcask.runtime.script_facts import has_all_constants
from torchcask.schema.arguments import Argument
from torchcask.schema.manifest import Manifest, View
from torchcask.schema.script import Reference, Script
from torchcask.tensors.loading import Placement, load_tensors, loading_tensors


def load_plain_module(store: Store, script: Script, options: LoadOptions) -> nn.Module:
    manifest = store.manifest
    placement = options.placement(manifest, [script])
    integers = _integer_constants(store) if options.device != "meta" else {}
    with loading_tensors(store, range(len(manifest.tensors)), placement) as tensors:
        # Threads read the weights meanwhile, also during these imports.
        from torchcask.transpile.building import build_tree
        from torchcask.transpile.program import Program

        program = Program(script, options.policy, placement.changes or {})
        if has_all_constants(script, manifest, tensors):
            return build_tree(program, manifest, tensors, integers, options)
    return build_tree(program, manifest, tensors, integers, options)


def _integer_constants(store: Store) -> dict[Argument, int]:
    """The graphs' tensors of one integer, by reference. The code needs them before the others."""
    manifest = store.manifest
    rows = [each.tensor for each in manifest.weights if each.role == "embedded"]
    rows = [row for row in rows if _is_one_integer(manifest, row)]
    tensors = load_tensors(store, rows, Placement("cpu")) if rows else {}
    return {str(Reference("tensor", row)): int(tensor) for row, tensor in tensors.items()}


def _is_one_integer(manifest: Manifest, row: int) -> bool:
    form = manifest.tensors[row].form
    if not isinstance(form, View) or form.shape or form.dtype != "int64":
        return False
    storage = manifest.storages[form.storage]
    return storage.size == torch.int64.itemsize and storage.device == "cpu"
