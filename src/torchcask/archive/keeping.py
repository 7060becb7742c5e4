"""The ways in which a file can keep its storages, by the required extension that it names."""

from torchcask.archive.storages import Storages
from torchcask.records.interface import Reader
from torchcask.schema.manifest import COMPACT, Manifest


def storages_in(reader: Reader, manifest: Manifest) -> Storages:
    """For a file that holds its own storages, as a sharded checkpoint's index does not."""
    if manifest.keeping == COMPACT:
        from torchcask.archive.compact.storages import CompactStorages

        return CompactStorages(reader, manifest)
    return Storages(reader, manifest)
