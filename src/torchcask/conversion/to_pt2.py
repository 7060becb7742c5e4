"""One exported program as a `.pt2`, which torch writes."""

import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torchcask.archive.attachments import stored_files, with_files
from torchcask.archive.store import Store
from torchcask.calling.calls import Call
from torchcask.conversion.losses import describe_ties
from torchcask.conversion.sources import Request
from torchcask.errors import CaskWarning, UnsupportedError, listed
from torchcask.operators.substitutes import ORIGINALS
from torchcask.runtime.options import LoadOptions
from torchcask.runtime.structure import builder
from torchcask.schema import program as p
from torchcask.schema.arguments import Argument, Text, Tuple
from torchcask.schema.contents import Contents
from torchcask.values.arguments import decode_context
from torchcask.values.trees import node_type


def exported_anew(store: Store, request: Request, call: Call | None) -> Contents:
    """One method of a model or of TorchScript, as a file of a program. `call` is an example."""
    from torchcask.calling.exporting import export_calls
    from torchcask.export.encoding import encode_programs

    options = LoadOptions(allow=request.allow)
    export = store.kind(store.first_program()).export
    assert export is not None
    (ep,) = (
        export_calls(store, [call], options)
        if call
        else export.get()(store, [request.program], options)
    )
    warnings.warn(
        "pt2 does not keep the submodules, the other mode or any other way of calling the model.",
        CaskWarning,
        stacklevel=3,
    )
    contents = encode_programs({request.program or "forward": ep}, None)
    manifest = replace(contents.manifest, metadata=store.manifest.metadata)
    return with_files(replace(contents, manifest=manifest), stored_files(store))


def write_pt2(store: Store, path: str, request: Request) -> list[str]:
    """Returns what was lost."""
    # This imports sympy and dynamo, which the way to safetensors does without.
    from torchcask.export.decoding import decode_programs, stored_program

    with store.reporting():
        stored = stored_program(store, request.program)
        (ep,) = decode_programs(store, [stored], LoadOptions(allow=request.allow))
    program = stored.program
    manifest = store.manifest
    _refuse_substitutes(ep)
    _resolve_views(ep.state_dict)
    _resolve_views(ep.constants)
    ep._example_inputs = _zero_inputs(ep, program)
    trees = [*_subtrees(program.convention.inputs), *_subtrees(program.convention.outputs)]
    extra_files = _extra_files(store)
    with _under_stored_names(trees):
        torch.export.save(ep, path, extra_files=extra_files)
    losses = []
    unfit = [file.name for file in manifest.files if file.name not in extra_files]
    if unfit:
        losses.append(f"attached files that are not text, or not plainly named: {listed(unfit)}")
    others = [entry.name for entry in manifest.programs if entry is not stored.entry]
    if others:
        losses.append(f"the other programs: {listed(others)}")
    if manifest.metadata:
        losses.append(f"the metadata: {listed(manifest.metadata)}")
    if program.guards and ep._example_inputs is None:
        losses.append("the guards: torch will not check them")
    if any(isinstance(key, Tuple) for tree in trees for key in tree.keys):
        losses.append("dict keys that are tuples")
    weights = [manifest.weights[index] for index in stored.entry.weights.values()]
    return losses + [f"{tie}: torch loads them apart" for tie in describe_ties(manifest, weights)]


def _refuse_substitutes(ep: ExportedProgram) -> None:
    modules: Iterable[Any] = ep.graph_module.modules()
    for module in modules:
        for node in module.graph.nodes:
            if node.target in ORIGINALS:
                raise UnsupportedError(
                    f"{ORIGINALS[node.target].name} runs only through torchcask. Keep the cask."
                )


def _resolve_views(tensors: dict[str, Any]) -> None:
    """torch would store the bytes of a conjugate or negative view, and drop its flag."""
    for name, tensor in tensors.items():
        if tensor.is_conj() or tensor.is_neg():
            plain = tensor.detach().resolve_conj().resolve_neg()
            if isinstance(tensor, torch.nn.Parameter):
                plain = torch.nn.Parameter(plain, tensor.requires_grad)
            tensors[name] = plain


def _extra_files(store: Store) -> dict[str, str]:
    """Those that a .pt2 can hold. torch reads each back as text, and its name becomes a path."""
    found = {}
    for file in stored_files(store):
        parts = re.split(r"[/\\]", file.name)
        if file.name.isprintable() and {"", ".", ".."}.isdisjoint(parts):
            with contextlib.suppress(UnicodeDecodeError):
                found[file.name] = b"".join(map(bytes, file.blocks())).decode()
    return found


def _subtrees(tree: p.Tree) -> Iterator[p.Tree]:
    yield tree
    for child in tree.children:
        yield from _subtrees(child)


def _zero_inputs(ep: ExportedProgram, program: p.Program) -> Any:
    """Example inputs, without which torch drops the guards. None if they would not be safe.

    torch pastes their keys and strings into code that it runs.
    """
    from torchcask.export.signature import user_values

    trees = list(_subtrees(program.convention.inputs))
    words = [key for tree in trees for key in tree.keys]
    words += [each.port.value for each in program.inputs if isinstance(each.port.value, Text)]
    is_builtin = all(tree.kind in ("leaf", "tuple", "list", "dict") for tree in trees)
    if not is_builtin or not all(map(_is_harmless, words)):
        return None
    return builder(program.convention.inputs)(map(_example, user_values(ep)))


def _is_harmless(word: Argument) -> bool:
    return isinstance(word, int) or (isinstance(word, Text) and f"_{word.text}".isidentifier())


def _example(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        shape = [_example(size) for size in value.shape]
        return torch.zeros(shape, dtype=value.dtype, device=value.device)
    return value.node.hint if isinstance(value, torch.SymInt) else value


@contextlib.contextmanager
def _under_stored_names(trees: list[p.Tree]) -> Iterator[None]:
    """Has torch write each stand-in as the class that it stands for."""
    added = {}
    for tree in trees:
        if tree.kind == "class" and tree.registered_as:
            cls = node_type(tree).cls
            known = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
            if known is None or known.serialized_type_name != tree.registered_as:
                added[cls] = _serializer(cls, tree.registered_as, decode_context(tree.context))
    pytree.SUPPORTED_SERIALIZED_TYPES.update(added)
    try:
        yield
    finally:
        for cls in added:
            del pytree.SUPPORTED_SERIALIZED_TYPES[cls]


def _serializer(cls: type, name: str, context: object) -> pytree._SerializeNodeDef:
    text = json.dumps(context)
    return pytree._SerializeNodeDef(cls, name, lambda _: text, None)
