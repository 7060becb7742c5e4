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
        """Returns the row's number, and appends the row if it is new.

        `key` tells rows apart where equality would not, as with 1 and True.
        """
        if key is None:
            key = row
        number = self._numbers.setdefault(key, len(self.rows))
        if number == len(self.rows):
            self.rows.append(row)
        return number
