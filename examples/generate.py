"""Generates text with SmolLM2 from one file, for several prompts on several threads.

    python examples/generate.py save smollm2.cask    # needs transformers, and downloads the model
    python examples/generate.py run smollm2.cask "The capital of France is" "One, two, three,"

`run` needs only torch, torchcask and tokenizers. Each request holds its own cache.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import torchcask

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_TOKENS = 16


@torch.no_grad()
def save(path: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer("Any prompt will do", return_tensors="pt").input_ids
    first_step = {"input_ids": ids}
    later_step = {"input_ids": ids[:, :1], "cache": model(ids).cache}
    torchcask.save(
        model,
        path,
        example=[first_step, later_step],
        metadata={"end": tokenizer.eos_token_id},
        files={"tokenizer.json": tokenizer.backend_tokenizer.to_str()},
    )


@torch.no_grad()
def generate(model: Any, tokens: list[int]) -> list[int]:
    end = torchcask.info(model).metadata["end"]
    new = tokens
    cache = None
    for _ in range(MOST_TOKENS):
        out = model(torch.tensor([new]), cache=cache)
        cache = out.cache
        new = [int(out.logits[0, -1].argmax())]
        if new == [end]:
            break
        tokens = tokens + new
    return tokens


def run(path: str, prompts: list[str]) -> None:
    from tokenizers import Tokenizer

    model = torchcask.load(path)
    tokenizer = Tokenizer.from_buffer(torchcask.info(model).files["tokenizer.json"])

    def answer(prompt: str) -> str:
        return str(tokenizer.decode(generate(model, tokenizer.encode(prompt).ids)))

    with ThreadPoolExecutor() as pool:
        for text in pool.map(answer, prompts):
            print(repr(text))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["save", path]:
            save(path)
        case ["run", path, *prompts] if prompts:
            run(path, prompts)
        case _:
            sys.exit(__doc__)
