"""An exported program as drawings: one for each of its graphs."""

from collections.abc import Iterable, Iterator
from typing import cast

from torchcask.archive.store import Store
from torchcask.cli.exported import spell_call
from torchcask.cli.spelling import spell_type
from torchcask.cli.view.boxes import Box, Boxes, Drawing, Group, label_of
from torchcask.schema import program as p
from torchcask.schema.arguments import Argument, leaves, spell_argument, value_names
from torchcask.schema.details import NO_MODULE, Details, GraphNotes, Note


def drawings(store: Store, name: str) -> Iterator[Drawing]:
    program = cast("p.Program", store.program(name))
    details = cast("Details", store.details(name))
    groups = []
    for frame in details.modules:
        # torch makes up a module for the nodes that its passes add. Without a path it is no group.
        is_made_up = frame.path.startswith("_empty_nn_module")
        groups.append(Group(frame.parent, "" if is_made_up else frame.path, frame.cls))
    types = list(map(spell_type, details.types))
    for (path, graph), notes in zip(program.graph.walk(), details.graphs, strict=True):
        boxes = _Graph(program, details, types, is_main=not path).draw(graph, notes)
        yield Drawing(f"{name}.{path}" if path else name, groups, boxes)


class _Graph:
    def __init__(
        self, program: p.Program, details: Details, types: list[str], is_main: bool
    ) -> None:
        self._program = program
        self._details = details
        self._types = types  # of `details`, spelled
        self._is_main = is_main
        self._boxes = Boxes()
        self._numbers: dict[str, int] = {}  # of each value's box
        inputs = program.inputs if is_main else ()
        self._weights = {each.port.name: each.target or "" for each in inputs if each.is_weight}

    def draw(self, graph: p.Graph, described: GraphNotes) -> Boxes:
        for name, note in zip(graph.inputs, described.notes, strict=False):
            if name not in self._weights:
                self._add(Box("input", name, name, self._type(note)))
        for node, note in zip(graph.nodes, described.notes[len(graph.inputs) :], strict=False):
            self._add(self._node(node, note))
        self._outputs(graph)
        return self._boxes

    def _add(self, box: Box) -> None:
        self._numbers[box.name] = len(self._boxes)
        self._boxes.append(box)

    def _type(self, note: Note) -> str:
        spelled = "" if note.type is None else self._types[note.type]
        return "" if spelled == "None" else spelled

    def _fed_by(self, box: Box, arguments: Iterable[Argument]) -> Box:
        names = dict.fromkeys(value_names(arguments))
        return box._replace(
            inputs=tuple(self._numbers[name] for name in names if name in self._numbers),
            weights=tuple(self._weights[name] for name in names if name in self._weights),
        )

    def _node(self, node: p.Node, note: Note) -> Box:
        is_fetch = node.operator == p.FETCH
        frame = None if note.source is None else self._details.sources[note.source]
        box = Box(
            kind="node",
            name=node.name,
            label="graph" if is_fetch else label_of(self._program.operators[node.operator]),
            type=self._type(note),
            module=None if note.module == NO_MODULE else note.module,
            code=spell_call(node, self._program),
            source=f"{frame.file}:{frame.line}" if frame else "",
        )
        return self._fed_by(box, node.arguments())

    def _outputs(self, graph: p.Graph) -> None:
        outputs = iter(self._program.outputs if self._is_main else ())
        names = iter(self._program.convention.outputs.leaf_paths("out") if self._is_main else ())
        for result in leaves(graph.output):
            output = next(outputs, None)
            if output is None or output.is_returned:
                name = next(names, "out")
            else:
                name = f"writes {output.target}"
            spelled = spell_type(output.type) if output else ""
            box = Box("output", name, name, spelled, code=spell_argument(result))
            self._boxes.append(self._fed_by(box, [result]))
