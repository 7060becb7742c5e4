"""The metadata on nodes and graph modules, to the schema and back."""

import re
import warnings
from collections.abc import Callable, Container, Mapping
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace
from torch.fx.experimental import symbolic_shapes
from torch.utils import _pytree as pytree

from torchcask.errors import CaskError, CaskWarning
from torchcask.export.native import FakeValue, SympySymbol
from torchcask.export.symbols import SymbolDecoder, SymbolEncoder
from torchcask.export.types import TypeDecoder, encode_type
from torchcask.schema.arguments import Argument, Global
from torchcask.schema.details import NO_MODULE, Details, ModuleFrame, Note, SourceFrame, Step
from torchcask.schema.program import TensorType, Type
from torchcask.schema.table import Table
from torchcask.values.arguments import decode_argument, encode_argument
from torchcask.values.classes import find
from torchcask.values.sources import import_path

# The metadata that is not stored, because it follows from the rest or differs from run to run.
_DROPPED = {
    "tensor_meta", "example_value", "eager_input_vals", "from_node", "seq_nr", "desc",
    "original_aten", "inline_constraints", "partition_names", "dynamo_compile_id",
    "dynamo_flat_name_to_original_fqn", "module_call_specs", "grapharg", "mutation_region_id",
    "_tensor_dict", "tensor_dict", "treespec_namedtuple_fields", "forward_arg_names",
    "fwd_nn_module_stack", "fwd_source_fn_stack", "partitioner_tag", "backend_id",
}  # fmt: skip
_SOURCE_LOCATION = re.compile(r'^\s*File "(.*)", line (\d+), in (.*)$', re.MULTILINE)


class _StepKey(NamedTuple):
    """torch's class for one kind of step in an `unbacked_bindings` path."""

    cls: type
    field: str  # its one field, or empty if it has none


_STEPS: dict[Literal["item", "method", "divide", "inner", "to_int"], _StepKey] = {
    "item": _StepKey(pytree.SequenceKey, "idx"),
    "method": _StepKey(symbolic_shapes.CallMethodKey, "name"),
    "divide": _StepKey(symbolic_shapes.DivideByKey, "divisor"),
    "inner": _StepKey(symbolic_shapes.InnerTensorKey, "inner_name"),
    "to_int": _StepKey(symbolic_shapes.ConvertIntKey, ""),
}


class UnknownFunction(str):
    """Stands in a `source_fn_stack` for a class or function that this process has not imported."""

    stored: Global


class NoteEncoder:
    """Encodes the metadata of one program's nodes, and builds the tables that it refers to."""

    def __init__(self, symbols: SymbolEncoder) -> None:
        self.types: Table[Type] = Table()
        self.modules: Table[ModuleFrame] = Table()
        self.sources: Table[SourceFrame] = Table()
        self._symbols = symbols
        self._addresses: Table[str] = Table()
        self._trace_rows: dict[str, int | None] = {}
        self._stack_rows: dict[tuple[object, ...], int] = {}
        self._left_out: dict[str, None] = {}  # an ordered set of the keys to warn about

    def encode(self, meta: Mapping[str, Any], is_weight: bool = False) -> Note:
        fields: dict[str, Any] = {"meta": self.plain(meta, skip=_FIELDS) or None}
        for key, field in _FIELDS.items():
            # A `val` of None is a node's result. Under any other key, None says nothing.
            if key not in meta or (meta[key] is None and key != "val"):
                continue
            try:
                fields[field.name] = field.encode(self, meta[key])
            except (CaskError, TypeError, ValueError, AttributeError):
                self._left_out[key] = None
        if "type" in fields:
            fields["type"] = self._type_row(fields["type"], is_weight)
        return Note(**fields)

    def _type_row(self, stored: Type, is_weight: bool) -> int:
        if type(stored) is not TensorType:
            # Constants such as 1 and True are equal, and only their text tells them apart.
            return self.types.add(stored, key=repr(stored))
        if is_weight:
            # A weight's storage is trimmed when it is saved, so its offset does not survive.
            stored = replace(stored, offset=0)
        return self.types.add(stored)

    def plain(self, meta: Mapping[str, Any], skip: Container[str] = ()) -> dict[str, Argument]:
        """Encodes the entries that are plain data, and notes the others for `warn`."""
        encoded = {}
        for key, value in meta.items():
            if key == "custom" and isinstance(value, dict):
                encoded[key] = self._custom(value)
            elif key in skip or key in _DROPPED:
                continue
            elif self._is_storable(str(key), (key, value)):
                encoded[str(key)] = encode_argument(value)
        return encoded

    def _custom(self, custom: dict[Any, Any]) -> Argument:
        """Encodes the user's own metadata. An entry that cannot be stored is left out alone."""
        kept = {}
        for key, value in custom.items():
            if self._is_storable(f"custom[{key!r}]", (key, value)):
                kept[key] = value
        return encode_argument(kept)

    def _is_storable(self, label: str, value: object) -> bool:
        try:
            encode_argument(value)
        except CaskError:
            self._left_out[label] = None
            return False
        return True

    def warn(self) -> None:
        """Warns of each key that was left out."""
        for key in self._left_out:
            message = f"the metadata {key} has no plain form, and was left out. No result changes."
            warnings.warn(message, CaskWarning, stacklevel=5)

    def _type(self, value: FakeValue) -> Type:
        return encode_type(value, self._symbols)

    def _module(self, stack: Mapping[str, tuple[object, str | type]]) -> int:
        """The row of a module stack's innermost entry."""
        entries = tuple(stack.items())
        if entries not in self._stack_rows:
            row = None
            for key, (path, cls) in entries:
                frame = ModuleFrame(
                    parent=row,
                    key=self._without_address(key),
                    path=str(path),
                    cls=cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}",
                )
                row = self.modules.add(frame)
            self._stack_rows[entries] = NO_MODULE if row is None else row
        return self._stack_rows[entries]

    def _without_address(self, key: str) -> str:
        """Strict export starts a module's key with its address, which differs from run to run."""
        address = re.match(r"\d+", key)
        if address is None:
            return key
        number = self._addresses.add(address[0])
        return f"{number}{key[address.end() :]}"

    def _source(self, trace: str) -> int | None:
        """The row of a stack trace's innermost source location."""
        if trace not in self._trace_rows:
            row = None
            for file, line, function in _SOURCE_LOCATION.findall(trace):
                frame = SourceFrame(
                    parent=row, file=import_path(file), line=int(line), function=function
                )
                row = self.sources.add(frame)
            self._trace_rows[trace] = row
        return self._trace_rows[trace]

    def _torch_fn(self, pair: tuple[str, str]) -> tuple[str, str]:
        name, function = pair
        return str(name), str(function)

    def _source_fns(self, stack: list[tuple[str, object]]) -> tuple[tuple[str, str | Global], ...]:
        return tuple((str(name), _encode_function(function)) for name, function in stack)

    def _binds(self, bindings: Mapping[SympySymbol, pytree.KeyPath]) -> dict[str, tuple[Step, ...]]:
        binds = {}
        for symbol, path in bindings.items():
            name = str(self._symbols.expression(symbol))
            binds[name] = tuple(map(_encode_step, path))
        return binds


class _NoteField(NamedTuple):
    name: str
    encode: Callable[[NoteEncoder, Any], object]


# The keys of a node's metadata that have a field of their own in a `Note`.
_FIELDS = {
    "val": _NoteField("type", NoteEncoder._type),
    "nn_module_stack": _NoteField("module", NoteEncoder._module),
    "stack_trace": _NoteField("source", NoteEncoder._source),
    "torch_fn": _NoteField("torch_fn", NoteEncoder._torch_fn),
    "source_fn_stack": _NoteField("source_fns", NoteEncoder._source_fns),
    "unbacked_bindings": _NoteField("binds", NoteEncoder._binds),
}


def _encode_function(function: object) -> str | Global:
    """The name of an entry in a `source_fn_stack`, by which it can be found again if possible."""
    if isinstance(function, UnknownFunction):
        return function.stored
    if isinstance(function, str):
        return function
    module = getattr(function, "__module__", None) or ""
    # An object with no name of its own goes by that of its class.
    best = Global(type(function).__module__, type(function).__qualname__)
    for attribute in ("__qualname__", "__name__"):
        name = getattr(function, attribute, None)
        if isinstance(name, str):
            best = Global(module, name)
            if find(best) is function:
                break
    return best


def _decode_function(name: str | Global) -> object:
    if isinstance(name, str):
        return name
    found = find(name)
    if callable(found) and _encode_function(found) == name:
        return found
    unknown = UnknownFunction(f"{name.module}.{name.name}")
    unknown.stored = name
    return unknown


def _encode_step(key: object) -> Step:
    for kind, step_key in _STEPS.items():
        value = getattr(key, step_key.field, None)
        if type(key) is step_key.cls and isinstance(value, int | str | None):
            return Step(kind, value)
    raise ValueError(key)


def _decode_step(step: Step) -> object:
    # torch calls the method that a step names, so a file may name only harmless ones.
    if step.kind == "method" and step.key not in ("size", "stride", "storage_offset"):
        raise ValueError(f"a size is read by the method {step.key!r}")
    step_key = _STEPS[step.kind]
    return step_key.cls(step.key) if step_key.field else step_key.cls()


class NoteDecoder:
    """Decodes the metadata of one program's nodes."""

    def __init__(self, details: Details, symbols: SymbolDecoder) -> None:
        self.types = TypeDecoder(symbols)
        self._details = details
        self._symbols = symbols
        self._stacks = _module_stacks(details.modules)
        self._traces = _stack_traces(details.sources)

    def decode(self, note: Note) -> dict[str, Any]:
        meta = {key: decode_argument(value) for key, value in (note.meta or {}).items()}
        if note.type is not None:
            meta["val"] = self.types.decode(self._details.types[note.type])
        if note.module == NO_MODULE:
            meta["nn_module_stack"] = {}
        elif note.module is not None:
            meta["nn_module_stack"] = dict(self._stacks[note.module])
        if note.source is not None:
            meta["stack_trace"] = self._traces[note.source]
        if note.torch_fn is not None:
            meta["torch_fn"] = note.torch_fn
        if note.source_fns is not None:
            meta["source_fn_stack"] = [
                (name, _decode_function(function)) for name, function in note.source_fns
            ]
        if note.binds is not None:
            meta["unbacked_bindings"] = {
                self._symbols.symbols[name]: tuple(map(_decode_step, path))
                for name, path in note.binds.items()
            }
        return meta


def _module_stacks(frames: tuple[ModuleFrame, ...]) -> list[dict[str, tuple[str, str]]]:
    """For each frame, the `nn_module_stack` that ends in it."""
    stacks: list[dict[str, tuple[str, str]]] = []
    for frame in frames:
        outer = {} if frame.parent is None else stacks[frame.parent]
        stacks.append({**outer, frame.key: (frame.path, frame.cls)})
    return stacks


def _stack_traces(frames: tuple[SourceFrame, ...]) -> list[str]:
    """For each frame, the `stack_trace` that ends in it."""
    traces: list[str] = []
    for frame in frames:
        callers = "" if frame.parent is None else traces[frame.parent]
        location = f'  File "{frame.file}", line {frame.line}, in {frame.function}\n'
        # torch's tools expect a line of code after each source location, and files hold no code.
        traces.append(f"{callers}{location}    ...\n")
    return traces
