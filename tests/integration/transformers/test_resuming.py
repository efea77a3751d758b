"""What Trainer and TRL leave out of a checkpoint: the end of a stream's epoch, and a reference model that changes."""

import json
import os
import signal
from unittest import mock

import pytest
import torch
import trl
from transformers import Trainer, TrainingArguments

from paceline import PacelineError
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import llama, rank, samples
from tests.support.trainer_runs import (
    SETTINGS,
    assert_same,
    build,
    launched_with,
    on,
    remove,
    strategy_options,
    texts_for,
    tokenizer,
    train,
)

cases = Cases(__file__)
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(8))


def on_a_stream(folder, callbacks=None, **options):
    arguments = TrainingArguments(str(folder), **SETTINGS | {"gradient_accumulation_steps": 1} | options)
    return Trainer(llama(num_hidden_layers=1), arguments, None, Stream(), samples(4), callbacks=callbacks)


def stop(trainer, event, step):
    def send(state):
        if state.global_step == step:
            signal.raise_signal(signal.SIGTERM)

    trainer.add_callback(on(event, send))
    with pytest.raises(SystemExit, match="75"):
        trainer.train()


def evaluations(trainer):
    return [(each["step"], each["eval_loss"]) for each in trainer.state.log_history if "eval_loss" in each]


@cases.on(1)
def test_each_epoch_of_a_stream_is_evaluated_once(folder):
    """An epoch has two steps. A worse loss counts as better, so the best checkpoint is an early one."""
    os.environ.update(PACELINE_GLOBAL_BATCH_SIZE="4", PACELINE_KEEP_BEST="1")
    options = BY_EPOCH | {"max_steps": 6, "greater_is_better": True, "per_device_eval_batch_size": 1}
    reference = train(unbroken := on_a_stream(folder / "unbroken", **options))
    assert [step for step, _ in evaluations(unbroken)] == [2, 4, 6]
    moments = [("on_step_end", 2), ("on_step_end", 3), ("on_step_end", 4), ("on_prediction_step", 4), ("on_save", 4)]
    for event, step in moments:
        with paceline_warnings() as texts:
            with launched_with(checkpoint_every=100):
                stop(on_a_stream(folder / f"{event}{step}", **options), event, step)
            with launched_with(checkpoint_every=100):
                assert_same(train(trainer := on_a_stream(folder / f"{event}{step}", **options)), reference)
        assert evaluations(trainer) == evaluations(unbroken), (event, step)
        assert not [each for each in texts if "not evaluated" in each]


@cases.on(1)
def test_without_a_global_batch_size_a_stream_warns_after_its_first_epoch(folder):
    options = {"per_device_train_batch_size": 4, "save_steps": 1, "max_steps": 4}
    reference = train(on_a_stream(folder, **options))
    for step in (1, 2, 3):
        with paceline_warnings() as texts:
            weights = train(on_a_stream(folder / str(step), **options), str(folder / f"checkpoint-{step}"))
        assert any("starts again" in each for each in texts) == (step == 3)
        assert all(map(torch.equal, weights, reference)) == (step < 3)


def synced(folder, strategy):
    build(folder, strategy=strategy)  # It clears what the last strategy has left.
    options = SETTINGS | strategy_options(strategy) | {"bf16": False, "gradient_checkpointing": False}
    arguments = trl.DPOConfig(str(folder), sync_ref_model=True, ref_model_sync_steps=1, **options)
    model, reference = llama(num_hidden_layers=1), llama(num_hidden_layers=1)
    return trl.DPOTrainer(model, reference, arguments, train_dataset=texts_for("DPO"), processing_class=tokenizer())


@pytest.mark.slow
@cases.on(2)
def test_a_synced_reference_model_resumes(folder):
    for strategy in ("DDP", "FSDP", "ZeRO 2", "ZeRO 3"):
        with launched_with(checkpoint_every=100):
            reference = train(synced(folder / strategy, strategy))
        remove(folder / strategy / "checkpoint-4", folder / strategy / "checkpoint-5")
        with paceline_warnings() as texts:
            weights = train(synced(folder / strategy, strategy), True)
        assert any("sync_ref_model" in each for each in texts) == (strategy == "ZeRO 3" and rank() == 0)
        if strategy != "ZeRO 3":
            assert_same(weights, reference)


@cases.on(1)
def test_going_back_to_before_a_layer_was_unfrozen_names_that_cause(folder):
    options = BY_EPOCH | {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "eval_steps": 2,
        "greater_is_better": True,
    }

    def unfreeze(state):
        trainer.model.model.requires_grad_(state.global_step >= 3)

    with mock.patch.dict(os.environ, PACELINE_SAVE_TRAINABLE_ONLY="1", PACELINE_REPORT_EVERY="1"):
        trainer = build(folder, callbacks=[on("on_step_begin", unfreeze)], **options)
        trainer.create_optimizer()
        trainer.model.model.requires_grad_(False)
        with paceline_warnings() as texts, pytest.raises(PacelineError, match="as unfreezing a layer does"):
            trainer.train()
    assert sum("cannot go back to those" in each for each in texts) == 1
    events = map(json.loads, (folder / "paceline-metrics.jsonl").read_text().splitlines())
    assert "_paceline/" not in str(saves := [each for each in events if "checkpoint-2" in str(each)]) and saves
