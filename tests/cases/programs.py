"""Small programs that are hard to save and load faithfully.

Each case takes no argument and returns `(exported_program, calls)`, where `calls` is a
list of `(args, kwargs)` to run in order. In a case named `refuses_*` the original program
rejects some of the later calls.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

CASES: dict[str, Callable] = {}
_MADE: dict[str, object] = {}
# Those of the cases' own operators, which a load must allow.
NAMESPACES = ["case_nested_numbers", "case_mixed_returns", "case_functionalized", "case_effects"]


def case(build: Callable) -> Callable:
    """Registers a case, and seeds every build of it."""

    @functools.wraps(build)
    def seeded():
        torch.manual_seed(0)
        return build()

    CASES[build.__name__] = seeded
    return seeded


def once(make: Callable):
    """Replaces a function by its first result, for process-wide registrations."""
    if make.__qualname__ not in _MADE:
        _MADE[make.__qualname__] = make()
    return _MADE[make.__qualname__]


def net(forward: Callable, **attributes) -> nn.Module:
    """A module with this forward and these parameters, buffers, children and constants."""
    module = type("Net", (nn.Module,), {"forward": forward, "__module__": __name__})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def traced(module: nn.Module, *inputs, **options):
    """Exports on the first input; an input is one argument or a tuple of arguments."""
    calls = [(args if type(args) is tuple else (args,), {}) for args in inputs]
    return torch.export.export(module, calls[0][0], **options), calls


# Weights: lazy views, aliasing and strides


@case
def conjugate_view_buffer():
    """A buffer whose conjugation is a flag, not yet applied to its bytes."""
    phase = nn.Buffer(torch.randn(4, dtype=torch.complex64).conj())
    m = net(lambda self, x: x * self.phase, phase=phase)
    return traced(m, torch.randn(4, dtype=torch.complex64))


@case
def negative_view_buffer():
    """A buffer whose negation is a flag, not yet applied to its bytes."""
    m = net(lambda self, x: x + self.shift, shift=nn.Buffer(torch._neg_view(torch.randn(4))))
    return traced(m, torch.randn(4))


@case
def buffer_aliases_non_persistent_buffer():
    """A write to a persistent buffer is read back through a non-persistent view."""

    def forward(self, x):
        self.total.add_(x)
        return self.head * 2

    total = torch.zeros(4)
    m = net(forward, total=nn.Buffer(total), head=nn.Buffer(total[:2], persistent=False))
    return traced(m, torch.randn(4), torch.randn(4))


@case
def tied_embedding_and_head():
    """One Parameter object under two names."""
    m = net(
        lambda self, ids: self.head(self.embed(ids)),
        embed=nn.Embedding(7, 4),
        head=nn.Linear(4, 7, bias=False),
    )
    m.head.weight = m.embed.weight
    return traced(m, torch.tensor([[1, 6, 0]]))


@case
def one_storage_two_dtypes():
    """A float buffer and an integer buffer over the same bytes."""
    values = torch.randn(4)
    m = net(
        lambda self, x: (x + self.values, self.bits & 255),
        values=nn.Buffer(values),
        bits=nn.Buffer(values.view(torch.int32)),
    )
    return traced(m, torch.randn(4))


@case
def complex_buffer_and_its_real_view():
    """A complex buffer and its view as pairs of reals."""
    z = torch.randn(3, dtype=torch.complex64)
    m = net(
        lambda self, x: (self.z * x, self.pairs.sum(-1) + x),
        z=nn.Buffer(z),
        pairs=nn.Buffer(torch.view_as_real(z)),
    )
    return traced(m, torch.randn(3))


@case
def parameters_sliced_from_one_block():
    """Overlapping slices of a block that none of them covers whole."""
    block = torch.randn(8, 3)
    m = net(
        lambda self, x: (x @ self.q.T) * (x @ self.k.T),
        q=nn.Parameter(block[1:4]),
        k=nn.Parameter(block[3:6]),
    )
    return traced(m, torch.randn(2, 3))


@case
def strided_and_expanded_buffers():
    """Transposed, stepped, expanded and self-overlapping buffers."""
    m = net(
        lambda self, x: x + self.turned + self.stepped + self.spread + self.windows,
        turned=nn.Buffer(torch.randn(3, 4).T),
        stepped=nn.Buffer(torch.randn(9, 7)[1::2, 1::2]),
        spread=nn.Buffer(torch.randn(3).expand(4, 3)),
        windows=nn.Buffer(torch.randn(6).unfold(0, 3, 1)),
    )
    return traced(m, torch.randn(4, 3))


@case
def channels_last_convolution():
    """Weights, input and a memory-format argument in channels-last order."""
    m = net(
        lambda self, x: self.conv(x).contiguous(memory_format=torch.channels_last),
        conv=nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
    )
    return traced(m, torch.randn(1, 3, 5, 5).to(memory_format=torch.channels_last))


@case
def empty_and_scalar_tensors():
    """Weights with no elements, in two dtypes, and weights with no dimensions."""
    m = net(
        lambda self, x: (torch.cat([x, self.rows]) * self.gain, self.ids + self.count),
        rows=nn.Parameter(torch.zeros(0, 3)),
        gain=nn.Parameter(torch.tensor(1.5)),
        ids=nn.Buffer(torch.zeros(2, 0, dtype=torch.int64)),
        count=nn.Buffer(torch.tensor(7)),
    )
    return traced(m, torch.randn(2, 3))


@case
def lifted_tensor_constants():
    """A tensor attribute, a list of tensors and a tensor literal in forward."""
    m = net(
        lambda self, x: x * self.mask + self.taps[1] + torch.tensor([1.0, -2.0, 0.5]),
        mask=torch.randn(3),
        taps=[torch.randn(3), torch.randn(3)],
    )
    return traced(m, torch.randn(2, 3))


@case
def frozen_integer_and_unused_parameters():
    """Trainable, frozen, integer and never-read parameters side by side."""
    m = net(
        lambda self, x: (x * self.live + self.fixed)[self.order],
        live=nn.Parameter(torch.randn(3)),
        fixed=nn.Parameter(torch.randn(3), requires_grad=False),
        order=nn.Parameter(torch.tensor([2, 0, 1]), requires_grad=False),
        spare=nn.Parameter(torch.randn(2)),
    )
    return traced(m, torch.randn(3))


# Weights: layouts, dtypes and subclasses


@case
def sparse_coo_buffer():
    """A coalesced COO matrix as a buffer."""
    edges = nn.Buffer(torch.randn(4, 4).relu().to_sparse())
    return traced(net(lambda self, x: torch.mm(self.edges, x), edges=edges), torch.randn(4, 2))


@case
def sparse_csr_buffer():
    """A CSR matrix as a buffer."""
    edges = nn.Buffer(torch.randn(4, 4).relu().to_sparse_csr())
    return traced(net(lambda self, x: torch.mm(self.edges, x), edges=edges), torch.randn(4, 2))


@case
def packed_fp4_buffer():
    """A buffer of four-bit floats, two to a byte."""
    packed = torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    m = net(lambda self, x: x + self.packed.view(torch.uint8), packed=nn.Buffer(packed))
    return traced(m, torch.randn(6))


@case
def everyday_dtypes():
    """One buffer in each long-standing dtype."""
    names = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "half",
        "bfloat16",
        "double",
        "cfloat",
        "cdouble",
    ]
    buffers = {f"b_{n}": nn.Buffer((torch.rand(3) * 90).to(getattr(torch, n))) for n in names}
    m = net(lambda self, x: [x * getattr(self, name) for name in buffers], **buffers)
    return traced(m, torch.randn(3))


@case
def float8_dtypes():
    """Every eight-bit float, as a buffer and as the target of a cast."""
    kinds = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"]
    dtypes = {kind: getattr(torch, f"float8_{kind}") for kind in kinds}

    def forward(self, x):
        return [(x * getattr(self, kind).float()).to(dtype) for kind, dtype in dtypes.items()]

    m = net(forward, **{k: nn.Buffer((torch.rand(3) + 1).to(d)) for k, d in dtypes.items()})
    return traced(m, torch.rand(3) + 1)


@case
def tensor_subclass_weight():
    """A weight is a wrapper subclass around integer codes, a scale and one setting."""

    @once
    def Scaled():
        class Scaled(torch.Tensor):
            def __new__(cls, codes, scale, zero):
                return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

            def __init__(self, codes, scale, zero):
                self.codes, self.scale, self.zero = codes, scale, zero

            def __repr__(self):
                return f"Scaled({tuple(self.shape)})"

            def __tensor_flatten__(self):
                return ["codes", "scale"], {"zero": self.zero}

            @classmethod
            def __tensor_unflatten__(cls, inner, context, size, stride):
                return cls(inner["codes"], inner["scale"], context["zero"])

            @classmethod
            def __torch_dispatch__(cls, op, types, args, kwargs=None):
                if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
                    return cls(op(args[0].codes), op(args[0].scale), args[0].zero)
                plain = [(a.codes - a.zero) * a.scale if isinstance(a, cls) else a for a in args]
                return op(*plain, **(kwargs or {}))

        # Importable by name, as a library's class would be.
        Scaled.__qualname__ = "Scaled"
        globals()["Scaled"] = Scaled
        return Scaled

    weight = Scaled(torch.randint(-8, 8, (3, 4), dtype=torch.int8), torch.rand(3, 1), 2)
    m = net(lambda self, x: F.linear(x, self.w), w=nn.Parameter(weight, requires_grad=False))
    return traced(m, torch.randn(2, 4))


# Arguments of operators


@case
def mixed_scalar_list():
    """One list argument holds both integers and floats."""
    m = net(lambda self, x, y: torch._foreach_add([x, y], [1, 2.5]))
    return traced(m, (torch.randn(2), torch.randn(3)))


@case
def nested_number_lists():
    """A custom operator takes ragged lists of lists of integers and of floats."""

    @once
    def library():
        lib = torch.library.Library("case_nested_numbers", "DEF")
        lib.define("mix(Tensor x, int[][] picks, float[][] gains) -> Tensor")

        def mix(x, picks, gains):
            pairs = zip(itertools.chain(*picks), itertools.chain(*gains), strict=True)
            return sum(x[i] * gain for i, gain in pairs)

        lib.impl("mix", mix, "CompositeExplicitAutograd")
        return lib

    def forward(self, x):
        return torch.ops.case_nested_numbers.mix(x, [[0, 2], [], [1]], [[0.5, 2], [], [-1.0]])

    return traced(net(forward), torch.randn(3, 2))


@case
def special_float_arguments():
    """NaN, both infinities, negative zero and a subnormal as scalar arguments."""

    def forward(self, x):
        values = [math.nan, math.inf, -math.inf, -0.0, 5e-324, 0.1 + 0.2]
        return [x.masked_fill(x > 0, v) for v in values], torch._foreach_mul([x] * 6, values)

    return traced(net(forward), torch.randn(6, dtype=torch.float64))


@case
def huge_integer_arguments():
    """Integers that a double cannot hold, up to both ends of int64."""
    m = net(lambda self, x: (x + (2**53 + 1), x.clamp(-(2**63), 2**63 - 1), x[1:]))
    return traced(m, torch.arange(4))


@case
def string_device_and_empty_list_arguments():
    """Strings, a device, a layout, a dtype and an empty list as arguments."""

    def forward(self, x):
        ones = torch.ones(3, device="cpu", layout=torch.strided, dtype=torch.float64)
        floored = torch.div(x, 0.3, rounding_mode="floor")
        return torch.einsum("ij,kj->ik", x, floored), x.amax([]) + ones

    return traced(net(forward), torch.randn(2, 3))


@case
def optional_tensor_lists_in_indexing():
    """Index lists with gaps, for both reading and writing."""

    def forward(self, x, i):
        y = x.clone()
        y[:, i] = 0.0
        return x[:, i, :, i], y

    return traced(net(forward), (torch.randn(2, 3, 2, 3), torch.tensor([2, 0])))


@case
def multi_output_ops_partly_used():
    """Operators return tuples and lists of which only some elements are read."""

    def forward(self, x):
        return x.topk(2).indices, x.split(2, dim=1)[1], torch.var_mean(x, 0)[1], x[:1].unbind()[0]

    return traced(net(forward), torch.randn(3, 6))


@case
def custom_op_with_mixed_returns():
    """A custom operator returns a tensor, an unread list and an absent optional."""

    @once
    def library():
        lib = torch.library.Library("case_mixed_returns", "DEF")
        lib.define("parts(Tensor x, *, Tensor? bias=None) -> (Tensor, Tensor[], Tensor?)")

        def parts(x, *, bias=None):
            return x + bias, [x * 2, x * 3], None

        lib.impl("parts", parts, "CompositeExplicitAutograd")
        return lib

    m = net(lambda self, x: torch.ops.case_mixed_returns.parts(x, bias=x.sin())[0])
    ep, calls = traced(m, torch.randn(3))
    return ep.run_decompositions({}), calls


@case
def random_operators():
    """Dropout and sampling must draw from the generator in the same order."""
    m = net(lambda self, x: F.dropout(x, 0.5) + torch.randn_like(x) + torch.randperm(8))
    return traced(m, torch.randn(8), torch.randn(8))


# Symbolic shapes and data-dependent values


@case
def derived_dimensions():
    """Input sizes are n, n + 1 and 2 * n for a bounded n."""
    n = Dim("n", min=3, max=20)
    m = net(lambda self, a, b, c: a + b[1:] + c[::2])
    inputs = [(torch.randn(k), torch.randn(k + 1), torch.randn(2 * k)) for k in (4, 3, 20)]
    return traced(m, *inputs, dynamic_shapes=[{0: n}, {0: n + 1}, {0: 2 * n}])


@case
def automatic_dimensions():
    """Dim.AUTO sizes go through a strided convolution and a flatten."""
    m = net(lambda self, x: self.conv(x).flatten(2), conv=nn.Conv2d(2, 3, 3, stride=2))
    shapes = [{0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}]
    return traced(m, torch.randn(2, 2, 9, 11), torch.randn(3, 2, 14, 7), dynamic_shapes=shapes)


@case
def dynamic_integer_input():
    """A Python integer argument stays symbolic, and a size is returned."""
    m = net(lambda self, x, n: (x.repeat(n), x.shape[0] * n))
    shapes = [{0: Dim.DYNAMIC}, Dim.DYNAMIC]
    return traced(m, (torch.randn(3), 4), (torch.randn(5), 2), dynamic_shapes=shapes)


@case
def symbolic_division_and_truncation():
    """True division, floor division, a remainder and truncation of a size."""

    def forward(self, x):
        n = x.shape[0]
        return x * (n / (n // 2)) + n % 3, x.new_ones(math.trunc(n * 1.5))

    return traced(net(forward), torch.randn(8), torch.randn(13), dynamic_shapes=[{0: Dim.AUTO}])


@case
def symbolic_round_and_ceil():
    """Output sizes come from round and math.ceil of a size."""

    def forward(self, x):
        n = x.shape[0]
        return x.new_ones(round(n * 0.7)), x.new_ones(math.ceil(n / 3))

    return traced(net(forward), torch.randn(9), torch.randn(14), dynamic_shapes=[{0: Dim.AUTO}])


@case
def symbolic_bool_output():
    """A comparison of a size is returned as a Python bool."""
    m = net(lambda self, x: (x + 1, x.shape[0] > 4))
    return traced(m, torch.randn(6), torch.randn(3), dynamic_shapes=[{0: Dim.DYNAMIC}])


@case
def unbacked_nonzero():
    """Output sizes depend on the data, down to zero."""
    m = net(lambda self, x: (x.nonzero(), x[x > 0].cumsum(0)))
    return traced(m, torch.randn(3, 3), torch.eye(3), torch.zeros(3, 3))


@case
def unbacked_integer_with_bounds():
    """An integer read out of a tensor is bounded by checks and used as a length."""

    def forward(self, x, length):
        n = length.item()
        torch._check(n >= 1)
        torch._check(n <= 5)
        return x.narrow(0, 0, n)

    return traced(net(forward), *[(torch.randn(6), torch.tensor(k)) for k in (3, 1, 5)])


@case
def unbacked_float():
    """A float read out of a tensor is used as a scalar."""
    return traced(net(lambda self, x: x * x.max().item()), torch.randn(4), torch.randn(4))


@case
def refuses_sizes_out_of_range():
    """Sizes beyond either declared bound, and a changed fixed size, are rejected."""
    inputs = [torch.randn(*shape) for shape in [(5, 2), (9, 2), (3, 2), (5, 3), (8, 2)]]
    m = net(lambda self, x: x.cos())
    return traced(m, *inputs, dynamic_shapes=[{0: Dim("n", min=4, max=8)}])


@case
def refuses_the_untraced_branch():
    """A guard on a relation between two sizes rejects the branch that was not traced."""

    def forward(self, x, y):
        return x.sum() + y.sum() if x.shape[0] > 2 * y.shape[0] else x.sum() - y.sum()

    inputs = [(torch.randn(a), torch.randn(b)) for a, b in [(9, 3), (7, 6), (12, 4)]]
    return traced(net(forward), *inputs, dynamic_shapes=[{0: Dim.AUTO}, {0: Dim.AUTO}])


# Higher-order operators and function transforms


@case
def cond_with_parameters():
    """The branches of a cond close over different weights."""

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda v: self.a(v), lambda v: self.b(v).tanh(), (x,))

    m = net(forward, a=nn.Linear(3, 2), b=nn.Linear(3, 2))
    return traced(m, torch.rand(3), -torch.rand(3))


@case
def while_loop_with_carried_state():
    """A loop whose trip count comes from an input."""

    def forward(self, steps, x):
        return torch.while_loop(lambda n, v: n > 0, lambda n, v: (n - 1, v * self.w), (steps, x))

    m = net(forward, w=nn.Buffer(torch.randn(3)))
    return traced(m, *[(torch.tensor(k), torch.randn(3)) for k in (2, 5, 0)])


@case
def map_over_rows():
    """A map over the leading dimension with an extra operand."""
    from torch._higher_order_ops.map import map as map_rows

    m = net(lambda self, xs, y: map_rows(lambda row, b: (row * b).relu(), xs, y))
    return traced(m, (torch.randn(3, 2), torch.randn(2)))


@case
def scan_with_carry():
    """A scan returns both its last carry and its stacked outputs."""
    from torch._higher_order_ops.scan import scan

    m = net(lambda self, h, xs: scan(lambda c, x: (c * 0.5 + x, c - x), h, xs))
    return traced(m, (torch.randn(2), torch.randn(4, 2)))


@case
def autocast_region():
    """Part of the graph runs under bfloat16 autocast."""

    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = self.layer(x)
        return y, y.float() + 1

    return traced(net(forward, layer=nn.Linear(4, 4)), torch.randn(2, 4))


@case
def no_grad_region():
    """Part of the graph runs without gradients, with an autocast region inside."""

    def forward(self, x):
        with torch.no_grad():
            with torch.autocast("cpu", enabled=False):
                norm = self.w.norm()
            scale = 1 / norm
        return x * self.w * scale

    return traced(net(forward, w=nn.Parameter(torch.randn(3))), torch.randn(3))


@case
def auto_functionalized_custom_op():
    """A custom operator that writes to its argument, after functionalization."""

    @once
    def bump():
        @torch.library.custom_op("case_functionalized::bump", mutates_args=["total"])
        def bump(total: torch.Tensor, x: torch.Tensor, gain: float) -> None:
            total.add_(x * gain)

        return bump

    def forward(self, x):
        bump(self.total, x, 0.5)
        return self.total + 1

    m = net(forward, total=nn.Buffer(torch.zeros(3)))
    ep, calls = traced(m, torch.randn(3), torch.randn(3))
    return ep.run_decompositions(), calls


@case
def effect_token():
    """An ordered side effect threads a token through the graph."""

    @once
    def library():
        from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

        lib = torch.library.Library("case_effects", "DEF")
        lib.define("note(Tensor x) -> Tensor")
        lib.impl("note", lambda x: x + 1, "CompositeExplicitAutograd")
        _register_effectful_op(torch.ops.case_effects.note.default, _EffectType.ORDERED)
        return lib

    ep, calls = traced(net(lambda self, x: torch.ops.case_effects.note(x) * 2), torch.randn(3))
    return ep.run_decompositions(), calls


@case
def flex_attention_score_mod():
    """Flex attention with a score function that reads positions."""
    from torch.nn.attention.flex_attention import flex_attention

    def forward(self, q, k, v):
        return flex_attention(q, k, v, score_mod=lambda s, b, h, i, j: s - 0.1 * (i - j).abs())

    return traced(net(forward), tuple(torch.randn(1, 2, 8, 16) for _ in range(3)))


@case
def flex_attention_captured_buffer():
    """Flex attention whose score function reads a per-head buffer."""
    from torch.nn.attention.flex_attention import flex_attention

    def forward(self, x):
        return flex_attention(x, x, x, score_mod=lambda s, b, h, i, j: s * self.slopes[h])

    return traced(net(forward, slopes=nn.Buffer(torch.rand(2))), torch.randn(1, 2, 4, 16))


@case
def vmap_in_forward():
    """A vmap leaves Python-level batching calls in the graph."""
    m = net(lambda self, x: torch.vmap(lambda row: row.dot(self.w))(x), w=nn.Buffer(torch.randn(3)))
    return traced(m, torch.randn(4, 3))


# Mutation, lowering and whole layers


@case
def cache_buffer_mutation():
    """A cache and its cursor advance with every call."""

    def forward(self, x):
        self.cache.index_copy_(0, self.cursor, x[None])
        self.cursor.add_(1)
        return self.cache.sum(0)

    m = net(
        forward,
        cache=nn.Buffer(torch.zeros(4, 2), persistent=False),
        cursor=nn.Buffer(torch.zeros(1, dtype=torch.int64)),
    )
    return traced(m, *[torch.randn(2) for _ in range(3)])


@case
def functionalized_input_and_buffer_mutation():
    """Writes to an input and to a buffer become extra outputs of the graph."""

    def forward(self, x, y):
        x[1:].mul_(2)
        self.seen.add_(y)
        return x + self.seen

    m = net(forward, seen=nn.Buffer(torch.zeros(3)))
    ep, calls = traced(m, *[(torch.randn(3), torch.randn(3)) for _ in range(2)])
    return ep.run_decompositions(), calls


@case
def batch_norm_in_training():
    """Running statistics change with every call."""
    m = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3)).train()
    return traced(m, *[torch.randn(4, 2, 5) for _ in range(3)])


@case
def recurrent_layers():
    """A bidirectional two-layer LSTM feeds a GRU."""

    def forward(self, x):
        y, state = self.lstm(x)
        return self.gru(y)[0], state

    m = net(forward, lstm=nn.LSTM(2, 3, 2, bidirectional=True), gru=nn.GRU(6, 2))
    return traced(m, torch.randn(3, 2, 2))


@case
def core_aten_transformer_layer():
    """A transformer layer with a dynamic length, lowered to core ATen."""
    m = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True).eval()
    inputs = torch.randn(2, 5, 8), torch.randn(2, 3, 8)
    ep, calls = traced(m, *inputs, dynamic_shapes=[{1: Dim.DYNAMIC}])
    return ep.run_decompositions(), calls


@case
def joint_forward_backward():
    """One graph returns a loss and the gradients of the parameters."""
    from torch.export.experimental import _export_forward_backward
    from torch.utils._pytree import tree_structure

    m = net(lambda self, x: self.layer(x).square().mean(), layer=nn.Linear(3, 2))
    ep, calls = traced(m, torch.randn(4, 3))
    joint = _export_forward_backward(ep)
    # The output structure still describes the loss alone; widen it so that module() runs.
    joint.module_call_graph[0].signature.out_spec = tree_structure(("loss", "weight", "bias"))
    return joint, calls


@case
def strict_export_with_weight_norm():
    """A parametrized weight, traced in strict mode."""
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    return traced(nn.Sequential(layer, nn.GELU("tanh")), torch.randn(2, 3), strict=True)


# Structure of inputs and outputs


@case
def keyword_and_nested_inputs():
    """Keyword arguments, given in either order, hold nested containers."""

    def forward(self, x, *, extras, bias):
        return {"sum": x + extras["pair"][0] * extras["pair"][1] + bias, "rest": [extras[7], ()]}

    x, a, b, c, bias = (torch.randn(2) for _ in range(5))
    extras = {"pair": [a, b], 7: c}
    calls = [((x,), {"extras": extras, "bias": bias}), ((x,), {"bias": a, "extras": extras})]
    return torch.export.export(net(forward), *calls[0]), calls


@case
def none_and_number_inputs_and_outputs():
    """None, numbers and an untouched input pass through; one result is returned twice."""

    def forward(self, x, nothing, count):
        y = x * count
        return None, y, y, x, 3, 2.5, True

    return traced(net(forward), (torch.randn(2), None, 4))


@case
def constant_string_output():
    """A string is one of the outputs."""
    return traced(net(lambda self, x: (x + 1, "done")), torch.randn(2))


@case
def dict_with_tuple_keys():
    """The input is a dict keyed by tuples."""
    m = net(lambda self, edges: edges["user", "item"] + edges["item", "user"])
    return traced(m, {("user", "item"): torch.randn(2), ("item", "user"): torch.randn(2)})


@case
def dict_with_enum_keys():
    """The output is a dict keyed by members of an importable enum."""

    @once
    def Side():
        globals()["Side"] = enum.Enum("Side", "LEFT RIGHT", module=__name__)
        return globals()["Side"]

    return traced(net(lambda self, x: {Side.LEFT: x + 1, Side.RIGHT: x - 1}), torch.randn(2))


@case
def unregistered_namedtuple_output():
    """The output is a namedtuple that nobody registered for serialization."""
    Result = collections.namedtuple("Result", "mean spread")
    return traced(net(lambda self, x: Result(x.mean(), x.std())), torch.randn(5))


@case
def structseq_output():
    """The named result of torch.max is returned as it is."""
    return traced(net(lambda self, x: torch.max(x, dim=1)), torch.randn(2, 3))


@case
def registered_dataclass_output():
    """The output is a registered dataclass with one field left at None."""

    @once
    def Prediction():
        cls = dataclasses.make_dataclass("Prediction", ["logits", ("loss", object, None)])
        torch.export.register_dataclass(cls, serialized_type_name="cases.Prediction")
        return cls

    return traced(net(lambda self, x: Prediction(x * 2)), torch.randn(3))


# Names and metadata


@case
def comma_in_module_name():
    """A submodule's name contains a comma."""
    m = net(lambda self, x: self.heads["a,b"](x), heads=nn.ModuleDict({"a,b": nn.Linear(2, 2)}))
    return traced(m, torch.randn(2))


@case
def semicolon_in_module_name():
    """A submodule's name contains a semicolon."""
    m = net(lambda self, x: self.heads["a;b"](x), heads=nn.ModuleDict({"a;b": nn.Linear(2, 2)}))
    return traced(m, torch.randn(2))


@case
def non_ascii_names():
    """A submodule, a buffer and an argument are named outside ASCII."""

    def forward(self, größe):
        return self.слой(größe) * self.重み

    return traced(
        net(forward, слой=nn.Linear(2, 2), 重み=nn.Buffer(torch.randn(2))), torch.randn(2)
    )


@case
def keyword_and_numeric_module_names():
    """Submodules are named with soft keywords and digits, an argument with a builtin."""
    # A hard keyword such as "class" breaks ExportedProgram.module() before any saving.
    layers = nn.ModuleDict({name: nn.Linear(2, 2) for name in ["match", "0", "007", "case"]})

    def forward(self, input):
        return sum(layer(input) for layer in self.layers.values())

    return traced(net(forward, layers=layers), torch.randn(2))


@case
def preserved_module_call_signature():
    """A submodule that is called twice keeps its call signature."""
    block = net(lambda self, x, *, gain: {"y": self.layer(x) * gain}, layer=nn.Linear(2, 2))
    m = net(lambda self, x: self.block(self.block(x, gain=x)["y"], gain=x)["y"], block=block)
    return traced(m, torch.randn(2), preserve_module_call_signature=("block",))


@case
def custom_node_metadata():
    """Every node, placeholders and output included, carries custom metadata."""
    ep, calls = traced(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.randn(2))
    for i, node in enumerate(ep.graph.nodes):
        node.meta["custom"] = {"handle": i, "tags": ["keep", node.op]}
    return ep, calls
