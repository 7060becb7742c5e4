"""Makers for the values of Python and NumPy that a tree of state can hold."""

import collections
import pathlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from torchcask.importers.checkpoints.rebuilding import Made, Maker
from torchcask.importers.torch_zip import needs_trust
from torchcask.schema.state import ContainerKind
from torchcask.state.containers import FACTORIES, RULES, Parts

_DTYPE_CODE = re.compile(r"[biufcSUVMm]\d{1,9}", re.ASCII)
_ALIGNED_STRUCT = 0x80  # among the flags of a NumPy dtype


class AttributeDict(dict[Any, Any]):
    """Stands for Lightning's dict of hyperparameters."""


def _exactly(value: Any, *classes: type) -> Any:
    if type(value) not in classes:
        raise TypeError(f"a {type(value).__name__} stands for a {classes[0].__name__}")
    return value


def attributes_in(state: Any) -> dict[str, Any]:
    """A special name could change how the object is pickled or copied."""
    attributes: dict[str, Any] = _exactly(state or {}, dict)
    if any(name.startswith("__") and name.endswith("__") for name in attributes):
        raise ValueError("an attribute has a special name")
    return attributes


def _sequence(kind: ContainerKind) -> Maker:
    def make(made: Made) -> Any:
        given = _exactly(made.args[0], list, tuple) if made.args else ()
        max_length = made.args[1] if len(made.args) > 1 else None  # of a deque
        return RULES[kind].build(Parts([*given, *made.items], extra=max_length))

    return make


def _entries(made: Made) -> tuple[list[Any], list[Any]]:
    """Keys and values. A Counter has them as an argument, as had an OrderedDict in Python 2."""
    given = _exactly(made.args[0], dict, list, tuple) if made.args else {}
    pairs = given.items() if isinstance(given, dict) else given
    keys = [key for key, _ in pairs]
    values = [value for _, value in pairs]
    return [*keys, *made.keys], [*values, *made.values]


def _mapping(kind: ContainerKind) -> Maker:
    def make(made: Made) -> Any:
        keys, values = _entries(made)
        return RULES[kind].build(Parts(values, keys, attributes_in(made.state)))

    return make


def _default_dict(made: Made) -> collections.defaultdict[Any, Any]:
    factory = made.args[0] if made.args else None
    if factory is not None and factory not in FACTORIES.values():
        raise needs_trust(f"it holds a defaultdict that calls {factory!s:.100}")
    return collections.defaultdict(factory, _mapping("dict")(made._replace(args=())))


def _namespace(kind: ContainerKind) -> Maker:
    def make(made: Made) -> Any:
        attributes = attributes_in(made.state)
        return RULES[kind].build(Parts(list(attributes.values()), list(attributes)))

    return make


def _path(kind: ContainerKind, flavour: type[pathlib.PurePath]) -> Maker:
    return lambda made: RULES[kind].build(Parts([str(flavour(*made.args))]))


def _of_numbers(cls: Callable[..., Any]) -> Maker:
    return lambda made: cls(*(_exactly(arg, int, float) for arg in made.args))


def _encode(made: Made) -> bytes:
    """Protocol 2 has no bytes, and spells them as text to be encoded."""
    text, encoding = made.args
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("its bytes have another encoding")
    return str.encode(text, "latin-1")


def _bytes_in(made: Made) -> bytes:
    if len(made.args) == 2:  # from Python 2
        return _encode(made)
    return _data(made.args[0]) if made.args else b""


def _data(value: Any) -> bytes:
    """The parser has taken a string of Python 2 for UTF-8, if it could."""
    return value.encode() if type(value) is str else bytes(_exactly(value, bytes, bytearray))


def _dtype(made: Made) -> np.dtype[Any]:
    code = _exactly(made.args[0], str)
    if code.startswith("O"):
        raise needs_trust("it holds a NumPy array of Python objects")
    _, order, subarray, names, fields, item_size, _, flags, *rest = made.state
    if not _DTYPE_CODE.fullmatch(code) or order not in ("<", ">", "|", "="):
        raise ValueError(f"{code:.40} is not a NumPy dtype")
    if subarray is not None:
        return np.dtype((_checked_dtype(subarray[0]), subarray[1]))
    if names is not None:
        structure: Any = {
            "names": list(names),
            "formats": [_checked_dtype(fields[name][0]) for name in names],
            "offsets": [fields[name][1] for name in names],
            "itemsize": item_size,
        }
        return np.dtype(structure, align=bool(flags & _ALIGNED_STRUCT))  # type: ignore[no-any-return]
    if code[0] in "Mm":
        _, (unit, count, *_) = rest[0]
        unit = _data(unit).decode()
        if not unit.isalpha():
            raise ValueError("a date has no unit")
        code += "" if unit == "generic" else f"[{count:d}{unit}]"
    return np.dtype(f"{order}{code}")


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    """Where NumPy takes a dtype it would also take a string, which could ask for objects."""
    if not isinstance(dtype, np.dtype):
        raise TypeError("an array has no dtype")
    return dtype


def _as_array(data: Any, dtype: Any, shape: Any, order: Any) -> np.ndarray[Any, Any]:
    buffer = bytearray(_data(data))
    array = np.ndarray(_exactly(shape, tuple), _checked_dtype(dtype), buffer, order=order)
    if array.nbytes != len(buffer) or array.size > len(buffer) + 1:
        raise ValueError("an array does not fit its data")
    return array


def _array(made: Made) -> np.ndarray[Any, Any]:
    *_, shape, dtype, is_fortran, data = made.state
    array = _as_array(data, dtype, shape, "F" if is_fortran else "C")
    # So does NumPy's own unpickling.
    return array if dtype.isnative or dtype.names else array.astype(dtype.newbyteorder("="))


def _array_from_buffer(made: Made) -> np.ndarray[Any, Any]:
    """For protocol 5. With the order K, the data has its axes in another order."""
    data, dtype, shape, order, *axes = made.args
    if order == "K":
        return _as_array(data, dtype, shape, "C").transpose(*axes)
    return _as_array(data, dtype, shape, order)


def _scalar(made: Made) -> Any:
    dtype, data = made.args
    return _as_array(data, dtype, (), "C")[()]


def _attribute_dict(made: Made) -> AttributeDict:
    return AttributeDict(_mapping("dict")(made))


_PATHS = {
    "PosixPath": _path("posix_path", pathlib.PurePosixPath),
    "WindowsPath": _path("windows_path", pathlib.PureWindowsPath),
    "PurePosixPath": _path("pure_posix_path", pathlib.PurePosixPath),
    "PureWindowsPath": _path("pure_windows_path", pathlib.PureWindowsPath),
}
_NUMPY = {
    "multiarray._reconstruct": _array,
    "multiarray.scalar": _scalar,
    "numeric._frombuffer": _array_from_buffer,
}
_LIGHTNING_MODULES = (
    "pytorch_lightning.utilities.parsing",
    "lightning.pytorch.utilities.parsing",
    "lightning_fabric.utilities.data",
    "lightning.fabric.utilities.data",
)

MAKERS: dict[str, Maker] = {
    "builtins.list": _sequence("list"),
    "builtins.tuple": _sequence("tuple"),
    "builtins.set": _sequence("set"),
    "builtins.frozenset": _sequence("frozenset"),
    "builtins.dict": _mapping("dict"),
    "builtins.bytes": _bytes_in,
    "builtins.bytearray": lambda made: bytearray(_bytes_in(made)),
    "builtins.complex": _of_numbers(complex),
    "builtins.range": _of_numbers(range),
    "builtins.slice": lambda made: slice(*made.args),
    "_codecs.encode": _encode,
    "collections.deque": _sequence("deque"),
    "collections.OrderedDict": _mapping("ordered_dict"),
    "collections.Counter": _mapping("counter"),
    "collections.defaultdict": _default_dict,
    "argparse.Namespace": _namespace("namespace"),
    "types.SimpleNamespace": _namespace("simple_namespace"),
    "torch.Size": _sequence("size"),
    "torch.torch_version.TorchVersion": lambda made: RULES["torch_version"].build(Parts(made.args)),
    "numpy.dtype": _dtype,
    # Python 3.13 and NumPy 2 have moved these.
    **{
        f"{top}.{name}": make
        for top in ("pathlib", "pathlib._local")
        for name, make in _PATHS.items()
    },
    **{f"numpy.{top}.{name}": make for top in ("core", "_core") for name, make in _NUMPY.items()},
    **{f"{module}.AttributeDict": _attribute_dict for module in _LIGHTNING_MODULES},
}
CONSTANTS: dict[str, Any] = {
    **{f"builtins.{name}": cls for name, cls in FACTORIES.items()},
    "builtins.Ellipsis": ...,
    "numpy.ndarray": np.ndarray,
}
