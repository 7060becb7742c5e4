"""The calls that the caller of `save` gives as examples."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from torchcask.errors import UsageError
from torchcask.schema.model import Parameter
from torchcask.tracing import signatures
from torchcask.tracing.containers import leaves, map_tensors, tensors_in
from torchcask.values.names import check_name


class Target(NamedTuple):
    """A method of the root or of a submodule."""

    module: str
    method: str

    @property
    def path(self) -> str:
        return f"{self.module}.{self.method}" if self.module else self.method

    def find(self, root: nn.Module) -> Callable[..., Any]:
        module = root.get_submodule(self.module)
        return module if self.method == "forward" else getattr(module, self.method)


class Example(NamedTuple):
    target: Target
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Example":
        """A copy. `change` gets the tensors in the order of `tensors`."""
        return Example(self.target, *map_tensors((self.args, self.kwargs), change))

    def copy(self) -> "Example":
        """A tensor that is given twice stays one."""
        clones = {
            id(each): each.detach().clone().requires_grad_(each.requires_grad)
            for each in self.tensors()
        }
        return self.with_tensors(lambda tensor: clones[id(tensor)])

    def parameters(self, root: nn.Module) -> tuple[Parameter, ...]:
        method = getattr(root.get_submodule(self.target.module), self.target.method)
        return signatures.parameters_of(method)

    def by_name(self, root: nn.Module) -> dict[str, Any]:
        """The arguments in the order in which they were given, under their parameters' names."""
        parameters = self.parameters(root)
        names = [each.name for each in parameters if each.kind in ("positional", "either")]
        names += [f"arg_{index}" for index in range(len(names), len(self.args))]
        return dict(zip(names, self.args, strict=False)) | self.kwargs


def read_examples(root: nn.Module, example: Any, methods: Any) -> dict[str, list[Example]]:
    """By the key that `dynamic_shapes` has for them."""
    if methods is not None and not isinstance(methods, Mapping):
        raise UsageError("`methods` must be a dict of examples, such as {'encode': (x,)}.")
    given = dict(methods or {})
    if example is not None:
        if "forward" in given:
            raise UsageError("`example` and `methods['forward']` say the same thing. Give one.")
        given = {"forward": example, **given}
    if not given:
        raise UsageError("`methods` is empty. Give an example for at least one method.")
    return {key: _read_calls(_find_target(root, key), value) for key, value in given.items()}


def _find_target(root: nn.Module, key: object) -> Target:
    if not isinstance(key, str):
        raise UsageError(f"the key {key!r} of `methods` is no path. Give one such as 'vae.decode'.")
    modules = dict(root.named_modules(remove_duplicate=False))
    if key in modules:
        return Target(key, "forward")
    path, _, name = key.rpartition(".")
    if path not in modules or not callable(getattr(modules[path], name, None)):
        raise UsageError(f"the model has no method or submodule {key!r}. Correct `methods`.")
    if name != "forward":
        check_name(name, "method")
    return Target(path, name)


def _read_calls(target: Target, given: Any) -> list[Example]:
    several = given if isinstance(given, list) else [given]
    if not several:
        raise UsageError(f"the list of examples for {target.path} is empty. Give at least one.")
    return [_read_call(target, each) for each in several]


def _read_call(target: Target, given: Any) -> Example:
    if isinstance(given, torch.Tensor):
        example = Example(target, (given,), {})
    elif isinstance(given, tuple):
        example = Example(target, tuple(given), {})
    elif isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
        example = Example(target, (), dict(given))
    else:
        raise UsageError(
            f"an example for {target.path} is a {type(given).__name__}. Give a tuple of positional "
            "arguments, a dict of keyword arguments, one tensor, or a list of those."
        )
    for value in (*example.args, *example.kwargs.values()):
        if callable(value) or type(value).__module__ == "numpy":
            raise UsageError(
                f"an argument for {target.path} is a {type(value).__name__}, which a loaded model "
                "could not follow. Give tensors, plain values and containers of them."
            )
    if any(getattr(leaf, "is_meta", False) for _, leaf in leaves((example.args, example.kwargs))):
        raise UsageError(f"an example for {target.path} is on the device meta. Give real tensors.")
    return example.copy()
