"""Public architectures, small and with random weights, as their libraries define them.

`ZOO[name]()` returns `(model, examples)`. The model is in eval mode. An example is a tuple of
positional arguments or a dict of keyword ones. The first has a batch of one; the others have
other sizes. Needs transformers, torchvision, timm and diffusers, each only for its own models.
"""

import torch

TEXT = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
SEQ2SEQ = {
    "vocab_size": 128,
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "pad_token_id": 0,
    "use_cache": False,
}
T5 = {"vocab_size": 128, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "use_cache": False}
PATCHES = {k: v for k, v in TEXT.items() if k not in ("vocab_size", "pad_token_id")}
PATCHES |= {"image_size": 32, "patch_size": 8}


def ids(batch, length):
    return torch.randint(3, 100, (batch, length))


def text():
    examples = []
    for batch, length in (1, 7), (3, 12), (2, 5):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[1:, -2:] = 0
        examples.append({"input_ids": ids(batch, length), "attention_mask": mask})
    return examples


def text_pairs():
    return [
        each | {"decoder_input_ids": ids(len(each["input_ids"]), length)}
        for each, length in zip(text(), (4, 6, 3), strict=True)
    ]


def images(*sides, key=None):
    batches = [torch.randn(b, 3, s, s) for b, s in zip((1, 3, 2), sides, strict=True)]
    return [{key: x} if key else (x,) for x in batches]


def pixels():
    return images(32, 32, 32, key="pixel_values")


def sounds():
    return [{"input_values": torch.randn(b, n)} for b, n in ((1, 400), (3, 640), (2, 520))]


def seeded(make, examples):
    def build():
        torch.manual_seed(0)
        return make().eval(), examples()

    return build


def transformer(kind, task, settings, examples):
    def make():
        import transformers

        config = transformers.AutoConfig.for_model(kind, **settings)
        return getattr(transformers, f"AutoModel{task}").from_config(config)

    return seeded(make, examples)


def vision(name, sides=(64, 96, 64), **settings):
    def make():
        import torchvision

        return torchvision.models.get_model(name, num_classes=7, **settings)

    return seeded(make, lambda: images(*sides))


def timm(name, sides=(64, 96, 64), **settings):
    def make():
        import timm

        return timm.create_model(name, num_classes=7, drop_rate=0.1, **settings)

    return seeded(make, lambda: images(*sides))


def diffuser(name, examples, **settings):
    def make():
        import diffusers

        return getattr(diffusers, name)(**settings)

    return seeded(make, examples)


class Tagger(torch.nn.Module):
    """Recurrent and attention layers from torch.nn, with dropout between them."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(128, 16)
        self.convolve = torch.nn.Conv1d(16, 16, 3, padding=1)
        self.attend = torch.nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True)
        self.drop = torch.nn.Dropout(0.2)
        self.head = torch.nn.Linear(16, 5)

    def forward(self, tokens):
        x = self.convolve(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        return self.head(self.drop(self.attend(self.drop(x), x, x)[0]))


def noisy_images():
    sizes = (1, 16), (3, 24), (2, 16)
    return [(torch.randn(b, 3, s, s), torch.randint(0, 999, (b,))) for b, s in sizes]


SOUND = PATCHES | {"vocab_size": 32, "conv_dim": (16, 16), "conv_stride": (5, 2)}
SOUND |= {"conv_kernel": (10, 3), "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
SOUND |= {"mask_time_prob": 0.0, "layerdrop": 0.0}
CLASSIFY, CAUSAL = "ForSequenceClassification", "ForCausalLM"

ZOO = {
    "bert": transformer("bert", CLASSIFY, TEXT, text),
    "roberta": transformer("roberta", "ForMaskedLM", TEXT, text),
    "albert": transformer("albert", CLASSIFY, TEXT | {"embedding_size": 16}, text),
    "deberta_v2": transformer("deberta-v2", "ForTokenClassification", TEXT, text),
    "gpt2": transformer("gpt2", CAUSAL, TEXT | {"use_cache": False}, text),
    "llama": transformer("llama", CAUSAL, DECODER | {"attention_dropout": 0.1}, text),
    "gemma2": transformer("gemma2", CAUSAL, DECODER, text),
    "gpt_neox": transformer("gpt_neox", CAUSAL, TEXT | {"use_cache": False}, text),
    "t5": transformer("t5", "ForSeq2SeqLM", T5, text_pairs),
    "bart": transformer("bart", "ForSeq2SeqLM", SEQ2SEQ, text_pairs),
    "vit": transformer("vit", "ForImageClassification", PATCHES, pixels),
    "wav2vec2": transformer("wav2vec2", "ForCTC", SOUND, sounds),
    "resnet18": vision("resnet18"),
    "mobilenet_v3": vision("mobilenet_v3_small"),
    "efficientnet_b0": vision("efficientnet_b0"),
    "googlenet": vision("googlenet", init_weights=False),
    "lraspp": vision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "convnext_atto": timm("convnext_atto", drop_path_rate=0.2),
    "deit_tiny": timm("deit_tiny_patch16_224", (32,) * 3, img_size=32, depth=3, drop_path_rate=0.2),
    "regnety": timm("regnety_002"),
    "unet": diffuser(
        "UNet2DModel",
        noisy_images,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        dropout=0.1,
    ),
    "qwen3_with_cache": transformer("qwen3", CAUSAL, DECODER | {"use_cache": True}, text),
    "mixtral": transformer("mixtral", CAUSAL, DECODER | {"num_local_experts": 4}, text),
    "bloom": transformer("bloom", CAUSAL, TEXT | {"use_cache": False}, text),
    "swin": vision("swin_t"),
    "vae": diffuser("AutoencoderKL", lambda: images(16, 24, 16), block_out_channels=(32,)),
    "tagger": seeded(Tagger, lambda: [(ids(1, 7),), (ids(3, 12),), (ids(2, 5),)]),
}
