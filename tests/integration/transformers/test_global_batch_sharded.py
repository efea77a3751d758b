"""Trainer under `global_batch_size` with FSDP, ZeRO and split layers. The reference is the same Trainer on one rank."""

import os
import tempfile
from pathlib import Path

import deepspeed  # noqa: F401
import pytest
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from paceline import ParallelismConfig
from tests.support.harness import Cases, paceline_warnings
from tests.support.trainers import (
    assert_same,
    build,
    collate,
    fsdp,
    global_batch_size,
    language_model,
    outcome,
    sequences,
    zero,
)
from tests.support.versions import transformers_is_at_least

cases = Cases(__file__)
pytestmark = pytest.mark.slow
SAVING = {"save_strategy": "steps", "save_steps": 3}


def train(folder, options, resume=None, dropout=0.1, **extra):
    """transformers keeps its DeepSpeed config in a global, and 4.x leaves its choice in the environment."""
    unset_hf_deepspeed_config()
    for name in [name for name in os.environ if name.startswith(("FSDP_", "ACCELERATE_USE_F", "ACCELERATE_USE_D"))]:
        del os.environ[name]
    extra["eval_dataset"] = sequences(11)
    with global_batch_size():
        trainer = build(folder, language_model(dropout), sequences(), extra=extra, **options, max_steps=6)
    result = outcome(trainer, resume)
    losses = [entry["loss"] for entry in result["log"] if "loss" in entry]
    return {"weights": result["weights"], "losses": losses, "evaluated": trainer.evaluate()["eval_loss"]}


@pytest.fixture(scope="module", autouse=True)
def between_launches():
    with tempfile.TemporaryDirectory() as folder:
        cases.env["PACELINE_TEST_FOLDER"] = folder
        yield


def saved():
    return Path(os.environ["PACELINE_TEST_FOLDER"])


@cases.recorded(on=[1])
def reference(folder):
    return train(folder, {})


@cases.recorded(on=[2])
def sharded_on_two(folder):
    with paceline_warnings() as warnings:
        results = [train(saved(), fsdp() | SAVING), train(folder, zero(2, gradient_accumulation_steps=2))]
    assert warnings == []
    return results


@cases.recorded(on=[3])
def sharded_on_three(folder):
    results = [train(folder, fsdp()), train(folder, fsdp(), resume=saved() / "checkpoint-3")]
    results += [train(folder, zero(1)), train(folder, zero(2)), train(folder / "zero", zero(3) | SAVING)]
    return [*results, train(folder, zero(3), resume=folder / "zero" / "checkpoint-3")]


def test_fsdp_and_zero_train_and_resume_as_one_rank_does():
    for result in [*cases.results(sharded_on_two, 2)[0], *cases.results(sharded_on_three, 3)[0]]:
        assert_same(result, cases.results(reference, 1)[0])


@cases.on(2)
def test_split_layers_and_sequences(folder):
    """Without dropout, which draws other masks for the parts of a tensor."""

    def to_length_12(samples):
        filled = [
            {name: (row + [4 if name == "input_ids" else -100] * 12)[:12] for name, row in each.items()}
            for each in samples
        ]
        return collate(filled)

    if not transformers_is_at_least("5"):
        pytest.skip("needs transformers 5")
    expected = train(folder, {}, dropout=0.0, data_collator=to_length_12)
    for layout in (ParallelismConfig(tp_size=2), ParallelismConfig(cp_size=2)):
        result = train(folder, fsdp() | {"parallelism_config": layout}, dropout=0.0, data_collator=to_length_12)
        assert_same(result, expected | {"weights": {name: expected["weights"][name] for name in result["weights"]}})


@cases.on(2)
def test_the_evaluation_loss_of_split_sequences_without_a_global_batch_size(folder):
    if not transformers_is_at_least("5"):
        pytest.skip("needs transformers 5")
    data = [{"input_ids": row, "labels": row} for each in sequences(6) for row in [(each["input_ids"] * 4)[:12]]]
    whole, split = (
        build(folder, language_model(0.0), data, max_steps=1, learning_rate=0.0, **options)
        for options in ({}, fsdp() | {"parallelism_config": ParallelismConfig(cp_size=2)})
    )
    split.train()
    assert_same(split.evaluate(data)["eval_loss"], whole.evaluate(data)["eval_loss"])
