"""All of `optimize` at once, with compiled blocks, beside other features and under Trainer and TRL.

The graphs are traced as for inductor, and then run by torch's own kernels, which saves a minute for each.
"""

import contextlib
import os
from unittest import mock

import deepspeed  # noqa: F401
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tests.integration.transformers.test_optimize import LORA, loop, lora, quantised, wide
from tests.support import trainers
from tests.support.compiled_blocks import compiling
from tests.support.harness import Cases, paceline_warnings
from tests.support.optimizing import decisions
from tests.support.sharding import STRATEGIES
from tests.support.versions import forget_training_arguments

pytestmark = pytest.mark.slow

# bitsandbytes would look for a kernel on the Hub.
cases = Cases(__file__, env={"HF_HUB_OFFLINE": "1"})


@contextlib.contextmanager
def optimizing():
    """What the launch flag does. No block may fall back to its plain code."""
    with compiling() as runs, mock.patch.dict(os.environ, PACELINE_OPTIMIZE="true"), paceline_warnings() as texts:
        yield runs
    assert not [text for text in texts if "without compile" in text]


def assert_compiled(accelerator, runs):
    found = decisions(accelerator)
    assert found["compile"]["kept"] and "2 of 2 blocks" in found["compile"]["reason"], found
    assert sum(runs) > 2 * 2, runs  # The trial makes two passes.


def compare(make=wide, options=dict, tolerance=1e-5):
    with mock.patch.dict(os.environ):
        _, plain = loop(make, options())
    with optimizing() as runs:
        accelerator, weights = loop(make, options())
    assert_compiled(accelerator, runs)
    assert decisions(accelerator)["chunked_loss"]["kept"]
    torch.testing.assert_close(weights, plain, atol=tolerance, rtol=tolerance)


@cases.on(2)
def test_with_zero():
    compare(options=STRATEGIES["ZeRO 2"])


@cases.on(2)
def test_with_lora_under_fsdp_in_bf16():
    compare(lambda: lora(wide()), lambda: STRATEGIES["FSDP"]() | {"mixed_precision": "bf16"}, 2e-2)


@cases.on(1, needs=["bitsandbytes"])
def test_with_qlora():
    compare(quantised)


@cases.on(1)
def test_with_fp16_and_a_global_batch_size():
    options = {"mixed_precision": "fp16", "gradient_accumulation_steps": 1, "global_batch_size": 9}
    compare(options=lambda: options, tolerance=2e-2)


@cases.on(1)
def test_with_fp8():
    compare(lambda: wide(intermediate_size=32, num_key_value_heads=4), lambda: {"mixed_precision": "fp8"}, 5e-2)


def trained(build, resume=None):
    unset_hf_deepspeed_config()
    forget_training_arguments()
    return trainers.outcome(trainer := build(), resume), trainer.accelerator


@cases.on(2)
def test_trainer_with_padding_checkpointing_evaluation_and_a_resume(folder):
    def build(name):
        options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "gradient_checkpointing": True}
        options |= {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 4}
        metrics = {"compute_metrics": lambda each: {"sum": each.predictions.clip(-9).mean()}}
        extra = metrics | {"eval_dataset": trainers.sequences(11)}
        return lambda: trainers.build(folder / name, wide(), trainers.sequences(), extra=extra, **options)

    plain, _ = trained(build("plain"))
    with optimizing() as runs:
        whole, accelerator = trained(build("whole"))
    assert_compiled(accelerator, runs)
    trainers.assert_same(whole, plain)
    with optimizing():
        resumed, _ = trained(build("resumed"), folder / "whole" / "checkpoint-3")
    torch.testing.assert_close(resumed["weights"], whole["weights"], atol=0, rtol=0)


def compare_trl(folder, kind, config, data):
    def build():
        arguments = config(str(folder), **trainers.SETTINGS | {"max_steps": 3})
        extra = {"processing_class": trainers.tokenizer(), "peft_config": LoraConfig(**LORA)}
        return kind(wide(), args=arguments, train_dataset=Dataset.from_dict(data), **extra)

    with optimizing() as runs:
        outcome, accelerator = trained(build)
    assert_compiled(accelerator, runs)
    trainers.assert_same(outcome, trained(build)[0])


@cases.on(1)
def test_sft_with_lora(folder):
    texts = [trainers.sentence(index, 8 + index % 3) for index in range(16)]
    compare_trl(folder, SFTTrainer, SFTConfig, {"text": texts})


@cases.on(1)
def test_dpo_with_lora(folder):
    columns = enumerate(["prompt", "chosen", "rejected"])
    pairs = {name: [trainers.sentence(index + shift, 3 + index % 2) for index in range(16)] for shift, name in columns}
    compare_trl(folder, DPOTrainer, DPOConfig, pairs)
