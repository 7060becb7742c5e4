"""The errors of a loaded module that is asked for something that it has no code for."""

from typing import NoReturn

import torch
from torch import nn

from torchcask.errors import CaskError, InputError, UnsupportedError
from torchcask.schema import model as m


class Miss(CaskError):
    """The base of both errors. `save` catches it, and traces what is missing."""

    is_fixed_size = False


class InputMiss(Miss, InputError):
    """For inputs that lead the model down a path that was not traced."""


class ModuleMiss(Miss, UnsupportedError):
    """For a change to the modules, or a method, that the stored code cannot follow."""


class Site:
    """One guard or branch in a method."""

    def __init__(self, method: m.Method, step: m.Guard | m.Branch) -> None:
        self._method = method
        self._step = step

    def refuse(self, module: nn.Module, value: object) -> NoReturn:
        from torchcask.schema.model_spelling import path_to, spell_pattern, spell_tested

        step = self._step
        patterns = [step.pattern] if isinstance(step, m.Guard) else [c.pattern for c in step.cases]
        where = f"{type(module).__name__}.{self._method.name}"
        source = f" ({step.source})" if step.source else ""
        tested = spell_tested(self._method, step)
        wanted = " or ".join(map(spell_pattern, patterns[:8]))
        calls = path_to(self._method.body, step) or ()
        function = next((call.function for call in calls if call.name == step.value), None)
        error: Miss
        if function == m.IS_HOOKED:
            error = ModuleMiss(
                f"{where} has the code of a submodule in its own, and cannot run hooks on that: "
                f"{tested}{source}. Hook the modules above or below it."
            )
        elif function in m.ON_MODULES and function != m.CALL:
            error = ModuleMiss(
                f"{where} has code only where {tested} is {wanted}, and it is {_describe(value)}"
                f"{source}. Undo that change; or make it in the original model, and save that."
            )
        else:
            error = InputMiss(
                f"{where} has code only where {tested} is {wanted}, and it is {_describe(value)}"
                f"{source}. Give inputs that fit; or save the original model with a list of "
                "examples that has such a call too."
            )
        error.is_fixed_size = any(pattern.kind == "fixed" for pattern in patterns)
        raise error


def _describe(value: object) -> str:
    from torchcask.runtime.structure import describe_value

    if isinstance(value, bool | int | float | str | torch.dtype | torch.Size | None):
        return f"{value!r:.200}"
    if isinstance(value, tuple) and all(isinstance(item, str | int) for item in value):
        return f"{value!r:.200}"
    return describe_value(value)
