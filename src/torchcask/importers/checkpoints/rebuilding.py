"""A parsed pickle to live values, by makers of our own in place of those that it names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torchcask import limits
from torchcask.errors import CaskError, DamagedError, UnsupportedError, listed
from torchcask.importers.checkpoints.pickles import PERSISTENT, Call, Name, Pickle
from torchcask.importers.torch_zip import needs_trust
from torchcask.limits import check_limit
from torchcask.records.interface import FETCH_AGAIN

# What Python, NumPy and torch raise for parts that make no value of their kind.
MISFITS = (
    TypeError, ValueError, LookupError, AttributeError, OverflowError, RuntimeError, SystemError,
    NotImplementedError, SyntaxError,
)  # fmt: skip
# A string or a number counts as one more value for each run of this many bytes.
_VALUE_SIZE = 16
# A tensor, or a dict with attributes, is a few levels of calls.
_MOST_DEPTH = limits.MAX_STATE_DEPTH + 8


class Made(NamedTuple):
    """The fields of a `Call`, as live values."""

    args: Sequence[Any]
    items: Sequence[Any] = ()
    keys: Sequence[Any] = ()
    values: Sequence[Any] = ()
    state: Any = None


Maker: TypeAlias = Callable[[Made], Any]


class Vocabulary(NamedTuple):
    """All that a pickle may name without trust, by dotted name."""

    makers: Mapping[str, Maker]
    constants: Mapping[str, Any]  # Any other name that is used as a value stays a `Name`.


def rebuild(pickle: Pickle, vocabulary: Vocabulary) -> Any:
    """The pickle's object.

    Raises:
        ForbiddenError: It names something else.
    """
    known = {*vocabulary.makers, *vocabulary.constants} - {str(PERSISTENT)}
    unknown = [str(name) for name in pickle.names if str(name) not in known]
    if unknown:
        raise needs_trust(f"it holds objects of {listed(unknown)}, which only their code can make")
    try:
        return _Rebuilder(pickle, vocabulary).value(pickle.root)
    except CaskError:
        raise
    except MISFITS as error:
        raise unfit(error) from None


def unfit(error: Exception) -> DamagedError:
    return DamagedError(f"its pickle is not as torch writes one ({error!r:.200}). {FETCH_AGAIN}")


class _Rebuilder:
    """It counts a shared value each time, which bounds all later hashing and copying."""

    def __init__(self, pickle: Pickle, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._most = limits.MAX_METADATA_ITEMS + 2 * pickle.size
        self._count = 0
        self._done: dict[Call, Any] = {}
        self._counts: dict[Call, int] = {}  # of the values in each of those
        self._open: set[Call] = set()

    def value(self, node: Any) -> Any:
        cls = type(node)
        self._count += 1
        if cls is str or cls is bytes or cls is bytearray:
            self._count += len(node) // _VALUE_SIZE
        elif cls is int:
            self._count += node.bit_length() // (8 * _VALUE_SIZE)
        elif cls is Name:
            return self._vocabulary.constants.get(str(node), node)
        elif cls is Call:
            if node in self._done:
                self._count += self._counts[node]
            else:
                self._make(node)
            return self._done[node]
        return node

    def _make(self, call: Call) -> None:
        if call in self._open:
            raise UnsupportedError(
                "a container in it holds itself, and a tree cannot. Load it with torch.load, and "
                "give the rest to torchcask.save_state."
            )
        if type(call.maker) is not Name:
            raise TypeError("it calls what is no class or function")
        self._open.add(call)
        check_limit("the nesting of the state", len(self._open), _MOST_DEPTH)
        before = self._count
        args = list(map(self.value, call.args))
        items = list(map(self.value, call.items))
        pairs = list(map(self.value, call.pairs))
        made = Made(args, items, pairs[::2], pairs[1::2], self.value(call.state))
        check_limit("the number of values in its pickle", self._count, self._most)
        self._done[call] = self._vocabulary.makers[str(call.maker)](made)
        self._counts[call] = self._count - before
        self._open.remove(call)
