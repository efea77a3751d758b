"""Compiled blocks in transformers' models, with what they are usually trained with."""

import peft
import pytest
import torch
import transformers

from paceline import Accelerator
from tests.distributed.optimizations.test_architectures import SIZES, build
from tests.support.compiled_blocks import assert_resumes_exactly, assert_trains_as_plain, compiling, own_loss
from tests.support.harness import Cases
from tests.support.optimizing import decisions, token_batches, train

cases = Cases(__file__, on_gpus=True)
pytestmark = pytest.mark.slow


@cases.on(1)
def test_architectures_with_padding():
    batches = list(token_batches(lengths=(12, 20, 16, 8)))
    for batch in batches:
        batch["attention_mask"] = (torch.arange(batch["labels"].shape[1]) < torch.tensor([[6], [7], [9], [99]])).long()
    # T5's first block has weights that the others lack, and its decoder needs its cache.
    for kind, graphs in {"gpt2": 1, "qwen3": 1, "bert": 1, "t5": 2}.items():
        with compiling() as runs:
            decision = assert_trains_as_plain(build(kind), batches)
        assert decision["kept"] and len(runs) == graphs and all(runs), (kind, decision, runs)


@cases.on(1)
def test_lora_with_both_kinds_of_checkpointing():
    for is_reentrant in False, True:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.2, init_lora_weights=False)
        with compiling() as runs:
            decision = assert_trains_as_plain(peft.get_peft_model(model, config), token_batches())
        assert decision["kept"] and len(runs) == 1, (is_reentrant, decision, runs)


@cases.on(1)
def test_a_convolutional_model_is_compiled_for_its_first_shapes():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[3, 2], hidden_act="silu")
    batches = [{"pixel_values": torch.randn(rows, 3, 32, 32), "labels": torch.arange(rows) % 2} for rows in (4, 4, 3)]
    with compiling() as runs:
        decision = assert_trains_as_plain(transformers.ResNetForImageClassification(config), batches, margin=1e-4)
    assert "5 of 5 blocks compiled for the first batch's shapes" in decision["reason"] and runs == [3, 6, 3, 3]


@cases.on(1)
def test_resnet_50_agrees_with_channels_last_though_it_magnifies_rounding():
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10))
    batches = [{"pixel_values": torch.randn(4, 3, 128, 128), "labels": torch.arange(4)}]
    with compiling():
        train(model, batches, own_loss, accelerator := Accelerator(optimize="channels_last"))
    assert decisions(accelerator)["channels_last"]["kept"], accelerator.optimization_report()


@cases.on(1, on_gpus=False)
def test_a_resumed_run_is_bit_identical_with_inductor(folder):
    def llama():
        torch.manual_seed(0)
        return build("llama")

    assert_resumes_exactly(llama, list(token_batches(lengths=(3, 20, 60, 7))), folder, "inductor")
