"""The files of released formats keep loading, and the format does not change unnoticed."""

import functools
import io
import json
import re
from pathlib import Path

import pytest
import torch
from msgspec import NODEFAULT, inspect

import torchcask
from tests.frozen import reader, state_reader
from tests.frozen.freeze import KEYWORDS, numbers, observed
from tests.support.small import FORMATS, saved_state
from torchcask.archive import format1
from torchcask.archive.pair import Document
from torchcask.records.interface import Record
from torchcask.schema.arguments import ITEM_SIZES
from torchcask.schema.compact import Compact
from torchcask.schema.expressions import FUNCTIONS
from torchcask.schema.manifest import Manifest
from torchcask.schema.model import Model
from torchcask.schema.script import Script, Shapes
from torchcask.schema.shards import Shards
from torchcask.schema.state import State
from torchcask.version import FORMAT_VERSION

HERE = Path(__file__).parent
RELEASED_FORMATS = [1]
FILES = sorted(HERE.glob("format-*/torch-*/*.*.*"))


def expected_for(folder, kind):
    return json.loads((folder / "expected.json").read_text())[kind]


def assert_results(found, expected):
    for got, want in zip(found, expected, strict=True):
        torch.testing.assert_close(list(map(torch.tensor, got)), list(map(torch.tensor, want)))


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(HERE)))
def test_a_frozen_file_gives_its_outputs(path):
    kind = path.name.partition(".")[0]
    expected = expected_for(path.parent, kind)
    with torchcask.open(path) as archive:
        archive.verify()
        assert f"format-{archive.format_version}" == path.parent.parent.name
        assert archive.metadata == {"kind": kind}
    module = torchcask.load(path, restore_shapes=True)
    keywords = KEYWORDS.get(kind, {})
    methods = functools.partial(getattr, module)
    found = observed(methods, module.state_dict(), expected["calls"], keywords)
    assert found["weights"] == expected["weights"]
    assert_results(found["results"], expected["results"])
    if kind not in ("scripted", "traced"):
        first = expected["calls"][0]
        program = torchcask.load_exported(path, first[0]).module()
        found = observed(lambda _: program, {}, [first], keywords)
        assert_results(found["results"], expected["results"][:1])
    if kind == "exported":
        with pytest.raises(torchcask.InputError, match="holds only where"):
            module(numbers(6, 4), **keywords)


@pytest.mark.parametrize("folder", sorted(HERE.glob("format-*/torch-*")), ids=lambda f: f.name)
def test_a_frozen_serialized_program(folder):
    pair = [(folder / f"serialized.{part}").read_bytes() for part in ("json", "weights")]
    result = torchcask.deserialize(*pair).module()(numbers(2, 4))
    assert_results([[result.tolist()]], expected_for(folder, "plain")["results"])


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_each_released_format_is_frozen_in_every_layout(version):
    names = {path.name for path in FILES if path.parent.parent.name == f"format-{version}"}
    for kind in ("exported", "several", "scripted", "traced"):
        assert {f"{kind}.{encoding}.{layout}" for layout, encoding in FORMATS} <= names
    assert "removed_operators.json.cask" in {path.name for path in FILES}


def test_a_reader_written_from_the_docs_runs_a_frozen_file():
    source = Path(reader.__file__).read_text()
    assert len(source.splitlines()) < 60
    assert "torchcask" not in source
    folder = HERE / "format-1/torch-2.13"
    torchcask.convert(folder / "plain.json.cask", present := io.BytesIO())
    for data in ((folder / "plain.json.cask").read_bytes(), present.getvalue()):
        results = [each.tolist() for each in reader.run(data, numbers(2, 4))]
        assert_results([results], expected_for(folder, "plain")["results"])


def test_a_reader_written_from_the_docs_reads_state():
    weight = numbers(3, 4).t()
    state = {"weight": weight, "run": [7, 0.5, "name", None, (True, float("inf"))], 3: {}}
    found = state_reader.read_state(saved_state(state))
    assert torch.equal(found.pop("weight"), state.pop("weight"))
    assert found == state


def describe_structs(*roots):
    """The definition of each struct that the roots are made of, by its name."""
    structs = {}

    def spell(kind):
        match kind:
            case inspect.StructType():
                name = f"{kind.cls.__module__.rpartition('.')[2]}.{kind.cls.__name__}"
                if name not in structs:
                    structs[name] = ""
                    tag = f" {kind.tag!r}" if kind.tag else ""
                    head = f"{name} ({'row' if kind.array_like else 'section'}{tag})\n"
                    structs[name] = head + "".join(map(field, kind.fields))
                return name
            case inspect.UnionType():
                names = sorted(map(spell, kind.types))
                if "state.Reference" in names:
                    return "Value"
                is_argument = "arguments.Settings" in names and len(names) == 20
                return "Argument" if is_argument else " | ".join(names)
            case inspect.LiteralType():
                return " | ".join(sorted(map(repr, kind.values)))
            case inspect.VarTupleType():
                return f"[{spell(kind.item_type)}, ...]"
            case inspect.TupleType():
                return f"[{', '.join(map(spell, kind.item_types))}]"
            case inspect.DictType():
                return f"{{{spell(kind.key_type)}: {spell(kind.value_type)}}}"
        return type(kind).__name__.removesuffix("Type").lower()

    def field(each):
        default = each.default if each.default_factory is NODEFAULT else each.default_factory()
        shown = "" if each.required else f" = {json.dumps(default)}"
        return f"  {each.name}: {spell(each.type)}{shown}\n"

    for root in roots:
        spell(inspect.type_info(root))
    return structs


def describe_schema():
    structs = describe_structs(
        Record, Manifest, Document, Script, Shapes, State, Model, Shards, Compact
    )
    dtypes = "".join(f"  {name}: {size}\n" for name, size in sorted(ITEM_SIZES.items()))
    functions = "".join(
        f"  {name}: {FUNCTIONS[name].arity or 'any'}\n" for name in sorted(FUNCTIONS)
    )
    tables = [f"Bytes of each dtype\n{dtypes}", f"Arguments of each function\n{functions}"]
    return "\n".join([f"Format {FORMAT_VERSION}\n", *sorted(structs.values()), *tables])


def test_the_types_that_decode_format_1_are_the_released_ones():
    def unqualified(text):
        return re.sub(r"\b[a-z]+1?\.(?=[A-Z])", "", text)

    structs = describe_structs(Record, format1.Manifest, Document, format1.Script, Shapes)
    released = (HERE / "format-1/schema.txt").read_text().split("\n\n")[1:-2]
    assert sorted(unqualified(each).strip() for each in structs.values()) == sorted(
        map(unqualified, released)
    )


def test_the_schema_is_the_documented_one(tmp_path):
    (tmp_path / "schema.txt").write_text(text := describe_schema())
    advice = f"See docs/architecture.md on changing the format. The schema is in {tmp_path}."
    assert text == (HERE / "schema.txt").read_text(), advice
