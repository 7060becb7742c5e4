"""Recognises the files that people mistake for ours, and says what to do with each."""

import posixpath
from typing import Literal, TypeAlias

from torchcask.errors import CaskError, DamagedError, ForeignFileError
from torchcask.records.locations import SHARDS_INDEX

_EXPORT = "Export the model with torch.export.export, and give that to torchcask.save."
_CONVERT = "Run `torchcask convert` on it."
_SAVE_PICKLED_STATE = (
    "Or read it with torch.load(..., weights_only=True), and give that to torchcask.save_state."
)

_UTF8_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_MARKUP_STARTS = (b"<!doctype", b"<html", b"<head", b"<?xml", b"<body", b"<!--")
# These are the signatures of gzip, zstd, xz and bzip2.
_COMPRESSED_STARTS = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")
_LISTING_START = b'{"torchcask":'
# Before torch 1.6, a checkpoint starts with a pickle of this number.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_PICKLE_PROTOCOLS = b"\2\3\4\5"


def is_safetensors(head: bytes) -> bool:
    """Its header's size takes eight bytes, of which the highest are zero. The lowest may be any."""
    return head[4:9] == b"\0\0\0\0{" and head[9:].lstrip()[:1] in (b'"', b"}")


def state_kind(head: bytes) -> Literal["safetensors", "checkpoint", "index"] | None:
    """Which other format of state a file that is no zip is in, if any."""
    if is_safetensors(head):
        return "safetensors"
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return "checkpoint"
    text = head.removeprefix(_UTF8_BYTE_ORDER_MARK).lstrip()
    return "index" if text.startswith(b"{") and not text.startswith(_LISTING_START) else None


def foreign_shard(head: bytes) -> CaskError:
    """The error for a file that an index lists, and that is not in the format of the others."""
    if head.startswith(b"PK") or b"CSK" in head[:12] or state_kind(head):
        return ForeignFileError(
            "it is not a shard of the same format as the others. Fetch it again."
        )
    return foreign_file(head)


def foreign_file(head: bytes) -> CaskError:
    """The error for a file that starts with `head`, and not with one of our signatures."""
    if not head:
        return ForeignFileError("it is empty. The download or copy failed; fetch it again.")
    # A safetensors file has a brace after the size of its header, and any text may follow.
    if b"CSK" not in head[:12] or head[8:9] == b"{":
        return ForeignFileError(f"it is {_describe(head)}")
    if _was_copied_as_text(head):
        return DamagedError(
            "its first bytes changed, as a text-mode transfer changes them. Copy it again in "
            "binary mode (for git: `*.cask binary` in .gitattributes)."
        )
    return DamagedError("its first bytes are damaged or cut short. Fetch it again.")


def _was_copied_as_text(head: bytes) -> bool:
    """Whether a cask's signature has changed in one of the ways that text is converted."""
    if len(head) < 8:
        return False
    # Re-encoding the first byte as several moves the letters after it.
    was_reencoded = head[1:4] != b"CSK"
    # The first byte becomes a tab without its high bit, and `?` if it is replaced.
    was_made_ascii = head[0] in b"\t?"
    has_other_line_ends = head[4:7] in (b"\n\x1a\n", b"\r\r\n", b"\r\n\x1a")
    return was_reencoded or was_made_ascii or has_other_line_ends


def _describe(head: bytes) -> str:
    """What a file that starts with `head` is, and what to do with it."""
    text = head.removeprefix(_UTF8_BYTE_ORDER_MARK).lstrip().lower()
    if text.startswith(b"version ") and b"git-lfs" in text:
        return "a git-lfs pointer, not the file itself. Run `git lfs pull`."
    if text.startswith(_MARKUP_STARTS):
        return "an HTML or XML page, likely a server's error or login page. Check the download URL."
    if is_safetensors(head):
        return (
            f"a safetensors file. {_CONVERT} Or read it with safetensors.torch.load_file, and give "
            "that to torchcask.save_state."
        )
    if state_kind(head) == "checkpoint":
        return f"a pickled checkpoint from an old torch.save. {_CONVERT} {_SAVE_PICKLED_STATE}"
    if head[4:8] == b"PTMF":
        return (
            "a TorchScript flatbuffer, for mobile. If you trust it, read it with "
            "torch.jit._serialization.load, and give that module to torchcask.save."
        )
    if head[4:6] == b"ET" and head[6:8].isdigit():
        return f"an ExecuTorch program, which is compiled for its own runtime. {_EXPORT}"
    if head.startswith(b"\x80") and head[1:2] in _PICKLE_PROTOCOLS:
        return (
            "a pickle that torch.save did not write. If you trust it, unpickle it, and give that "
            "to torchcask.save_state."
        )
    if head.startswith(_COMPRESSED_STARTS):
        return "compressed (gzip, zstd, xz or bzip2). Decompress it first."
    if text.startswith(_LISTING_START):
        return "the index of a directory. Give the directory itself."
    if state_kind(head) == "index":
        return "JSON. If it is the index of sharded weights, run `torchcask convert` on it."
    # These are the protobuf tags of an ONNX model's `ir_version` and `producer_name`.
    if head[0:1] == b"\x08" and head[2:3] == b"\x12":
        return "an ONNX model that torchcask did not write, or a damaged one. Get the original."
    return f"not a torchcask file, or its start is damaged: {head[:8]!r}. Check the path."


def foreign_folder(names: list[str]) -> CaskError:
    """The error for a folder of these files, among which is no index of ours."""
    if any(name.startswith("shard-") and name.endswith(".cask") for name in names):
        return DamagedError(
            f"it has shards, and no {SHARDS_INDEX}: its save did not finish, or part of it was not "
            "copied. Use an earlier checkpoint, or copy the whole folder."
        )
    if ".metadata" in names:
        return ForeignFileError(
            "it is a checkpoint of torch.distributed.checkpoint's own writer, which holds pickles. "
            "If you trust it, give it to torch.distributed.checkpoint.format_utils."
            "dcp_to_torch_save, and run `torchcask convert` on the result."
        )
    if any(name.endswith((".safetensors", ".index.json")) for name in names):
        return ForeignFileError(
            "it is a folder of another format's weights. Run `torchcask convert` on their file, "
            "or on their .index.json if they are sharded."
        )
    return ForeignFileError(
        "it is a folder without a torchcask.json. Give a file, a sharded checkpoint, or a folder "
        "that was saved with the layout 'directory'."
    )


ZipKind: TypeAlias = Literal[
    "pt2", "old pt2", "package", "torchscript", "old torchscript", "checkpoint"
]


def torch_zip_kind(paths: list[str]) -> ZipKind | None:
    """Which of torch's own formats a zip with these members is in, if any."""
    torch_paths = [path for path in paths if not _is_extra_file(path)]
    names = {posixpath.basename(path) for path in torch_paths}
    if "archive_format" in names:
        return "pt2"
    if "serialized_exported_program.json" in names:
        return "old pt2"
    if any(path.endswith("/.data/extern_modules") for path in torch_paths):
        return "package"
    if "constants.pkl" in names:
        return "torchscript"
    if "model.json" in names and "version" in names:
        return "old torchscript"
    return "checkpoint" if "data.pkl" in names else None


def _is_extra_file(path: str) -> bool:
    """Whether a member is in `<top folder>/extra`, where the user's files may have any name."""
    return path.split("/")[1:2] == ["extra"]


_ZIP_DESCRIPTIONS: dict[ZipKind | None, str] = {
    "pt2": f"a .pt2 file from torch.export.save. {_CONVERT}",
    "old pt2": (
        "a .pt2 file from torch 2.7 or earlier. Export the model again with this torch, and give "
        "that to torchcask.save; or, if torch.export.load reads the file and you trust it, give "
        "it what that returns."
    ),
    "package": (
        "a torch.package file, which holds Python code. If you trust it, load the model with "
        f"torch.package.PackageImporter. {_EXPORT}"
    ),
    "torchscript": f"a TorchScript file from torch.jit.save. {_CONVERT}",
    "old torchscript": (
        "a TorchScript file from torch 1.2 or earlier, with a model.json. With a torch from 1.3 to "
        "1.13, torch.jit.load it and torch.jit.save it again. Then run `torchcask convert` on that."
    ),
    "checkpoint": f"a pickled checkpoint from torch.save. {_CONVERT} {_SAVE_PICKLED_STATE}",
    None: "a zip without a torchcask.json. Unpack it if it holds a cask; or fetch it again.",
}


def foreign_zip(paths: list[str], listings: int) -> CaskError:
    """The error for a zip of these members that has `listings` index files instead of one."""
    if listings:
        return ForeignFileError(
            f"the zip holds {listings} programs. Unpack it and load one folder."
        )
    return ForeignFileError(f"it is {_ZIP_DESCRIPTIONS[torch_zip_kind(paths)]}")
