"""Out to another format, with a warning for each thing that it cannot hold."""

import os
import tempfile
import warnings
from collections.abc import Callable

from torchcask.archive.store import Store
from torchcask.archive.writing import Destination
from torchcask.conversion.sources import Request
from torchcask.errors import CaskError, CaskWarning, UnsupportedError, listed
from torchcask.records.destinations import Sink, open_sink
from torchcask.records.interface import BLOCK, Progress


def write_foreign(
    store: Store,
    dest: Destination,
    request: Request,
    progress: Callable[[int], Progress] | None,
    check: Callable[[str], None] | None,
) -> None:
    """`check` is given the path of a `.pt2` before that is kept."""
    # A missing shard or base is found before the first byte.
    total = store.stored_bytes()
    with open_sink(dest.location, dest.storage_options) as sink:
        sink.progress = progress and progress(total)
        if dest.layout == "pt2":
            losses = _write_pt2(store, sink, request, check)
        elif dest.layout == "torch":
            from torchcask.conversion.to_torch import write_checkpoint

            losses = write_checkpoint(store, sink)
        else:
            from torchcask.conversion.to_safetensors import write_safetensors

            losses = write_safetensors(store, sink)
    extensions = store.manifest.optional_extensions
    if extensions:
        losses.append(f"the extensions: {listed(each.name for each in extensions)}")
    title = "torch.save" if dest.layout == "torch" else dest.layout
    for loss in losses:
        warnings.warn(f"{title} does not keep {loss}.", CaskWarning, stacklevel=3)


def _write_pt2(
    store: Store, sink: Sink, request: Request, check: Callable[[str], None] | None
) -> list[str]:
    """torch writes it. Returns what was lost."""
    from torchcask.conversion.to_pt2 import write_pt2

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.pt2")
        try:
            losses = write_pt2(store, path, request)
        except (CaskError, OSError):
            raise
        except Exception as error:  # torch has refused.
            cause = str(error.__cause__ or error).strip()[:300]
            raise UnsupportedError(f"pt2 cannot hold it ({cause}). Keep it as a cask.") from error
        if check:
            check(path)
        with open(path, "rb") as file:
            while block := file.read(BLOCK):
                sink.write(block)
    return losses
