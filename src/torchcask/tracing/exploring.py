"""Chooses the cases to check: the examples, and then other sizes, modes, dtypes and strides."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchcask.errors import CaskError, UnsupportedError, UsageError
from torchcask.schema.model import Usage
from torchcask.tracing.containers import leaves, map_outer
from torchcask.tracing.examples import Example
from torchcask.tracing.learning import Learner, Lesson, Verdict, WrongResult
from torchcask.tracing.recorder import Untraceable
from torchcask.tracing.running import Case, brief
from torchcask.tracing.sizes import Freedom, Size, resized
from torchcask.tracing.usages import Observation, describe_usage

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_AUTOCASTS = (torch.bfloat16, torch.float16)
_MOST_PAIRS = 12
_MOST_THRESHOLDS = 8
# A threshold is tried if it is at most this, or that many times the example's size.
_NEAR = 256
_NEAR_FACTOR = 4
_MOST_NUMBERS = 8  # of an example, that are tried with other values
_OTHER_NUMBERS = {int: (2, 3), float: (0.5, 0.25)}


# A size, and a value for it.
Change = tuple[Size, int]


class Explorer:
    """Explores around one example."""

    def __init__(self, learner: Learner, example: Example, freedom: Freedom) -> None:
        self._learner = learner
        self._case = Case(example, freedom)
        self._free: list[Change] = []  # each with another value that it has taken
        self._fixed: list[Size] = []  # while all other sizes stay as they are
        self._free_numbers: dict[int, Any] = {}  # another value for each, by its index
        self._observations: list[Observation] = []
        self._probes: list[Case] = []  # of other sizes, that hold
        self._distinct: list[Case] = []  # those of them that needed code of their own

    def _concerns(self, what: str) -> bool:
        return what in self._learner.findings.concerns

    def _made_up(self, example: Example) -> Case:
        return self._case._replace(example=example, is_made_up=True)

    def learn_example(self) -> None:
        lesson = self._learner.learn(self._case)
        if lesson.verdict is Verdict.REJECTED:  # It may call `torch.autograd.grad`.
            self._case = self._case._replace(has_gradients=True)
            lesson = self._learner.learn(self._case)
        _require(self._case, lesson)
        assert lesson.outcome
        self._observations.append(Observation.of(self._case.example, lesson.outcome.result))

    def explore_eval(self) -> None:
        self._find_free_sizes()
        self._explore_edges()
        if len(self._probes) == len(self._distinct):
            self._explore_values()
        self._explore_numbers()
        self._explore_order()
        if self._learner.is_stateful:
            self._explore_sequence(self._case)

    def _probe(self, changes: Sequence[Change]) -> Lesson:
        case = self._made_up(resized(self._case.example, changes))
        lesson = self._learner.learn(case)
        if lesson.holds and lesson.outcome:
            self._probes.append(case)
            self._observations.append(Observation.of(case.example, lesson.outcome.result))
            if lesson.verdict is Verdict.LEARNED:
                self._distinct.append(case)
        return lesson

    def _find_free_sizes(self) -> None:
        sizes = [size for size in self._case.freedom.sizes() if size.other_values()]
        all_far = [(size, size.other_values()[0]) for size in sizes]
        if len(sizes) > 1 and self._probe(all_far).holds:
            self._free = all_far
            return
        for size in reversed(sizes):  # The batch comes last, when an image is small already.
            self._explore_size(size)
        self._explore_pairs()
        self._free.sort(key=lambda change: min(change[0].axes))

    def _explore_size(self, size: Size) -> None:
        error = None
        for value in size.other_values():
            lesson = self._probe([*self._free, (size, value)])
            if lesson.holds:
                self._free.append((size, value))
                return
            error = error or lesson.error
        parts = size.parts()
        for part in parts:
            self._explore_size(part)
        if parts:
            return
        if size.must_be_free:
            raise UnsupportedError(
                f"`dynamic_shapes` leaves the size {size.name or size.value} free, and the model "
                f"does not: {error and brief(error)}. Make it static, or Dim.AUTO."
            )
        self._fixed.append(size)

    def _explore_pairs(self) -> None:
        """Two sizes may be free only together, as the lengths of a cache and of its mask are."""
        pairs = itertools.combinations(self._fixed, 2)
        apart = (pair for pair in pairs if _tensors_of(pair[0]).isdisjoint(_tensors_of(pair[1])))
        for pair in itertools.islice(apart, _MOST_PAIRS):
            changes = [(size, size.value + 1) for size in pair]
            if self._probe(changes).holds:
                self._free += [change for change in changes if change not in self._free]

    def _explore_edges(self) -> None:
        """Sizes of 1, together and alone, and odd ones: there a model most often branches."""
        ones = [(size, size.nearest(1)) for size, _ in self._free]
        if all(value == size.value for size, value in ones):
            ones_hold = True
        else:
            ones_hold = self._probe(ones).verdict is Verdict.KNOWN
        if ones_hold and not (self._distinct or self._concerns("size")):
            return
        larger = [(size, size.value if size.value > 1 else value) for size, value in self._free]
        edges = [[*larger, one] for one in ones if len(ones) > 1]
        edges.append([(size, size.nearest(value + 1)) for size, value in larger])
        edges += [[*larger, change] for change in self._across_thresholds()]
        if any(threshold > 2 for _, threshold in self._learner.findings.thresholds):
            # The size that was compared may be a fraction of these, as in a later stage.
            edges.append([(size, size.nearest(2 * size.value)) for size, _ in self._free])
        for changes in edges:
            if not self._learner.has_code(self._made_up(resized(self._case.example, changes))):
                self._probe(changes)

    def _across_thresholds(self) -> list[Change]:
        """For each number nearby that a free size was compared with, the values around it."""
        changes: list[Change] = []
        for compared, threshold in sorted(self._learner.findings.thresholds):
            for size, _ in self._free:
                if compared == size.value and 2 < threshold <= max(_NEAR, _NEAR_FACTOR * compared):
                    beyond = threshold + 1 if threshold >= compared else threshold - 1
                    changes += [(size, size.nearest(each)) for each in (threshold, beyond)]
        return changes[:_MOST_THRESHOLDS]

    def _explore_values(self) -> None:
        """No probe has shown that the example's code also holds for other values."""
        redrawn = self._made_up(resized(self._case.example, ()))
        tensors = self._case.example.tensors()
        verdict = self._learner.learn(redrawn).verdict
        # Where the example has one tensor twice, the redrawn one has two.
        is_alike = len(set(map(id, tensors))) == len(tensors)
        if verdict is Verdict.UNSUPPORTED or (verdict is Verdict.LEARNED and is_alike):
            raise Untraceable(
                f"{redrawn.example.target.path} runs other code for other values of its inputs, "
                "as when it loops over what `nonzero` has found.",
                self._learner.inventory.root,
            )

    def _explore_numbers(self) -> None:
        example = self._case.example
        values = [value for _, value in leaves((example.args, example.kwargs))]
        numbers = [index for index, value in enumerate(values) if type(value) in _OTHER_NUMBERS]
        for index in numbers[:_MOST_NUMBERS]:
            value = values[index]
            other = next(each for each in _OTHER_NUMBERS[type(value)] if each != value)
            changed = _with_number(example, numbers.index(index), other)
            if self._learner.learn(self._made_up(changed)).holds:
                self._free_numbers[numbers.index(index)] = other

    def _explore_order(self) -> None:
        """A loaded model takes a dict's items by key, which is wrong if the model loops over it."""
        example = self._case.example
        args, kwargs = _reversed_dicts(example.args), _reversed_dicts(list(example.kwargs.values()))
        pairs = list(zip(example.kwargs, kwargs, strict=True))
        # The order of the keywords shows only in `**kwargs`.
        named = {each.name for each in example.parameters(self._learner.inventory.root)}
        others = [pair for pair in pairs if pair[0] not in named]
        pairs = [pair for pair in pairs if pair[0] in named] + others[::-1]
        reordered = Example(example.target, args, dict(pairs))
        if list(map(id, reordered.tensors())) != list(map(id, example.tensors())):
            self._learner.learn_order(self._made_up(reordered))

    def _explore_sequence(self, case: Case) -> None:
        """Each call may find what an earlier one has left."""
        if self._learner.has_counters:
            self._learner.learn(case._replace(is_aged=True, is_made_up=True))
        others = tuple(probe.example for probe in self._probes)
        alike = (case.example, resized(case.example, ()))
        for earlier in (alike, (*others, case.example, *others[::-1])):
            lesson = self._learner.learn(case._replace(earlier=earlier, is_made_up=True))
            if lesson.verdict is Verdict.UNSUPPORTED and lesson.error and earlier is alike:
                raise lesson.error

    def explore_training(self, in_eval: frozenset[str] = frozenset()) -> None:
        """Raises `Untraceable` if there can be no code for training mode."""
        learner = self._learner
        bases = (self._case, *self._probes, self._case._replace(has_gradients=True))
        cases = [case._replace(training=True, in_eval=in_eval) for case in bases]
        # Batch normalization cannot train on a single value.
        lessons = ((case, learner.learn(case)) for case in cases)
        first = next((pair for pair in lessons if pair[1].verdict is not Verdict.REJECTED), None)
        if first is None:
            error = learner.learn(cases[0]).error
            fault = f"the model fails on the example ({error and brief(error)})."
            raise Untraceable(fault, learner.inventory.root)
        case, lesson = first
        _require(case, lesson)
        probes = [each for each in self._probes if each.example is not case.example]
        for number, each in enumerate(self._distinct or probes[:1]):
            each = each._replace(training=True, in_eval=in_eval)
            if number == 0:
                learner.learn(each)
            else:
                with _skipping_failures():
                    learner.trace(each)
        if self._learner.is_stateful:
            self._explore_sequence(case)
        for paths in () if in_eval else self._mixed_modes():
            mixed = case._replace(in_eval=paths, is_made_up=True)
            if not learner.has_code(mixed):
                learner.learn(mixed)

    def _mixed_modes(self) -> Iterator[frozenset[str]]:
        """A module in one mode may give a submodule in the other what it has not yet seen."""
        places = self._learner.inventory.places
        readers = self._learner.findings.mode_readers
        levels: list[int] = []  # for each place, how many of it and its ancestors read a mode
        for place in places:
            above = 0 if place.parent is None else levels[place.parent]
            levels.append(above + (id(place.module) in readers))
        for parity in (0, 1) if max(levels) > 1 else ():
            pairs = zip(places, levels, strict=True)
            yield frozenset(place.path for place, level in pairs if level % 2 == parity)

    def explore_conditions(self, training: bool) -> None:
        """Traces the other sides of branches on dtypes, gradients, strides and options."""
        if self._concerns("grad"):
            # An ordinary call has gradients on, so there must be code for that.
            case = self._case._replace(training=training, has_gradients=True)
            lesson = self._learner.learn(case)
            if lesson.verdict is Verdict.UNSUPPORTED:
                _require(case, lesson)
        for base in (self._case, *self._distinct):
            for case in self._conditions(base._replace(training=training, is_made_up=True)):
                with _skipping_failures():
                    self._learner.trace(case)

    def _conditions(self, case: Case) -> Iterator[Case]:
        if self._concerns("options"):
            yield case._replace(omits_options=True)
        if self._concerns("inference"):
            yield case._replace(is_inference=True, has_gradients=False)
        gradients = (False, True) if self._concerns("grad") else (case.has_gradients,)
        for base in (case._replace(has_gradients=each) for each in gradients):
            if base.has_gradients != case.has_gradients:
                yield base
                yield base._replace(example=base.example.with_tensors(_with_gradient))
            if self._concerns("dtype"):
                own = {each.dtype for each in self._learner.inventory.root.parameters()}
                yield from (base._replace(dtype=each) for each in _FLOATS if {each} != own)
                yield from (base._replace(autocast=each) for each in _AUTOCASTS)
            if self._concerns("strides"):
                yield base._replace(example=base.example.with_tensors(_transposed_in_memory))

    def usage(self) -> Usage:
        example = self._case.example
        arguments = example.by_name(self._learner.inventory.root)
        free = [size for size, _ in self._free]
        return describe_usage(example, arguments, free, self._free_numbers, self._observations)


def _require(case: Case, lesson: Lesson) -> None:
    error = lesson.error
    if isinstance(error, Untraceable | CaskError):
        raise error
    if error:
        raise UsageError(
            f"{case.example.target.path} fails on the example ({brief(error)}). Give an example "
            "that it takes: a tuple of positional arguments, or a dict of keyword ones."
        ) from error


@contextlib.contextmanager
def _skipping_failures() -> Iterator[None]:
    """Where a trace fails the loaded model will raise, as the original most likely does."""
    try:
        yield
    except WrongResult:
        raise
    except Untraceable:
        pass


def _tensors_of(size: Size) -> set[int]:
    return {axis.tensor for axis in size.axes}


def _with_number(example: Example, index: int, number: Any) -> Example:
    counter = itertools.count()

    def change(value: Any) -> Any:
        return number if type(value) in _OTHER_NUMBERS and next(counter) == index else value

    return Example(example.target, *map_outer((example.args, example.kwargs), change))


def _reversed_dicts(value: Any) -> Any:
    if type(value) is dict:
        return {key: _reversed_dicts(item) for key, item in reversed(value.items())}
    return type(value)(map(_reversed_dicts, value)) if type(value) in (tuple, list) else value


def _with_gradient(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def _transposed_in_memory(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() < 2 or tensor.layout != torch.strided:
        return tensor
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)
