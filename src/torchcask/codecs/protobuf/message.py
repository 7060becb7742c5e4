"""The records of one bare message. End to end, they are a `ModelProto` with its weights inside.

Protobuf would merge several `graph` fields, but viewers keep only the last. So there is one, whose
inside is a run of records, and each payload's bytes are the `raw_data` of an initializer in it.
"""

import math
from collections.abc import Mapping

from onnx import ModelProto, TensorProto

from torchcask.codecs.protobuf.value_infos import ELEMENT_TYPES
from torchcask.errors import UnsupportedError
from torchcask.records.interface import CHUNK
from torchcask.records.packed import field_head
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.contents import Contents
from torchcask.schema.manifest import View, storage_record
from torchcask.schema.program import Program

GRAPH_RECORD = "graph.pb"
# The sections whose graphs go inside the message's own, and the records that those become.
_GRAPH_RECORDS = {"details/0.onnx": "frames/types", "programs/0.onnx": GRAPH_RECORD}
# The numbers of ONNX's fields.
_GRAPH = 7
_INITIALIZER = 5
_RAW_DATA = 9
# Protobuf counts a message's bytes in a signed 32-bit integer.
_LARGEST_MESSAGE = 2**31 - 1
# The most bytes that the index takes for a record, and for each chunk of it.
_INDEX_PER_RECORD = 100
_INDEX_PER_CHUNK = 11


def arrange(contents: Contents, sections: Mapping[str, bytes]) -> dict[str, bytes | None]:
    """Each record in order. None stands for the payload of that name."""
    sizes = contents.manifest.payload_sizes()
    weights = _whole_weights(contents)
    inside: dict[str, bytes | None] = {}
    for name, size in sizes.items():
        tensor = weights.get(name)
        if tensor is None:
            tensor = TensorProto(name=name, data_type=TensorProto.UINT8, dims=[size])
        inside[f"frames/{name.replace('/', '-')}"] = _frame(tensor, size)
        inside[name] = None
    after = {}
    for name, data in sections.items():
        model = ModelProto.FromString(data)
        if name in _GRAPH_RECORDS:
            inside[_GRAPH_RECORDS[name]] = model.graph.SerializeToString(deterministic=True)
        model.ClearField("graph")
        after[name] = model.SerializeToString(deterministic=True)
    inner_sizes = [sizes[name] if data is None else len(data) for name, data in inside.items()]
    head = field_head(_GRAPH, sum(inner_sizes))
    _check_size([len(head), *inner_sizes, *map(len, after.values())])
    return {"frames/graph": head, **inside, **after}


def with_graph(program: bytearray, graph: bytearray) -> bytearray:
    """The first program's model, whole again."""
    return program + field_head(_GRAPH, len(graph)) + graph


def _check_size(records: list[int]) -> None:
    total = sum(size + _INDEX_PER_RECORD + size // CHUNK * _INDEX_PER_CHUNK for size in records)
    if total > _LARGEST_MESSAGE:
        raise UnsupportedError(
            f"one protobuf message holds 2 GiB, and this program takes {total:,} bytes. Use the "
            "layout 'cask', 'zip', 'zip-deflated' or 'directory', in either encoding."
        )


def _frame(tensor: TensorProto, size: int) -> bytes:
    """What goes before an initializer's bytes."""
    frame: bytes = tensor.SerializeToString() + field_head(_RAW_DATA, size)
    return field_head(_INITIALIZER, len(frame) + size) + frame


def _whole_weights(contents: Contents) -> dict[str, TensorProto]:
    """By record, an initializer without its bytes for each storage that is just one weight."""
    manifest = contents.manifest
    found: dict[str, TensorProto] = {}
    for name, weight in _initializer_names(contents).items():
        view = manifest.tensors[manifest.weights[weight].tensor].form
        if isinstance(view, View) and _is_whole(view, manifest.storages[view.storage].size):
            tensor = TensorProto(name=name, data_type=ELEMENT_TYPES[view.dtype], dims=view.shape)
            found.setdefault(storage_record(view.storage), tensor)
    return found


def _initializer_names(contents: Contents) -> dict[str, int]:
    """Rows of the manifest's weights, each by the name of the graph input that it feeds, if any."""
    manifest = contents.manifest
    program = contents.programs[0]
    if not isinstance(program, Program):
        return {weight.name: row for row, weight in enumerate(manifest.weights)}
    rows = manifest.programs[0].weights
    fed = {name: rows[weight] for name, weight in program.weight_inputs().items()}
    # Of tied weights, the one that a node reads goes first.
    read = {arg for node in program.graph.nodes for arg in node.args if type(arg) is str}
    return {name: fed[name] for name in sorted(fed, key=lambda name: name not in read)}


def _is_whole(view: View, size: int) -> bool:
    """Whether ONNX, which has no strides, would read the storage as this tensor."""
    if view.dtype not in ELEMENT_TYPES or view.conjugate or view.negative:
        return False
    for dim, step in enumerate(view.stride):
        if view.shape[dim] != 1 and step != math.prod(view.shape[dim + 1 :]):
            return False
    return math.prod(view.shape) * ITEM_SIZES[view.dtype] == size
