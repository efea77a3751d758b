"""`optimize` and `memory_budget` beside other features, and under unmodified Trainer and TRL scripts."""

import contextlib
import importlib.util
import io
import os
from unittest import mock

import deepspeed  # noqa: F401
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline._internal.optimizations import manager
from paceline._internal.optimizations.loss import cross_entropy
from paceline._internal.optimizations.loss.output_layer import Usage
from tests.support import sharding, trainers
from tests.support.harness import Cases, paceline_warnings
from tests.support.optimizing import decisions
from tests.support.sharding import STRATEGIES, llama
from tests.support.versions import forget_training_arguments

pytestmark = pytest.mark.slow

# bitsandbytes would look for a kernel on the Hub.
cases = Cases(__file__, env={"HF_HUB_OFFLINE": "1"})
# `channels_last` has the trial of a whole model stand in for those whose outcome depends on a clock.
OPTIONS = {"optimize": "chunked_loss,channels_last", "memory_budget": "1KB"}
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}


@contextlib.contextmanager
def watched():
    """Counts the times that the logits or their gradient are built, and the chunked losses."""
    with (
        mock.patch.object(Usage, "note_build", autospec=True, side_effect=Usage.note_build) as logits,
        mock.patch.object(cross_entropy, "_gradient_of_logits", wraps=cross_entropy._gradient_of_logits) as gradients,
        mock.patch.object(manager.ChannelsLast, "obstacle", return_value=None),
        mock.patch.dict(os.environ),
    ):
        yield lambda: logits.call_count + gradients.call_count


def wide(**changes):
    return llama(vocab_size=64, attention_dropout=0.1, **changes)


def lora(model):
    return get_peft_model(model, LoraConfig(init_lora_weights=False, **LORA))


def quantised():
    import bitsandbytes

    model = wide()
    for name, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            twin = bitsandbytes.nn.Linear4bit(layer.in_features, layer.out_features, False, torch.float32, True, "nf4")
            twin.load_state_dict(layer.state_dict())
            model.model.layers.set_submodule(name, twin.to("cpu"))
    model.is_loaded_in_4bit = True
    return lora(model)


def checkpointed(reentrant):
    model = wide()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def loop(make, options, loss_outside=False):
    """Eleven batches of 24 tokens, so that two ranks end with a padding batch."""
    accelerator = Accelerator(**{"gradient_accumulation_steps": 2} | options)
    model = make().train()
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    loader = torch.utils.data.DataLoader(sharding.samples(33, ragged=True), 3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            if loss_outside:
                logits = model(batch["input_ids"]).logits
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
            else:
                loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    return accelerator, dict(accelerator.get_state_dict(model))


def compare(make=wide, options=dict, tolerance=1e-5, chunks=True, memory="2 of 2 blocks", trials=True, **how):
    with mock.patch.dict(os.environ):
        _, plain = loop(make, options(), **how)
    with watched() as builds:
        accelerator, weights = loop(make, options() | OPTIONS, **how)
    found = decisions(accelerator)
    assert found["chunked_loss"]["kept"] == chunks and not builds(), found
    assert found["memory_budget"]["kept"] and memory in found["memory_budget"]["reason"], found
    assert (found["channels_last"]["difference"] == 0) == trials, found
    torch.testing.assert_close(weights, plain, atol=tolerance, rtol=tolerance)


@cases.on(2)
def test_with_zero():
    compare(options=STRATEGIES["ZeRO 2"])
    compare(options=STRATEGIES["ZeRO 1"], loss_outside=True)
    for make, outside in (wide, False), (lambda: wide(tie_word_embeddings=True), True), (lambda: lora(wide()), False):
        compare(make, STRATEGIES["ZeRO 3"], memory="all 2 blocks", trials=False, loss_outside=outside)


@cases.on(2)
def test_with_fsdp_and_tensor_parallelism():
    compare(options=STRATEGIES["FSDP"])
    compare(lambda: lora(wide()), lambda: STRATEGIES["FSDP"]() | {"mixed_precision": "bf16"}, 2e-2)
    plugin = FullyShardedDataParallelPlugin
    compare(options=lambda: {"fsdp_plugin": plugin(activation_checkpointing=True)}, memory="checkpointed already")
    compare(options=STRATEGIES["TP 2"], chunks=False)


@cases.on(2)
def test_with_adapters_checkpointing_and_a_global_batch_size():
    compare(lambda: lora(wide()))
    if importlib.util.find_spec("bitsandbytes"):
        compare(quantised)
    for reentrant in True, False:
        compare(lambda reentrant=reentrant: checkpointed(reentrant), memory="checkpointed already")
    compare(options=lambda: {"gradient_accumulation_steps": 1, "global_batch_size": 9})


@cases.on(1)
def test_with_each_precision():
    for mode in "bf16", "fp16":
        compare(options=lambda mode=mode: {"mixed_precision": mode}, tolerance=2e-2)
    compare(lambda: wide(intermediate_size=32, num_key_value_heads=4), lambda: {"mixed_precision": "fp8"}, 5e-2)


@cases.on(1)
def test_the_cache_gets_each_key_once():
    accelerator, tokens = Accelerator(memory_budget="1KB"), torch.arange(12).view(2, 6)
    results = []
    for model in llama(), accelerator.prepare(llama()):
        first = model(tokens, use_cache=True)
        second = model(tokens, labels=tokens, past_key_values=first.past_key_values)
        second.loss.backward()
        assert [second.past_key_values.get_seq_length(layer) for layer in range(2)] == [12, 12]
        results.append([each.grad for each in model.parameters()])
    assert "2 of 2 blocks" in decisions(accelerator)["memory_budget"]["reason"]
    torch.testing.assert_close(*results, atol=0, rtol=0)


def trained(build, is_on, resume=None):
    """The outcome, the report and what was printed, with the variables that the launch flags set."""
    unset_hf_deepspeed_config()
    forget_training_arguments()
    with watched() as builds, contextlib.redirect_stderr(io.StringIO()) as printed:
        os.environ.update({"PACELINE_OPTIMIZE": "chunked_loss", "PACELINE_MEMORY_BUDGET": "1KB"} if is_on else {})
        outcome = trainers.outcome(trainer := build(), resume)
    return outcome, decisions(trainer.accelerator), printed.getvalue(), builds()


@cases.on(1, 2)
def test_trainer_trains_alike_and_resumes_bit_for_bit(folder):
    def build(name, **options):
        options |= {"per_device_train_batch_size": 4, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        return lambda: trainers.build(folder / name, wide(), trainers.sequences(), **options)

    is_main = sharding.rank() == 0
    for name, options in {"usual": {}, "smoothed": {"label_smoothing_factor": 0.1}}.items():
        plain, *_ = trained(build(f"plain-{name}", **options), False)
        outcome, found, printed, builds = trained(build(name, **options), True)
        trainers.assert_same(outcome, plain)
        assert "and their gradients are never built" in found["chunked_loss"]["reason"] and not builds, found
        assert printed.count("has tried") == printed.count("2 of 2 blocks") == is_main
    resumed, again, printed, _ = trained(build("resumed", **options), True, folder / name / "checkpoint-2")
    torch.testing.assert_close(resumed["weights"], outcome["weights"], atol=0, rtol=0)
    assert again["chunked_loss"] == found["chunked_loss"] and printed.count("As in the saved run") == is_main
    for is_on, saved, words in (False, "usual", "saved with optimize"), (True, "plain-usual", "saved without"):
        with paceline_warnings() as texts:
            trained(build(f"other-{is_on}"), is_on, folder / saved / "checkpoint-2")
        assert sum(words in text for text in texts) == is_main


@cases.on(2)
def test_a_second_train_is_optimised_too(folder):
    def trained_once():
        trainer = trainers.build(folder, wide(), trainers.sequences(), max_steps=2, per_device_train_batch_size=4)
        trainer.train()
        return trainer

    outcome, found, printed, builds = trained(trained_once, True)
    trainers.assert_same(outcome, trained(trained_once, False)[0])
    assert found["chunked_loss"]["kept"] and not builds and printed.count("has tried") == 2 * (sharding.rank() == 0)


@cases.on(2)
def test_trl_sft_with_lora_and_dpo(folder):
    def words(seed, length):
        return "".join(f" w{4 + (seed * 7 + index * 3) % 22}" for index in range(length))

    texts = Dataset.from_dict({"text": [words(index, 8 + index % 3) for index in range(16)]})
    columns = enumerate(["prompt", "chosen", "rejected"])
    pairs = Dataset.from_dict({name: [words(index + shift, 3) for index in range(16)] for shift, name in columns})
    for kind, config, data, extra, options in [
        (SFTTrainer, SFTConfig, texts, lambda: {"peft_config": LoraConfig(**LORA)}, {}),
        (SFTTrainer, SFTConfig, texts, dict, {"gradient_checkpointing": False, "label_smoothing_factor": 0.1}),
        (DPOTrainer, DPOConfig, pairs, lambda: {"ref_model": wide()}, {"gradient_checkpointing": False}),
    ]:

        def build(kind=kind, config=config, data=data, extra=extra, options=options):
            arguments = config(str(folder), **trainers.SETTINGS | options | {"max_steps": 3})
            return kind(wide(), args=arguments, train_dataset=data, processing_class=trainers.tokenizer(), **extra())

        outcome, found, printed, _ = trained(build, True)
        trainers.assert_same(outcome, trained(build, False)[0])
        assert printed.count("has tried") == (sharding.rank() == 0)
        assert ("2 of 2 blocks" if options else "checkpointed already") in found["memory_budget"]["reason"], found
