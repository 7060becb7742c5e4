"""The protobuf encoding: each record of metadata is an ONNX `ModelProto`."""

from torchcask.errors import UnsupportedError

try:
    import onnx  # noqa: F401
except ImportError:
    raise UnsupportedError(
        "the protobuf encoding needs the onnx package. Install torchcask with its extra 'protobuf'."
    ) from None
