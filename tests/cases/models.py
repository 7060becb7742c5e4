"""Real pretrained models, exported the way a user would export them.

`MODELS[name]()` returns `(exported_program, calls, eager_module)`. Each call is `(args, kwargs)`:
the first has the traced size, the others do not. Needs torch and transformers.
"""

from collections.abc import Callable

import torch
import transformers as tf
from torch.export import Dim, export

MODELS: dict[str, Callable] = {}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model(fn):
    MODELS[fn.__name__] = fn
    return fn


def _load(cls, name, dtype=torch.float32):
    torch.manual_seed(0)
    module = cls.from_pretrained(name, dtype=dtype).eval()
    # Downloaded weights are misaligned in memory, which changes the last bits of a result.
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()
    return module


def _ids(batch, length):
    return torch.randint(1000, 20000, (batch, length))


def _text(batch, length):
    """Token ids and a mask in which the last row is padded."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length - length // 4 :] = 0
    return {"input_ids": _ids(batch, length), "attention_mask": mask}


def _export(module, inputs, axes, **constants):
    """Trace on inputs[0]. `axes` lists each input's dynamic axes."""
    calls = [((), {**kwargs, **constants}) for kwargs in inputs]
    shapes = {k: dict.fromkeys(axes[k], Dim.DYNAMIC) if k in axes else None for k in calls[0][1]}
    return export(module, *calls[0], dynamic_shapes=shapes), calls, module


def traced(module, kwargs):
    """The module as TorchScript: it takes the tensors by position, and returns a tuple."""

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, *tensors):
            return tuple(self.model(**dict(zip(kwargs, tensors, strict=True))).values())

    return torch.jit._trace.trace(Positional().eval(), tuple(kwargs.values()), check_trace=False)


TEXT_AXES = {"input_ids": (0, 1), "attention_mask": (0, 1)}
TEXT_SIZES = [(2, 16), (3, 37), (1, 9)]


@model
def minilm():
    """Sentence encoder with two outputs and non-persistent buffers."""
    m = _load(tf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    return _export(m, [_text(*s) for s in TEXT_SIZES], TEXT_AXES)


@model
def gpt2():
    """Causal LM whose head is tied to its embedding; no cache."""
    m = _load(tf.AutoModelForCausalLM, "openai-community/gpt2")
    return _export(m, [_text(*s) for s in TEXT_SIZES], TEXT_AXES, use_cache=False)


@model
def resnet50():
    """Convolutional classifier with batch norm; dynamic batch, height and width."""
    m = _load(tf.AutoModelForImageClassification, "microsoft/resnet-50")
    sizes = [(2, 3, 224, 224), (3, 3, 160, 192), (1, 3, 224, 224)]
    inputs = [{"pixel_values": torch.randn(s)} for s in sizes]
    return _export(m, inputs, {"pixel_values": (0, 2, 3)})


@model
def smollm2():
    """Llama-style LM in bfloat16 with float32 rotary buffers and a tied head; no cache."""
    m = _load(tf.AutoModelForCausalLM, SMOLLM2, torch.bfloat16)
    return _export(m, [_text(*s) for s in TEXT_SIZES], TEXT_AXES, use_cache=False)


@model
def whisper_tiny():
    """Speech encoder-decoder: fixed 30 s of features, dynamic batch and decoder length."""
    m = _load(tf.WhisperForConditionalGeneration, "openai/whisper-tiny")
    inputs = [
        {"input_features": torch.randn(b, 80, 3000), "decoder_input_ids": _ids(b, n)}
        for b, n in [(2, 4), (3, 11), (1, 7)]
    ]
    axes = {"input_features": (0,), "decoder_input_ids": (0, 1)}
    return _export(m, inputs, axes, use_cache=False)


@model
def t5_small():
    """Text encoder-decoder: one embedding under four names, two independent lengths."""
    m = _load(tf.AutoModelForSeq2SeqLM, "google-t5/t5-small")
    inputs = [
        {**_text(b, n), "decoder_input_ids": _ids(b, k)}
        for b, n, k in [(2, 16, 5), (3, 37, 11), (1, 9, 3)]
    ]
    return _export(m, inputs, {**TEXT_AXES, "decoder_input_ids": (0, 1)}, use_cache=False)


class _CachedLM(torch.nn.Module):
    """A causal LM with a static KV cache in two buffers, written in place."""

    def __init__(self, lm, capacity):
        super().__init__()
        self.lm = lm
        c = lm.config
        shape = (c.num_hidden_layers, 1, c.num_key_value_heads, capacity, c.head_dim)
        self.register_buffer("keys", torch.zeros(shape, dtype=lm.dtype))
        self.register_buffer("values", torch.zeros(shape, dtype=lm.dtype))

    def forward(self, input_ids, positions):
        keys, values = self.keys, self.values

        class Cache:  # the one method that the attention layers call
            def update(self, k, v, layer, *args, **kwargs):
                return (
                    keys[layer].index_copy_(2, positions, k),
                    values[layer].index_copy_(2, positions, v),
                )

        visible = torch.arange(keys.shape[3], device=positions.device) <= positions[:, None]
        out = self.lm(
            input_ids=input_ids,
            attention_mask=visible[None, None],
            position_ids=positions[None],
            past_key_values=Cache(),
            logits_to_keep=1,
        )
        return out.logits[:, -1]


def smollm2_prefill_and_decode():
    """Two programs that share weights and a KV cache, and a greedy loop over them."""
    wrapper = _CachedLM(_load(tf.AutoModelForCausalLM, SMOLLM2, torch.bfloat16), 64).eval()
    text = "The three largest cities in France are"
    prompt = tf.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids
    start = prompt.shape[1]
    n = Dim("n", max=48)
    programs = {
        "prefill": export(wrapper, (_ids(1, 5), torch.arange(5)), dynamic_shapes=({1: n}, {0: n})),
        "decode": export(wrapper, (_ids(1, 1), torch.tensor([5]))),
    }

    @torch.no_grad()
    def generate(prefill, decode):
        """Return 12 greedy token ids. Right only if both callables use one cache."""
        tokens = [int(prefill(prompt, torch.arange(start)).argmax())]
        for position in range(start, start + 11):
            logits = decode(torch.tensor([tokens[-1:]]), torch.tensor([position]))
            tokens.append(int(logits.argmax()))
        return tokens

    return programs, generate
