"""A model as the commands describe it: its ways of being called, and its classes as code."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torchcask.cli.packages import packages_named_in
from torchcask.kinds import Description
from torchcask.schema import model as m
from torchcask.schema.arguments import Text, spell_argument
from torchcask.schema.model_spelling import (
    parameter_names,
    spell_call,
    spell_parameters,
    spell_pattern,
)

_INDENT = "    "


def describe(model: m.Model) -> Description:
    signature: dict[str, Any] = {
        "usages": [_usage(usage) for usage in model.usages],
        "modules": len(model.modules),
        "layers": dict(Counter(map(class_name, _classes_of_modules(model))).most_common()),
        "untrainable": next(filter(None, (cls.untrainable for cls in model.classes)), None),
    }
    trees = [tree for usage in model.usages for tree in (usage.arguments, usage.result)]
    return Description(signature, model.functions(), optional_packages=packages_named_in(trees))


def _classes_of_modules(model: m.Model) -> Iterator[m.Class]:
    return (model.classes[model.instances[row].cls] for row in model.modules)


def class_name(cls: m.Class) -> str:
    return cls.name.name if cls.name else f"nn.{cls.base}"


def spell_instance(model: m.Model, instance: m.Instance) -> str:
    settings = (f"{name}={spell_argument(value)}" for name, value in instance.settings.items())
    return f"{class_name(model.classes[instance.cls])}({', '.join(settings)})"


def _usage(usage: m.Usage) -> dict[str, Any]:
    positional = sum(tree.count_leaves() for tree in usage.arguments.children[: usage.positional])
    inputs = enumerate(zip(usage.input_paths(), usage.inputs, strict=True))
    outputs = zip(usage.result.leaf_paths("out"), usage.outputs, strict=True)
    return {
        "method": usage.path,
        "inputs": [
            {"name": name, "type": spell_value(value), "keyword": index >= positional}
            for index, (name, value) in inputs
        ],
        "outputs": [{"name": name, "type": spell_value(value)} for name, value in outputs],
        "returns": usage.result.cls.name if usage.result.cls else usage.result.kind,
    }


def spell_value(value: m.Value) -> str:
    if value.kind == "tensor":
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    if value.kind == "object" and isinstance(value.constant, Text):
        return value.constant.text
    return "number" if value.kind == "number" else spell_argument(value.constant)


def listing(_name: str, model: m.Model, _details: m.NoDetails | None) -> Iterator[str]:
    """The code is never run."""
    for cls in model.classes:
        if cls.name:
            yield f"class {class_name(cls)}(nn.{cls.base}):"
            for method in cls.methods:
                yield f"{_INDENT}def {method.name}(self, {spell_parameters(method)}):"
                yield from _block(method.body, parameter_names(method), _INDENT * 2)
            if not cls.methods:
                yield f"{_INDENT}pass"
            yield ""


def _block(block: m.Block, names: dict[str, str], margin: str) -> Iterator[str]:
    """`names` has what stands for a value, where that is not its own name."""

    def spell(name: str) -> str:
        return names.get(name, name)

    for step in block.steps:
        if isinstance(step, m.Branch):
            for case in step.cases:
                yield f"{margin}if {spell(step.value)} is {spell_pattern(case.pattern)}:"
                yield from _block(case.block, names, margin + _INDENT)
            return
        if isinstance(step, m.Guard):
            if step.pattern.kind != "tensor":
                yield f"{margin}assert {spell(step.value)} is {spell_pattern(step.pattern)}"
        elif step.function in (m.SUBMODULE, m.MEMBER) and spell(str(step.args[0])) == m.SELF:
            names[step.name] = spell_call(step, spell)
        else:
            names.pop(step.name, None)  # Another branch may have used the name.
            for index, inner in enumerate(step.blocks):
                yield f"{margin}def {step.name}_block{index}({', '.join(inner.inputs)}):"
                yield from _block(inner, names, margin + _INDENT)
            yield f"{margin}{step.name} = {spell_call(step, spell)}"
    result = m.Call("", m.VALUE, (block.result,))
    yield f"{margin}return {spell_call(result, spell)}"
