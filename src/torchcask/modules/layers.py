"""The classes of torch.nn that come back as themselves. A file can name no other class."""

from typing import Any

from torch import nn
from torch.nn.modules import linear
from torch.nn.utils import parametrizations, parametrize

from torchcask.errors import VersionError

_NAMES = """
    AdaptiveLogSoftmaxWithLoss AlphaDropout BCELoss BCEWithLogitsLoss Bilinear CELU CTCLoss
    ChannelShuffle CosineEmbeddingLoss CosineSimilarity CrossEntropyLoss Dropout ELU Embedding
    EmbeddingBag FeatureAlphaDropout Flatten Fold FractionalMaxPool2d FractionalMaxPool3d GELU GLU
    GRU GRUCell GaussianNLLLoss GroupNorm Hardshrink Hardsigmoid Hardswish Hardtanh
    HingeEmbeddingLoss HuberLoss Identity KLDivLoss L1Loss LSTM LSTMCell LayerNorm LeakyReLU Linear
    LocalResponseNorm LogSigmoid LogSoftmax MSELoss MarginRankingLoss Mish Module ModuleDict
    ModuleList MultiLabelMarginLoss MultiLabelSoftMarginLoss MultiMarginLoss MultiheadAttention
    NLLLoss PReLU PairwiseDistance ParameterDict ParameterList PixelShuffle PixelUnshuffle
    PoissonNLLLoss RMSNorm RNN RNNCell RReLU ReLU ReLU6 SELU Sequential SiLU Sigmoid SmoothL1Loss
    SoftMarginLoss Softmax Softmax2d Softmin Softplus Softshrink Softsign SyncBatchNorm Tanh
    Tanhshrink Threshold Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder
    TransformerEncoderLayer TripletMarginLoss Unflatten Unfold Upsample UpsamplingBilinear2d
    UpsamplingNearest2d
"""
# Each of these has a class for one, two and three dimensions.
_FAMILIES = """
    AdaptiveAvgPool AdaptiveMaxPool AvgPool BatchNorm CircularPad ConstantPad Conv ConvTranspose
    Dropout InstanceNorm LPPool MaxPool MaxUnpool ReflectionPad ReplicationPad ZeroPad
"""
_PUBLIC = [*_NAMES.split(), *(f"{name}{rank}d" for name in _FAMILIES.split() for rank in (1, 2, 3))]

LAYERS: dict[str, type[nn.Module]] = {
    **{name: getattr(nn, name) for name in _PUBLIC if hasattr(nn, name)},
    "NonDynamicallyQuantizableLinear": linear.NonDynamicallyQuantizableLinear,
    "ParametrizationList": parametrize.ParametrizationList,
    "WeightNorm": parametrizations._WeightNorm,
    "SpectralNorm": parametrizations._SpectralNorm,
}
LAYER_NAMES = {cls: name for name, cls in LAYERS.items()}
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

# The attributes of every module. Most are empty tables of hooks.
_BLANK = vars(nn.Module())
_FLAGS = {name: value for name, value in _BLANK.items() if not isinstance(value, dict | set)}
_TABLES = [(name, type(value)) for name, value in _BLANK.items() if name not in _FLAGS]


def layer_class(name: str) -> type[nn.Module]:
    if name not in LAYERS:
        raise VersionError(
            f"torch.nn has no layer {name[:200]!r} here. Upgrade torchcask or torch."
        )
    return LAYERS[name]


def blank_module(cls: type[nn.Module]) -> nn.Module:
    """An instance that no constructor has filled. Those of layers are slow, and draw weights."""
    module = object.__new__(cls)
    attributes = vars(module)
    attributes.update(_FLAGS)
    for name, table in _TABLES:
        attributes[name] = table()
    return module


def finish_layer(module: Any) -> None:
    """Adds what a layer derives from its weights and submodules, once it has those."""
    parametrized = module._modules.get("parametrizations")
    if isinstance(parametrized, nn.ModuleDict) and parametrized:
        lists = parametrized.values()
        if all(isinstance(each, parametrize.ParametrizationList) for each in lists):
            parametrize._inject_new_class(module)
            for name in parametrized:
                parametrize._inject_property(module, name)
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
