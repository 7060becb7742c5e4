"""Joins the traces of one method into code that branches where they part."""

from collections.abc import Callable

from msgspec.structs import replace

from torchcask.schema import model as m
from torchcask.schema.arguments import value_names

# These have no effect but their result.
_PURE = frozenset((
    m.SUBMODULE, m.MEMBER, m.VALUE, m.BUILD, m.SPLIT, m.FIELD,
    "Tensor.size", "Tensor.numel", "Tensor.stride", "torch.finfo", "torch.iinfo",
))  # fmt: skip
# A value may fit several patterns. Those that fewer values fit are tried first.
_GENERALITY = {"int": 1, "dtype": 1, "device": 1, "container": 1, "float": 2}


class ConflictError(Exception):
    """Two traces differ although their guards agree: the model saw something that we did not."""


def merge(old: m.Block, new: m.Block) -> m.Block:
    """`new` is one trace, and so has no branch."""
    if old.inputs != new.inputs:
        raise ConflictError
    steps: list[m.Step] = []
    for index, (known, found) in enumerate(zip(old.steps, new.steps, strict=False)):
        if isinstance(known, m.Call) and isinstance(found, m.Call):
            steps.append(_merge_calls(known, found))
            continue
        if (
            isinstance(known, m.Call)
            or not isinstance(found, m.Guard)
            or known.value != found.value
        ):
            raise ConflictError
        if isinstance(known, m.Guard):
            if known.pattern == found.pattern:
                steps.append(known)
                continue
            known = m.Branch(known.value, (m.Case(known.pattern, _rest(old, index)),), known.source)
        branch = _with_case(known, m.Case(found.pattern, _rest(new, index)))
        return m.Block(old.inputs, (*steps, branch), None)
    if len(old.steps) != len(new.steps) or old.result != new.result:
        raise ConflictError
    return m.Block(old.inputs, tuple(steps), old.result)


def _rest(block: m.Block, index: int) -> m.Block:
    return m.Block((), block.steps[index + 1 :], block.result)


def _merge_calls(old: m.Call, new: m.Call) -> m.Call:
    if old == new:
        return old
    if replace(old, blocks=()) != replace(new, blocks=()) or len(old.blocks) != len(new.blocks):
        raise ConflictError
    return replace(old, blocks=tuple(map(merge, old.blocks, new.blocks)))


def _with_case(branch: m.Branch, new: m.Case) -> m.Branch:
    blocks = {case.pattern: case.block for case in branch.cases}
    known = blocks.get(new.pattern)
    blocks[new.pattern] = merge(known, new.block) if known else new.block
    patterns = sorted(blocks, key=lambda pattern: _GENERALITY.get(pattern.kind, 0))
    return replace(branch, cases=tuple(m.Case(pattern, blocks[pattern]) for pattern in patterns))


def pruned(block: m.Block) -> m.Block:
    """Without the values that nothing uses, and the branches whose sides are alike."""
    steps = list(block.steps)
    result = block.result
    if steps and isinstance(steps[-1], m.Branch):
        branch = steps[-1]
        cases = tuple(replace(case, block=pruned(case.block)) for case in branch.cases)
        is_either_way = [case.pattern.kind for case in cases] == ["truth", "truth"]
        if is_either_way and cases[0].block == cases[1].block:
            steps[-1:] = cases[0].block.steps
            result = cases[0].block.result
        else:
            steps[-1] = replace(branch, cases=cases)
    live = set(value_names([result]))
    kept: list[m.Step] = []
    for step in reversed(steps):
        if isinstance(step, m.Call):
            if step.name not in live and _is_pure(step.function):
                continue
            if step.blocks:
                step = replace(step, blocks=tuple(map(pruned, step.blocks)))
        live.update(m.operands(step), *(inner.used_names() for inner in m.inner_blocks(step)))
        kept.append(step)
    return m.Block(block.inputs, tuple(reversed(kept)), result)


def _is_pure(function: str) -> bool:
    is_plain = function.startswith(("get.", "python.")) and function != "python.setitem"
    return is_plain or function in _PURE


def map_calls(block: m.Block, change: Callable[[m.Call], m.Call]) -> m.Block:
    """The block with `change` applied to each call, also to those of inner blocks."""
    steps: list[m.Step] = []
    for step in block.steps:
        if isinstance(step, m.Call):
            step = change(replace(step, blocks=tuple(map_calls(b, change) for b in step.blocks)))
        elif isinstance(step, m.Branch):
            cases = (replace(case, block=map_calls(case.block, change)) for case in step.cases)
            step = replace(step, cases=tuple(cases))
        steps.append(step)
    return replace(block, steps=tuple(steps))
