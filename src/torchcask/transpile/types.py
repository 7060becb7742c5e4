"""A script's types at run time: tests for `isinstance`, and the conversion of arguments.

The JIT converts what Python gives it to the declared type: 2 to 2.0, a tuple to a list, a dtype to
its number. The stored code counts on that.
"""

import enum
import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torchcask.errors import InputError
from torchcask.schema.script import Script, ScriptType
from torchcask.tensors.packed import class_name, is_packed
from torchcask.transpile.enumerations import to_number
from torchcask.transpile.equivalents.control import Deferred
from torchcask.transpile.objects import ScriptedObject, field_name

Test = Callable[[Any], bool]
# Returns the value as the type. It is the same object if that needs no change.
Converter = Callable[[Any], Any]

# These are tuples, as torch 2.9's compiler cannot trace a union of types.
_INTEGERS = (int, torch.SymInt)
_FLOATS = (float, torch.SymFloat)
_BOOLEANS = (bool, torch.SymBool)
_NUMBERS = (*_INTEGERS, *_FLOATS, *_BOOLEANS, complex)
_SEQUENCES = (list, tuple)
_ENUMERATED = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_CLASSES: dict[str, type | tuple[type, ...]] = {
    "Tensor": torch.Tensor, "float": _FLOATS, "complex": complex, "bool": _BOOLEANS, "str": str,
    "number": _NUMBERS, "None": type(None), "Any": object, "Device": torch.device,
    "Generator": torch.Generator, "Stream": torch.Stream, "Future": Deferred, "Await": Deferred,
    "QScheme": int, "AnyList": list, "AnyTuple": tuple, "AnyEnum": enum.Enum,
    "AnyClass": ScriptedObject, "Interface": ScriptedObject, "ModuleInterface": nn.Module,
    "Module": nn.Module,
}  # fmt: skip
# The kinds whose values are taken as they come. An operator refuses those that it cannot use.
_UNCONVERTED = frozenset(_CLASSES) - {"float", "complex", "bool", "str", "None", "Device"}


class Types:
    """An `index` is a row of `Script.types`. `class_of` gives the Python class of a named type."""

    def __init__(self, script: Script, class_of: Callable[[int], Any]) -> None:
        self._script = script
        self._class_of = class_of
        self.test = functools.cache(self._make_test)
        self._converter = functools.cache(self._make_converter)

    def converter(self, index: int, what: str, length: int | None = None) -> Converter | None:
        """None if every value stays as it is.

        Args:
            index: The type.
            what: What an error calls the value.
            length: That of a list for which one number may stand.
        """
        if self._script.types[index].kind in _UNCONVERTED:
            return None
        convert = self._converter(index)

        def convert_or_refuse(value: Any) -> Any:
            if length in (1, 2, 3) and isinstance(value, _NUMBERS):
                value = [value] * length
            try:
                return convert(value)
            except (TypeError, ValueError, KeyError, OverflowError, RuntimeError) as error:
                raise InputError(
                    f"{what} must be of type {self._script.spell(index)}, and is {value!r:.80}."
                ) from error

        return convert_or_refuse

    def _make_test(self, index: int) -> Test:
        """Python's lists and dicts do not know their types, so an empty one is of any."""
        stored = self._script.types[index]
        tests = [self.test(item) for item in stored.items]
        match stored.kind:
            case "int":
                return _is_int
            case "Optional":
                return lambda value: value is None or tests[0](value)
            case "Union":
                return lambda value: any(test(value) for test in tests)
            case "List":
                return lambda value: isinstance(value, list) and all(map(tests[0], value))
            case "Dict":
                return lambda value: (
                    isinstance(value, dict) and all(_passes(tests, each) for each in value.items())
                )
            case "Tuple":
                return lambda value: isinstance(value, tuple) and _passes(tests, value)
            case "NamedTuple":
                return lambda value: getattr(value, "_fields", None) == stored.value_names()
            case "Packed":
                return lambda value: is_packed(value) and class_name(value) == stored.name
        cls = _CLASSES.get(stored.kind) or self._class_of(index)
        return lambda value: isinstance(value, cls)

    def _make_converter(self, index: int) -> Converter:
        stored = self._script.types[index]
        if stored.kind in _UNCONVERTED:
            return _same
        if stored.kind in _SCALARS:
            return _SCALARS[stored.kind]
        parts = [*stored.items, *(field.type for field in stored.fields)]
        converters = [self._converter(part) for part in parts]
        match stored.kind:
            case "Optional":
                return lambda value: None if value is None else converters[0](value)
            case "Union":
                return _to_union([self.test(part) for part in parts], converters)
            case "List":
                return _to_list(converters[0])
            case "Dict":
                return _to_dict(*converters)
            case "Tuple":
                return _to_tuple(converters, tuple)
            case "NamedTuple":
                return _to_tuple(converters, self._class_of(index))
            case "Enum":
                return _to_member(self._class_of(index))
            case "Class":
                return _to_object(stored, converters, self._class_of(index))
        return _only(self.test(index))


def _same(value: Any) -> Any:
    return value


def _is_int(value: Any) -> bool:
    return isinstance(value, _INTEGERS) and not isinstance(value, bool)


def _passes(tests: Sequence[Test], values: Sequence[Any]) -> bool:
    pairs = zip(tests, values, strict=False)
    return len(tests) == len(values) and all(test(value) for test, value in pairs)


def _only(test: Test) -> Converter:
    def convert(value: Any) -> Any:
        if not test(value):
            raise TypeError
        return value

    return convert


def _to_int(value: Any) -> Any:
    if not _is_int(value):
        return to_number(value) if isinstance(value, _ENUMERATED) else operator.index(value) + 0
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise OverflowError
    return value


def _to_number(cls: type, kept: type | tuple[type, ...]) -> Converter:
    def convert(value: Any) -> Any:
        if isinstance(value, kept):
            return value
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise TypeError
        return torch.sym_float(value) if isinstance(value, torch.SymInt) else cls(value)

    return convert


def _to_device(value: Any) -> torch.device:
    if isinstance(value, numbers.Number):
        raise TypeError
    return torch.device(value)


_SCALARS: dict[str, Converter] = {
    "int": _to_int,
    "float": _to_number(float, _FLOATS),
    "complex": _to_number(complex, complex),
    "bool": _to_number(bool, _BOOLEANS),
    "Device": _to_device,
}


def _to_union(tests: Sequence[Test], converters: Sequence[Converter]) -> Converter:
    def convert(value: Any) -> Any:
        if isinstance(value, _ENUMERATED):
            value = to_number(value)
        elif isinstance(value, torch.Size):
            value = list(value)
        for test, converter in zip(tests, converters, strict=True):
            if test(value):
                return converter(value)
        raise TypeError

    return convert


def _are_same(new: Sequence[Any], old: Any) -> bool:
    return all(one is other for one, other in zip(new, old, strict=True))


def _to_list(convert_item: Converter) -> Converter:
    def convert(value: Any) -> Any:
        if isinstance(value, list) and convert_item is _same:
            return value
        if isinstance(value, str) or not hasattr(value, "__getitem__") or isinstance(value, dict):
            raise TypeError
        items = [convert_item(item) for item in value]
        # The callee may change the list, and its caller must see that.
        return value if isinstance(value, list) and _are_same(items, value) else items

    return convert


def _to_dict(convert_key: Converter, convert_item: Converter) -> Converter:
    def convert(value: Any) -> Any:
        if not isinstance(value, dict):
            raise TypeError
        keys = [convert_key(key) for key in value]
        items = [convert_item(item) for item in value.values()]
        if _are_same(keys, value) and _are_same(items, value.values()):
            return value
        return dict(zip(keys, items, strict=True))

    return convert


def _to_tuple(converters: Sequence[Converter], cls: Any) -> Converter:
    def convert(value: Any) -> Any:
        if not isinstance(value, _SEQUENCES):
            raise TypeError
        items = [converter(item) for converter, item in zip(converters, value, strict=True)]
        if isinstance(value, cls) and _are_same(items, value):
            return value
        return tuple(items) if cls is tuple else cls(*items)

    return convert


def _to_member(cls: type[enum.Enum]) -> Converter:
    """The caller may have the original enum, where the module has a stand-in."""

    def convert(value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if not isinstance(value, enum.Enum) or cls[value.name].value != value.value:
            raise TypeError
        return cls[value.name]

    return convert


def _to_object(stored: ScriptType, converters: Sequence[Converter], cls: type) -> Converter:
    """An instance of the original class is copied, as it is for the JIT."""

    def convert(value: Any) -> Any:
        if type(value) is cls:
            return value
        if type(value).__name__ != stored.short_name:
            raise TypeError
        made: Any = object.__new__(cls)
        for field, converter in zip(stored.fields, converters, strict=True):
            name = field_name(stored, field.name)
            vars(made)[name] = converter(vars(value)[name])
        return made

    return convert
