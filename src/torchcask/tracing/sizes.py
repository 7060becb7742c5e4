"""Which dimensions of an example may vary together, and examples of other sizes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchcask.errors import UsageError
from torchcask.tracing.containers import split, tensors_in
from torchcask.tracing.examples import Example

_SHORTEST_HALVED = 16  # From here on a smaller value is tried first, which saves time.
_MOST_AXES_TRIED_ALONE = 8


class Axis(NamedTuple):
    tensor: int  # among the example's
    dim: int


class Size(NamedTuple):
    """A number that some dimensions of the inputs are, or are computed from."""

    value: int
    axes: Mapping[Axis, Callable[[int], int]]
    name: str | None = None
    lower: float = 0
    upper: float = float("inf")
    must_be_free: bool = False

    def other_values(self) -> list[int]:
        """Values far from the example's, its neighbour, and 1, as far as the bounds allow."""
        smaller = [self.value // 2] if self.value >= _SHORTEST_HALVED else []
        clamped = map(self.nearest, (*smaller, 2 * self.value, self.value + 1, 1))
        return [each for each in dict.fromkeys(clamped) if each != self.value]

    def nearest(self, value: int) -> int:
        return int(min(max(value, self.lower), self.upper))

    def parts(self) -> list["Size"]:
        """Its dimensions may be equal only by chance."""
        by_dim: dict[object, dict[Axis, Callable[[int], int]]] = defaultdict(dict)
        are_alike = len({axis.dim for axis in self.axes}) == 1
        for axis, function in self.axes.items():
            by_dim[axis if are_alike else axis.dim][axis] = function
        if self.name or not 1 < len(by_dim) <= _MOST_AXES_TRIED_ALONE:
            return []
        return [self._replace(axes=axes) for axes in by_dim.values()]


def _itself(value: int) -> int:
    return value


class Freedom:
    """What the caller says of an example's sizes. Without `dynamic_shapes`, any may be free."""

    def __init__(self, example: Example, arguments: Mapping[str, Any], declared: Any) -> None:
        self._tensors = example.tensors()
        self._dims: dict[Axis, Any] = {}  # torch's `Dim` for each dimension that is not static
        self.is_declared = declared is not None
        if declared is not None:
            self._indices: dict[int, list[int]] = defaultdict(list)  # A tensor may be given twice.
            for index, tensor in enumerate(self._tensors):
                self._indices[id(tensor)].append(index)
            for name, spec in _by_name(declared, arguments).items():
                self._declare(name, arguments[name], spec)

    def _declare(self, path: str, value: Any, spec: Any) -> None:
        container = split(value)
        if spec is None or isinstance(value, int):
            return
        if isinstance(value, torch.Tensor) and isinstance(spec, dict | tuple | list):
            for dim, each in spec.items() if isinstance(spec, dict) else enumerate(spec):
                is_dim = each is None or isinstance(each, int) or hasattr(each, "min")
                if not (is_dim and isinstance(dim, int) and -value.dim() <= dim < value.dim()):
                    raise _misfit(f"{path}, dimension {dim!r},")
                if hasattr(each, "min") and _hint(each) != "STATIC":
                    for index in self._indices[id(value)]:
                        self._dims[Axis(index, dim % value.dim())] = each
        elif container and isinstance(spec, dict | tuple | list) and len(spec) == len(value):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            if isinstance(spec, dict) != isinstance(value, dict) or (
                isinstance(spec, dict) and spec.keys() != set(keys)
            ):
                raise _misfit(path)
            for key in keys:
                self._declare(f"{path}[{key!r}]", value[key], spec[key])
        else:
            raise _misfit(path)

    def _axes(self) -> Iterator[tuple[Axis, int]]:
        for index, tensor in enumerate(self._tensors):
            for dim, length in enumerate(tensor.shape):
                yield Axis(index, dim), length

    def sizes(self) -> list[Size]:
        """Dimensions of one length are taken to be one size, unless just one of them is first."""
        groups: dict[object, Size] = {}
        for axis, length in self._axes():
            dim = self._dims.get(axis)
            if dim is None and (self.is_declared or self._tensors[axis.tensor].is_sparse):
                continue
            root: Any = getattr(dim, "root", dim)
            function = getattr(dim, "fn", _itself)
            name = None if dim is None or _hint(dim) else root.__name__
            size = Size(
                value=_solved(function, length),
                axes={},
                name=name,
                lower=getattr(root, "min", None) or 0,
                upper=float(getattr(root, "max", None) or "inf"),
                must_be_free=dim is not None and _hint(dim) != "AUTO",
            )
            size = groups.setdefault(name or (axis.dim == 0, length, size.must_be_free), size)
            size.axes[axis] = function  # type: ignore[index]
        return [size for size in groups.values() if size.value]

    def check(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """In a trace this leaves the guards by which the loaded model checks its inputs."""
        if not self.is_declared:
            return
        tensors = tensors_in((tuple(args), kwargs))
        roots: dict[str, Any] = {}
        for axis, length in self._axes():
            found = tensors[axis.tensor].shape[axis.dim]
            dim = self._dims.get(axis)
            holds = int(found) == length if dim is None else _is_allowed(dim, found, roots)
            if not holds:
                raise UsageError(
                    f"dimension {axis.dim} of tensor {axis.tensor} in the example is {found}, "
                    "which `dynamic_shapes` does not allow. Change one of the two."
                )


def _is_allowed(dim: Any, found: Any, roots: dict[str, Any]) -> bool:
    is_bounded = dim.max is not None and float(dim.max) != float("inf")
    if (dim.min and found < dim.min) or (is_bounded and found > int(dim.max)):
        return False
    if _hint(dim):
        return True
    function = getattr(dim, "fn", _itself)
    name = getattr(dim, "root", dim).__name__
    if name not in roots and function is _itself:
        roots[name] = found
        return True
    return bool(found == function(roots.setdefault(name, _solved(function, found))))


def _solved(function: Callable[[int], int], length: Any) -> Any:
    """torch's derived dimensions are all linear."""
    return (length - function(0)) // (function(1) - function(0))


def _hint(dim: Any) -> str | None:
    """AUTO, DYNAMIC or STATIC, for a dimension that has no name."""
    return dim.type.name if hasattr(dim, "type") else None


def _by_name(declared: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(declared, tuple | list) and len(declared) >= len(arguments):
        return dict(zip(arguments, declared, strict=False))
    if isinstance(declared, dict):
        return {name: spec for name, spec in declared.items() if name in arguments}
    raise _misfit("the arguments")


def _misfit(what: str) -> UsageError:
    return UsageError(
        f"`dynamic_shapes` does not fit {what} of the example. Write it as for "
        "torch.export.export, such as {'x': {0: torch.export.Dim('batch')}}."
    )


def resized(example: Example, changes: Sequence[tuple[Size, int]]) -> Example:
    """The example cut or repeated to other sizes, and with other values."""
    lengths = {axis: rule(value) for size, value in changes for axis, rule in size.axes.items()}
    numbers = itertools.count()
    generator = torch.Generator().manual_seed(0)

    def change(tensor: torch.Tensor) -> torch.Tensor:
        index = next(numbers)
        new = tensor.detach()
        for dim, old_length in enumerate(tensor.shape):
            if Axis(index, dim) in lengths:
                positions = torch.arange(lengths[Axis(index, dim)], device=tensor.device)
                new = new.index_select(dim, positions % old_length)
        return _redrawn(new, generator).requires_grad_(tensor.requires_grad)

    return example.with_tensors(change)


def _redrawn(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Other values that are likely to be as valid: masks stay, and nothing leaves its range."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_complex():
        return tensor.clone()
    is_mask = bool(((tensor == 0) | (tensor == 1)).all())
    if tensor.is_floating_point() and not (is_mask and tensor.dim() <= 2):
        factors = torch.rand(tensor.shape, generator=generator, device="cpu") / 2 + 0.5
        return (tensor * factors.to(tensor.device)).to(tensor.dtype)
    return tensor.clone() if is_mask or not tensor.dim() else tensor.roll(1, -1)


def size_names(example: Example, free: Sequence[Size]) -> dict[Axis, str]:
    """Such as `batch`, `length`, `height` and `width`."""
    ranks = [tensor.dim() for tensor in example.tensors()]
    names: dict[Axis, str] = {}
    taken = {size.name for size in free}
    for size in free:
        chosen: dict[str, str] = {}  # A square image has one size, and two names for it.
        for axis, rule in size.axes.items():
            word = _word(axis.dim, ranks[axis.tensor])
            if size.name:
                factor = rule(1) - rule(0)
                scaled = size.name if factor == 1 else f"{factor}*{size.name}"
                names[axis] = f"{scaled} + {rule(0)}" if rule(0) else scaled
                continue
            if word not in chosen:
                numbered = (f"{word}_{number}" for number in itertools.count(2))
                chosen[word] = next(
                    each for each in itertools.chain([word], numbered) if each not in taken
                )
                taken.add(chosen[word])
            names[axis] = chosen[word]
    return names


def _word(dim: int, rank: int) -> str:
    if dim == 0:
        return "batch"
    if rank < 4:
        return "length"
    return {rank - 1: "width", rank - 2: "height", 1: "channels"}.get(dim, "depth")
