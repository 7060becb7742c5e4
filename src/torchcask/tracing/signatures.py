"""The parameters of the model's methods, and which of a call's arguments goes to which."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torchcask.schema import arguments as a
from torchcask.schema import model as m
from torchcask.schema.model_verifier import is_parameter_name
from torchcask.tracing.containers import plain_form

_KINDS: dict[object, m.ParameterKind] = {
    inspect.Parameter.POSITIONAL_ONLY: "positional",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
    inspect.Parameter.VAR_POSITIONAL: "rest",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_KEYWORD: "keywords",
}
ANY_ARGUMENTS = (m.Parameter("args", "rest"), m.Parameter("kwargs", "keywords"))
LEFT_OUT: Any = object()


def parameters_of(method: Callable[..., Any]) -> tuple[m.Parameter, ...]:
    try:
        declared = inspect.signature(method).parameters.values()
    except (TypeError, ValueError):  # It is written in C.
        return ANY_ARGUMENTS
    if not all(is_parameter_name(each.name) for each in declared):
        return ANY_ARGUMENTS
    return tuple(m.Parameter(each.name, _KINDS[each.kind], _default(each)) for each in declared)


def _default(parameter: inspect.Parameter) -> tuple[a.Argument, ...]:
    if parameter.default is parameter.empty:
        return ()
    return plain_form(parameter.default) or (a.Dots(),)


def assign(
    parameters: Sequence[m.Parameter], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Any] | None:
    """The argument of each parameter, or `LEFT_OUT`. None if the call does not fit."""
    positional = list(args)
    keywords = dict(kwargs)
    values: list[Any] = []
    for each in parameters:
        if each.kind == "rest":
            values.append(tuple(positional))
            positional = []
        elif each.kind == "keywords":
            values.append(keywords)
            keywords = {}
        elif positional and each.kind != "keyword":
            values.append(positional.pop(0))
        elif each.name in keywords and each.kind != "positional":
            values.append(keywords.pop(each.name))
        elif each.default:
            values.append(LEFT_OUT)
        else:
            return None
    return None if positional or keywords else values


def as_called(
    parameters: Sequence[m.Parameter], values: Sequence[Any], positional_count: int
) -> tuple[list[Any], dict[str, Any]]:
    """The reverse of `assign`. Hooks and decorators can see whether an argument had a name."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for each, value in zip(parameters, values, strict=True):
        if each.kind == "rest":
            args += value
        elif each.kind == "keywords":
            kwargs |= value
        elif len(args) < positional_count:
            args.append(value)
        elif value is not LEFT_OUT:
            kwargs[each.name] = value
    return args, kwargs
