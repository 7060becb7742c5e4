"""More TorchScript modules, in the form of those in `scripts.py`."""

import enum
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.cases import scripts
from tests.cases.scripts import forward_calls, freeze, script, trace

CASES: dict[str, Callable] = {}


def case(build):
    seeded = scripts.case(build)
    CASES[build.__name__] = scripts.CASES.pop(build.__name__)
    return seeded


@case
def traced_container_inputs():
    """Inputs in a tuple, a dict and a list of unequal tensors, called at other sizes and dtypes."""

    class Net(nn.Module):
        def forward(self, pair, named, ragged):
            total = pair[0].type_as(pair[1]) + pair[1] * named["gain"] + 0
            return total.expand(pair[1].shape).to(torch.float32), torch.cat(ragged) * total.size(0)

    def inputs(n, dtype=torch.float32):
        return (
            (torch.randn(n).to(dtype), torch.randn(n)),
            {"gain": torch.randn(1)},
            [torch.randn(n), torch.randn(n + 3)],
        )

    calls = [inputs(2), inputs(5), inputs(1, torch.float64), inputs(2), inputs(7)]
    return trace(Net(), calls[0]), [("forward", args) for args in calls]


@case
def traced_python_numbers():
    """Tracing turns these into tensors that still promote dtypes as numbers do."""

    class Net(nn.Module):
        def forward(self, x):
            return x * 2.5, x.sum().half() * 2.5, x.sum().int() + 2, x * -0.0

    return trace(Net(), torch.arange(3)), forward_calls(torch.arange(4))


@case
def frozen_with_list_constants():
    class Net(nn.Module):
        empty: List[int]
        gaps: List[Optional[int]]

        def __init__(self):
            super().__init__()
            self.taps, self.empty, self.gaps = [torch.randn(2), torch.randn(2)], [], [1, None]
            self.table = {"a": (1.5, "b")}

        def forward(self, x, key: str):
            return torch.stack(self.taps)[int(x[0] > 0)] * self.table[key][0], self.empty, self.gaps

    return freeze(script(Net().eval())), [("forward", (torch.randn(2), "a"))]


class Counter:
    def __init__(self, start: int):
        self.count = start
        self.seen: List[Tensor] = []

    def __enter__(self) -> int:
        self.count += 1
        return self.count

    def __exit__(self, kind: Any, value: Any, trace: Any):
        self.count *= 2

    def __lt__(self, other: "Counter") -> bool:
        return self.count < other.count

    def merged(self, others: List["Counter"], extra: int = 1) -> "Counter":
        return Counter(self.count + others[0].count + extra)

    @property
    def doubled(self) -> int:
        return self.count * 2

    @staticmethod
    def zero() -> int:
        return 0


@case
def objects_and_with_blocks():
    """Objects as attributes, `with`, a class that names itself, and `no_grad`."""

    class Net(nn.Module):
        spare: Optional[Counter]

        def __init__(self):
            super().__init__()
            self.counter, self.spare = Counter(3), None
            self.counter.seen.append(torch.ones(2))
            self.w = nn.Parameter(torch.ones(2))

        def forward(self, x):
            with self.counter as n, torch.no_grad():
                y = x * n * self.w + self.counter.seen[0]
            order = sorted([self.counter.merged([Counter(1)]), Counter(Counter.zero())])
            return y, y.requires_grad, order[1].doubled

    return script(Net()), forward_calls(*torch.randn(2, 2))


@torch.jit._script.interface
class Stage(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


@case
def interfaces_and_fork():
    class Net(nn.Module):
        chosen: Stage

        def __init__(self):
            super().__init__()
            self.chosen, self.stages = nn.Linear(2, 2), nn.ModuleList([nn.ReLU(), nn.Tanh()])
            self.side = nn.Linear(2, 2)

        def forward(self, x, at: int):
            future = torch.jit._async.fork(self.side, x)
            stage: Stage = self.stages[at]
            return stage.forward(self.chosen.forward(x)) + torch.jit._async.wait(future)

    return script(Net()), [("forward", (torch.randn(2), at)) for at in (0, 1)]


class Colour(enum.Enum):
    RED = "rot"
    GREEN = "grün"


class Inner(NamedTuple):
    sizes: Tuple[int, int]
    names: Dict[str, List[int]]


class Outer(NamedTuple):
    inner: Inner
    weight: Tensor


@case
def nested_types():
    class Net(nn.Module):
        outer: Outer
        colours: List[Colour]

        def __init__(self):
            super().__init__()
            self.outer = Outer(Inner((1, 2), {"a": []}), torch.randn(2))
            self.colours = [Colour.GREEN, Colour.RED]

        def forward(self, colour: Colour, scale: complex = 1j, sizes: Tuple[int, int] = (3, 4)):
            found = [(c.value, c != colour) for c in self.colours]
            return self.outer, found, self.outer.weight * scale, sizes[1:], colour

    return script(Net()), forward_calls(Colour.RED, Colour.GREEN)


@case
def stock_layers():
    """Much of torch.nn's own scripted code: fast paths, warnings, packed sequences and `while`."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 8)
            self.encoder = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2
            )
            self.gru, self.norm = nn.GRU(8, 4, batch_first=True), nn.BatchNorm1d(3)

        def forward(self, ids):
            packed = pack_padded_sequence(self.encoder(self.table(ids)), torch.tensor([3, 2]), True)
            y = self.norm(pad_packed_sequence(self.gru(packed)[0], True)[0])
            while y.size(-1) < 16:
                y = F.interpolate(y, scale_factor=2.0, mode="linear")
                if y.size(-1) == 99:
                    break
            first, second = y.chunk(2, -1)
            values: List[List[float]] = F.max_pool1d(first - second, 2)[0].tolist()
            return values

    return script(Net().eval()), forward_calls(torch.randint(9, (2, 3)))


@case
def one_submodule_in_two_places():
    class Count(nn.Module):
        def __init__(self):
            super().__init__()
            self.n = 0

        def forward(self) -> int:
            self.n += 1
            return self.n

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = script(Count())
            self.c = Count()

        def forward(self):
            return self.a(), self.b(), self.c()

    return script(Net()), [("forward", ())] * 2
