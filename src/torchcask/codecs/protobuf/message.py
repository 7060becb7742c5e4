"""The records of one bare message. End to end, they are a `ModelProto` with its weights inside.

Protobuf would merge several `graph` fields, but viewers keep only the last. So there is one, whose
inside is a run of records, and each storage's bytes are the `raw_data` of an initializer in it.
"""

import math
from collections.abc import Mapping

from onnx import ModelProto, TensorProto

from torchcask.codecs.protobuf.value_infos import ELEMENT_TYPES
from torchcask.records.packed import field_head
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import Manifest, View, file_record, storage_record
from torchcask.schema.program import Program

GRAPH_RECORD = "graph.pb"
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9


def arrange(
    manifest: Manifest, first_program: object, models: Mapping[str, bytes]
) -> dict[str, bytes | int]:
    """Each record in order: its bytes, or the size of a storage or file that goes there."""
    inside: dict[str, bytes | int] = {}
    for index, tensor in _initializers(manifest, first_program).items():
        size = manifest.storages[index].size
        inside |= {f"frames/{index}": _frame(tensor, size), storage_record(index): size}
    for index, file in enumerate(manifest.files):
        frame = _frame(_bytes_tensor(file_record(index), file.size), file.size)
        inside |= {f"frames/file-{index}": frame, file_record(index): file.size}
    after = {}
    for name, data in models.items():
        model = ModelProto.FromString(data)
        if name.endswith("/0.onnx"):  # the first program's value infos, and then its graph
            record = GRAPH_RECORD if name.startswith("programs/") else "frames/types"
            inside[record] = model.graph.SerializeToString(deterministic=True)
        model.ClearField("graph")
        after[name] = model.SerializeToString(deterministic=True)
    sizes = (v if isinstance(v, int) else len(v) for v in inside.values())
    return {"frames/graph": field_head(_GRAPH, sum(sizes)), **inside, **after}


def with_graph(program: bytearray, graph: bytearray) -> bytearray:
    """The first program's model, whole again."""
    return program + field_head(_GRAPH, len(graph)) + graph


def _is_whole(view: View, size: int) -> bool:
    """Whether ONNX, which has no strides, would read the storage as this tensor."""
    steps = [math.prod(view.shape[dim + 1 :]) for dim in range(len(view.shape))]
    in_order = all(n == 1 or a == b for n, a, b in zip(view.shape, view.stride, steps, strict=True))
    plain = view.dtype in ELEMENT_TYPES and not (view.conjugate or view.negative)
    return plain and in_order and math.prod(view.shape) * ITEM_SIZES[view.dtype] == size


def _bytes_tensor(name: str, size: int) -> TensorProto:
    return TensorProto(name=name, data_type=TensorProto.UINT8, dims=[size])


def _frame(tensor: TensorProto, size: int) -> bytes:
    """What goes before an initializer's bytes."""
    frame: bytes = tensor.SerializeToString() + field_head(_RAW_DATA, size)
    return field_head(_INITIALIZER, len(frame) + size) + frame


def _initializers(manifest: Manifest, first_program: object) -> dict[int, TensorProto]:
    """Each storage's, without its bytes. A weight takes the name of the input that it feeds."""
    names = {weight.name: index for index, weight in enumerate(manifest.weights)}
    if isinstance(first_program, Program):
        places = manifest.programs[0].weights
        inputs = zip(first_program.graph.inputs, first_program.inputs, strict=True)
        used = {arg for node in first_program.graph.nodes for arg in node.args if type(arg) is str}
        fed = [(name, places[e.target]) for name, e in inputs if e.is_weight and e.target]
        names = dict(sorted(fed, key=lambda pair: pair[0] not in used))
    tensors = {
        index: _bytes_tensor(storage_record(index), storage.size)
        for index, storage in enumerate(manifest.storages)
        if storage.device != "meta"
    }
    for name, place in reversed(names.items()):
        view = manifest.tensors[manifest.weights[place].tensor].form
        if not isinstance(view, View) or view.storage not in tensors:
            continue
        if _is_whole(view, manifest.storages[view.storage].size):
            tensors[view.storage] = TensorProto(
                name=name, data_type=ELEMENT_TYPES[view.dtype], dims=view.shape
            )
    return tensors
