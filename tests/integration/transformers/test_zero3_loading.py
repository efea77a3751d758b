"""Under ZeRO-3, transformers shards a model while it loads it, as soon as `TrainingArguments` exists.

DeepSpeed is set up once in a process, so the case that needs it untouched comes first.
"""

import deepspeed
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer

from tests.integration.transformers.test_sharded_trainers import (
    SETTINGS,
    assert_close,
    finish,
    reset,
    sentence,
    tokenizer,
    zero,
)
from tests.support.harness import Cases
from tests.support.sharding import adamw, assert_weights, held, llama, plain_training, rank, samples
from tests.support.versions import transformers_is_at_least

cases = Cases(__file__)
# One step on all the samples, so that their order does not matter.
# Before 4.49, Trainer divides the loss once more by the batches that it accumulates under DeepSpeed.
BATCH = 1 if transformers_is_at_least("4.49") else 4
SIZES = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": 4 // BATCH}
ONE_STEP = SETTINGS | SIZES | {"max_steps": 1, "save_strategy": "no"}


def saved(folder):
    llama().save_pretrained(folder / f"model{rank()}")
    if torch.distributed.is_initialized():  # transformers 5 then saves on rank 0 only.
        torch.distributed.barrier()
        return str(folder / "model0")
    return str(folder / f"model{rank()}")


def plain():
    model = llama()
    return plain_training(model, samples(8), 8, optimizer=adamw(model, weight_decay=0))


def train_like_plain_pytorch(reference, **arguments):
    trainer = Trainer(**arguments, train_dataset=samples(8))
    trainer.train()
    assert_weights(trainer.accelerator, trainer.model_wrapped, reference["weights"], 2e-5)


@cases.on(2)
def test_arguments_then_from_pretrained_then_trainer(folder):
    path, reference = saved(folder), plain()
    assert not deepspeed.comm.is_initialized()
    arguments = TrainingArguments(folder, **ONE_STEP | zero(3))
    model = AutoModelForCausalLM.from_pretrained(path)
    assert held(model.lm_head.weight) == 256
    train_like_plain_pytorch(reference, model=model, args=arguments)

    arguments = TrainingArguments(folder, **ONE_STEP | zero(3))
    train_like_plain_pytorch(reference, model_init=lambda: AutoModelForCausalLM.from_pretrained(path), args=arguments)

    reset()
    model = AutoModelForCausalLM.from_pretrained(path)
    train_like_plain_pytorch(reference, model=model, args=TrainingArguments(folder, **ONE_STEP | zero(3)))
    reset()


@cases.on(2)
def test_dpo_loads_its_model_and_its_reference_model_sharded(folder):
    path = saved(folder)
    parts = {"prompt": 0, "chosen": 1, "rejected": 2}
    pairs = Dataset.from_dict({name: [sentence(i + shift, 3) for i in range(16)] for name, shift in parts.items()})
    results = []
    # Older releases of TRL refuse to make a reference model themselves under ZeRO-3.
    sharded = [(zero(3), True), (zero(3), False)] if transformers_is_at_least("5") else [(zero(3), True)]
    for index, (options, loads_reference) in enumerate([*sharded, ({}, True)]):
        reset()
        arguments = DPOConfig(folder / str(index), **SETTINGS | options | {"bf16": False, "save_strategy": "no"})
        model = AutoModelForCausalLM.from_pretrained(path)
        reference = AutoModelForCausalLM.from_pretrained(path) if loads_reference else None
        trainer = DPOTrainer(model, reference, args=arguments, train_dataset=pairs, processing_class=tokenizer())
        results.append(finish(trainer))
        assert held(trainer.ref_model.lm_head.weight) == (256 if options else 512)
    for each in results[:-1]:
        assert_close(each, results[-1])


@cases.on(2)
def test_auto_find_batch_size_under_zero(folder):
    def run_out_if_larger(model, args, inputs):
        if len(inputs["input_ids"]) > BATCH and rank() == 1:
            torch.empty(2**60, dtype=torch.uint8)

    reset()
    reference, model = plain(), llama()
    model.register_forward_pre_hook(run_out_if_larger, with_kwargs=True)
    options = {"per_device_train_batch_size": BATCH + 1, "auto_find_batch_size": True}
    train_like_plain_pytorch(reference, model=model, args=TrainingArguments(folder, **ONE_STEP | zero(2) | options))
