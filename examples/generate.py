"""Generates text with SmolLM2 from one file: two programs, their shared cache, and the tokenizer.

    python examples/generate.py export smollm2.cask    # needs transformers, and downloads the model
    python examples/generate.py run smollm2.cask "The three largest cities in France are"

`run` needs only torch, torchcask and tokenizers.
"""

import sys
from typing import Any

import torch

import torchcask

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPACITY = 128


class Cached(torch.nn.Module):
    """A causal language model whose keys and values are buffers, written in place."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm, config = lm, lm.config
        shape = config.num_hidden_layers, 1, config.num_key_value_heads, CAPACITY, config.head_dim
        self.keys = torch.nn.Buffer(torch.zeros(shape, dtype=lm.dtype))
        self.values = torch.nn.Buffer(torch.zeros(shape, dtype=lm.dtype))

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> Any:
        caches = self.keys, self.values

        class Cache:
            def update(self, key: Any, value: Any, layer: int, *_: Any, **__: Any) -> Any:
                pairs = zip(caches, (key, value), strict=True)
                return [cache[layer].index_copy_(2, positions, new) for cache, new in pairs]

        visible = torch.arange(CAPACITY) <= positions[:, None]
        return self.lm(
            input_ids=ids,
            attention_mask=visible[None, None],
            position_ids=positions[None],
            past_key_values=Cache(),
            logits_to_keep=1,
        ).logits[0, -1]


def export(path: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = Cached(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)).eval()
    ids, length = torch.ones(1, 5, dtype=torch.long), torch.export.Dim("length", max=CAPACITY - 1)
    programs = {
        "prefill": torch.export.export(
            model, (ids, torch.arange(5)), dynamic_shapes=({1: length}, {0: length})
        ),
        "decode": torch.export.export(model, (ids[:, :1].clone(), torch.tensor([5]))),
    }
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    metadata = {"tokenizer": tokenizer.backend_tokenizer.to_str(), "end": tokenizer.eos_token_id}
    torchcask.save(programs, path, metadata=metadata)


@torch.no_grad()
def run(path: str, prompt: str, most: int = 24) -> None:
    from tokenizers import Tokenizer

    with torchcask.open(path) as archive:
        tokenizer, end = Tokenizer.from_str(archive.metadata["tokenizer"]), archive.metadata["end"]
    lm: Any = torchcask.load(path)
    tokens = tokenizer.encode(prompt).ids
    logits = lm.prefill(torch.tensor([tokens]), torch.arange(len(tokens)))
    for position in range(len(tokens), min(len(tokens) + most, CAPACITY)):
        if (token := int(logits.argmax())) == end:
            break
        tokens.append(token)
        logits = lm.decode(torch.tensor([[token]]), torch.tensor([position]))
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export", path]:
            export(path)
        case ["run", path, prompt]:
            run(path, prompt)
        case _:
            sys.exit(__doc__)
