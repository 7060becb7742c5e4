"""The protobuf encoding's `Codec`: a file's contents as records, in any layout."""

from typing import TypeVar

from torchcask.codecs import ENCODINGS
from torchcask.codecs.protobuf import message, models
from torchcask.errors import UnsupportedError
from torchcask.records.interface import Reader
from torchcask.schema.contents import Contents, program_section

T = TypeVar("T")
_SUFFIX = ENCODINGS["protobuf"].suffix
_BARE_MESSAGE = "protobuf"  # the layout in which the whole file is one message


def encode_records(contents: Contents, layout: str) -> dict[str, bytes | None]:
    is_model = any(entry.kind == "model" for entry in contents.manifest.programs)
    if contents.state is not None or is_model:
        raise UnsupportedError(
            f"protobuf holds programs, and not a {'model' if is_model else 'tree of state'}. Use "
            "the layout 'cask' or 'zip', with the encoding 'json'."
        )
    sections = {name + _SUFFIX: data for name, data in models.encode_sections(contents).items()}
    if layout == _BARE_MESSAGE:
        return message.arrange(contents, sections)
    return {**dict.fromkeys(contents.manifest.payload_sizes()), **sections}


def decode_section(reader: Reader, section: str, cls: type[T]) -> T:
    record = section + _SUFFIX
    data = reader.read_metadata(record)
    if reader.layout == _BARE_MESSAGE and section == program_section(0):
        data = message.with_graph(data, reader.read_metadata(message.GRAPH_RECORD))
    return models.decode(data, cls, f"record {record!r}")
