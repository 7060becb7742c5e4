"""A sentence embedder in one file, with its tokenizer attached.

    python examples/embed.py save minilm.cask    # needs transformers, and downloads the model
    python examples/embed.py rank minilm.cask "a wading bird" "a tax form" "a heron in the reeds"

`rank` needs only torch, torchcask and tokenizers. It sorts the sentences by likeness to the first.
"""

import sys
from typing import Any

import torch

import torchcask

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask.unsqueeze(-1)).sum(1))


def save(path: str) -> None:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = tokenizer(["any sentence will do"], return_tensors="pt")
    torchcask.save(
        Embedder(AutoModel.from_pretrained(MODEL)).eval(),
        path,
        example=(text.input_ids, text.attention_mask),
        files={"tokenizer.json": tokenizer.backend_tokenizer.to_str()},
    )


@torch.no_grad()
def rank(path: str, sentences: list[str]) -> None:
    from tokenizers import Tokenizer

    model = torchcask.load(path)
    tokenizer = Tokenizer.from_buffer(torchcask.info(model).files["tokenizer.json"])
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    ids = torch.tensor([each.ids for each in encoded])
    mask = torch.tensor([each.attention_mask for each in encoded])
    vectors = model(ids, mask)
    scores = (vectors[1:] @ vectors[0]).tolist()
    for score, sentence in sorted(zip(scores, sentences[1:], strict=True), reverse=True):
        print(f"{score:.2f} {sentence}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["save", path]:
            save(path)
        case ["rank", path, *sentences] if len(sentences) > 1:
            rank(path, sentences)
        case _:
            sys.exit(__doc__)
