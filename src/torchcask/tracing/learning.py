"""Checks the stored model against the original, case by case, and traces what it lacks."""

import enum
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from torch import nn

from torchcask.modules.building import Tree
from torchcask.modules.classes import Blueprint
from torchcask.modules.library import Library
from torchcask.modules.misses import Miss
from torchcask.operators.policy import Policy
from torchcask.tracing.assembling import Assembler
from torchcask.tracing.comparing import difference
from torchcask.tracing.findings import Findings, ModuleConflictError
from torchcask.tracing.inventory import Inventory
from torchcask.tracing.recorder import Trace, Untraceable
from torchcask.tracing.replacing import as_in_export
from torchcask.tracing.running import Case, Outcome, brief, run_case, run_traced
from torchcask.tracing.sandbox import Sandbox

# How often a model that draws from Python's or NumPy's generator must trace alike in eval mode.
_PYTHON_SEEDS = 32


class RestartError(Exception):
    """The rules for tracing have grown, so that the traces so far no longer hold."""


class WrongResult(Untraceable):
    """The stored code would give another result than the model. No case may pass that over."""


class Verdict(enum.Enum):
    KNOWN = enum.auto()  # The code was there already.
    LEARNED = enum.auto()
    REJECTED = enum.auto()  # The original raises.
    UNSUPPORTED = enum.auto()  # The loaded model will raise.


class Lesson(NamedTuple):
    verdict: Verdict
    outcome: Outcome | None = None  # of the original
    error: BaseException | None = None

    @property
    def holds(self) -> bool:
        return self.verdict in (Verdict.KNOWN, Verdict.LEARNED)


class Learner:
    def __init__(self, inventory: Inventory, assembler: Assembler) -> None:
        self.inventory = inventory
        self.findings = Findings()
        self._assembler = assembler
        self._original = inventory.sandbox
        self._built: tuple[Findings, Sandbox] | None = None
        self._classes: dict[bytes, type[nn.Module]] = {}

    @property
    def is_stateful(self) -> bool:
        """Whether the model keeps something between calls, such as a cache or a hidden state."""
        return self._original.had_python_state or bool(self.findings.written)

    @property
    def has_counters(self) -> bool:
        """Whether the model counts in a dict, a list or an array, where a trace does not see it."""
        return self._original.has_counters

    def has_code(self, case: Case) -> bool:
        """Whether the loaded model takes the case. Its result is not checked."""
        return isinstance(self._run_loaded(case), Outcome)

    def learn(self, case: Case) -> Lesson:
        """Raises `WrongResult` if the stored model disagrees with the original."""
        try:
            expected = run_case(self._original, case)
        except Exception as error:
            return Lesson(Verdict.REJECTED, error=error)
        before = self.findings
        found = self._run_loaded(case)
        # A size that the model uses as a plain number would need code for each of its values.
        is_fixed = isinstance(found, Miss) and found.is_fixed_size and case.is_made_up
        # Where the results differ, a trace may yet show the reason.
        is_right = isinstance(found, Outcome) and not difference(found.values, expected.values)
        if is_right:
            return Lesson(Verdict.KNOWN, expected)
        if not is_fixed:
            try:
                self.trace(case)
            except WrongResult:
                raise
            except Untraceable as error:
                if isinstance(found, Outcome):  # The loaded model would not raise.
                    raise WrongResult(str(error), error.module, error.location) from None
                return Lesson(Verdict.UNSUPPORTED, expected, error)
            found = self._run_loaded(case)
        if not isinstance(found, Outcome):
            self.findings = before
            fault = f"the stored code fails where the model does not ({brief(found)})"
            return Lesson(Verdict.UNSUPPORTED, expected, Untraceable(fault, self.inventory.root))
        self._compare(case, found, expected)
        is_new = self.findings.methods != before.methods
        return Lesson(Verdict.LEARNED if is_new else Verdict.KNOWN, expected)

    def learn_order(self, case: Case) -> None:
        """For a case whose dicts have another order than the example's."""
        ordered = self.inventory.rules.ordered_dicts
        if not ordered:
            try:
                self.learn(case)
            except WrongResult:
                ordered.add(case.example.target.path)
                raise RestartError from None

    def _compare(self, case: Case, found: Outcome, expected: Outcome) -> None:
        fault = difference(found.values, expected.values)
        if fault and expected.is_random:
            # On the route that a library takes for a trace, another kernel may draw the numbers.
            with as_in_export():
                fault = difference(found.values, run_case(self._original, case).values)
        if fault:
            shapes = [list(each.shape) for each in case.example.tensors()]
            raise WrongResult(
                f"{case.example.target.path} does something that a trace cannot follow, as in "
                f"NumPy or with state in Python. For inputs of shapes {shapes!r:.200}, {fault}.",
                self.inventory.root,
            )

    def trace(self, case: Case) -> None:
        trace = self._traced(case)
        if trace.uses_python_random is not None:
            self._check_python_random(case, trace, trace.uses_python_random)
        try:
            self.findings = self.findings.with_trace(trace)
        except ModuleConflictError as conflict:
            module = conflict.module
            inlined = self.inventory.rules.inlined
            if id(module) not in inlined and module is not self.inventory.root:
                inlined.add(id(module))  # Its caller may know the reason.
                raise RestartError from None
            raise WrongResult(
                f"{self.inventory.describe(module)} runs other code from one call to the next, for "
                "a reason that a trace cannot see, such as state in Python or NumPy.",
                module,
            ) from None
        # One call may read what only another writes.
        carried = (self.findings.needed & self.findings.written) - self.inventory.rules.state
        if carried:
            self.inventory.rules.state |= carried
            raise RestartError

    def _traced(self, case: Case, python_seed: int | None = None) -> Trace:
        rules = self.inventory.rules
        count = rules.count()
        try:
            return run_traced(self.inventory, case, python_seed)
        except Untraceable as error:
            if id(error.module) in rules.untold and not case.is_made_up:
                rules.told.add(id(error.module))
            raise
        finally:
            if rules.count() != count:
                raise RestartError

    def _check_python_random(self, case: Case, trace: Trace, module: nn.Module) -> None:
        """Some models draw in both modes, and use the number only in training."""
        seeds = range(_PYTHON_SEEDS)
        if case.training or any(self._traced(case, each).calls != trace.calls for each in seeds):
            raise WrongResult(
                f"{self.inventory.describe(module)} draws from the random generator of Python or "
                "NumPy, which a file cannot. Draw with torch.",
                module,
            )

    def _run_loaded(self, case: Case) -> Outcome | Exception:
        loaded = self._loaded()
        try:
            return run_case(loaded, case, is_loaded=True)
        except Exception as error:
            return error

    def _loaded(self) -> Sandbox:
        """What a load would give, on the original's own weights."""
        if self._built is None or self._built[0] is not self.findings:
            model, table, weights = self._assembler.assemble(self.findings)
            policy = Policy(each.name for each in model.operators)
            library = Library(model.operators, model.opset_version, model.torch_version, policy, {})
            classes = []
            for cls in model.classes:
                key = msgspec.json.encode(cls)
                if key not in self._classes:
                    self._classes[key] = Blueprint(replace(cls, untrainable=None), library).cls
                classes.append(self._classes[key])
            self._built = (self.findings, Sandbox(Tree(model, table, classes).finish(weights)))
        return self._built[1]
