"""Values that enter a frame, as arguments or results, and values that leave it.

What enters is guarded, since the model's Python can see its structure without being noticed. What
leaves is put together again from the names of its parts.
"""

from typing import Any

import torch
from torch import nn

from torchcask.modules.records import State, state_of
from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.schema.arguments import Argument
from torchcask.tracing.containers import Container, is_object, plain_form, split
from torchcask.tracing.frames import KnownContainer, KnownObject, Mark, Proxy
from torchcask.tracing.proxies import TypeNameProxy, make_proxy
from torchcask.tracing.recorder import Recorder

_KINDS: dict[type, Any] = {
    torch.Tensor: "tensor", int: "int", float: "float", torch.dtype: "dtype",
    torch.device: "device",
}  # fmt: skip
_WITH_ITEMS = ("tuple", "list", "size", "dict")


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """Another object for the same data.

    `x.float()` may return `x` itself, and the trace must still tell the two apart.
    """
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()


def receive(recorder: Recorder, name: str, value: Any, is_argument: bool) -> Any:
    """Guards the value of this name, and names its parts. Returns what the model is to get."""
    is_device = type(value) is torch.device and recorder.marks.find(value)
    if isinstance(value, TypeNameProxy):
        value = value.value
    if isinstance(value, torch.Tensor | Proxy) or is_device:
        kind = next(kind for cls, kind in _KINDS.items() if isinstance(value, cls))
        recorder.guard(name, m.Pattern(kind))
        return _adopt(recorder, name, value, is_argument)
    if isinstance(value, nn.Module):
        recorder.guard(name, m.Pattern("module"))
        recorder.frame.scope.modules[id(value)] = name
        return value
    constant = None if isinstance(value, list | dict | slice) else plain_form(value)
    if constant:
        recorder.guard(name, m.Pattern("equal", constant[0]))
        return value
    container = split(value)
    if container:
        return _receive_container(recorder, name, value, container, is_argument)
    _receive_object(recorder, name, value)
    return value


def _adopt(recorder: Recorder, name: str, value: Any, is_argument: bool) -> Any:
    marks = recorder.marks
    names = recorder.frame.scope.names
    mark = marks.find(value) or marks.add(value, Mark(None, is_data=True))
    if mark in names:
        original = mark
        mark = Mark(recorder.frame, original.is_data)
        mark.original = original if is_argument else None
        if isinstance(value, Proxy):
            value = make_proxy(value.value, mark)
        else:
            is_tensor = isinstance(value, torch.Tensor)
            value = alias(value) if is_tensor else torch.device(str(value))
            marks.add(value, mark)
    names[mark] = name
    return value


def _receive_container(
    recorder: Recorder, name: str, value: Any, container: Container, is_argument: bool
) -> Any:
    frame = recorder.frame
    tree = container.tree
    is_ordered = tree.kind == "dict" and bool(recorder.inventory.rules.ordered_dicts)
    recorder.guard(name, m.Pattern("container", is_ordered or None, tree))
    items = name if tree.kind in _WITH_ITEMS else frame.emit(m.SPLIT, (name,), tree=tree)
    keys = tree.keys if tree.kind == "dict" else range(len(tree.children))
    children = [
        receive(recorder, frame.emit("python.getitem", (items, key)), child, is_argument)
        for key, child in zip(keys, container.children, strict=True)
    ]
    if any(new is not old for new, old in zip(children, container.children, strict=True)):
        rebuilt = container.rebuild(children)
        if type(value) is list:
            value[:] = rebuilt
        elif type(value) is dict:
            value.update(rebuilt)
        else:
            value = rebuilt
    if is_argument and not isinstance(value, tuple):
        frame.scope.containers.append(KnownContainer(name, value, tree, children))
    return value


def _receive_object(recorder: Recorder, name: str, value: object) -> None:
    frame = recorder.frame
    known = frame.scope.objects.get(id(value))
    state = state_of(value)
    recorder.guard(name, m.Pattern("record", a.Text(state.layout)))
    for key, field in _changes(recorder, known.state if known else None, state).items():
        mark = recorder.marks.find(field)
        if mark is None and isinstance(field, torch.Tensor):
            mark = recorder.marks.add(field, Mark(None, is_data=True))
        if mark and mark not in frame.scope.names:
            frame.scope.names[mark] = frame.emit(m.FIELD, (name, a.Text(key)))
    frame.scope.objects[id(value)] = KnownObject(name, value, state)


def _changes(recorder: Recorder, old: State | None, new: State) -> dict[str, Any]:
    before = old.fields if old else {}
    identity = recorder.marks.identity
    return {
        key: field
        for key, field in new.fields.items()
        if key not in before or identity(before[key]) != identity(field)
    }


def send(recorder: Recorder, value: Any, lent: list[KnownContainer] | None = None) -> Argument:
    """The value in terms of the frame's names. `lent` collects the lists and dicts in it."""
    frame = recorder.frame
    if isinstance(value, nn.Module):
        return recorder.module_name(value) or recorder.crossing(None)
    container = split(value)
    if container is None:
        return _send_object(recorder, value) if is_object(value) else recorder.argument(value)
    tree = container.tree
    items = tuple(send(recorder, child, lent) for child in container.children)
    if tree.kind in ("tuple", "size"):
        return a.Tuple(items) if tree.kind == "tuple" else a.Size(items)
    written: Argument
    if tree.kind == "list":
        written = a.List(items)
    elif tree.kind == "dict":
        written = a.Dict(
            tuple(part for pair in zip(tree.keys, items, strict=True) for part in pair)
        )
    else:
        written = frame.emit(m.BUILD, items, tree=tree)
    if lent is None or isinstance(value, tuple):
        return written
    name = written if isinstance(written, str) else frame.emit(m.VALUE, (written,))
    lent.append(KnownContainer(name, value, tree, container.children))
    return name


def _send_object(recorder: Recorder, value: object) -> str:
    frame = recorder.frame
    known = frame.scope.objects.get(id(value))
    state = state_of(value)
    name = known.name if known else frame.emit(m.RECORD, (a.Text(state.name),))
    changes = _changes(recorder, known.state if known else None, state)
    if known is None or changes or known.state.layout != state.layout:
        pairs = [(a.Text(key), recorder.argument(field)) for key, field in changes.items()]
        removed = (
            [a.Text(key) for key in known.state.fields if key not in state.fields] if known else []
        )
        fields = a.Dict(tuple(part for pair in pairs for part in pair))
        frame.emit(m.UPDATE, (name, a.Text(state.layout), fields, a.List(tuple(removed))))
        frame.scope.guarded = {each for each in frame.scope.guarded if each[0] != name}
    frame.scope.objects[id(value)] = KnownObject(name, value, state)
    return name


def _has_changed(recorder: Recorder, known: KnownContainer) -> bool:
    now = split(known.container)
    if now is None or now.tree != known.tree:
        return True
    identity = recorder.marks.identity
    return list(map(identity, now.children)) != list(map(identity, known.children))


def take_back(recorder: Recorder, lent: list[KnownContainer], arguments: list[Argument]) -> None:
    """After a call: receives what the callee has put into the containers and objects it got."""
    scope = recorder.frame.scope
    for known in lent:
        if _has_changed(recorder, known):
            receive(recorder, known.name, known.container, is_argument=False)
    given = set(a.value_names(arguments))
    if lent:  # An object may have gone inside a list or a dict.
        for step in scope.steps:
            if isinstance(step, m.Call) and step.function in (m.VALUE, m.BUILD):
                given.update(m.operands(step))
    for each in list(scope.objects.values()):
        if each.name in given:
            scope.guarded = {guarded for guarded in scope.guarded if guarded[0] != each.name}
            _receive_object(recorder, each.name, each.instance)


def hand_back(recorder: Recorder) -> None:
    """At the end of a call: changes the caller's containers and objects as the model has."""
    scope = recorder.frame.scope
    for known in scope.containers:
        if _has_changed(recorder, known):
            if not isinstance(known.container, list | dict):
                recorder.refuse(f"changes the {type(known.container).__name__} that it is given")
            contents = known.container
            contents = list(contents) if isinstance(contents, list) else dict(contents)
            recorder.frame.emit(m.REFILL, (known.name, send(recorder, contents)))
    for each in list(scope.objects.values()):
        _send_object(recorder, each.instance)
