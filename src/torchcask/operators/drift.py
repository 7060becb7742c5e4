"""Compares an operator's stored schema with its running one, and refits calls to the latter."""

from torchcask.schema.arguments import Argument
from torchcask.schema.program import Node
from torchcask.schema.signatures import Parameter, Signature, default_of


def _plain(kind: str) -> str:
    """A type as a caller sees it: symbolic or not, and of any declared length."""
    element, bracket, rest = kind.replace("SymInt", "int").replace("SymBool", "bool").partition("[")
    return element + bracket + rest.lstrip("0123456789")


def difference(stored: Signature, running: Signature, given: set[str]) -> str | None:
    """What stands in the way of refitting calls, or None.

    `given` are the parameters that some call sets to anything but their default.
    """
    if list(map(_plain, stored.returns)) != list(map(_plain, running.returns)):
        return f"it returned ({', '.join(stored.returns)}), and now ({', '.join(running.returns)})"
    old = {parameter.name: parameter for parameter in stored.parameters}
    new = {parameter.name: parameter for parameter in running.parameters}
    gone = [parameter for name, parameter in old.items() if name not in new]
    added = [parameter for name, parameter in new.items() if name not in old]
    # A later version's extra arguments may go if they are off. A rename looks alike, and may not.
    for parameter in gone:
        if added or parameter.name in given or parameter.default not in ("None", "False"):
            return f"its argument {parameter.name!r} is gone or renamed"
    for parameter in added:
        if parameter.default is None:
            return f"it has the new argument {parameter.name!r}, without a default"
    for name in filter(new.__contains__, old):
        was, now = old[name], new[name]
        if _plain(now.type) not in (_plain(was.type), _plain(was.type) + "?"):
            return f"its argument {name!r} was of type {was.type}, and is now {now.type}"
        if ("!" in was.alias) != ("!" in now.alias):
            return f"it has changed in whether it writes to {name!r}"
    return None if stored.variadic == running.variadic else "it has changed in what it takes"


def departs_from_default(parameter: Parameter, argument: Argument) -> bool:
    return parameter.default is None or repr(argument) != repr(default_of(parameter))


def refit(node: Node, stored: Signature, running: Signature) -> Node:
    """The call that means to the running operator what `node` meant to the stored one."""
    given = stored.bind(node)
    defaults = {parameter.name: parameter.default for parameter in running.parameters}
    for parameter in stored.parameters:
        if parameter.name not in given and defaults.get(parameter.name) != parameter.default:
            given[parameter.name] = default_of(parameter)
    given = {name: argument for name, argument in given.items() if name in defaults}
    args = []
    for parameter in running.parameters[: len(node.args)]:
        if parameter.keyword_only or parameter.name not in given:
            break
        args.append(given.pop(parameter.name))
    return Node(node.name, node.operator, tuple(args), given or None)
