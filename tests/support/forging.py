"""Files that no `save` would write, with checksums that hold."""

import io
import json
import zipfile

import torchcask
from tests.support.small import saved
from torchcask.records.layouts import open_writer


def records_of(data):
    with torchcask.open(io.BytesIO(data)) as archive:
        return {
            name: b"".join(map(bytes, archive.reader.stream(name)))
            for name in archive.reader.records
        }


def packed(records, layout="cask"):
    with open_writer(file := io.BytesIO(), layout) as writer:
        for name, data in records.items():
            writer.write(name, len(data), [data])
    file.seek(0)
    return file


def forged(source, **edits):
    """Each keyword names a record, and is a function that changes its JSON."""
    records = records_of(source if isinstance(source, bytes) else saved(source))
    names = {
        "manifest": "manifest.json",
        "program": "programs/0.json",
        "details": "details/0.json",
        "state": "state.json",
    }
    for what, edit in edits.items():
        edit(value := json.loads(records[names[what]]))
        records[names[what]] = json.dumps(value).encode()
    return packed(records)


def renamed(source, old, new):
    """With every JSON string `old` changed to `new`."""
    before, after = (json.dumps(text).encode() for text in (old, new))
    records = records_of(source if isinstance(source, bytes) else saved(source))
    assert any(before in data for data in records.values())
    return packed(
        {k: v.replace(before, after) if k.endswith(".json") else v for k, v in records.items()}
    )


def setting(*keys, to):
    """An edit that sets the value at the end of the keys."""

    def edit(value):
        for key in keys[:-1]:
            value = value[key]
        value[keys[-1]] = to

    return edit


EXTENSION_RECORDS = {"extensions/0-0": b"some kernels", "extensions/0-1": b""}


def with_extension(data, required=False, **more_fields):
    """The bytes of the file with a made-up extension."""
    records = EXTENSION_RECORDS | records_of(data)
    manifest = json.loads(records["manifest.json"])
    extension = {"name": "example.made-up", "required": required, "sizes": [12, 0]}
    manifest.update(extensions=[extension], **more_fields)
    return packed(records | {"manifest.json": json.dumps(manifest).encode()}).getvalue()


def edited(data, suffix, change):
    """A zip of torch's, with `change` applied to each member whose name ends so."""
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(suffix) else old.read(name))
    return file.getvalue()
