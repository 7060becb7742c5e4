"""The protobuf encoding: each record is an ONNX `ModelProto`, and together they merge into one."""

from torchcask.errors import UnsupportedError

try:
    import onnx  # noqa: F401
except ImportError:
    raise UnsupportedError(
        "the protobuf encoding needs the onnx package. Install torchcask with its extra 'protobuf'."
    ) from None
