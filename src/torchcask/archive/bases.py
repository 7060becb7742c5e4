"""Opens the files that a caller gives as `base`, and links them by their fingerprints.

A file says which base it needs, and never where that is.
"""

import contextlib
import functools
import os
import stat
from typing import IO, NoReturn, TypeVar

from torchcask.archive.store import Store
from torchcask.errors import CaskError, UsageError, about
from torchcask.limits import MAX_BASES
from torchcask.records.interface import fingerprint
from torchcask.records.layouts import open_reader
from torchcask.records.locations import (
    Address,
    Bases,
    Location,
    StorageOptions,
    is_url,
    listed_locations,
    resolve,
)

S = TypeVar("S", bound=Store)
# A message gives the fingerprints of so many files.
_MOST_SHOWN = 4


def with_bases(store: S, base: Bases, options: StorageOptions) -> S:
    """Gives the store its chain of bases, which it closes with itself. A failure closes both.

    Without any, a store that needs one can still be read, as far as its own bytes go.
    """
    if store.needed_base:
        try:
            store.closing.enter_context(GivenBases(base, options)).link(store)
        except BaseException:
            store.close()
            raise
    return store


class GivenBases(contextlib.ExitStack):
    """Open files, in any order."""

    def __init__(self, base: Bases, options: StorageOptions) -> None:
        super().__init__()
        self._locations = listed_locations(base)
        self._options = options
        if len(self._locations) > MAX_BASES:
            raise UsageError(
                f"at most {MAX_BASES} bases can be given. List only those of the chain, and "
                "start a new one from a whole file, as `torchcask convert --whole` makes."
            )
        with contextlib.ExitStack() as stack:
            self._stores = [
                stack.enter_context(Store.open(each, options)) for each in self._locations
            ]
            self.push(stack.pop_all())

    @functools.cached_property
    def _readable(self) -> dict[str, Store]:
        """By fingerprint, the file with the shortest whole chain. So no chain runs in a circle."""
        readable: dict[str, Store] = {}
        reached = [each for each in self._stores if not each.needed_base]
        while reached:
            new = {each.fingerprint: each for each in reached if each.fingerprint not in readable}
            readable |= new
            reached = [each for each in self._stores if _needed(each) in new]
        return readable

    def link(self, store: Store) -> None:
        """Gives the store its base, and that its own. If none was given, it does nothing."""
        base = self._base_of(store) if self._stores else None
        if base:
            self.link(base)
            store.use_base(base)

    def _base_of(self, store: Store) -> Store | None:
        """None if it needs none. It raises if a file of its chain was not given."""
        needed = _needed(store)
        if needed is None:
            return None
        if needed not in self._readable:
            self._name_the_gap(store)
        return self._readable[needed]

    def _name_the_gap(self, store: Store) -> NoReturn:
        others = {each.fingerprint: each for each in self._stores if each is not store}
        needed = store.needed_base
        while needed and needed.fingerprint in others:
            store = others.pop(needed.fingerprint)
            needed = store.needed_base
        assert needed is not None
        shown = list(others.values())[:_MOST_SHOWN]
        found = "".join(f" {each.name!r} has {each.fingerprint}." for each in shown)
        with about(store.name):
            raise UsageError(
                f"it needs its base, {needed.name!r}, whose fingerprint is {needed.fingerprint}, "
                f"and no file that was given serves as that.{found} Give that base, with its "
                "weights as they were, and list every base of a chain."
            )

    def newest(self) -> Store | None:
        """The last one that no other needs, linked. A chain starts anew at each whole file."""
        needed = set(map(self._base_of, self._stores))
        newest = next((each for each in reversed(self._stores) if each not in needed), None)
        if newest:
            self.link(newest)
        return newest

    def refuse_overwriting(self, dest: Location) -> None:
        target = resolve(dest, "write")
        for location, store in zip(self._locations, self._stores, strict=True):
            if self._would_change(target, resolve(location, "read"), store):
                raise UsageError(
                    f"saving there would change its own base, {store.name!r}, which must stay as "
                    "it is. Save elsewhere."
                )

    def _would_change(
        self, target: "str | IO[bytes]", source: "str | IO[bytes]", base: Store
    ) -> bool:
        if base.shards and base.reader.address:
            source = base.reader.address.folder().path
        theirs = _status(source)
        if not isinstance(target, str):
            return target is source or _is_same(_status(target), theirs)
        if theirs and not is_url(target):
            return _is_at_or_inside(os.path.realpath(target), theirs)
        # An object has many URLs, and bytes in memory have none. Only the contents tell.
        address = Address(target if is_url(target) else os.path.realpath(target))
        places = [address, address.folder()] if base.shards else [address]
        return any(self._has_copy(place.path, base) for place in places)

    def _has_copy(self, place: str, base: Store) -> bool:
        if not (is_url(place) or _status(place)):
            return False
        try:
            with about(place), contextlib.closing(open_reader(place, self._options)) as there:
                found = fingerprint(there.records.values())
        except CaskError:
            return False
        return found == fingerprint(base.reader.records.values())


def _needed(store: Store) -> str | None:
    """The fingerprint of its base."""
    return store.needed_base.fingerprint if store.needed_base else None


def _status(file: "str | IO[bytes]") -> os.stat_result | None:
    """None unless it is a file or a folder on this machine."""
    try:
        status = os.stat(file if isinstance(file, str) else file.fileno())
    except (OSError, AttributeError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode) else None


def _is_at_or_inside(path: str, other: os.stat_result) -> bool:
    while not _is_same(_status(path), other):
        if path == os.path.dirname(path):
            return False
        path = os.path.dirname(path)
    return True


def _is_same(one: os.stat_result | None, other: os.stat_result | None) -> bool:
    return one is not None and other is not None and os.path.samestat(one, other)
