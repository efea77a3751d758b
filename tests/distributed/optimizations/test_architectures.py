"""With the chunked loss, transformers' models and a hand-written one train as they do in plain PyTorch."""

import copy

import pytest
import torch
import transformers
from torch import nn

from paceline import Accelerator
from tests.support.harness import Cases
from tests.support.optimizing import HandWritten, assert_same_weights, decisions, token_batches, train

cases = Cases(__file__, on_gpus=True)

SIZES = {
    "vocab_size": 1000,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
CAUSAL = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "phi": {},  # It has a bias.
    "phi3": {},
    "gpt2": {},  # It has dropout.
    "gpt_neox": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "olmo2": {},
    "gemma2": GROUPED | {"final_logit_softcapping": 0.2},
    "gemma3_text": GROUPED,
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 4.0},
}


def build(kind):
    if kind == "hand-written":
        return HandWritten()
    if kind == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=1000, **sizes))
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | CAUSAL[kind])
    )


def compare(model, loss_of, **options):
    plain = copy.deepcopy(model)
    accelerator = Accelerator(optimize=["chunked_loss"])
    losses = train(model, token_batches(), loss_of, accelerator, **options)
    assert losses == pytest.approx(train(plain, token_batches(), loss_of, device=accelerator.device, **options), 1e-5)
    assert_same_weights(model, plain)
    return decisions(accelerator)["chunked_loss"]


def own_loss(model, batch):
    return model(**batch)["loss"]


@cases.on(1)
def test_no_architecture_builds_its_logits():
    for kind in [*CAUSAL, "bert", "t5", "hand-written"]:
        torch.manual_seed(0)
        decision = compare(build(kind), own_loss)
        assert decision["kept"] and "and their gradients are never built" in decision["reason"], (kind, decision)


@cases.on(1)
def test_the_arguments_of_the_loss_function():
    def loss_of(model, batch):
        return model(**batch, shift_labels=batch["labels"].roll(2, 1), num_items_in_batch=torch.tensor(17)).loss

    assert "and their gradients are never built" in compare(build("llama"), loss_of)["reason"]


@cases.on(1)
def test_a_loss_in_the_script():
    def loss_of(model, batch):
        logits = model(batch["input_ids"]).logits
        return nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], label_smoothing=0.1)

    assert "and their gradients are never built" in compare(build("llama"), loss_of)["reason"]


@cases.on(1)
def test_a_script_that_reads_the_logits():
    outputs, read = [], []

    def loss_of(model, batch):
        outputs.append(model(**batch))
        return outputs[-1].loss + 0.1 * outputs[-1].logits.logsumexp(-1).square().mean()

    assert "the script reads the logits" in compare(build("gemma2"), loss_of)["reason"]

    def with_metrics(model, batch):
        outputs.append(model(**batch))
        return outputs[-1].loss

    compare(build("llama"), with_metrics, after_step=lambda: read.append(outputs[-1].logits.detach().clone() + 0))
    torch.testing.assert_close(read[:3], read[3:], rtol=1e-4, atol=1e-5)


@cases.on(1)
def test_another_loss_drops_it():
    decision = compare(build("llama"), lambda model, batch: model(batch["input_ids"]).logits.log_softmax(-1).std())
    assert not decision["kept"] and "not a plain cross-entropy" in decision["reason"]
