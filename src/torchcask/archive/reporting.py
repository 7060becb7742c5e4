"""Has an error name its file, and the weight or attached file in place of a record."""

import contextlib
from collections.abc import Iterator

from torchcask.errors import CaskError, about
from torchcask.schema.manifest import Manifest, file_record, storage_record


@contextlib.contextmanager
def reporting(name: str, manifest: Manifest) -> Iterator[None]:
    try:
        with about(name):
            yield
    except CaskError as error:
        if error.record and error.file == name:
            error.subject = _describe_record(manifest, error.record) or error.subject
        raise


def _describe_record(manifest: Manifest, record: str) -> str | None:
    """What messages call a payload. A storage goes by the first weight on it."""
    for index, file in enumerate(manifest.files):
        if file_record(index) == record:
            return f"the file {file.name!r}"
    for weight in manifest.weights:
        if any(storage_record(view.storage) == record for view in manifest.views(weight.tensor)):
            return f"weight {weight.name!r}"
    return None
