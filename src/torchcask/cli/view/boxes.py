"""A drawing of a graph: a flat list of boxes, each with its module and the boxes that feed it."""

from typing import NamedTuple

from torchcask.cli.spelling import operator_name
from torchcask.limits import MAX_TEXT_LENGTH, check_limit
from torchcask.schema.program import Operator


class Box(NamedTuple):
    kind: str  # "input", "output" or "node"
    name: str
    label: str
    type: str
    module: int | None = None  # a row of the drawing's groups
    inputs: tuple[int, ...] = ()
    weights: tuple[str, ...] = ()
    code: str = ""
    source: str = ""


class Boxes(list[Box]):
    """Each box spells out names and types that the file holds once, so their total has a limit."""

    length = 0

    def append(self, box: Box) -> None:
        texts = (box.name, box.label, box.type, box.code, box.source, *box.weights)
        self.length += sum(map(len, texts))
        check_limit("the length of the drawing", self.length, MAX_TEXT_LENGTH)
        super().append(box)


class Group(NamedTuple):
    """One call of a module."""

    parent: int | None
    path: str
    cls: str


class Drawing(NamedTuple):
    name: str
    modules: list[Group]
    boxes: Boxes


def label_of(operator: Operator) -> str:
    namespace, _, name = operator.name.partition("::")
    if namespace in ("aten", "prim", "python"):
        return name.partition(".")[0]
    return operator_name(operator)
