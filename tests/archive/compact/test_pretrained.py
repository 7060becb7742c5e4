"""The sizes that real weights come to."""

import pytest
import torch

import torchcask
from tests.support.compact import size_of

pytestmark = [pytest.mark.slow, pytest.mark.models, pytest.mark.tools]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pretrained(repository):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return load_file(hf_hub_download(repository, "model.safetensors"))


def share(state, path, base=None):
    torchcask.save_state(state, path, compress=True, base=base)
    found = torchcask.load_state(path, base=base)
    assert all(torch.equal(found[k].view(torch.uint8), state[k].view(torch.uint8)) for k in state)
    return path.stat().st_size / size_of(state)


def test_bfloat16_weights(path):
    assert share(pretrained(SMOL), path) <= 0.67


def test_float32_weights_and_a_fine_tune_of_them(path, tmp_path):
    base = tmp_path / "base.cask"
    assert share(pretrained("distilbert/distilbert-base-uncased"), base) <= 0.835
    tuned = pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert share(tuned, path, base) <= 0.56


def test_a_lora_fine_tune_is_its_adapter_and_its_code(path, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOL, use_cache=False)
    torchcask.save_state(model.state_dict(), base := tmp_path / "base.cask")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, model).eval()
    example = {"input_ids": torch.randint(1000, 20000, (2, 8))}
    torchcask.save(model, path, example=example, base=base)
    adapter = sum(each.nbytes for name, each in model.named_parameters() if "lora_" in name)
    assert path.stat().st_size <= adapter + 1e6
    loaded = torchcask.load(path, base=base, mmap=True)
    assert torch.equal(loaded(**example).logits, model(**example).logits)
