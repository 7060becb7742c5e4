"""Runs a conversion's source and its result on the same inputs, before the result is kept."""

import contextlib
import copy
import enum
import os
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchcask.api.loading import load_module
from torchcask.archive.store import Store
from torchcask.archive.writing import Destination, write_contents
from torchcask.calling.calls import Call, call_of, failure_cause, input_hint, invoke, method_names
from torchcask.calling.inputs import Given
from torchcask.compat import is_torchscript
from torchcask.conversion.sources import Request, SourceFile
from torchcask.errors import (
    CaskError,
    CaskWarning,
    InputError,
    UnsupportedError,
    UsageError,
    about,
)
from torchcask.importers.torch_zip import TorchZip, needs_trust
from torchcask.records.locations import display_name
from torchcask.runtime.options import LoadOptions
from torchcask.schema.contents import Contents
from torchcask.tensors.loading import require_device
from torchcask.tracing.comparing import difference

# Both sides call the same operators, so they get a hundredth of the tolerance of a traced model.
_LEEWAY = 0.01
# What a call gave, and the inputs after it, by the path to each value.
Outcome = dict[str, Any]
Runner = Callable[[Call], Any]


class Checker:
    """Each comparison that holds goes to `report` as a line of text.

    Attributes:
        calls: What is called, in order. With an example, that is one method.
    """

    def __init__(
        self, source: SourceFile, request: Request, example: object, report: Callable[[str], None]
    ) -> None:
        foreign = source.foreign
        if foreign and foreign.kind == "pt2" and not foreign.is_trusted:
            raise needs_trust("a check reads it with torch's own loader, which runs code from it")
        self._source = source
        self._request = request
        self._report = report
        store = source.store
        if store.manifest.state:
            raise UsageError(
                "it holds a tree of state, and no program to run. Leave out --check, and compare "
                "the result with `torchcask diff`."
            )
        self._device = None if _has_its_devices(store) else "cpu"
        self._is_random = example is None
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(0)
            self.calls = list(self._calls(store, example))

    def _calls(self, store: Store, example: object) -> Iterator[Call]:
        """Without an example, every method whose inputs have stored shapes."""
        wanted = self._request.program
        names = method_names(store)
        if example is not None or wanted is not None or len(names) < 2:
            yield call_of(store, wanted, Given() if example is None else example, self._device)
            return
        # The check must not pass on a getter alone.
        main = "forward" if "forward" in names else names[0]
        yield call_of(store, main, Given(), self._device)
        for name in names:
            if name != main and not name.startswith("_"):
                with contextlib.suppress(UsageError):
                    yield call_of(store, name, Given(), self._device)

    def checked(
        self, contents: Contents, dest: Destination, stack: contextlib.ExitStack
    ) -> Contents:
        """Writes a temporary file of the layout, checks it, and returns what it holds."""
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        path = os.path.join(folder, "result")
        write_contents(contents, dest._replace(location=path))
        store = stack.enter_context(Store.open(path))
        if dest.base and store.needed_base:
            store.use_base(dest.base)
        store.name = display_name(dest.location)
        # The result comes first, so that the policy refuses an operator before the source runs it.
        module = self._load(store, jit=True)
        expected = self._expected(self.calls)
        if not is_torchscript(module):
            self._compare(partial(invoke, module), self.calls, expected)
            return store.contents()
        self._compare(partial(invoke, module), self.calls, expected, " with the JIT")
        try:
            module = self._load(store, jit=False)
        except UnsupportedError as error:
            warnings.warn(f"it does not load with jit=False: {error}", CaskWarning, stacklevel=3)
        else:
            self._compare(partial(invoke, module), self.calls, expected, " without the JIT")
        return store.contents()

    def check_pt2(self, path: str) -> None:
        call = self.calls[0]
        module = torch.export.load(path).module()
        self._compare(
            lambda each: module(*each.args, **each.kwargs), [call], self._expected([call])
        )

    def _load(self, store: Store, jit: bool) -> torch.nn.Module:
        return load_module(
            store, LoadOptions(device=self._device, allow=self._request.allow, jit=jit)
        )

    def _expected(self, calls: list[Call]) -> list[Outcome]:
        foreign = self._source.foreign
        with about(self._source.store.name):
            if foreign is None:
                module: Any = self._load(self._source.store, jit=True)
            elif foreign.kind == "torchscript":
                from torchcask.importers.torchscript import load_with_torch

                module = load_with_torch(foreign.archive, self._device)
            else:
                module = _load_pt2(foreign.archive)
            try:
                return [_outcome(partial(invoke, module), call) for call in calls]
            except Exception as error:  # An operator may raise anything.
                cause = failure_cause(error)
                hint = input_hint(self._is_random)
                raise InputError(f"the source itself failed ({cause}). {hint}") from error

    def _compare(
        self, run: Runner, calls: list[Call], expected: list[Outcome], how: str = ""
    ) -> None:
        for call, wanted in zip(calls, expected, strict=True):
            try:
                found = _outcome(run, call)
            except Exception as error:  # An operator may raise anything.
                cause = failure_cause(error)
                raise _disagreement(f"{call.method}{how} failed ({cause})") from error
            fault = difference(found, wanted, _LEEWAY)
            if fault:
                raise _disagreement(f"after {call.method}{how}, {fault}")
            agreement = "equal up to rounding" if difference(found, wanted, 0) else "equal"
            inputs = "random" if self._is_random else "the given"
            self._report(f"{call.method}{how}: {agreement}, on {inputs} inputs")


def _disagreement(fault: str) -> CaskError:
    return UnsupportedError(
        f"the result does not do what the source does: {fault}. Nothing was written; keep "
        "the source."
    )


def _has_its_devices(store: Store) -> bool:
    try:
        for device in {storage.device for storage in store.manifest.storages}:
            require_device(device)
    except UnsupportedError:
        return False
    return True


def _load_pt2(archive: TorchZip) -> Any:
    """An object that has the file's programs, as torch loads them, under our names for them."""
    from torch.export.pt2_archive._package import load_pt2

    from torchcask.importers.pt2.programs import program_names

    with archive.rezipped(archive.paths, ".pt2") as path:
        try:
            programs = load_pt2(path).exported_programs
        except Exception as error:  # torch's reader has dozens of classes of its own.
            raise UnsupportedError(
                f"torch itself cannot load it ({failure_cause(error)}). Convert it without --check."
            ) from error
    names = program_names(archive)
    return types.SimpleNamespace(**{names[name]: each.module() for name, each in programs.items()})


def _outcome(run: Runner, call: Call) -> Outcome:
    """Every call has its own inputs, and the same random numbers."""
    call = copy.deepcopy(call)
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(0)
        result = run(call)
    inputs = [
        leaf for leaf in pytree.tree_leaves((call.args, call.kwargs)) if torch.is_tensor(leaf)
    ]
    return dict((*_leaves(result, "the result"), *_leaves(inputs, "the inputs")))


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The two sides have other classes for named tuples, enums and a script's own objects."""
    if isinstance(value, torch.Tensor):
        yield path, value.detach().clone()  # A later call may write to it.
    elif isinstance(value, enum.Enum):
        yield path, value.name
    elif isinstance(value, dict | list | tuple):
        yield f"the length of {path}", len(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, int | float | complex | str | torch.device | torch.dtype | None):
        yield path, value
    elif pytree.tree_leaves(value) != [value]:
        yield from _leaves(pytree.tree_leaves(value), path)
    else:
        raise UnsupportedError(f"{path} is a {type(value).__name__}, which cannot be compared")
