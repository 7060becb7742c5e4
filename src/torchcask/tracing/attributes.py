"""Records what the model's code reads from modules, and what it writes to them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.tracing.boundaries import receive, send
from torchcask.tracing.containers import leaves, plain_form
from torchcask.tracing.frames import Mark
from torchcask.tracing.proxies import make_proxy, plain
from torchcask.tracing.recorder import Recorder
from torchcask.tracing.tables import TABLES, watch
from torchcask.values.names import is_taken

_WATCHED = ("training", "forward", *TABLES)  # of the attributes that every module has
# A recurrent layer derives these from its weights, and does so again when it is loaded or moved.
DERIVED = ("_flat_weights", "_flat_weight_refs")


def is_watched(name: str) -> bool:
    return name in _WATCHED or not (is_taken(name) or name in DERIVED)


def attribute_tables(module: nn.Module) -> list[Mapping[str, Any]]:
    """Each place where a module keeps attributes."""
    return [vars(module), module._parameters, module._buffers, module._modules]


def is_setting(value: object) -> bool:
    """Whether a loaded module can have this value as an attribute."""
    constant = plain_form(value)
    return bool(constant) and not any(type(leaf) is a.Member for leaf in a.leaves(constant[0]))  # type: ignore[index]


def read(recorder: Recorder, module: nn.Module, name: str, value: Any) -> Any:
    """Returns what the model is to get for the attribute."""
    attribute = (id(module), name)
    if isinstance(value, nn.Module):
        if module._modules.get(name) is value:
            recorder.frame.note_read(module, name, value, is_named=True)
        return value
    if name in TABLES:
        return watch(recorder, module, name)
    if name == "training":
        recorder.trace.mode_readers.add(id(recorder.frame.module))
        holder = recorder.module_name(module) or recorder.crossing(None)
        recorder.guard(recorder.lookup(m.MEMBER, holder, name), m.Pattern("truth", value))
        return value
    if attribute in recorder.inventory.rules.state:
        return _read_anew(recorder, module, name, value)
    if attribute in recorder.trace.written:
        if _has_unknown_parts(recorder, value):
            recorder.inventory.rules.state.add(attribute)
            return _read_anew(recorder, module, name, value)
        return value
    if isinstance(value, torch.Tensor):
        if not recorder.is_computed(value):  # A cached property puts it there unseen.
            recorder.frame.note_read(module, name, value, is_named=True)
            recorder.read_tensor(module, name, value)
        return value
    return _read_setting(recorder, module, name, value)


def _has_unknown_parts(recorder: Recorder, value: Any) -> bool:
    parts = (leaf for _, leaf in leaves(value))
    return any(recorder.marks.find(part) and not recorder.is_known(part) for part in parts)


def _read_anew(recorder: Recorder, module: nn.Module, name: str, value: Any) -> Any:
    """The loaded code reads the attribute at each call, as the model's did."""
    holder = recorder.module_name(module) or recorder.crossing(None)
    if (id(module), name) not in recorder.trace.written:
        recorder.trace.needed.add((id(module), name))
    if type(plain(value)) in (int, float):
        value = make_proxy(plain(value), Mark(recorder.frame, recorder.is_data(value)))
    member = recorder.frame.emit(m.MEMBER, (holder, a.Text(name)))
    return receive(recorder, member, value, is_argument=False)


def _read_setting(recorder: Recorder, module: nn.Module, name: str, value: Any) -> Any:
    """A module's own settings are baked in. Those of another may change, or it may be replaced."""
    attribute = (id(module), name)
    is_own = module is recorder.frame.module
    is_absent_weight = name in module._parameters or name in module._buffers
    holder = recorder.module_name(module)
    if holder and (is_absent_weight or not is_own):
        if type(value) in (int, float) and not recorder.inventory.is_traced(module):
            return _read_anew(recorder, module, name, value)
        if is_setting(value):
            recorder.trace.needed.add(attribute)
            member = recorder.frame.emit(m.MEMBER, (holder, a.Text(name)))
            recorder.guard(member, m.Pattern("equal", recorder.argument(value)))
            return value
        if callable(value):  # The code of that method becomes part of this module's.
            cls = m.Pattern("equal", a.Text(type(module).__name__))
            recorder.guard(recorder.lookup(m.CLASS_NAME, holder), cls)
    recorder.trace.baked.add(attribute)
    return value


def write(recorder: Recorder, module: nn.Module, name: str, value: Any) -> None:
    """Called before the attribute is set. A write that nothing depends on is left out."""
    attribute = (id(module), name)
    trace = recorder.trace
    rules = recorder.inventory.rules
    tables = attribute_tables(module)
    old = next((table[name] for table in tables if name in table), None)
    if isinstance(value, torch.Tensor) and value is old:  # as after `self.total += x`
        return
    if isinstance(value, nn.Module | nn.Parameter) and value is not old:
        recorder.refuse(f"sets the submodule or parameter {name!r} while it is called")
    was_read = attribute in trace.needed or attribute in trace.baked
    is_persistent = name in module._buffers and name not in module._non_persistent_buffers_set
    is_layers = not recorder.inventory.is_traced(module)
    is_first = attribute not in trace.written
    exists = any(name in table for table in tables) or hasattr(type(module), name)
    can_be_stored = exists and (isinstance(old, torch.Tensor) or is_setting(old))
    if is_first and can_be_stored and (was_read or is_persistent or is_layers):
        rules.state.add(attribute)
    if attribute in rules.state or name == "training":
        holder = recorder.module_name(module) or recorder.crossing(None)
        recorder.frame.emit(m.STORE, (holder, a.Text(name), send(recorder, value)))
        recorder.frame.scope.lookups.pop((m.MEMBER, holder, name), None)
    trace.written.add(attribute)
