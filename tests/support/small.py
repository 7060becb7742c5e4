"""Small programs, and short ways to send them through a file."""

import io

import pytest
import torch
from torch import nn

import torchcask
from tests.cases.programs import net
from torchcask.cli.diff import differences

FORMATS = [
    *(
        (layout, encoding)
        for layout in ("cask", "zip", "zip-deflated", "directory")
        for encoding in ("json", "protobuf")
    ),
    ("protobuf", "protobuf"),
]
LAYOUTS = ["cask", "zip", "zip-deflated", "directory", "protobuf"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
script, trace = torch.jit._script.script, torch.jit._trace.trace


def export(forward, *args, kwargs=None, dynamic_shapes=None, strict=False, **attributes):
    module = net(forward, **attributes)
    return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict)


def mlp(width=4, seed=0):
    """Takes `[batch, 4]`."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2)).eval()
    return torch.export.export(
        model, (torch.ones(3, 4),), dynamic_shapes=[{0: torch.export.Dim("batch", max=64)}]
    )


def saved(program, **options):
    torchcask.save(program, file := io.BytesIO(), **options)
    return file.getvalue()


def saved_state(state, **options):
    torchcask.save_state(state, file := io.BytesIO(), **options)
    return file.getvalue()


def loaded(program, **options):
    return torchcask.load(io.BytesIO(saved(program)), **options)


def reloaded(program, **options):
    return torchcask.load_exported(io.BytesIO(saved(program)), **options)


def both(program, **options):
    """The module from each loader."""
    return loaded(program, **options), reloaded(program, **options).module()


def converted(data, **options):
    torchcask.convert(io.BytesIO(data), dest := io.BytesIO(), **options)
    return dest.getvalue()


def pt2_of(ep):
    torch.export.save(ep, file := io.BytesIO())
    return file.getvalue()


def jit_of(module):
    torch.jit._serialization.save(module, file := io.BytesIO())
    return file.getvalue()


def differences_between(old, new):
    """The lines of `diff`, for the bytes of two files."""
    with torchcask.open(io.BytesIO(old)) as before, torchcask.open(io.BytesIO(new)) as after:
        return list(differences(before, after, lambda _: None))
