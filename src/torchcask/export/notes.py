"""The metadata on nodes and graph modules, to the schema and back."""

import functools
import os
import re
import warnings
from collections.abc import Container, Mapping
from typing import Any

from msgspec.structs import replace
from torch.fx.experimental import symbolic_shapes
from torch.utils import _pytree as pytree

from torchcask.errors import CaskError, CaskWarning
from torchcask.export.symbols import SymbolDecoder, SymbolEncoder
from torchcask.export.types import TypeDecoder, encode_type
from torchcask.schema.arguments import Argument, Global
from torchcask.schema.details import NO_MODULE, Details, ModuleFrame, Note, SourceFrame, Step
from torchcask.schema.program import TensorType, Type
from torchcask.schema.table import Table
from torchcask.values.arguments import decode_argument, encode_argument
from torchcask.values.classes import find

# The tracer's bookkeeping: it follows from the rest, or differs from run to run.
_DROPPED = {
    "tensor_meta", "example_value", "eager_input_vals", "from_node", "seq_nr", "desc",
    "original_aten", "inline_constraints", "partition_names", "dynamo_compile_id",
    "dynamo_flat_name_to_original_fqn", "module_call_specs", "grapharg", "mutation_region_id",
    "_tensor_dict", "tensor_dict", "treespec_namedtuple_fields", "forward_arg_names",
    "fwd_nn_module_stack", "fwd_source_fn_stack", "partitioner_tag", "backend_id",
}  # fmt: skip
_PLACE = re.compile(r'^\s*File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_STEPS = {
    "item": (pytree.SequenceKey, "idx"),
    "method": (symbolic_shapes.CallMethodKey, "name"),
    "divide": (symbolic_shapes.DivideByKey, "divisor"),
    "inner": (symbolic_shapes.InnerTensorKey, "inner_name"),
    "to_int": (symbolic_shapes.ConvertIntKey, ""),
}


@functools.lru_cache(maxsize=4096)
def import_path(file: str) -> str:
    """A source file's path from its import root."""
    file = re.sub(r"^(<.*>).*", r"\1", file.replace("\\", "/"))
    if installed := re.search(r".*/(?:site|dist)-packages/(.*)", file):
        return installed[1]
    if not re.match(r"/|~|[A-Za-z]:|\.\./", file):
        return file
    folder, path = os.path.split(file)
    while os.path.basename(folder) and os.path.exists(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        path = f"{package}/{path}"
    return path


class UnknownFunction(str):
    """In a `source_fn_stack`: the name of a class or function that is not imported."""

    stored: Global


class NoteEncoder:
    def __init__(self, symbols: SymbolEncoder) -> None:
        self._symbols = symbols
        self.types: Table[Type] = Table()
        self.modules: Table[ModuleFrame] = Table()
        self.sources: Table[SourceFrame] = Table()
        self._addresses: Table[str] = Table()
        self._traces: dict[str, int | None] = {}
        self._stacks: dict[Any, int] = {}
        self._left_out: dict[str, None] = {}

    def encode(self, meta: Mapping[str, Any], is_weight: bool = False) -> Note:
        fields: dict[str, Any] = {"meta": self.plain(meta, _FIELDS) or None}
        for key, (field, encode) in _FIELDS.items():
            if key in meta and (meta[key] is not None or key == "val"):
                try:
                    fields[field] = encode(self, meta[key])
                except (CaskError, TypeError, ValueError, AttributeError):
                    self._left_out[key] = None
        if is_weight and isinstance(stored := fields.get("type"), TensorType):
            fields["type"] = replace(stored, offset=0)  # where it lay in memory is not kept
        if (stored := fields.get("type")) is not None:
            # Equal constants, such as 1 and True, are not the same.
            fields["type"] = self.types.add(
                stored, None if type(stored) is TensorType else repr(stored)
            )
        return Note(**fields)

    def plain(self, meta: Mapping[str, Any], skip: Container[str] = ()) -> dict[str, Argument]:
        found = {}
        for key, value in meta.items():
            if key == "custom" and isinstance(value, dict):
                kept = {k: v for k, v in value.items() if self._has_form(f"custom[{k!r}]", (k, v))}
                found[key] = encode_argument(kept)
            elif key not in skip and key not in _DROPPED and self._has_form(str(key), (key, value)):
                found[str(key)] = encode_argument(value)
        return found

    def _has_form(self, key: str, value: object) -> bool:
        try:
            encode_argument(value)
        except CaskError:
            self._left_out[key] = None
            return False
        return True

    def warn(self) -> None:
        for key in self._left_out:
            message = f"the metadata {key} has no plain form, and was left out. No result changes."
            warnings.warn(message, CaskWarning, stacklevel=5)

    def _type(self, value: Any) -> Type:
        return encode_type(value, self._symbols)

    def _module(self, stack: Mapping[str, Any]) -> int:
        if (items := tuple(stack.items())) not in self._stacks:
            number = None
            for key, (path, cls) in items:
                # Strict export keys a module by its address.
                if address := re.match(r"\d+", key):
                    key = f"{self._addresses.add(address[0])}{key[address.end() :]}"
                name = cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}"
                number = self.modules.add(ModuleFrame(number, key, str(path), name))
            self._stacks[items] = NO_MODULE if number is None else number
        return self._stacks[items]

    def _source(self, trace: str) -> int | None:
        if trace not in self._traces:
            number = None
            for file, line, function in _PLACE.findall(trace):
                number = self.sources.add(
                    SourceFrame(number, import_path(file), int(line), function)
                )
            self._traces[trace] = number
        return self._traces[trace]

    def _torch_fn(self, pair: tuple[str, str]) -> tuple[str, str]:
        name, function = pair
        return str(name), str(function)

    def _source_fns(self, stack: list[tuple[str, Any]]) -> tuple[tuple[str, str | Global], ...]:
        return tuple((str(name), _function_name(function)) for name, function in stack)

    def _binds(self, bindings: Mapping[Any, Any]) -> dict[str, tuple[Step, ...]]:
        return {
            str(self._symbols.expression(symbol)): tuple(map(_encode_step, path))
            for symbol, path in bindings.items()
        }


# The metadata that is kept in fields of its own.
_FIELDS: dict[str, tuple[str, Any]] = {
    "val": ("type", NoteEncoder._type),
    "nn_module_stack": ("module", NoteEncoder._module),
    "stack_trace": ("source", NoteEncoder._source),
    "torch_fn": ("torch_fn", NoteEncoder._torch_fn),
    "source_fn_stack": ("source_fns", NoteEncoder._source_fns),
    "unbacked_bindings": ("binds", NoteEncoder._binds),
}


def _function_name(function: Any) -> str | Global:
    if isinstance(function, str):
        return function.stored if isinstance(function, UnknownFunction) else function
    module = getattr(function, "__module__", None) or ""
    names = [getattr(function, key, None) for key in ("__qualname__", "__name__")]
    found = [Global(module, name) for name in names if isinstance(name, str)]
    fallback = (
        found[-1] if found else Global(type(function).__module__, type(function).__qualname__)
    )
    return next((name for name in found if find(name) is function), fallback)


def _function(name: str | Global) -> Any:
    if isinstance(name, str):
        return name
    found = find(name)
    if callable(found) and _function_name(found) == name:
        return found
    unknown = UnknownFunction(f"{name.module}.{name.name}")
    unknown.stored = name
    return unknown


def _encode_step(key: Any) -> Step:
    for kind, (cls, field) in _STEPS.items():
        value = getattr(key, field, None)
        if type(key) is cls and isinstance(value, int | str | None):
            return Step(kind, value)  # type: ignore[arg-type]
    raise ValueError(key)


def _decode_step(step: Step) -> Any:
    cls, field = _STEPS[step.kind]
    if step.kind == "method" and step.key not in ("size", "stride", "storage_offset"):
        raise ValueError(f"a size is read by the method {step.key!r}")  # torch would call it
    return cls(step.key) if field else cls()


class NoteDecoder:
    def __init__(self, details: Details, symbols: SymbolDecoder) -> None:
        self._details, self._symbols, self.types = details, symbols, TypeDecoder(symbols)
        self._stacks: list[dict[str, tuple[str, str]]] = []
        for module in details.modules:
            outer = {} if module.parent is None else self._stacks[module.parent]
            self._stacks.append({**outer, module.key: (module.path, module.cls)})
        self._traces: list[str] = []
        for source in details.sources:
            above = "" if source.parent is None else self._traces[source.parent]
            # torch's tools take the line after a place for its code, which we do not store.
            place = f'  File "{source.file}", line {source.line}, in {source.function}\n    ...\n'
            self._traces.append(above + place)

    def decode(self, note: Note) -> dict[str, Any]:
        meta = {key: decode_argument(value) for key, value in (note.meta or {}).items()}
        if note.type is not None:
            meta["val"] = self.types.decode(self._details.types[note.type])
        if note.module is not None:
            meta["nn_module_stack"] = (
                {} if note.module == NO_MODULE else dict(self._stacks[note.module])
            )
        if note.source is not None:
            meta["stack_trace"] = self._traces[note.source]
        if note.torch_fn is not None:
            meta["torch_fn"] = note.torch_fn
        if note.source_fns is not None:
            meta["source_fn_stack"] = [(name, _function(each)) for name, each in note.source_fns]
        if note.binds is not None:
            meta["unbacked_bindings"] = {
                self._symbols.symbols[name]: tuple(map(_decode_step, path))
                for name, path in note.binds.items()
            }
        return meta
