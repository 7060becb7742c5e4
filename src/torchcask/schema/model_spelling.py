"""A model's code in Python's notation, for messages and listings. It is never run."""

from collections.abc import Callable

from torchcask.schema import model as m
from torchcask.schema.arguments import Argument, Text, map_leaves, spell_argument

_INFIX = {
    "add": "+", "and_": "&", "eq": "==", "floordiv": "//", "ge": ">=", "gt": ">", "le": "<=",
    "lshift": "<<", "lt": "<", "mod": "%", "mul": "*", "ne": "!=", "or_": "|", "pow": "**",
    "rshift": ">>", "sub": "-", "truediv": "/", "xor": "^",
}  # fmt: skip
_DEEPEST = 6  # calls in calls, in one expression
_LONGEST = 300  # characters of one operand


def spell_call(call: m.Call, spell_value: Callable[[str], str] = str) -> str:
    def with_values(leaf: Argument) -> Argument:
        return spell_value(leaf) if isinstance(leaf, str) else leaf

    def spelled(argument: Argument) -> str:
        return spell_argument(map_leaves(argument, with_values))

    parts = [spelled(argument) for argument in call.args]
    keywords = [f"{name}={spelled(value)}" for name, value in (call.kwargs or {}).items()]
    prefix, _, name = call.function.partition(".")
    first, *rest = parts or [""]
    if call.function in m.BY_NAME and isinstance(call.args[1], Text):
        attribute = call.args[1].text
        target = f"{first}[{attribute}]" if attribute.isdigit() else f"{first}.{attribute}"
        return " = ".join([target, *rest[1:]])
    if call.function == m.CALL:
        return f"{first}({', '.join(rest + keywords)})"
    if call.function in (m.VALUE, m.SPLIT):
        return first
    if call.function == "python.getitem":
        return f"{first}[{', '.join(rest)}]"
    if prefix == "python" and name in _INFIX:
        return f"({f' {_INFIX[name]} '.join(parts)})"
    if prefix == "get":
        return f"{first}.{name}"
    if prefix == "Tensor":
        return f"{first}.{name}({', '.join(rest + keywords)})"
    function = call.function.removeprefix("python.").replace("::", ".")
    if call.tree:
        function = container_name(call.tree.kind, call.tree.cls)
    return f"{function}({', '.join(parts + keywords)})"


def container_name(kind: str, cls: object) -> str:
    return getattr(cls, "name", kind)


def spell_pattern(pattern: m.Pattern) -> str:
    """What a value must be to fit."""
    if pattern.tree:
        name = container_name(pattern.tree.kind, pattern.tree.cls)
        keys = ", ".join(map(spell_argument, pattern.tree.keys))
        keys += ", in this order" if pattern.value else ""
        return f"a {name} with {keys}" if keys else f"a {name} of {len(pattern.tree.children)}"
    if pattern.kind == "length":
        return f"of length {spell_argument(pattern.value)}"
    if pattern.kind == "record":
        return f"an object in the state {spell_argument(pattern.value)}"
    if pattern.kind in ("equal", "fixed", "truth"):
        return spell_argument(pattern.value)
    return "an int" if pattern.kind == "int" else f"a {pattern.kind}"


def spell_parameters(method: m.Method) -> str:
    return ", ".join(
        m.STARS.get(each.kind, "") + "=".join([each.name, *map(spell_argument, each.default)])
        for each in method.parameters
    )


def parameter_names(method: m.Method) -> dict[str, str]:
    """For each input of the method's body, the name that its callers know."""
    names = [m.SELF, *(each.name for each in method.parameters)]
    return dict(zip(method.body.inputs, names, strict=True))


def path_to(block: m.Block, target: m.Step) -> list[m.Call] | None:
    """The calls that run before `target`, or None if it is not in the block."""
    calls: list[m.Call] = []
    for step in block.steps:
        if step is target:
            return calls
        for inner in m.inner_blocks(step):
            found = path_to(inner, target)
            if found is not None:
                return calls + found
        if isinstance(step, m.Call):
            calls.append(step)
    return None


def spell_tested(method: m.Method, step: m.Guard | m.Branch) -> str:
    """The value that a guard or branch tests, as an expression in the method's parameters."""
    calls = {call.name: call for call in path_to(method.body, step) or ()}
    names = parameter_names(method)
    spelled: dict[tuple[str, int], str] = {}

    def spell_value(name: str, depth: int) -> str:
        if name not in calls:
            return names.get(name, "...")
        if (name, depth) not in spelled:
            text = "..."
            if depth < _DEEPEST:
                text = spell_call(calls[name], lambda inner: spell_value(inner, depth + 1))
            spelled[name, depth] = text if len(text) <= _LONGEST else "..."
        return spelled[name, depth]

    return spell_value(step.value, 0)
