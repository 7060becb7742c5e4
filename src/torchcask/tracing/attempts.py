"""Traces a model in both modes, and tries again where a first attempt has failed."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from torchcask.errors import CaskError, CaskWarning, UnsupportedError
from torchcask.schema import model as m
from torchcask.tracing.assembling import Assembler, Assembly
from torchcask.tracing.examples import Example
from torchcask.tracing.exploring import Explorer
from torchcask.tracing.inventory import Inventory, Place, blueprint_of
from torchcask.tracing.learning import Learner, RestartError
from torchcask.tracing.recorder import Untraceable
from torchcask.tracing.replacing import LOCK
from torchcask.tracing.sizes import Freedom

_WAYS_OUT = (
    "Change that (a branch on data can be a torch.cond); or save torch.jit.script(model); or keep "
    "the weights alone, with torchcask.save_state."
)


class Given(NamedTuple):
    example: Example
    freedom: Freedom


def trace_model(
    inventory: Inventory, given: Sequence[Given], opset_version: Mapping[str, int] | None
) -> tuple[Assembly, Sequence[m.Usage]]:
    # The model's warnings would be about inputs that its user never gave.
    with LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assembler = Assembler(inventory, opset_version)
        outcome = _attempt(inventory, assembler, given)
        if outcome.error or outcome.problem:
            inventory.become_cautious()
            second = _attempt(inventory, assembler, given)
            if not (second.error or (second.problem and not outcome.error)):
                outcome = second
    if outcome.assembly is None:
        raise UnsupportedError(f"{outcome.error} {_WAYS_OUT}")
    if outcome.problem:
        warnings.warn(
            f"the model is saved for eval mode alone, and its train() will raise. In training "
            f"mode, {outcome.problem}",
            CaskWarning,
            stacklevel=5,
        )
    return outcome.assembly, outcome.usages


class _Outcome(NamedTuple):
    assembly: Assembly | None = None
    usages: Sequence[m.Usage] = ()
    problem: str | None = None  # why training mode cannot be stored
    error: str | None = None  # why the model cannot be stored at all


def _attempt(inventory: Inventory, assembler: Assembler, given: Sequence[Given]) -> _Outcome:
    while True:
        learner = Learner(inventory, assembler)
        explorers = [Explorer(learner, *each) for each in given]
        try:
            problem = _explore(learner, explorers, assembler)
        except RestartError:
            continue
        except Untraceable as error:
            return _Outcome(error=str(error))
        usages = [each.usage() for each in explorers]
        return _Outcome(assembler.assemble(learner.findings), usages, problem)


def _explore(learner: Learner, explorers: Sequence[Explorer], assembler: Assembler) -> str | None:
    _check_eval(learner, assembler)
    for explorer in explorers:
        explorer.learn_example()
    for explorer in explorers:
        explorer.explore_eval()
        explorer.explore_conditions(training=False)
    _check_eval(learner, assembler)  # Now it is known which attributes the calls read.
    in_eval = learner.findings
    try:
        _check_trainable(learner, assembler)
        for explorer in explorers:
            explorer.explore_training()
            explorer.explore_conditions(training=True)
        _check_trainable(learner, assembler)
    except Untraceable as error:
        learner.findings = in_eval
        if not isinstance(error, _NotTrainable):
            _salvage_training(learner, explorers, error)
        _mark_untrainable(learner, error)
        return str(error)
    return None


class _NotTrainable(Untraceable):
    """The model cannot even be put in training mode as the original would be."""


def _changing_more(learner: Learner, assembler: Assembler, mode: bool) -> nn.Module | None:
    """A module whose `train(mode)` changes a weight, or an attribute that the results depend on."""
    inventory = learner.inventory
    read = learner.findings.baked | learner.findings.needed
    # What the modules that are not traced read is unknown.
    untraced = {id(each) for each in inventory.modules if not inventory.is_traced(each)}
    for module in inventory.modules:
        for its_mode, changed in assembler.switches[id(module)].changes:
            if its_mode == mode and (changed is None or changed in read or changed[0] in untraced):
                return module
    return None


def _check_eval(learner: Learner, assembler: Assembler) -> None:
    module = _changing_more(learner, assembler, False)
    if module is not None:
        raise UnsupportedError(
            f"the eval() of {learner.inventory.describe(module)} changes more than modes, which a "
            "file cannot repeat. Call eval() on the model before you save it."
        )


def _check_trainable(learner: Learner, assembler: Assembler) -> None:
    for each in learner.inventory.modules:
        blueprint = blueprint_of(each)
        if blueprint and blueprint.stored.untrainable:
            raise _NotTrainable(blueprint.stored.untrainable, each)
    module = _changing_more(learner, assembler, True)
    if module is not None:
        described = learner.inventory.describe(module)
        fault = f"the train() of {described} raises, or changes more than modes."
        raise _NotTrainable(fault, module)


def _places_at_fault(learner: Learner, error: Untraceable) -> list[Place]:
    """Modules of one class have one code, so all are at fault if one is."""
    places = learner.inventory.places
    return [place for place in places if type(place.module) is type(error.module)]


def _salvage_training(learner: Learner, explorers: Sequence[Explorer], error: Untraceable) -> None:
    """The modules that are not at fault, and have none below them that is, can still train."""
    at_fault = _places_at_fault(learner, error)
    before = learner.findings
    try:
        for explorer in explorers:
            explorer.explore_training(frozenset(place.path for place in at_fault))
    except (Untraceable, CaskError):
        learner.findings = before


def _mark_untrainable(learner: Learner, error: Untraceable) -> None:
    places = learner.inventory.places
    # The error's own text may have source code, or values of the example.
    location = f" ({error.location})" if error.location else ""
    reason = f"{learner.inventory.describe(error.module)} could not be traced in it{location}."
    reasons = {}
    for place in _places_at_fault(learner, error):
        reasons[id(place.module)] = reason
        while place.parent is not None:
            place = places[place.parent]
            reasons[id(place.module)] = reason
    learner.findings = learner.findings.without_training(reasons)
