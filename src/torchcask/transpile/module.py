"""The classes of a script's modules. What their code cannot follow, they refuse."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
from torch import nn

from torchcask.errors import InputError, UnsupportedError
from torchcask.modules.builtins import equals
from torchcask.modules.generated import DELETED, GeneratedModule
from torchcask.runtime import script_restrictions as restrictions
from torchcask.runtime.attributes import CHANGE_THE_SOURCE, check_new_attribute
from torchcask.values.names import ORIGIN, is_taken

if TYPE_CHECKING:
    from torchcask.transpile.program import Blueprint

# The keyword by which a module's caller chooses one of its several `forward`s.
_VARIANT = "_torchcask_variant"
_UNCLEAR = "it may have returned its input, and the trace cannot tell the uses of the two apart"


class ScriptedModule(GeneratedModule, restrictions.RestrictedModule):
    """The base of the classes that stand for a script's modules, and have their names."""

    _torchcask: ClassVar["Blueprint"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(
            f"{type(self).__name__} has no stored `forward`. Call one of its methods or submodules."
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `half` and the like all call."""
        restrictions.check_conversion([self], fn)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> Any:
        return super().register_forward_hook(self._torchcask_hook(hook), **options)

    def register_forward_pre_hook(self, hook: Callable[..., Any], **options: Any) -> Any:
        return super().register_forward_pre_hook(self._torchcask_hook(hook), **options)

    def _torchcask_hook(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        # The original of a module without a `forward` ran no hook either.
        if self._torchcask.variants and self._torchcask.boundary.is_bypassed:
            raise UnsupportedError(
                f"the trace passes no tensor through this {type(self).__name__}, so a hook on it "
                "would have no effect. Hook the module before or after it."
            )
        return functools.partial(_only_looking, hook) if _has_unclear_result(self) else hook

    def __setattr__(self, name: str, value: Any) -> None:
        convert = self._torchcask.attribute_converter(name)
        if convert is None:
            super().__setattr__(name, value)
        else:
            self._torchcask_check(name, value)
            object.__setattr__(self, name, convert(value))

    def _torchcask_check(self, name: str, value: object) -> None:
        blueprint = self._torchcask
        field = blueprint.fields.get(name)
        restrictions.check_assignment(self, name, value)
        if name in blueprint.stored.constants and not is_taken(name):
            if not equals(value, getattr(self, name)):
                _refuse(f"{type(self).__name__}.{name} is a constant of the stored code")
        elif field is None:
            if not (value is DELETED or is_taken(name) or _serves_a_weight(blueprint, name)):
                check_new_attribute(name, value, is_root=ORIGIN in vars(self))
        elif blueprint.program.script.is_submodule(field):
            self._torchcask_check_submodule(name, value)
        elif field.role == "attribute" and isinstance(value, nn.Module):
            _refuse(f"{name!r} is no submodule to the stored code")

    def _torchcask_check_submodule(self, name: str, new: object) -> None:
        if not isinstance(new, nn.Module):
            _refuse(f"the stored code cannot do without the submodule {name!r}")
        blueprint = self._torchcask
        declared = blueprint.program.blueprints.get(blueprint.fields[name].type)
        if declared is None or isinstance(new, declared.cls):
            return
        obstacle = declared.boundary.obstacle(blueprint.boundary)
        if not obstacle and _has_unclear_result(self._modules.get(name)):
            obstacle = _UNCLEAR
        if obstacle:
            _refuse(f"the submodule {name!r} cannot be replaced: {obstacle}")


def _has_unclear_result(module: nn.Module | None) -> bool:
    if not isinstance(module, ScriptedModule) or module._torchcask.boundary.is_scripted:
        return False
    own = vars(module)[restrictions.RESTRICTIONS]
    return own.type_index in module._torchcask.program.unclear_types


def _only_looking(hook: Callable[..., Any], module: nn.Module, *values: Any) -> None:
    if hook(module, *values) is not None:
        _refuse(f"a hook cannot change what goes through this {type(module).__name__}: {_UNCLEAR}")


def _serves_a_weight(blueprint: "Blueprint", name: str) -> bool:
    """Pruning and parametrizations keep a weight's parts under names such as `weight_orig`."""
    weight = blueprint.fields.get(name.rpartition("_")[0])
    return name == "parametrizations" or (weight is not None and weight.role != "attribute")


def _refuse(fault: str) -> NoReturn:
    raise UnsupportedError(f"{fault}. {CHANGE_THE_SOURCE}")


class ScriptedSequence(ScriptedModule):
    """For a `Sequential` or a `ModuleList`. A slice of it is one of torch's own."""

    def __getitem__(self, index: int | slice) -> Any:
        children: Any = list(self._modules.items())[index]
        if not isinstance(index, slice):
            return children[1]
        if isinstance(self, nn.Sequential):
            return nn.Sequential(OrderedDict(children))
        return nn.ModuleList(module for _, module in children)

    def insert(self, index: int, module: nn.Module) -> Any:
        _refuse("the stored code would not call another submodule")


def call_variant(module: nn.Module, name: str, *args: Any) -> Any:
    """Calls one of a module's several `forward`s, with its hooks; or else what has replaced it."""
    if isinstance(module, ScriptedModule) and name in module._torchcask.variants:
        return module(*args, **{_VARIANT: name})
    return module(*args)


def choosing_forward(
    variants: Mapping[str, Callable[..., Any]], first_tests: Mapping[str, Callable[[Any], bool]]
) -> Callable[..., Any]:
    """The `forward` of a module that has several.

    A trace has one for each call of the module, and the first is the default. A scripted LSTM has
    one for each type of input, which `first_tests` tell apart.
    """

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        name = kwargs.pop(_VARIANT, "forward")
        if name not in variants:
            fitting = [each for each, test in first_tests.items() if args and test(args[0])]
            if not fitting:
                raise InputError(
                    f"no `forward` of {type(self).__name__} takes this first argument."
                )
            name = fitting[-1]
        return variants[name](self, *args, **kwargs)

    return functools.wraps(next(iter(variants.values())))(forward)
