"""Opens the files that a caller gives as `base`, and links them by their fingerprints.

A file says which base it needs, and never where that is.
"""

import contextlib
import os
from typing import IO, TypeVar

from torchcask.archive.store import Store
from torchcask.errors import CaskError, UsageError, about, listed
from torchcask.limits import MAX_BASES
from torchcask.records.interface import fingerprint
from torchcask.records.layouts import open_reader
from torchcask.records.locations import (
    Bases,
    Location,
    StorageOptions,
    is_url,
    listed_locations,
    resolve,
)

S = TypeVar("S", bound=Store)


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
                f"a chain may have {MAX_BASES} bases. Save over an earlier one, or make one whole "
                "with `torchcask convert --whole`."
            )
        with contextlib.ExitStack() as stack:
            self._stores = [
                stack.enter_context(Store.open(each, options)) for each in self._locations
            ]
            self.push(stack.pop_all())

    def link(self, store: Store) -> None:
        """Gives the store its base, and that its own. If none was given, it does nothing."""
        # Several can have the same weights. Each serves once, so a chain cannot run in a circle.
        unused = [each for each in self._stores if each is not store]
        unused.sort(key=lambda each: each.needed_base is not None)
        chain = [store]
        while self._stores and (needed := chain[-1].needed_base):
            found = next((each for each in unused if each.fingerprint == needed.fingerprint), None)
            if found is None:
                others = "".join(f" {each.name!r} has {each.fingerprint}." for each in unused[:4])
                with about(chain[-1].name):
                    raise UsageError(
                        f"it needs its base, {needed.name!r}, and no file that was given has its "
                        f"fingerprint, {needed.fingerprint}.{others} Give that base, with its "
                        "weights as they were, and list every base of a chain."
                    )
            unused.remove(found)
            chain.append(found)
        while len(chain) > 1:
            base = chain.pop()
            chain[-1].use_base(base)

    def newest(self) -> Store | None:
        """The one that no other needs, linked. If each is needed, as after an undo, the last."""
        if not self._stores:
            return None
        needed = {each.needed_base.fingerprint for each in self._stores if each.needed_base}
        ends = [each for each in self._stores if each.fingerprint not in needed]
        newest = (ends or self._stores)[-1]
        # Where a file is missing from the middle of a chain, this names it.
        for end in (*ends, newest):
            self.link(end)
        if any(end.fingerprint != newest.fingerprint for end in ends):
            raise UsageError(
                f"the bases {listed(end.name for end in ends)} are not of one chain. Give one "
                "base, with the bases that it needs."
            )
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
        theirs = _status(source)
        if not isinstance(target, str):
            return target is source or _is_same(_status(target), theirs)
        if theirs and not is_url(target):
            return _is_at_or_inside(os.path.realpath(target), theirs)
        # An object has many URLs, and a URL can lead to a local file. Only the contents tell.
        is_in_memory = not isinstance(source, str) and not hasattr(source, "path")
        if is_in_memory and not theirs:
            return False
        if not (is_url(target) or os.path.isfile(target) or os.path.isdir(target)):
            return False
        try:
            with about(target), contextlib.closing(open_reader(target, self._options)) as there:
                found = fingerprint(there.records.values())
        except CaskError:
            return False
        return found == fingerprint(base.reader.records.values())


def _status(file: "str | IO[bytes]") -> os.stat_result | None:
    """None unless it is on this machine's file system."""
    try:
        return os.stat(file if isinstance(file, str) else file.fileno())
    except (OSError, AttributeError, ValueError):
        return None


def _is_at_or_inside(path: str, other: os.stat_result) -> bool:
    while not _is_same(_status(path), other):
        if path == os.path.dirname(path):
            return False
        path = os.path.dirname(path)
    return True


def _is_same(one: os.stat_result | None, other: os.stat_result | None) -> bool:
    return one is not None and other is not None and os.path.samestat(one, other)
