"""Pretrained models are fine-tuned from their files alone, as the originals are."""

import inspect

import pytest
import torch

import torchcask
from tests.support.as_module import call, same, through
from tests.support.processes import python

pytestmark = [pytest.mark.slow, pytest.mark.models, pytest.mark.tools]


def new_head(model):
    model.classifier = torch.nn.Linear(model.classifier.in_features, 5)


def lora(model):
    import peft

    config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    peft.inject_adapter_in_model(config, model)


def tune(model, change, batch):
    torch.manual_seed(0)
    change(model)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01)
    losses = []
    for _ in range(3):
        loss = model.train()(**batch).logits.log_softmax(-1)[..., 3].mean().neg()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask}


def check(eager, change, path, barred):
    torchcask.save(eager, path, example=text(1, 8))
    batch = text(3, 11)
    torchcask.save_state(batch, path.with_suffix(".batch"))
    code = f"""
import torch, torchcask
{inspect.getsource(change)}
{inspect.getsource(tune)}
batch = torchcask.load_state(sys.argv[2])
model = torchcask.load(sys.argv[1])
losses = tune(model, {change.__name__}, batch)
torchcask.save(model.eval(), sys.argv[1])
torchcask.save_state([losses, torchcask.load(sys.argv[1])(**batch).logits], sys.argv[2])
"""
    python(code, path, path.with_suffix(".batch"), barred=barred)
    losses, logits = torchcask.load_state(path.with_suffix(".batch"))
    assert losses == pytest.approx(tune(eager, change, batch), rel=1e-4)
    assert losses[-1] < losses[0]
    torch.testing.assert_close(logits, eager.eval()(**batch).logits, rtol=1e-3, atol=1e-3)
    path.unlink()


def test_bert_gets_a_new_head(path):
    from transformers import AutoModelForSequenceClassification

    eager = AutoModelForSequenceClassification.from_pretrained("google-bert/bert-base-uncased")
    check(eager, new_head, path, barred=["transformers"])


def test_smollm2_gets_lora(path):
    from transformers import AutoModelForCausalLM

    from tests.cases.models import SMOLLM2

    eager = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, use_cache=False)
    # peft itself imports transformers, so only this model's own code can be barred.
    check(eager, lora, path, barred=["transformers.models.llama"])


def test_a_peft_model_is_saved_whole_or_merged(path):
    import peft

    from tests.cases.zoo import ZOO

    eager, (first, second, _) = ZOO["llama"]()
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    tuned = peft.get_peft_model(through(eager, first), config).eval()
    same(call(through(tuned, first), second), call(tuned, second))
    want = call(tuned, second)
    same(call(through(tuned.merge_and_unload()), second), want)
