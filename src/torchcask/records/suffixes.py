"""What a destination's name says about the layout to write."""

import os
from typing import NamedTuple

from torchcask.errors import AccessError, UsageError
from torchcask.records.layouts import LAYOUTS
from torchcask.records.locations import Location, display_name, resolve


class _Promise(NamedTuple):
    """What a suffix tells other programs."""

    layout: str | None = None  # the one that they can read, if we have it
    advice: str = ""


_CONVERT = "For a real one, run `torchcask convert` on the saved file."
_PROMISES = {
    ".pt2": _Promise("pt2", _CONVERT),
    ".safetensors": _Promise("safetensors", _CONVERT),
    ".onnx": _Promise(
        "protobuf",
        "For ONNX runtimes, use torch.onnx.export; for viewers, give the layout 'protobuf'.",
    ),
    **dict.fromkeys((".gguf", ".h5", ".keras", ".npy", ".npz", ".pte", ".tflite"), _Promise()),
}
_DEFAULT_LAYOUTS = {".zip": "zip", ".pb": "protobuf"}


def suffix_of(dest: Location) -> str:
    return os.path.splitext(display_name(dest).rstrip("/"))[1].lower()


def check_suffix(dest: Location, layout: str) -> None:
    suffix = suffix_of(dest)
    promise = _PROMISES.get(suffix)
    if promise is not None and promise.layout != layout:
        raise UsageError(
            f"what reads {suffix} files cannot read the layout {layout!r}. Use another suffix, "
            f"such as .cask. {promise.advice}".rstrip()
        )


def choose_layout(dest: Location, layout: str | None) -> str:
    if layout is None:
        layout = _DEFAULT_LAYOUTS.get(suffix_of(dest), "cask")
    check_suffix(dest, layout)
    if layout not in LAYOUTS:
        raise UsageError(f"there is no layout {layout!r}. Choose one of: {', '.join(LAYOUTS)}.")
    target = resolve(dest, "write")
    if layout != "directory" and isinstance(target, str) and os.path.isdir(target):
        raise AccessError("it is a directory. Give a file's name, or the layout 'directory'.")
    return layout
