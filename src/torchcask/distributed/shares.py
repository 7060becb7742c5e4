"""One rank's share of a save: its tiles go to its shard, and all else to the coordinator."""

import io
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from torchcask.archive.committing import write_shard
from torchcask.archive.shards import check_reuse
from torchcask.archive.writing import Destination, write_contents
from torchcask.distributed.outlines import outline_of
from torchcask.errors import UnsupportedError
from torchcask.records.folders import Folder
from torchcask.schema.manifest import contiguous_stride
from torchcask.schema.shards import Shard
from torchcask.state.encoding import encode_state


class WrittenTile(NamedTuple):
    name: str
    dtype: torch.dtype
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    tensor: int  # its row in the shard


class Share(NamedTuple):
    """What a rank reports to the coordinator. Its byte strings are files of state."""

    shard: Shard | None
    tiles: list[WrittenTile]
    values: bytes  # by name, all that is not tiled
    outline: bytes
    # Those of its tensors that it has no part of. Another rank must have.
    elsewhere: list[str]


def write_share(
    folder: Folder, rank: int, plan: SavePlan, planner: SavePlanner, compress: bool
) -> Share:
    values: dict[str, object] = {}
    tensors: dict[str, torch.Tensor] = {}
    tiles: list[WrittenTile] = []
    for item in plan.items:
        name = item.index.fqn
        if item.tensor_data is None:
            values[name] = _plain_value(item, planner)
            if any(isinstance(leaf, DTensor) for leaf in pytree.tree_leaves(values[name])):
                raise UnsupportedError(
                    f"{name!r} has a DTensor in a tuple, which torch does not take apart. Put it "
                    "in a list or a dict."
                )
            continue
        tensor = _resolved(item, planner)
        if not item.tensor_data.size.numel():
            values[name] = torch.empty(item.tensor_data.size, dtype=tensor.dtype, device="cpu")
        elif not _is_plain(tensor):
            values[name] = _whole(tensor, item.tensor_data.size, name)
        elif tensor.numel():
            offset = tuple(item.tensor_data.chunk.offsets)
            tile = WrittenTile(name, tensor.dtype, offset, tuple(tensor.shape), len(tiles))
            tensors[_label(tile)] = _in_c_order(tensor)
            tiles.append(tile)
    # What cannot be stored is refused before the shard is written.
    encoded_values = _encoded(values)
    encoded_outline = _encoded(outline_of(planner))
    shard = None
    if tensors:
        contents = encode_state(tensors)
        check_reuse(sum(tensor.nbytes for tensor in tensors.values()), contents.manifest)
        shard = write_shard(folder, rank, contents, compress)
    return Share(shard, tiles, encoded_values, encoded_outline, _held_elsewhere(planner))


def _held_elsewhere(planner: SavePlanner) -> list[str]:
    """torch leaves out, without a word, a tensor whose ranks take no part in the save."""
    return [
        name
        for name, value in getattr(planner, "state_dict", {}).items()
        if isinstance(value, DTensor) and value.device_mesh.get_coordinate() is None
    ]


def _plain_value(item: WriteItem, planner: SavePlanner) -> object:
    """The default planner would pickle it."""
    is_default = all(
        getattr(type(planner), method, None) is getattr(DefaultSavePlanner, method)
        for method in ("resolve_data", "transform_object")
    )
    if is_default and isinstance(planner, DefaultSavePlanner):
        return planner.lookup_object(item.index)
    # These bytes come from the caller's own planner, in this process.
    pickled: Any = planner.resolve_data(item)
    pickled.seek(0)
    return torch.load(pickled, weights_only=False)


def _resolved(item: WriteItem, planner: SavePlanner) -> torch.Tensor:
    name = item.index.fqn
    whole = getattr(planner, "state_dict", {}).get(name)
    if isinstance(whole, DTensor) and any(each.is_partial() for each in whole.placements):
        raise UnsupportedError(
            f"{name!r} is a DTensor of partial values, and one rank's would stand for them all. "
            "Redistribute it first."
        )
    tensor: Any = planner.resolve_data(item)
    if hasattr(tensor, "trigger_wait"):  # It is the result of a collective, still under way.
        tensor = tensor.trigger_wait()
    assert item.tensor_data is not None
    if tensor.numel() and tensor.shape != item.tensor_data.chunk.sizes:
        raise UnsupportedError(
            f"this rank's part of {name!r} has the shape {tuple(tensor.shape)}, and torch places "
            f"one of {tuple(item.tensor_data.chunk.sizes)} there. Shard it as torch.chunk would."
        )
    resolved: torch.Tensor = tensor
    return resolved


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def _whole(tensor: torch.Tensor, size: torch.Size, name: str) -> torch.Tensor:
    if tensor.shape != size:
        raise UnsupportedError(
            f"the shards of {name!r} are sparse, quantized, on the device meta or of a subclass. "
            "Store plain tensors, or its full_tensor()."
        )
    return tensor


def _in_c_order(tensor: torch.Tensor) -> torch.Tensor:
    """A new object, so that each tile has a row of its own."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided(dense.shape, contiguous_stride(dense.shape))


def _label(tile: WrittenTile) -> str:
    """Its key in the shard, by which messages name it: `model.weight[512:1024, 0:64]`."""
    sides = zip(tile.offset, tile.shape, strict=True)
    return f"{tile.name}[{', '.join(f'{start}:{start + length}' for start, length in sides)}]"


def _encoded(state: object) -> bytes:
    file = io.BytesIO()
    write_contents(encode_state(state), Destination(file))
    return file.getvalue()
