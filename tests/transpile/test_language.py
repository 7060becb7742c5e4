"""TorchScript's language without the JIT. Each function is compared with its scripted self."""

# ruff: noqa: UP006, UP007, UP035, UP045
import enum
import math
import warnings
from typing import Any, Dict, List, NamedTuple, Optional, Tuple, Union

import pytest
import torch
from torch import Tensor
from torch._awaits import _Await
from torch.jit._await import _awaitable, _awaitable_wait

import torchcask
from tests.cases.programs import net
from tests.support.small import loaded, script, trace
from tests.support.snapshots import frozen

X = torch.linspace(-1, 1, 6).view(2, 3)


def early_exits(n: int):
    seen: List[int] = []
    for i in range(n):
        if i == 1:
            continue
        j = 0
        while True:
            j += 1
            if j > i:
                break
            if i * j == 12:
                return seen, -1
            seen.append(i * j)
    return seen, n


def ranges(start: int, step: int):
    pairs = [(i, x) for i, x in enumerate(range(start, 0, step))]
    a, b = 1, 2
    for _, _x in zip(pairs, "abc"):  # noqa: B905
        a, b = b, a + b
    return pairs, a, b


def grow(items: List[int], table: Dict[str, List[int]]) -> None:
    items.append(len(items))
    table["grown"] = items


def aliases(n: int):
    items = [n]
    table = {"own": items}
    grow(items, table)
    table["grown"].append(7)
    first, *rest = (1.5, "a", items)
    return table, first, rest


def items_of_tensors(x: Tensor):
    number = x[0, 1].item()
    rows: List[List[float]] = x.tolist()
    flags: List[bool] = (x[0] > 0).tolist()
    empty = torch.tensor(torch.jit.annotate(List[int], []))
    return abs(number), -number, math.exp(number), rows, flags, empty, x.size(0) / 1


def dtypes_and_devices(x: Tensor, dtype: torch.dtype, device: torch.device):
    wide = torch.promote_types(dtype, x.dtype)
    made = torch.zeros(2, dtype=wide, device=device, layout=x.layout)
    return made, x.to(dtype), wide == x.dtype, torch.device("cpu", 0), x.dtype


def gradients(x: Tensor):
    leaf = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad([(leaf * leaf).sum()], [leaf], create_graph=True)
    assert slope is not None
    slope.sum().backward()
    return slope.detach(), leaf.grad


def refinement(value: Any, other: Union[List[int], Dict[str, float], None]):
    found = ""
    if isinstance(value, bool):
        found = "bool"
    elif isinstance(value, (int, float)):
        found = "number"
    elif torch.jit.isinstance(value, Tuple[int, str]):
        found = value[1]
    elif torch.jit.isinstance(value, List[str]):
        found = "-".join(value)
    if torch.jit.isinstance(other, Dict[str, float]):
        found += str(other)
    return found


def conversions(scale: float, sizes: List[int], pair: Tuple[float, bool], bias: Optional[float]):
    return str(scale), sizes + [1], pair, bias  # noqa: RUF005


def percents(n: int):
    return "%d of %s" % (n, "all"), "layer%s" % (n,), "%s" % [n]  # noqa: UP031


def counted(log: List[int]) -> int:
    log.append(len(log))
    return len(log)


def awaits():
    log: List[int] = []
    later: _Await[int] = _awaitable(counted, log)
    before = len(log)
    return before, _awaitable_wait(later), _awaitable_wait(later)


class Point(NamedTuple):
    x: float
    y: float


class Speed(enum.Enum):
    SLOW = 0.5
    FAST = 2.0


def moved(point: Point, speed: Speed, turns: int = 1):
    factor = speed.value if speed != Speed.SLOW else 0.0
    return Point(point.y * factor, point.x * turns), speed


CALLS = {
    early_exits: [(0,), (4,), (9,)],
    ranges: [(7, -2), (0, 1), (-3, 1)],
    aliases: [(3,)],
    items_of_tensors: [(X.double() / 7,)],
    dtypes_and_devices: [(X, torch.float64, "cpu"), (X, torch.int32, torch.device("cpu"))],
    gradients: [(X,)],
    refinement: [(True, None), (2, [1]), ((1, "a"), {"k": 2.0}), (["a", "b"], None), (X, None)],
    conversions: [(2, (3, 4), [1, 0], 3), (0.1, X.shape, (1.5, True), None)],
    percents: [(3,)],
    awaits: [()],
    moved: [(Point(1.0, 2.0), Speed.FAST), ((3, 4), Speed.SLOW)],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("function", CALLS)
def test_a_function_gives_what_it_did(function, jit):
    original = script(function)
    module = loaded(original, jit=jit)
    for args in CALLS[function]:
        assert frozen(module(*args)) == frozen(original(*args))


@pytest.mark.parametrize("jit", [True, False])
def test_a_function_keeps_its_keywords_and_a_traced_one_loads(jit):
    module = loaded(script(moved), jit=jit)
    assert module(speed=Speed.FAST, point=Point(1.0, 2.0), turns=3) == ((4.0, 3.0), Speed.FAST)
    traced = loaded(trace(lambda a, b: a.relu() @ b.t(), (X, X)), jit=jit)
    assert torch.equal(traced(X, -X), X.relu() @ -X.t())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("2", [1], (1.0, True), None), "'scale' must be of type float"),
        ((2.0, [1.5], (1.0, True), None), r"'sizes' must be of type List\[int\]"),
        ((2.0, [2**63], (1.0, True), None), "'sizes'"),
        ((2.0, [1], (1.0,), None), r"'pair' must be of type Tuple\[float, bool\]"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(args, message):
    with pytest.raises(torchcask.InputError, match=message):
        loaded(script(conversions), jit=False)(*args)


class OwnError(Exception):
    pass


def failing(x: Tensor, how: str):
    with torch.no_grad():
        assert how != "assert", f"{x.size(0)} rows"
        if how == "value":
            raise ValueError(f"no {how} for {x.dim()}")
        if how == "own":
            raise OwnError("of its own")
        if how == "warn":
            warnings.warn("take care", stacklevel=2)
        return x * 2


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("assert", AssertionError, "^2 rows$"),
        ("value", ValueError, "^no value for 2$"),
        ("own", RuntimeError, "OwnError: of its own$"),
    ],
)
def test_a_scripts_own_errors_come_out_and_leave_its_with_blocks(how, error, message):
    with pytest.raises(error, match=message):
        loaded(script(failing), jit=False)(X, how)
    assert torch.is_grad_enabled()


def test_a_warning_comes_out():
    with pytest.warns(UserWarning, match="take care"):
        result = loaded(script(failing), jit=False)(X.clone().requires_grad_(), "warn")
    assert not result.requires_grad


def mixed_precision(x: Tensor):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        narrow = torch.mm(x, x.t())
    return narrow, torch.mm(x, x.t())


def test_autocast_blocks_cast():
    assert frozen(loaded(script(mixed_precision), jit=False)(X)) == frozen(mixed_precision(X))


class Tally:
    def __init__(self, count: int):
        self.count = count

    def __len__(self) -> int:
        return self.count


def doubled(tally: Tally) -> Tally:
    return Tally(len(tally) * 2)


def test_objects_go_in_and_come_out():
    module = loaded(script(doubled), jit=False)
    result = module(module(Tally(3)))
    assert (type(result).__name__, result.count, len(result)) == ("Tally", 12, 12)


def test_the_sizes_of_a_trace_stay_symbolic_through_a_file_of_torchs(tmp_path):
    def regroup(x):
        return x.reshape(x.size(0) * x.size(1) // 2, 2) / x.size(0), x.new_ones(x.size(1) + 1)

    traced = trace(net(lambda self, x: regroup(x)), torch.ones(4, 6))
    torch.jit._serialization.save(traced, tmp_path / "f.pt")
    torchcask.convert(tmp_path / "f.pt", tmp_path / "f.cask")
    x = torch.randn(5, 8)
    assert frozen(torchcask.load(tmp_path / "f.cask", jit=False)(x)) == frozen(regroup(x))
    assert frozen(torchcask.load_exported(tmp_path / "f.cask").module()(x)) == frozen(regroup(x))


def test_a_size_that_a_trace_changes_in_place_is_read_afterwards():
    def stretch(x):
        length = x.size(0)
        length += 3
        return x.new_ones(length)

    assert loaded(trace(stretch, X), jit=False)(torch.ones(4, 1)).shape == (7,)
