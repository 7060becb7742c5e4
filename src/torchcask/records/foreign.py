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
    elif head[4:8] == b"PTMF":
        what = (
            "a TorchScript flatbuffer, for mobile. If you trust it, read it with "
            "torch.jit._serialization.load, and give that module to torchcask.save."
        )
    elif head[4:6] == b"ET" and head[6:8].isdigit():
        what = f"an ExecuTorch program, which is compiled for its own runtime. {_EXPORT}"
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


ZipKind = Literal["pt2", "old pt2", "package", "torchscript", "old torchscript", "checkpoint"]


def torch_zip_kind(paths: list[str]) -> ZipKind | None:
    """Which of torch's own formats a zip with these members is."""
    # The user's extra files may have any name.
    own = [path for path in paths if "extra" not in path.split("/")[1:2]]
    names = {path.rpartition("/")[2] for path in own}
    if "archive_format" in names:
        return "pt2"
    if "serialized_exported_program.json" in names:
        return "old pt2"
    if any(path.endswith("/.data/extern_modules") for path in own):
        return "package"
    if "constants.pkl" in names:
        return "torchscript"
    if "model.json" in names and "version" in names:
        return "old torchscript"
    return "checkpoint" if "data.pkl" in names else None


_ZIPS: dict[ZipKind | None, str] = {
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
    "checkpoint": f"a pickled checkpoint from torch.save. {_EXPORT}",
    None: "a zip without a torchcask.json. Unpack it if it holds a cask; or fetch it again.",
}


def foreign_zip(paths: list[str], listings: int) -> CaskError:
    if listings:
        return ForeignFileError(
            f"the zip holds {listings} programs. Unpack it and load one folder."
        )
    return ForeignFileError(f"it is {_ZIPS[torch_zip_kind(paths)]}")
