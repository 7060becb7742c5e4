"""Where each value of a method is last used, and which are used only as the numbers they hold."""

from collections.abc import Sequence

from torchcask.schema.program import Operator
from torchcask.schema.script import Block
from torchcask.transpile.sizes import TAKING_SIZES


class Flow:
    """A value is its number in the method.

    Attributes:
        types: The type of each value.
        dying: By the `id` of a statement, the values that its block does not need after it.
        only_sizes: Whether each value goes only into operators that could take a number for it.
    """

    def __init__(self, body: Block, operators: Sequence[Operator]) -> None:
        self.types: list[int] = []
        self.only_sizes: list[bool] = []
        self._operators = operators
        self._depths: list[int] = []  # of the block that defines each value
        self._last_uses: list[int | None] = []  # the `id` of a statement, or None for a result
        self._enclosing: list[int | None] = []  # the statement that is being visited at each depth
        self._visit(body)
        self.dying: dict[int | None, list[int]] = {}
        for value, statement in enumerate(self._last_uses):
            self.dying.setdefault(statement, []).append(value)

    def _visit(self, block: Block) -> None:
        self._enclosing.append(None)
        self._define(block.inputs)
        for statement in block.statements:
            self._enclosing[-1] = id(statement)
            takes_sizes = self._operators[statement.operator].name in TAKING_SIZES
            self._use(statement.inputs, takes_sizes)
            self._define(statement.outputs)
            for inner in statement.blocks:
                self._visit(inner)
        self._enclosing[-1] = None
        self._use(block.outputs, takes_sizes=False)
        self._enclosing.pop()

    def _define(self, types: tuple[int, ...]) -> None:
        for index in types:
            self.types.append(index)
            self.only_sizes.append(True)
            self._depths.append(len(self._enclosing) - 1)
            self._last_uses.append(self._enclosing[-1])

    def _use(self, values: tuple[int, ...], takes_sizes: bool) -> None:
        for value in values:
            # A use in an inner block is a use by the statement that has that block.
            self._last_uses[value] = self._enclosing[self._depths[value]]
            if not takes_sizes:
                self.only_sizes[value] = False
