"""Compares an operator's stored schema with its running one, and refits calls to the latter."""

from torchcask.operators.traits import is_written
from torchcask.schema.arguments import Argument
from torchcask.schema.program import Node
from torchcask.schema.signatures import Parameter, Signature, default_of


def difference(stored: Signature, running: Signature, given: set[str]) -> str | None:
    """The change that prevents refitting calls to the running schema, or None if there is none.

    `given` names the parameters that some call sets to anything but their default.
    """
    if list(map(_plain, stored.returns)) != list(map(_plain, running.returns)):
        return f"it returned ({', '.join(stored.returns)}), and now ({', '.join(running.returns)})"
    old = {parameter.name: parameter for parameter in stored.parameters}
    new = {parameter.name: parameter for parameter in running.parameters}
    gone = [parameter for name, parameter in old.items() if name not in new]
    added = [parameter for name, parameter in new.items() if name not in old]
    # A file from a later torch may have a parameter that this one lacks. It can be dropped if it is
    # off in every call. But if another parameter has appeared, it may have been renamed instead.
    for parameter in gone:
        is_off = parameter.name not in given and parameter.default in ("None", "False")
        if added or not is_off:
            return f"its argument {parameter.name!r} is gone or renamed"
    for parameter in added:
        if parameter.default is None:
            return f"it has the new argument {parameter.name!r}, without a default"
    for name, parameter in old.items():
        change = _parameter_difference(parameter, new[name]) if name in new else None
        if change:
            return change
    if stored.variadic != running.variadic:
        return "it has changed in what it takes"
    return None


def _parameter_difference(old: Parameter, new: Parameter) -> str | None:
    old_type = _plain(old.type)
    # A parameter that has become optional still takes every value that it took.
    if _plain(new.type) not in (old_type, f"{old_type}?"):
        return f"its argument {old.name!r} was of type {old.type}, and is now {new.type}"
    if is_written(old) != is_written(new):
        return f"it has changed in whether it writes to {old.name!r}"
    return None


def _plain(kind: str) -> str:
    """The type without what makes no difference to a caller: `SymInt[2]` becomes `int[]`."""
    concrete = kind.replace("SymInt", "int").replace("SymBool", "bool")
    element, bracket, rest = concrete.partition("[")
    return element + bracket + rest.lstrip("0123456789")


def departs_from_default(parameter: Parameter, argument: Argument) -> bool:
    # Comparing the text tells 1 from True, which `!=` does not.
    return parameter.default is None or repr(argument) != repr(default_of(parameter))


def refit(node: Node, stored: Signature, running: Signature) -> Node:
    """The call that means to the running operator what `node` meant to the stored one."""
    given = stored.bind(node)
    defaults = {parameter.name: parameter.default for parameter in running.parameters}
    # Where the call relied on a default that has since changed, it must pass the old one.
    for parameter in stored.parameters:
        if parameter.name not in given and defaults.get(parameter.name) != parameter.default:
            given[parameter.name] = default_of(parameter)
    kwargs = {name: argument for name, argument in given.items() if name in defaults}
    args = []
    for parameter in running.parameters[: len(node.args)]:
        if parameter.keyword_only or parameter.name not in kwargs:
            break
        args.append(kwargs.pop(parameter.name))
    return Node(node.name, node.operator, tuple(args), kwargs or None)
