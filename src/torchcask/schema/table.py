"""Builds the tables that spare a file from repeating itself."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Table(Generic[T]):
    """Numbers distinct rows in order of first use."""

    def __init__(self) -> None:
        self.rows: list[T] = []
        self._numbers: dict[Hashable, int] = {}

    def add(self, row: T, key: Hashable = None) -> int:
        """`key` tells rows apart where equality would not, as with 1 and True."""
        number = self._numbers.setdefault(row if key is None else key, len(self.rows))
        if number == len(self.rows):
            self.rows.append(row)
        return number
