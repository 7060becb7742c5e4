"""What torch's own wheel ships: its export examples, and samples of every operator."""

import copy
import io
import itertools
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

import torchcask
from tests.support.small import saved
from tests.support.snapshots import frozen, properties

pytestmark = [pytest.mark.slow, pytest.mark.tools]
SHARDS = 12
# Their results are whatever was in memory.
UNINITIALIZED = ("empty", "new_empty", "resize_", "resize_as_")


def result(module, args, kwargs):
    args, kwargs = copy.deepcopy((args, kwargs))
    torch.manual_seed(0)
    return frozen(module(*args, **kwargs))


def round_trips(module, args, kwargs, compare=True, **options):
    """False if torch itself cannot export and run it."""
    try:
        ep = torch.export.export(module, *copy.deepcopy((args, kwargs)), **options)
        want = result(copy.deepcopy(ep).module(), args, kwargs)
    except Exception:
        return False
    data = saved(ep)
    loaded = torchcask.load_exported(io.BytesIO(data))
    assert properties(loaded) == properties(ep)
    assert saved(loaded) == data
    for each in (loaded.module(), torchcask.load(io.BytesIO(data))):
        got = result(each, args, kwargs)
        assert got == want or not compare
    return True


@pytest.mark.parametrize("strict", [False, True])
def test_export_examples(strict):
    from torch._export.db.case import SupportLevel
    from torch._export.db.examples import all_examples

    cases = [c for c in all_examples().values() if c.support_level == SupportLevel.SUPPORTED]
    held = [
        round_trips(
            c.model,
            c.example_args,
            c.example_kwargs,
            dynamic_shapes=c.dynamic_shapes,
            strict=strict,
        )
        for c in cases
    ]
    print(f"{sum(held)} of {len(held)} examples export and run")
    assert sum(held) > 0.8 * len(held)


class Sample(torch.nn.Module):
    """Calls the operator with the sample's tensors as inputs, and all else baked in."""

    def __init__(self, op, sample):
        super().__init__()
        self.call = [op.op, *pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))]

    def tensors(self):
        return tuple(leaf for leaf in self.call[1] if torch.is_tensor(leaf))

    def forward(self, *tensors):
        function, leaves, spec = self.call
        rest = iter(tensors)
        args, kwargs = pytree.tree_unflatten(
            [next(rest) if torch.is_tensor(v) else v for v in leaves], spec
        )
        return function(*args, **kwargs)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_operator_samples(shard):
    from torch.testing._internal.common_methods_invocations import op_db

    ops, held, faults = op_db[shard::SHARDS], [], []
    warnings.simplefilter("ignore")
    for op in ops:
        dtypes = sorted(op.supported_dtypes("cpu"), key=lambda d: (d != torch.float32, str(d)))
        samples = list(itertools.islice(op.sample_inputs("cpu", dtypes[0]), 60)) if dtypes else []
        for at in sorted({0, len(samples) // 2, len(samples) - 1}) if samples else ():
            module = Sample(op, samples[at])
            tensors = module.tensors()
            module.call[1] = [torch.empty(0) if torch.is_tensor(v) else v for v in module.call[1]]
            try:
                held += [op.full_name] * round_trips(
                    module, tensors, {}, not op.name.startswith(UNINITIALIZED)
                )
            except Exception as error:
                faults.append(f"{op.full_name} {at}: {type(error).__name__}: {str(error)[:300]}")
    print(f"{len(held)} samples of {len(set(held))} operators hold, of {len(ops)}")
    assert not faults, "\n".join(faults)
    assert len(set(held)) > 0.8 * len(ops)
