"""Small models that are hard to trace.

`CASES[name]()` returns `(model, examples)`. The model is in eval mode. The first example is the one
to save with, and the others have other sizes or values.
"""

import collections
import dataclasses
import enum
import math
import random
import threading

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

CASES = {}


def model(forward, name="Model", **attributes):
    """A module of a class of its own."""
    module = type(name, (nn.Module,), {"forward": forward})()
    for key, value in attributes.items():
        setattr(module, key, value)
    return module


def rows(*shapes):
    return [(torch.randn(shape),) for shape in shapes or ((1, 4), (3, 4), (2, 4))]


def sequences():
    return rows((1, 5, 4), (3, 7, 4), (2, 1, 4))


def images():
    return rows((1, 3, 8, 8), (3, 3, 12, 10), (2, 3, 8, 8))


def case(examples=rows):
    def register(build):
        def seeded():
            torch.manual_seed(0)
            return build().eval(), examples()

        CASES[build.__name__] = seeded
        return build

    return register


def linear():
    return nn.Linear(4, 4)


@case()
def only_torchs_layers():
    return nn.Sequential(linear(), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), linear())


@case(sequences)
def recurrent_layers():
    def forward(self, x):
        y, (hidden, _) = self.lstm(x)
        return self.head(self.gru(y)[0]) + hidden[-1].unsqueeze(1)

    lstm = nn.LSTM(4, 4, 2, batch_first=True, dropout=0.3)
    return model(forward, lstm=lstm, gru=nn.GRU(4, 4, batch_first=True), head=linear())


@case(sequences)
def packed_sequences():
    def forward(self, x):
        lengths = torch.full((x.shape[0],), x.shape[1])
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0])

    return model(forward, lstm=nn.LSTM(4, 4), head=linear())


@case(sequences)
def torchs_transformer():
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(1), x.device, x.dtype)
        return self.head(self.inner(x, x, tgt_mask=mask))

    inner = nn.Transformer(4, 2, 1, 1, 8, activation="gelu", batch_first=True)
    return model(forward, inner=inner, head=linear())


@case(images)
def sizes_in_python():
    def forward(self, x):
        _, channels, height, width = x.shape
        x = functional.pad(self.conv(x), (0, -width % 4, 0, max(0, 10 - height)))
        x = functional.interpolate(x, size=(height // 2, math.ceil(width / 3)))
        assert isinstance(height, int)
        return x.view(len(x), -1) * height**-0.5 / np.sqrt(channels) + min(x.shape[2:])

    return model(forward, conv=nn.Conv2d(3, 3, 3, padding=1))


@case(sequences)
def branches_on_sizes():
    def forward(self, x):
        x = self.head(x)
        if x.shape[1] > 1:
            x = x - x.mean(1, keepdim=True)
        return x * 2 if x.size(0) == 1 else x.flip(0)

    return model(forward, head=linear())


@case(sequences)
def squeezes_any_size_of_one():
    def forward(self, x):
        x = self.head(x).squeeze()
        return x.sum(0) if x.dim() == 3 else x

    return model(forward, head=linear())


@case()
def follows_dtypes():
    def forward(self, x):
        wide = x.float()
        y = self.head((wide / wide.norm(dim=-1, keepdim=True)).to(x.dtype))
        floor = torch.full_like(y, torch.finfo(y.dtype).min)
        if y.dtype == torch.float16:
            y = y.clamp(-1, 1)
        ones = torch.ones(x.shape[0], 1, dtype=self.head.weight.dtype, device=x.device)
        return torch.where(y > -100, y, floor).type_as(x) + ones, wide

    return model(forward, head=linear())


@case()
def compares_dtypes_by_identity():
    def forward(self, x):
        dtype = x.dtype
        return self.head(x) * (2 if dtype is torch.float32 else 3)

    return model(forward, head=linear())


@case()
def regions_without_gradients_or_autocast():
    def forward(self, x):
        with torch.no_grad():
            scale = self.other(x).abs()
            if x.shape[0] > 1:
                scale = scale + 1
        with torch.autocast(x.device.type, enabled=False):
            exact = x.float() @ x.float().T
        return self.head(x) * scale, exact

    return model(forward, other=linear(), head=linear())


@case()
def returns_its_input():
    def forward(self, x):
        same = self.skip(x)
        return self.head(self.drop(x)) + x * same + x.contiguous().to(x.dtype)

    return model(forward, skip=nn.Identity(), drop=nn.Dropout(), head=linear())


@case()
def tied_and_shared():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(self.again(x)) @ self.tied.weight

    shared = nn.Sequential(linear(), nn.Tanh())
    tied = linear()
    tied.weight = shared[0].weight
    layers = nn.ModuleList([shared, linear()])
    return model(forward, layers=layers, again=shared, tied=tied, head=linear())


@case()
def containers():
    def forward(self, x):
        for name, layer in self.named.items():
            x = layer(x) * self.scales[name]
        return self.layers[-1](self.layers[:1](x)) + sum(self.offsets)

    return model(
        forward,
        named=nn.ModuleDict({"b": linear(), "a": nn.GELU()}),
        scales=nn.ParameterDict({"a": torch.randn(4), "b": torch.randn(4)}),
        offsets=nn.ParameterList([torch.randn(4), torch.randn(4)]),
        layers=nn.Sequential(nn.Tanh(), linear()),
    )


@case(images)
def subclasses_of_layers():
    class Block(nn.Sequential):
        pass

    class Norm(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    class Scaled(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight * 2, bias)

    return Block(Scaled(3, 4, 1, bias=False), Norm(4), nn.Conv2d(4, 2, 3))


@case()
def parametrized_and_pruned():
    pruned = prune.l1_unstructured(linear(), "weight", 0.5)
    pruned.weight = pruned.weight.detach()  # or it could not be copied
    normalized = parametrizations.weight_norm(linear())
    return nn.Sequential(normalized, parametrizations.spectral_norm(linear()), pruned, linear())


@case()
def has_hooks():
    first = linear()
    first.register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    first.register_forward_hook(lambda _, __, out: out.tanh())
    return nn.Sequential(first, linear())


TABLE = torch.tensor([1.0, 2.0, 3.0, 4.0])


@case()
def constants():
    def forward(self, x):
        total = torch.Tensor([0.0])
        total += 1
        from_numpy = torch.from_numpy(np.arange(4)) + torch.tensor(np.ones(4, np.float32))
        return self.head(x) * TABLE + self.plain + self.listed[0] + from_numpy + total

    return model(forward, head=linear(), plain=torch.randn(4), listed=[torch.randn(4)])


@case()
def updates_buffers():
    def forward(self, x):
        if self.training:
            self.steps += 1
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return self.head(x - self.mean) * (self.steps + 1)

    steps, mean = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.zeros(4))
    return model(forward, head=linear(), steps=steps, mean=mean)


@case()
def masks_its_weight():
    def forward(self, x):
        self.inner.weight.data *= self.mask
        return self.head(self.inner(x))

    return model(forward, inner=linear(), head=linear(), mask=nn.Buffer(torch.eye(4)))


@case()
def keeps_a_hidden_state():
    def forward(self, x):
        y = self.head(x) if self.last is None else self.head(x) + self.last
        self.last = y.detach().mean(0)
        self.calls += 1
        return y * self.calls

    return model(forward, head=linear(), last=None, calls=0)


@case(sequences)
def caches_a_table():
    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.register_buffer("table", torch.arange(self.length).to(x.dtype), persistent=False)
        return self.head(x) + self.table[: x.shape[1], None]

    table = nn.Buffer(torch.arange(5.0), persistent=False)
    return model(forward, head=linear(), length=5, table=table)


@case()
def passes_values_by_attributes():
    def inner(self, x):
        self.penalty = x.square().mean()
        return x * self.count

    def forward(self, x):
        self.inner.count = x.shape[0]
        return self.inner(self.head(x)) + self.inner.penalty

    return model(forward, inner=model(inner, "Inner"), head=linear())


class Cache:
    def __init__(self):
        self.items = []


@case()
def passes_a_cache():
    def layer(self, x, cache, seen):
        cache.items.append(self.inner(x))
        seen.append(x)
        return torch.stack(cache.items).sum(0)

    def forward(self, x):
        cache, seen = Cache(), []
        for each in self.layers:
            x = each(x, cache=cache, seen=seen)
        return x + cache.items[0], seen

    layers = nn.ModuleList(model(layer, "Layer", inner=linear()) for _ in range(3))
    return model(forward, layers=layers)


@case()
def calls_other_methods():
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.drop, self.up = linear(), nn.Dropout(), linear()

        def encode(self, x):
            return functional.dropout(self.down(x), self.drop.p, self.training)

    def forward(self, x):
        return self.coder.up(nn.Softmax(dim=1)(self.coder.encode(x)))

    return model(forward, coder=Coder())


@case()
def keeps_its_backbone_in_eval():
    class Tuned(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    return Tuned(nn.Sequential(nn.Dropout(), linear()), nn.Dropout(), linear())


@case(lambda: [(torch.ones(1, 4),), (-torch.ones(3, 4),), (torch.ones(2, 4),)])
def cond():
    def forward(self, x):
        return self.head(torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * x.shape[0], (x,)))

    return model(forward, head=linear())


@case()
def vmap():
    def forward(self, x):
        return self.head(torch.vmap(lambda row: torch.outer(row, row).sum(0) + x[0])(x))

    return model(forward, head=linear())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x)
        context.scale = scale
        return x.round()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return -context.scale * gradient * (x.abs() < 1), None


@case()
def custom_gradient():
    def forward(self, x):
        return self.head(Reversed.apply(self.inner(x) * 3, 0.5))

    return model(forward, inner=linear(), head=linear())


@case()
def checkpointed():
    def forward(self, x):
        return self.head(checkpoint(self.inner, x, use_reentrant=False))

    return model(forward, inner=nn.Sequential(linear(), nn.Dropout()), head=linear())


@case()
def sizes_from_data():
    def forward(self, x):
        count = (x > 0).sum().item()
        torch._check(count >= 0)
        y = self.head(x)
        return y[x > 0].sum() + torch.ones(count).sum() + len(x.nonzero())

    return model(forward, head=linear())


def _scaled(x: torch.Tensor) -> torch.Tensor:
    return x * x.size(0)


@case()
def scripted_function():
    scaled = torch.jit._script.script(_scaled)
    return model(lambda self, x: scaled(self.head(x).float()), head=linear())


@case()
def operators():
    def forward(self, x):
        y = torch.ops.aten.add(torch.ops.aten.mul.Tensor(self.head(x), 2), x)
        y = y.clone()
        y[:, 0] = 1 - x[:, -1] ** 2
        spectrum = torch.fft.rfft(y.float()).abs().sum() + torch.linalg.norm(y.float())
        return torch.einsum("bi,bj->bij", y, y.max(1, keepdim=True).values) + spectrum

    return model(forward, head=linear())


@case()
def draws_in_python_and_uses_nothing():
    def forward(self, x):
        if not self.training and random.random() > 2:
            return x
        return self.head(x)

    return model(forward, head=linear())


@case()
def older_idioms():
    def forward(self, x):
        noise = torch.autograd.Variable(torch.FloatTensor(x.size()).normal_()).type_as(x)
        count = torch.LongTensor([x.size(0)]).type(torch.FloatTensor)
        y = self.head.to(x.device)(x + noise)
        return y * count.to(x.device).type(x.type()) / math.sqrt(x.size(0)) + int(len(x) * 1.5)

    return model(forward, head=linear())


@case()
def names_devices():
    def forward(self, x):
        on_host = torch.ones(4, device=torch.device("cpu"))
        return self.head(x) + on_host.to(torch.device(x.device), x.dtype)

    return model(forward, head=linear())


@case()
def drops_layers_at_a_rate_of_zero():
    def forward(self, x):
        return x if self.training and torch.rand([]) < self.rate else self.head(x)

    return model(forward, head=linear(), rate=0.0)


@case()
def samples_a_distribution():
    def forward(self, x):
        normal = torch.distributions.Normal(self.head(x), 1.0)
        return normal.log_prob(normal.rsample())

    return model(forward, head=linear())


@case()
def looks_up_by_a_size():
    def forward(self, x):
        assert type(x.shape[1]) is int or torch.compiler.is_compiling()
        return self.heads[f"width{x.shape[1]}"](x)

    return model(forward, heads=nn.ModuleDict({"width4": linear()}))


@case()
def freezes_a_layer_for_training():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            self[0].requires_grad_(not mode)
            return super().train(mode)

    return Frozen(linear(), linear())


Pair = collections.namedtuple("Pair", "first second")
Kind = enum.Enum("Kind", "SUM MEAN")


def structured_examples():
    return [
        {"batch": {"a": x, "b": [x + 1, Pair(x * 2, None)]}, "scale": scale, "kind": Kind.SUM}
        for (x,), scale in zip(rows(), (0.7, 1.5, 2), strict=True)
    ]


@case(structured_examples)
def structured_arguments():
    def forward(self, batch, scale, *, kind=Kind.MEAN, unused=None, **others):
        y = self.head(batch["a"] + batch["b"][0] + batch["b"][1].first) * scale
        return {"y": Pair(y, y.sum() if kind is Kind.SUM else y.mean()), "rows": y.shape[0]}

    return model(forward, head=linear())


@dataclasses.dataclass
class Posterior:
    parameters: torch.Tensor


@case()
def returns_an_object():
    inner = model(lambda self, x: Posterior(self.head(x)), "Encoder", head=linear())
    return model(lambda self, x: Posterior(self.inner(x).parameters * 2), inner=inner)


@case()
def has_what_cannot_be_copied():
    """Only a copy of the model is a problem, and `save` makes none."""

    class Lock:
        def __init__(self):
            self.lock = threading.Lock()

        def __deepcopy__(self, _):
            return self

    return model(lambda self, x: self.head(x), head=linear(), lock=Lock())
