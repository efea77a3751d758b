"""Trainer and TRL with `ep_size`, and with `cp_size` on packed text. The reference is the same trainer on DDP."""

import os
from unittest import mock

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, MistralConfig, MistralForCausalLM
from trl import SFTConfig, SFTTrainer

from paceline import ParallelismConfig
from tests.integration.transformers.test_sharded_trainers import (
    SETTINGS,
    assert_close,
    build,
    finish,
    fsdp,
    reset,
    sentence,
    tokenizer,
)
from tests.support.experts import mixture, spread
from tests.support.harness import Cases
from tests.support.sharding import held, llama_config
from tests.support.versions import needs_transformers

cases = Cases(__file__)
pytestmark = pytest.mark.slow


def sft(folder, model, options):
    reset()
    texts = Dataset.from_dict({"text": [sentence(index, 2 + index * 5 % 11) for index in range(48)]})
    arguments = SFTConfig(folder, **SETTINGS | {"bf16": False, "max_length": 24, "pad_to_multiple_of": 8} | options)
    return SFTTrainer(model, arguments, train_dataset=texts, processing_class=tokenizer())


@cases.on(2)
def test_trainer_with_experts(folder):
    needs_transformers("5")

    def trainer(name, options):
        return build(folder / name, options, model=mixture(output_router_logits=True, router_aux_loss_coef=0.1))

    plain = trainer("reference", {})
    reference, experts = finish(plain), trainer("experts", spread())
    assert_close(finish(experts), reference)
    weight = experts.model.model.layers[0].mlp.experts.down_proj
    assert "ep" in weight.device_mesh.mesh_dim_names and held(weight) == weight.numel() // 2
    assert experts.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], abs=1e-5)
    loaded = AutoModelForCausalLM.from_pretrained(folder / "experts")
    torch.testing.assert_close(loaded.state_dict(), plain.model.state_dict(), atol=2e-5, rtol=0)
    finish(trainer("shards", spread() | fsdp(state_dict_type="SHARDED_STATE_DICT")))
    ways = [("experts", fsdp()), ("experts", {}), ("shards", {}), ("reference", spread() | fsdp()), ("reference", {})]
    for index, (source, options) in enumerate(ways):
        assert_close(finish(trainer(str(index), options), str(folder / source / "checkpoint-2")), reference)


@cases.on(2)
def test_adapters_resume_with_and_without_sharding(folder):
    reference = finish(build(folder / "whole", {}, lora=True))
    resumed = build(folder / "sharded", fsdp(), lora=True)
    assert_close(finish(resumed, str(folder / "whole/checkpoint-2")), reference)
    finish(build(folder / "first", fsdp(), lora=True))
    assert_close(finish(build(folder / "again", {}, lora=True), str(folder / "first/checkpoint-2")), reference)


@cases.on(2)
def test_the_best_mixture_is_loaded_with_its_experts_from_any_layout(folder):
    needs_transformers("5")
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "age", "greater_is_better": False}

    def weights(name, options, resume=None):
        trainer = build(folder / name, best | options, model=mixture())
        trainer.compute_metrics = lambda _: {"age": trainer.state.global_step}
        return finish(trainer, resume and str(folder / name / resume))["model.safetensors"]

    for name, first, second in [("whole", {}, spread()), ("sharded", spread(), {})]:
        ends = [weights(name, first), weights(name, second, "checkpoint-2")]
        torch.testing.assert_close(ends, [load_file(folder / name / "checkpoint-1/model.safetensors")] * 2)


@cases.on(2)
def test_trainer_clips_experts_through_the_accelerator(folder):
    """Only that unscales fp16's gradients first."""
    needs_transformers("5")
    trainer = build(folder, spread() | {"save_strategy": "no"}, model=mixture())
    with mock.patch.object(trainer.accelerator, "clip_grad_norm_", wraps=trainer.accelerator.clip_grad_norm_) as clip:
        trainer.train()
    assert clip.call_count == SETTINGS["max_steps"]


@cases.on(2)
def test_trainer_with_experts_and_a_global_batch_size(folder):
    needs_transformers("5")
    options = {"gradient_accumulation_steps": 1}
    with mock.patch.dict(os.environ, PACELINE_GLOBAL_BATCH_SIZE="5"):
        reference = finish(build(folder / "reference", options, model=mixture()))
        assert_close(finish(build(folder / "experts", options | spread() | fsdp(), model=mixture())), reference)


@cases.on(2)
def test_sft_with_experts(folder):
    needs_transformers("5")
    reference = finish(sft(folder / "reference", mixture(), {}))
    assert_close(finish(sft(folder / "experts", mixture(), spread() | fsdp())), reference)


@cases.on(2)
def test_sft_with_packing_and_a_window_on_split_sequences(folder):
    """Two processes that share their batches take as many rows per step as two that do not."""
    needs_transformers("4.57")

    def mistral():
        sizes = llama_config().to_diff_dict()
        torch.manual_seed(0)
        return MistralForCausalLM(MistralConfig(**sizes | {"model_type": "mistral", "sliding_window": 5}))

    reference = finish(sft(folder / "reference", mistral(), {"packing": True}))
    split = {"packing": True, "gradient_accumulation_steps": 4, "parallelism_config": ParallelismConfig(cp_size=2)}
    trainer = sft(folder / "split", mistral(), split | fsdp())
    assert trainer.args.packing and max(map(len, trainer.train_dataset["seq_lengths"])) > 2
    assert_close(finish(trainer), reference)
