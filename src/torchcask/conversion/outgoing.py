"""Out to another format. Its own library writes it, and we say what it could not hold."""

import os
import tempfile
import warnings
from collections.abc import Callable

from torchcask.archive.store import Store
from torchcask.archive.writing import Destination
from torchcask.conversion.sources import Request
from torchcask.conversion.to_pt2 import write_pt2
from torchcask.conversion.to_safetensors import write_safetensors
from torchcask.errors import CaskError, CaskWarning, UnsupportedError, listed
from torchcask.records.destinations import open_sink
from torchcask.records.interface import BLOCK, Progress


def write_foreign(
    store: Store,
    dest: Destination,
    request: Request,
    progress: Callable[[int], Progress] | None,
    check: Callable[[str], None] | None,
) -> None:
    """`check` is given the path of the file before that is kept."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, f"model.{dest.layout}")
        losses = _write(store, path, dest.layout, request)
        if check:
            check(path)
        advance = progress and progress(os.path.getsize(path))
        with open(path, "rb") as file, open_sink(dest.location, dest.storage_options) as sink:
            while block := file.read(BLOCK):
                sink.write(block)
                if advance:
                    advance(len(block))
    if store.manifest.extensions:
        losses.append(f"the extensions: {listed(each.name for each in store.manifest.extensions)}")
    for loss in losses:
        warnings.warn(f"{dest.layout} does not keep {loss}.", CaskWarning, stacklevel=3)


def _write(store: Store, path: str, layout: str, request: Request) -> list[str]:
    """Returns what was lost."""
    try:
        if layout == "pt2":
            return write_pt2(store, path, request)
        return write_safetensors(store, path)
    except (CaskError, OSError):
        raise
    except Exception as error:  # The other library has refused.
        cause = str(error.__cause__ or error).strip()[:300]
        raise UnsupportedError(f"{layout} cannot hold it ({cause}). Keep it as a cask.") from error
