"""Out to `.pt2` and safetensors, each written by its own library, saying what it cannot hold."""

import contextlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchcask.archive.reading import Archive
from torchcask.errors import CaskError, CaskWarning, UnsupportedError, about, listed
from torchcask.records.destinations import open_sink
from torchcask.records.interface import BLOCK, Progress
from torchcask.records.locations import Location, StorageOptions
from torchcask.schema import program as p
from torchcask.schema.arguments import Text, Tuple
from torchcask.schema.manifest import Manifest, View, Weight
from torchcask.tensors.slices import Selection, read_tensors
from torchcask.values.arguments import decode_context
from torchcask.values.trees import node_type


def write_foreign(
    archive: Archive,
    dest: Location,
    layout: str,
    program: str | None,
    allow: Iterable[str],
    options: StorageOptions,
    progress: Callable[[int], Progress] | None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, f"model.{layout}")
        try:
            losses = (
                _pt2(archive, path, program, allow)
                if layout == "pt2"
                else _safetensors(archive, path)
            )
        except (CaskError, OSError):
            raise
        except Exception as error:  # the other library's
            cause = str(error.__cause__ or error).strip()[:300]
            raise UnsupportedError(
                f"{layout} cannot hold it ({cause}). Keep it as a cask."
            ) from error
        advance = progress and progress(os.path.getsize(path))
        with open(path, "rb") as file, open_sink(dest, options) as sink:
            while block := file.read(BLOCK):
                sink.write(block)
                if advance:
                    advance(len(block))
    for loss in losses:
        warnings.warn(f"{layout} does not keep {loss}.", CaskWarning, stacklevel=3)


def _sharing(manifest: Manifest, weights: Iterable[Weight]) -> list[list[Weight]]:
    groups: dict[int, list[Weight]] = {}
    for weight in weights:
        for storage in {view.storage for view in manifest.views(weight.tensor)}:
            groups.setdefault(storage, []).append(weight)
    return [group for group in groups.values() if len(group) > 1]


def _safetensors(archive: Archive, path: str) -> list[str]:
    from safetensors.torch import save, save_file

    manifest = archive.manifest

    def fits(weight: Weight) -> bool:
        form = manifest.tensors[weight.tensor].form
        if not isinstance(form, View) or manifest.storages[form.storage].device == "meta":
            return False
        try:
            return bool(save({"": torch.empty(2, dtype=getattr(torch, form.dtype))}))
        except Exception:  # a dtype that it lacks
            return False

    state = [weight for weight in manifest.weights if weight.role in ("parameter", "buffer")]
    kept = list(filter(fits, state))
    with about(archive.name):
        read = read_tensors(archive, [Selection(weight.tensor) for weight in kept])
        tensors = {
            weight.name: tensor.resolve_conj().resolve_neg().contiguous()
            for weight, tensor in zip(kept, read, strict=True)
        }
    metadata = {k: v if isinstance(v, str) else json.dumps(v) for k, v in manifest.metadata.items()}
    save_file(tensors, path, {"format": "pt", **metadata})
    losses = ["the program: it holds weights only"]
    for group in _sharing(manifest, kept):
        losses.append(f"the tie between {listed(w.name for w in group)}: each is a copy now")
    if others := [w.name for w in manifest.weights if w.role not in ("parameter", "buffer")]:
        losses.append(f"what is not in the state dict: {listed(others)}")
    if unfit := [weight.name for weight in state if weight.name not in tensors]:
        losses.append(f"tensors of a kind that it lacks: {listed(unfit)}")
    if archive.files:
        losses.append(f"the attached files: {listed(archive.files)}")
    return losses


def _extra_files(archive: Archive) -> dict[str, str]:
    """Those that a .pt2 can hold. torch reads each back as text, and its name becomes a path."""
    found = {}
    for name, data in archive.files.items():
        is_safe = name.isprintable() and not {"", ".", ".."} & set(re.split(r"[/\\]", name))
        with contextlib.suppress(UnicodeDecodeError):
            if is_safe:
                found[name] = data.decode()
    return found


def _pt2(archive: Archive, path: str, name: str | None, allow: Iterable[str]) -> list[str]:
    from torchcask.export.decoding import decode_stored
    from torchcask.operators.substitutes import ORIGINALS

    with about(archive.name):
        ep: Any = decode_stored(archive, name, None, allow, None)
    name = name or next(iter(archive.programs))
    program, manifest = archive.program(name), archive.manifest
    assert isinstance(program, p.Program)
    for module in ep.graph_module.modules():
        for node in module.graph.nodes:
            if node.target in ORIGINALS:
                raise UnsupportedError(
                    f"{ORIGINALS[node.target].name} runs only through torchcask. Keep the cask."
                )
    for tensors in (ep.state_dict, ep.constants):  # it would store the bytes and drop the flags
        for key, tensor in tensors.items():
            if tensor.is_conj() or tensor.is_neg():
                plain = tensor.detach().resolve_conj().resolve_neg()
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                tensors[key] = (
                    torch.nn.Parameter(plain, tensor.requires_grad) if is_parameter else plain
                )
    ep._example_inputs = _zero_inputs(ep, program)
    trees = [*_subtrees(program.convention.inputs), *_subtrees(program.convention.outputs)]
    extra_files = _extra_files(archive)
    with _under_stored_names(trees):
        torch.export.save(ep, path, extra_files=extra_files)
    losses = []
    if unfit := [name for name in archive.files if name not in extra_files]:
        losses.append(f"attached files that are not text, or not plainly named: {listed(unfit)}")
    if others := [each for each in archive.programs if each != name]:
        losses.append(f"the other programs: {listed(others)}")
    if manifest.metadata:
        losses.append(f"the metadata: {listed(manifest.metadata)}")
    if program.guards and ep._example_inputs is None:
        losses.append("the guards: torch will not check them")
    if any(isinstance(key, Tuple) for tree in trees for key in tree.keys):
        losses.append("dict keys that are tuples")
    weights = [manifest.weights[index] for index in archive.entry(name).weights.values()]
    for group in _sharing(manifest, weights):
        losses.append(f"the tie between {listed(w.name for w in group)}: torch loads them apart")
    return losses


def _subtrees(tree: p.Tree) -> Iterator[p.Tree]:
    yield tree
    for child in tree.children:
        yield from _subtrees(child)


def _zero_inputs(ep: Any, program: p.Program) -> Any:
    """Without example inputs torch drops the guards. With them, it runs text made of these."""
    from torchcask.export.signature import user_values
    from torchcask.runtime.structure import builder

    trees = list(_subtrees(program.convention.inputs))
    words = [key for tree in trees for key in tree.keys]
    words += [each.port.value for each in program.inputs if isinstance(each.port.value, Text)]
    harmless = all(
        isinstance(w, int) or (isinstance(w, Text) and f"_{w.text}".isidentifier()) for w in words
    )
    if not harmless or any(tree.kind not in ("leaf", "tuple", "list", "dict") for tree in trees):
        return None

    def example(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.zeros(
                [example(size) for size in value.shape], dtype=value.dtype, device=value.device
            )
        return value.node.hint if isinstance(value, torch.SymInt) else value

    return builder(program.convention.inputs)(map(example, user_values(ep)))


@contextlib.contextmanager
def _under_stored_names(trees: list[p.Tree]) -> Iterator[None]:
    """Has torch write each stand-in as the class that it stands for."""
    added = {}
    for tree in trees:
        if tree.kind == "class" and tree.registered_as:
            cls, text = node_type(tree)[0], json.dumps(decode_context(tree.context))
            known = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
            if known is None or known.serialized_type_name != tree.registered_as:
                dump: Any = lambda _, text=text: text  # noqa: E731
                added[cls] = pytree._SerializeNodeDef(cls, tree.registered_as, dump, None)
    pytree.SUPPORTED_SERIALIZED_TYPES.update(added)
    try:
        yield
    finally:
        for cls in added:
            del pytree.SUPPORTED_SERIALIZED_TYPES[cls]
