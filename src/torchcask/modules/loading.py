"""From an open file of a model to its tree of modules."""

from collections.abc import Mapping
from typing import cast

from torch import nn

from torchcask.archive.store import Store
from torchcask.operators.functions import operator_behind
from torchcask.operators.traits import may_resize
from torchcask.runtime.options import LoadOptions
from torchcask.schema.manifest import Manifest
from torchcask.schema.model import Call, Model
from torchcask.tensors.loading import Placement, loading_tensors


def load_model(store: Store, options: LoadOptions) -> nn.Module:
    manifest = store.manifest
    model = cast("Model", store.program(store.first_program()))
    options.expect([model])
    devices = _device_changes(manifest, options.device)
    placement = Placement(options.device, devices, options.mmap, resizable=_may_resize(model))
    weights = manifest.weights
    with loading_tensors(store, [weight.tensor for weight in weights], placement) as tensors:
        # Threads read the weights meanwhile, also during these imports.
        from torchcask.modules.building import Tree
        from torchcask.modules.classes import Blueprint
        from torchcask.modules.library import Library

        library = Library(
            model.operators, model.opset_version, model.torch_version, options.policy, devices
        )
        classes = [Blueprint(cls, library).cls for cls in model.classes]
        tree = Tree(model, manifest.modules, classes)
    root = tree.finish((each.name, each.role, tensors[each.tensor]) for each in weights)
    return root if options.dtype is None else root.to(options.dtype)


def _device_changes(manifest: Manifest, target: str | None) -> Mapping[str, str]:
    """As with `model.to(device)`, what the code puts on the CPU, or keeps there, stays there."""
    if target is None:
        return {}
    homes = {storage.device for storage in manifest.storages}
    return dict.fromkeys(homes - {"cpu", target}, target)


def _may_resize(model: Model) -> bool:
    calls = [step for step in model.steps() if type(step) is Call]
    if any(call.kwargs and call.kwargs.get("out") for call in calls):
        return True
    behind = map(operator_behind, {call.function for call in calls})
    return any(map(may_resize, (*model.operators, *behind)))
