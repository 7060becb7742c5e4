"""A stored program, linked to the operators of this process."""

from typing import Any

from torchcask.operators.linking import link_program
from torchcask.operators.policy import Policy
from torchcask.schema.program import Program


class Executable:
    """A program whose operators are all here, and all allowed.

    Attributes:
        stored: The program as the file has it.
        program: The same program, with its calls fitted to this process's operators.
        ops: What to call for each of its operators.
        weights: The manifest's row for the name of each weight that it uses.
    """

    def __init__(self, program: Program, policy: Policy, weights: dict[str, int]) -> None:
        self.stored = program
        self.weights = weights
        self._policy = policy
        linked = link_program(program, policy)
        self.program = linked.program
        self.ops = linked.ops

    def __reduce__(self) -> tuple[Any, ...]:
        # The process that unpickles it may have other operators, so it links the program again.
        return Executable, (self.stored, self._policy, self.weights)
