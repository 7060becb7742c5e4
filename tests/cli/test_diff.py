"""`diff` is right for any views, and reads each storage a bounded number of times."""

import io
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchcask
from tests.support.forging import forged, setting
from tests.support.processes import python
from tests.support.small import differences_between, export, saved, saved_state
from torchcask.cli.diff import differences
from torchcask.cli.line_diff import changed_lines

X = torch.ones(2)


class Counting(io.BytesIO):
    count = 0

    def read(self, size):
        self.count += size
        return super().read(size)


def holding(layout="cask", **tensors):
    buffers = {name: nn.Buffer(tensor) for name, tensor in tensors.items()}
    return Counting(saved(export(lambda self, x: x, X, **buffers), layout=layout))


def compared(old, new):
    return list(differences(torchcask.open(old), torchcask.open(new), lambda _: None))


@settings(max_examples=200)
@given(*[st.lists(st.sampled_from("abcdefgh"), max_size=12)] * 2)
def test_the_changed_lines_turn_the_old_into_the_new(old, new):
    lines = list(changed_lines(old, new, context=99))[1:]
    if old != new:
        assert [line[1:] for line in lines if line[0] != "+"] == old
        assert [line[1:] for line in lines if line[0] != "-"] == new


def test_one_change_among_many_lines_is_one_hunk():
    old = [f"line {number}" for number in range(50_000)]
    new = [*old[:9], "new", *old[10:]]
    assert list(changed_lines(old, new, 1)) == [
        "@@ -9,3 +9,3 @@", " line 8", "-line 9", "+new", " line 10",
    ]  # fmt: skip


@pytest.mark.parametrize("layout", ["cask", "zip-deflated"])
@pytest.mark.parametrize("views", ["rows", "columns", "transposed", "whole"])
def test_views_of_one_storage_are_compared_in_a_few_reads(views, layout):
    def split(block, is_new):
        if views == "transposed" and is_new:
            return {"w": block.t().contiguous().t()}
        parts = {"rows": block.chunk(100), "columns": block.chunk(100, 1)}.get(views, [block])
        return {f"w{at or ''}": part for at, part in enumerate(parts)}

    block = torch.randint(0, 9, (3000, 2000)).float()
    old = holding(layout, **split(block, False))
    block[3, 5] += 2
    block[-1, -1] += 0.5
    new = holding(layout, **split(block, True))
    counts = re.findall(
        r"(\d+) of [\d,]+ elements differ, by at most (\S+),", str(compared(old, new))
    )
    assert counts == ([("1", "2"), ("1", "0.5")] if views in ("rows", "columns") else [("2", "2")])
    assert max(old.count, new.count) < 1.5 * block.nbytes


def test_overlapping_views_are_compared_without_being_written_out():
    old, new = (holding(w=torch.tensor([1.0, n]).expand(2**40, 2)) for n in (2, 3))
    assert f"{2**40:,} of {2**41:,} elements differ" in compared(old, new)[1]
    sliding = setting("tensors", 0, 0, to=["view", "float32", [2**17] * 2, 0, [1, 1]])
    same, other = (holding(w=torch.full([2**18], n)).getvalue() for n in (1.0, 2.0))
    old, new, twin = (forged(data, manifest=sliding) for data in (same, other, same))
    assert "under its overlapping elements differ" in compared(old, new)[1]
    assert compared(forged(same, manifest=sliding), twin) == []


def test_a_new_tie_is_told_in_words():
    weight = torch.ones(3)
    files = saved_state({"a": weight, "b": weight.clone()}), saved_state({"a": weight, "b": weight})
    assert "b: tied to nothing -> a" in "\n".join(differences_between(*files))


def test_integers_that_a_double_cannot_tell_apart():
    old, new = (holding(w=torch.tensor([2**62 + n, -(2**62)])) for n in (3, 0))
    assert "1 of 2 elements differ, by at most 3," in compared(old, new)[1]


def test_a_large_storage_is_not_held_whole(tmp_path):
    block = torch.zeros(8192, 8192)
    (tmp_path / "a").write_bytes(holding(w=block).getvalue())
    (tmp_path / "b").write_bytes(holding(w=block.add_(1).t()).getvalue())
    code = """
        import torchcask
        from torchcask.cli.diff import differences
        a, b = map(torchcask.open, sys.argv[1:])
        print(len(list(differences(a, a, abs))), len(list(differences(a, b, abs))))
        peak = next(line for line in open("/proc/self/status") if "VmHWM" in line)
        print(int(peak.split()[1]) < 200_000)
    """
    assert python(code, tmp_path / "a", tmp_path / "b").split() == ["0", "2", "True"]
