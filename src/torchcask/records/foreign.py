"""Names the files that people mistake for ours, with the way out of each."""

from typing import Literal

from torchcask.errors import CaskError, DamagedError, ForeignFileError

_EXPORT = "Export the model with torch.export.export, and give that to torchcask.save."
_CONVERT = "Run `torchcask convert` on it."


def foreign_file(head: bytes) -> CaskError:
    """The error for a file that starts with `head`, and not with one of our signatures."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return ForeignFileError("it is empty. The download or copy failed; fetch it again.")
    if b"CSK" in head[:12] and head[8:9] != b"{":
        mangled = (
            head[1:4] != b"CSK"
            or head[0] in b"\t?"
            or head[4:7] in (b"\n\x1a\n", b"\r\r\n", b"\r\n\x1a")
        )
        if mangled and len(head) >= 8:
            return DamagedError(
                "its first bytes changed, as a text-mode transfer changes them. Copy it again in "
                "binary mode (for git: `*.cask binary` in .gitattributes)."
            )
        return DamagedError("its first bytes are damaged or cut short. Fetch it again.")
    if text.startswith(b"version ") and b"git-lfs" in text:
        what = "a git-lfs pointer, not the file itself. Run `git lfs pull`."
    elif text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<body", b"<!--")):
        what = "an HTML or XML page, likely a server's error or login page. Check the download URL."
    elif head[8:10] in (b'{"', b"{}") and head[5:8] == bytes(3):
        what = f"a safetensors file: weights without a program. {_EXPORT}"
    elif head.startswith(b"\x80") and head[1:2] in b"\2\3\4\5":
        what = f"a pickle, as from an old torch.save. {_EXPORT}"
    elif head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")):
        what = "compressed (gzip, zstd, xz or bzip2). Decompress it first."
    elif text.startswith(b'{"torchcask":'):
        what = "the index of a directory. Give the directory itself."
    elif head[0] == 8 and head[2:3] == b"\x12":
        what = "an ONNX model that torchcask did not write, or a damaged one. Get the original."
    else:
        what = f"not a torchcask file, or its start is damaged: {head[:8]!r}. Check the path."
    return ForeignFileError(f"it is {what}")


def torch_zip_kind(paths: list[str]) -> Literal["pt2", "torchscript", "checkpoint"] | None:
    """Which of torch's own formats a zip with these members is."""
    names = {path.rpartition("/")[2] for path in paths}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "constants.pkl" in names:
        return "torchscript"
    return "checkpoint" if "data.pkl" in names else None


def foreign_zip(paths: list[str], listings: int) -> CaskError:
    if listings:
        return ForeignFileError(
            f"the zip holds {listings} programs. Unpack it and load one folder."
        )
    what = {
        "pt2": f"a .pt2 file from torch.export.save. {_CONVERT}",
        "torchscript": f"a TorchScript file from torch.jit.save. {_CONVERT}",
        "checkpoint": f"a pickled checkpoint from torch.save. {_EXPORT}",
        None: "a zip without a torchcask.json. Unpack it if it holds a cask; or fetch it again.",
    }[torch_zip_kind(paths)]
    return ForeignFileError(f"it is {what}")
