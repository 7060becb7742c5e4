"""A file holds the program, the same each time, and nothing of its author's."""

import hashlib
import os
import struct
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.cases.programs import CASES, net
from tests.support.forging import records_of
from tests.support.processes import python
from tests.support.small import both, reloaded, saved, script, trace

EXAMPLE, HIDDEN = 1234.5678, 8765.4321


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        block = torch.full((64,), HIDDEN)
        block[8:40:2] = 1
        self.stepped, self.layer = nn.Buffer(block[8:40:2]), nn.Linear(16, 2)

    def forward(self, x):
        return self.layer(x * self.stepped)  # a telltale comment


@pytest.mark.parametrize("encoding", ["json", "protobuf"])
@pytest.mark.parametrize(
    "capture",
    [
        lambda x: torch.export.export(Model(), (x,)),
        lambda x: torch.export.export(Model(), (x,), strict=True).run_decompositions(),
        lambda x: trace(Model(), x),
        lambda x: script(Model()),
    ],
)
def test_no_example_value_unseen_byte_path_or_source_line(capture, encoding):
    data = saved(capture(torch.full((2, 16), EXAMPLE)), encoding=encoding)
    secrets = [
        struct.pack("f", EXAMPLE),
        struct.pack("f", HIDDEN),
        b"1234.5",
        b"telltale",
        b"self.layer(x",
        b"F.linear(",
        b"site-packages",
    ]
    for secret in (*secrets, os.path.dirname(__file__).encode(), sys.prefix.encode()):
        assert secret not in data


def test_the_example_value_of_a_dynamic_integer_is_not_kept():
    module = net(lambda self, x, n: x + n if n > 100 else x)
    ep = torch.export.export(
        module, (torch.ones(2), 271_828_183), dynamic_shapes=[None, Dim.DYNAMIC]
    )
    assert b"271828183" not in b"".join(records_of(saved(ep)).values())
    for loaded in (*both(ep), reloaded(ep).run_decompositions().module()):
        assert loaded(torch.ones(2), 500).tolist() == [501, 501]


def test_nor_is_it_where_a_guard_reads_a_stride():
    module = net(lambda self, x, n: x + n)
    ep = torch.export.export(
        module, (torch.ones(2), 271_828_183), dynamic_shapes=[None, Dim.DYNAMIC]
    )
    ep._guards_code.append("L['x'].stride()[0] + L['x'].storage_offset() == 1")
    assert b"271828183" not in b"".join(records_of(saved(ep)).values())


def test_two_processes_write_the_same_bytes(tmp_path):
    code = """
        import hashlib, io, sys
        sys.meta_path.pop(0)
        sys.path.insert(0, sys.argv[1])
        from tests.cases import programs, scripts
        from tests.support.small import saved
        known = programs.CASES | scripts.CASES
        cases = [(name, build) for name, build in known.items() if name in sys.argv[3:]]
        for name, build in cases[:: int(sys.argv[2])]:
            program = build()[0]
            for layout in "cask", "zip", "zip-deflated", "protobuf":
                print(name, layout, hashlib.sha256(saved(program, layout=layout)).hexdigest())
    """
    names = [
        "strict_export_with_weight_norm",
        "core_aten_transformer_layer",
        "no_grad_region",
        "unbacked_nonzero",
        "parameters_sliced_from_one_block",
        "flex_attention_captured_buffer",
        "cond_with_parameters",
        "traced_conv_net",
        "class_and_enum",
        "lstm",
        "module_containers",
    ]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    first, second = (
        sorted(python(code, root, order, *names, PYTHONHASHSEED=str(order % 7)).splitlines())
        for order in (1, -1)
    )
    assert first == second
    assert (
        f"no_grad_region cask {hashlib.sha256(saved(CASES['no_grad_region']()[0])).hexdigest()}"
        in first
    )
