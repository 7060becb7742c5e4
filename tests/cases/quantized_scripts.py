"""torch's legacy quantized modules as TorchScript, in the form of the cases in `scripts.py`."""

from typing import Callable

import torch
from torch import nn
from torch.ao import quantization

from tests.cases import scripts
from tests.cases.scripts import forward_calls, freeze, script, trace

CASES: dict[str, Callable] = {}


def case(build):
    seeded = scripts.case(build)
    CASES[build.__name__] = scripts.CASES.pop(build.__name__)
    return seeded


def static(example, *layers, per_channel=True):
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = (
        quantization.get_default_qconfig("x86") if per_channel else quantization.default_qconfig
    )
    quantization.prepare(model, inplace=True)(example)
    return quantization.convert(model)


def convolutions():
    x = torch.randn(2, 4, 6, 6)
    layers = [
        nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2),
        nn.ReLU(),
        nn.Flatten(2),
        nn.Conv1d(6, 2, 2, dilation=2, bias=False),
        nn.Linear(7, 3),
    ]
    return static(x, *layers), x


@case
def quantized_convolutions():
    model, x = convolutions()
    return script(model), forward_calls(x, x[:1])


@case
def quantized_trace():
    model, x = convolutions()
    return trace(model, x), forward_calls(x, x[:1])


@case
def quantized_and_frozen():
    """The packed weights are constants of the graph."""
    model, x = convolutions()
    return freeze(trace(model, x)), forward_calls(x)


@case
def quantized_transposed_and_3d():
    x = torch.randn(2, 2, 3, 4, 4)
    layers = [
        nn.Conv3d(2, 2, 2),
        nn.ConvTranspose3d(2, 2, 2),
        nn.Flatten(1, 2),
        nn.ConvTranspose2d(6, 2, 3, stride=2, padding=1, output_padding=1),
        nn.Flatten(2),
        nn.ConvTranspose1d(2, 1, 2, stride=2),
    ]
    return script(static(x, *layers, per_channel=False)), forward_calls(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, 2, bidirectional=True)
        self.gru = nn.GRU(6, 5)
        self.cell = nn.LSTMCell(5, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.cell(self.gru(self.lstm(x)[0])[0][-1])[0])


@case
def quantized_recurrent():
    model = quantization.quantize_dynamic(Recurrent())
    return script(model), forward_calls(torch.randn(5, 2, 4))


@case
def quantized_recurrent_trace():
    x = torch.randn(5, 2, 4)
    return trace(quantization.quantize_dynamic(Recurrent()), x), forward_calls(x)


@case
def quantized_to_16_bits():
    model = quantization.quantize_dynamic(Recurrent(), {nn.LSTM, nn.GRU, nn.Linear}, torch.float16)
    return script(model), forward_calls(torch.randn(5, 2, 4))


class Tables(nn.Module):
    def __init__(self, bag_config):
        super().__init__()
        self.words = nn.Embedding(9, 8)
        self.bags = nn.EmbeddingBag(9, 8, include_last_offset=True, mode="sum")
        self.words.qconfig = quantization.float_qparams_weight_only_qconfig
        self.bags.qconfig = bag_config

    def forward(self, ids, offsets):
        return self.words(ids), self.bags(ids, offsets)


def tables(bag_config):
    model = quantization.convert(quantization.prepare(Tables(bag_config).eval()))
    return script(model), [("forward", (torch.tensor([1, 8, 0, 3]), torch.tensor([0, 1, 4])))]


@case
def quantized_embeddings():
    return tables(quantization.float_qparams_weight_only_qconfig)


@case
def quantized_to_4_bits():
    return tables(quantization.float_qparams_weight_only_qconfig_4bit)
