"""In one bare message, each storage's bytes are the `raw_data` of an initializer."""

import math

from onnx import TensorProto

from torchcask.codecs.protobuf.value_infos import ELEMENT_TYPES
from torchcask.records.packed import field_head
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.manifest import Manifest, View, storage_record
from torchcask.schema.program import Program

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9


def _is_whole(view: View, size: int) -> bool:
    """Whether ONNX, which has no strides, would read the storage as this tensor."""
    steps = [math.prod(view.shape[dim + 1 :]) for dim in range(len(view.shape))]
    in_order = all(n == 1 or a == b for n, a, b in zip(view.shape, view.stride, steps, strict=True))
    plain = view.dtype in ELEMENT_TYPES and not (view.conjugate or view.negative)
    return plain and in_order and math.prod(view.shape) * ITEM_SIZES[view.dtype] == size


def initializer_frames(manifest: Manifest, first_program: object) -> dict[int, bytes]:
    """What goes before each storage's bytes. A weight takes the name of the input that it feeds."""
    names = {weight.name: index for index, weight in enumerate(manifest.weights)}
    if isinstance(first_program, Program):
        places = manifest.programs[0].weights
        inputs = zip(first_program.graph.inputs, first_program.inputs, strict=True)
        used = {
            leaf
            for node in first_program.graph.nodes
            for leaf in node.args
            if isinstance(leaf, str)
        }
        fed = [
            (name, places[each.target]) for name, each in inputs if each.is_weight and each.target
        ]
        names = dict(sorted(fed, key=lambda pair: pair[0] not in used))
    tensors = {
        index: TensorProto(
            name=storage_record(index), data_type=TensorProto.UINT8, dims=[storage.size]
        )
        for index, storage in enumerate(manifest.storages)
    }
    for name, place in reversed(names.items()):
        view = manifest.tensors[manifest.weights[place].tensor].form
        if isinstance(view, View) and _is_whole(view, manifest.storages[view.storage].size):
            tensors[view.storage] = TensorProto(
                name=name, data_type=ELEMENT_TYPES[view.dtype], dims=view.shape
            )
    frames = {}
    for index, tensor in tensors.items():
        size = manifest.storages[index].size
        frame = tensor.SerializeToString() + field_head(_RAW_DATA, size)
        for number in (_INITIALIZER, _GRAPH):
            frame = field_head(number, len(frame) + size) + frame
        frames[index] = frame
    return frames
