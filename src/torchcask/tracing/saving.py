"""From an `nn.Module` to a file's contents."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from msgspec.structs import replace
from torch import nn

from torchcask.archive.store import Store
from torchcask.errors import UnsupportedError, UsageError, listed
from torchcask.modules.usages import stand_in_call
from torchcask.operators.functions import operator_behind
from torchcask.operators.traits import addresses_storage
from torchcask.schema import model as m
from torchcask.schema.contents import Contents
from torchcask.schema.manifest import Entry, Manifest, Weight
from torchcask.tensors.encoding import TensorTable
from torchcask.tracing.assembling import Assembler, Assembly
from torchcask.tracing.attempts import Given, trace_model
from torchcask.tracing.examples import Example, Target, read_examples
from torchcask.tracing.findings import Findings
from torchcask.tracing.inventory import Inventory
from torchcask.tracing.sizes import Freedom


class Request(NamedTuple):
    """The arguments of `save` that are about the model."""

    example: Any = None
    methods: Any = None
    dynamic_shapes: Any = None
    opset_version: Mapping[str, int] | None = None


def encode_model(root: nn.Module, request: Request) -> Contents:
    root = _unwrapped(root)
    _check_weights(root)
    inventory = Inventory(root)
    given = []
    for key, examples in read_examples(root, request.example, request.methods).items():
        declared = _declared(request, key, [each.by_name(root) for each in examples])
        given += [Given(each, Freedom(each, each.by_name(root), declared)) for each in examples]
        if declared is not None:  # Its guards need code of the module's own.
            inventory.rules.traced.add(id(root.get_submodule(examples[0].target.module)))
    return _contents(*trace_model(inventory, given, request.opset_version))


def _unwrapped(module: nn.Module) -> nn.Module:
    """These wrappers only change where and how fast the model runs."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _declared(request: Request, key: str, arguments: list[dict[str, Any]]) -> Any:
    """With `methods`, `dynamic_shapes` has its keys."""
    declared = request.dynamic_shapes
    if declared is not None and request.methods is not None:
        keys = {"forward", *request.methods}
        if not isinstance(declared, dict) or not declared.keys() <= keys:
            raise UsageError(
                f"with `methods`, `dynamic_shapes` is a dict by {listed(sorted(keys))}."
            )
        declared = declared.get(key)
    unknown = set(declared).difference(*arguments) if isinstance(declared, dict) else ()
    if unknown:
        raise UsageError(
            f"`dynamic_shapes` has {listed(unknown)}, which no example has. Correct it."
        )
    return declared


def _check_weights(root: nn.Module) -> None:
    table = TensorTable()
    for name, tensor in (*root.named_parameters(), *root.named_buffers()):
        table.add(tensor, f"weight {name!r}")
        if tensor.is_meta:
            raise UnsupportedError(
                f"weight {name!r} is on the device meta, so the model cannot be run and checked. "
                "Give it real weights; or save a program from torch.export.export."
            )


def encode_loaded_model(
    root: nn.Module, origin: Store, opset_version: Mapping[str, int] | None
) -> Contents:
    """A model that `load` returned. If its tree has changed, it is traced on made-up inputs."""
    inventory = Inventory(root)
    stored = cast("m.Model", origin.program(origin.first_program()))
    assembly = Assembler(inventory, opset_version).assemble(Findings())
    usages = _cast_like_weights(stored.usages, origin.manifest, assembly)
    if not inventory.rules.traced and _has_same_tree(assembly, origin.manifest):
        return _contents(assembly, usages)
    _check_weights(root)
    try:
        given = []
        for usage in usages:
            module, _, method = usage.path.rpartition(".")
            example = Example(Target(module, method), *stand_in_call(usage))
            given.append(Given(example, Freedom(example, {}, None)))
        return _contents(*trace_model(inventory, given, opset_version))
    except (UsageError, AttributeError) as error:
        raise UsageError(
            f"the model has changed, and made-up inputs do not suit it ({error}). Give `example`."
        ) from error


def _has_same_tree(assembly: Assembly, manifest: Manifest) -> bool:
    def places(modules: Sequence[Any]) -> list[object]:
        return [(each.parent, each.name, each.cls) for each in modules]

    old = {each.name: manifest.tensors[each.tensor].form.shape for each in manifest.weights}
    new = {each.name: tuple(each.tensor.shape) for each in assembly.weights}
    return old == new and places(assembly.table) == places(manifest.modules)


def _cast_like_weights(
    usages: Sequence[m.Usage], manifest: Manifest, assembly: Assembly
) -> tuple[m.Usage, ...]:
    """Inputs and outputs follow the weights to their present dtypes and devices."""
    live = {each.name: each.tensor for each in assembly.weights if each.role != "constant"}
    dtypes: dict[str, str] = {}
    devices: dict[str, str] = {}
    for weight in manifest.weights:
        if weight.name in live:
            tensor = live[weight.name]
            old = manifest.tensors[weight.tensor].form.dtype
            dtypes.setdefault(old, str(tensor.dtype).removeprefix("torch."))
            devices.setdefault(manifest.device_of(weight.tensor), str(tensor.device))

    def follow(values: Sequence[m.Value]) -> tuple[m.Value, ...]:
        return tuple(
            replace(
                each,
                dtype=dtypes.get(each.dtype, each.dtype),
                device=devices.get(each.device, each.device),
            )
            if each.kind == "tensor"
            else each
            for each in values
        )

    return tuple(
        replace(each, inputs=follow(each.inputs), outputs=follow(each.outputs)) for each in usages
    )


def _contents(assembly: Assembly, usages: Sequence[m.Usage]) -> Contents:
    table = TensorTable()
    weights = [
        Weight(each.name, each.role, table.add(each.tensor, f"weight {each.name!r}"))
        for each in assembly.weights
    ]
    contents = table.finish(weights)
    model = replace(assembly.model, usages=tuple(usages))
    _check_addressing(model, weights, table)
    entry = Entry("forward", "model", {})
    manifest = replace(contents.manifest, programs=(entry,), modules=assembly.table)
    return Contents(manifest, contents.payloads, [model], [m.NoDetails()])


def _check_addressing(model: m.Model, weights: Sequence[Weight], table: TensorTable) -> None:
    trimmed = [each.name for each in weights if not table.is_intact(each.tensor)]
    functions = set(model.functions()) if trimmed else ()
    for function in functions:
        if addresses_storage(operator_behind(function)):
            raise UnsupportedError(
                f"the model calls {function}, which can reach all the storage of {listed(trimmed)}"
                ", of which only the bytes that weights see are stored. Clone those weights."
            )
