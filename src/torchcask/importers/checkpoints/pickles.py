"""Parses a pickle into a graph of what it would call. Nothing is imported, called or hashed.

Python's own unpickler, even with its classes restricted, lets a few bytes take any memory, or end
the process.
"""

import codecs
from collections.abc import Callable, Sequence
from pickletools import genops
from typing import IO, Any, NamedTuple

from torchcask.errors import DamagedError
from torchcask.limits import MAX_PICKLE_OBJECTS, MAX_PICKLE_OPERATIONS, check_limit
from torchcask.records.interface import FETCH_AGAIN

# Protocol 2, which torch writes, uses the names of Python 2.
_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_RENAMED = {"builtins.long": "int", "builtins.unicode": "str", "builtins.xrange": "range"}
# The opcodes that push their own argument.
_LITERALS = frozenset(
    """
    INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT UNICODE SHORT_BINUNICODE BINUNICODE
    BINUNICODE8 SHORT_BINBYTES BINBYTES BINBYTES8 BYTEARRAY8
    """.split()  # noqa: SIM905
)


class Name(NamedTuple):
    """A class, function or constant that the pickle would import."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Call:
    """An object that the pickle would make, and all that it would then do to it.

    Attributes:
        maker: The `Name` of its class or function, if the pickle is an ordinary one.
        args: Values, as are all that follow: constants, names and other calls.
        items: What is appended or added to it.
        pairs: What is set in it: keys and values, alternating.
        state: What `__setstate__` would get.
    """

    __slots__ = ("args", "items", "maker", "pairs", "state")

    def __init__(self, maker: object, args: Sequence[Any] = (), items: Sequence[Any] = ()) -> None:
        self.maker = maker
        self.args = args
        self.items = items
        self.pairs: Sequence[Any] = ()
        self.state: Any = None


# The maker of what stands outside the pickle: for torch, a storage. Its argument is the id.
PERSISTENT = Name("pickle", "persistent_load")
TUPLE = Name("builtins", "tuple")
LIST = Name("builtins", "list")
_DICT = Name("builtins", "dict")
_SET = Name("builtins", "set")
_FROZENSET = Name("builtins", "frozenset")


class Pickle(NamedTuple):
    root: Any
    names: list[Name]  # each once, in order
    persistent: list[Call]
    size: int  # in bytes


def parse(file: IO[bytes]) -> Pickle:
    """Reads one pickle, and leaves `file` after it."""
    start = file.tell()
    parser = _Parser()
    try:
        root = parser.run(file)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise DamagedError(
            f"its pickle is cut short or broken, before byte {file.tell():,} ({error!r:.200}). "
            f"{FETCH_AGAIN}"
        ) from None
    return Pickle(root, list(parser.names), parser.persistent, file.tell() - start)


class _Parser:
    def __init__(self) -> None:
        self.names: dict[Name, None] = {}
        self.persistent: list[Call] = []
        self._stack: list[Any] = []  # since the last mark
        self._below: list[list[Any]] = []  # the stack before each mark
        self._memo: dict[int, Any] = {}
        self._calls = 0

    def run(self, file: IO[bytes]) -> Any:
        for count, (opcode, argument, _) in enumerate(genops(file)):
            if opcode.name in _LITERALS:
                self._stack.append(argument)
            else:
                _STEPS[opcode.name](self, argument)
            if count > MAX_PICKLE_OPERATIONS:
                check_limit("the number of operations in its pickle", count, MAX_PICKLE_OPERATIONS)
        return self._stack.pop()

    def push(self, value: Any) -> None:
        self._stack.append(value)

    def pop(self, count: int) -> list[Any]:
        if len(self._stack) < count:
            raise IndexError("its stack is empty")
        values = self._stack[-count:]
        del self._stack[-count:]
        return values

    def top(self) -> Any:
        return self._stack[-1]

    def mark(self, _: None) -> None:
        self._below.append(self._stack)
        self._stack = []

    def pop_marked(self) -> list[Any]:
        values = self._stack
        self._stack = self._below.pop()
        return values

    def put(self, index: int | None) -> None:
        # Numbers of any size could be chosen to have one hash.
        if index is not None and not 0 <= index < 2**32:
            raise ValueError("it has an impossible index")
        self._memo[len(self._memo) if index is None else index] = self.top()

    def get(self, index: int) -> None:
        self.push(self._memo[index])

    def push_name(self, module: str, name: str) -> None:
        if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
            raise ValueError("it has an impossible name")
        module = _MODULES.get(module, module)
        found = Name(module, _RENAMED.get(f"{module}.{name}", name))
        self.names[found] = None
        self.push(found)

    def push_call(self, maker: object, args: Any) -> None:
        if args.maker != TUPLE:
            raise TypeError("the arguments of a call are not a tuple")
        self._push_new(Call(maker, args.items))

    def push_persistent(self, _: None) -> None:
        self.persistent.append(Call(PERSISTENT, tuple(self.pop(1))))
        self._push_new(self.persistent[-1])

    def push_container(self, maker: Name, items: list[Any]) -> None:
        self._push_new(Call(maker, (), tuple(items)))

    def _push_new(self, call: Call) -> None:
        self._calls += 1
        check_limit("the number of objects in its pickle", self._calls, MAX_PICKLE_OBJECTS)
        self.push(call)

    def add_items(self, items: list[Any]) -> None:
        call = self.top()
        call.items = _extended(call.items, items)

    def add_pairs(self, pairs: list[Any]) -> None:
        call = self.top()
        call.pairs = _extended(call.pairs, pairs)

    def push_dict(self, pairs: list[Any]) -> None:
        self.push_container(_DICT, [])
        self.top().pairs = tuple(pairs)

    def set_state(self, _: None) -> None:
        (state,) = self.pop(1)
        self.top().state = state


def _extended(values: Sequence[Any], more: list[Any]) -> list[Any]:
    """Most never grow, and stay tuples, which cost the garbage collector less."""
    grown = values if isinstance(values, list) else list(values)
    grown += more
    return grown


def _text_of_python_2(text: str) -> str | bytes:
    """As torch reads it. NumPy's data was a string too, and may be no text."""
    data = codecs.encode(text, "latin-1")
    try:
        return data.decode()
    except UnicodeError:
        return data


def _ignore(parser: _Parser, argument: object) -> None:
    pass


_STEPS: dict[str, Callable[[_Parser, Any], object]] = {
    **dict.fromkeys(("PROTO", "FRAME", "STOP"), _ignore),
    **dict.fromkeys(("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"), _Parser.put),
    **dict.fromkeys(("GET", "BINGET", "LONG_BINGET"), _Parser.get),
    **dict.fromkeys(
        ("STRING", "BINSTRING", "SHORT_BINSTRING"), lambda p, text: p.push(_text_of_python_2(text))
    ),
    **dict.fromkeys(("REDUCE", "NEWOBJ"), lambda p, _: p.push_call(*p.pop(2))),
    # No class that we rebuild takes keyword arguments.
    "NEWOBJ_EX": lambda p, _: p.push_call(*p.pop(3)[:2]),
    "NONE": lambda p, _: p.push(None),
    "NEWTRUE": lambda p, _: p.push(True),
    "NEWFALSE": lambda p, _: p.push(False),
    "MARK": _Parser.mark,
    "POP": lambda p, _: p.pop(1),
    "POP_MARK": lambda p, _: p.pop_marked(),
    "DUP": lambda p, _: p.push(p.top()),
    "GLOBAL": lambda p, text: p.push_name(*text.split(" ", 1)),
    "STACK_GLOBAL": lambda p, _: p.push_name(*p.pop(2)),
    "BINPERSID": _Parser.push_persistent,
    "BUILD": _Parser.set_state,
    "EMPTY_TUPLE": lambda p, _: p.push_container(TUPLE, []),
    "TUPLE1": lambda p, _: p.push_container(TUPLE, p.pop(1)),
    "TUPLE2": lambda p, _: p.push_container(TUPLE, p.pop(2)),
    "TUPLE3": lambda p, _: p.push_container(TUPLE, p.pop(3)),
    "TUPLE": lambda p, _: p.push_container(TUPLE, p.pop_marked()),
    "EMPTY_LIST": lambda p, _: p.push_container(LIST, []),
    "LIST": lambda p, _: p.push_container(LIST, p.pop_marked()),
    "EMPTY_SET": lambda p, _: p.push_container(_SET, []),
    "FROZENSET": lambda p, _: p.push_container(_FROZENSET, p.pop_marked()),
    "EMPTY_DICT": lambda p, _: p.push_dict([]),
    "DICT": lambda p, _: p.push_dict(p.pop_marked()),
    "APPEND": lambda p, _: p.add_items(p.pop(1)),
    **dict.fromkeys(("APPENDS", "ADDITEMS"), lambda p, _: p.add_items(p.pop_marked())),
    "SETITEM": lambda p, _: p.add_pairs(p.pop(2)),
    "SETITEMS": lambda p, _: p.add_pairs(p.pop_marked()),
    # Protocol 5 marks the data of a read-only array.
    "READONLY_BUFFER": _ignore,
}
