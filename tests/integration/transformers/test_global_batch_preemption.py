"""Under the README's flags, a job that a signal stops on two ranks goes on by itself on three."""

import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from tests.support.harness import Cases
from tests.support.trainer_runs import launched_with, on
from tests.support.trainers import (
    SAMPLES,
    SETTINGS,
    build,
    global_batch_size,
    language_model,
    outcome,
    sentence,
    sequences,
    tokenizer,
)

cases = Cases(__file__)
pytestmark = pytest.mark.slow
NAMES = ("Trainer", "Trainer in bf16", "SFT", "SFT in bf16")
OPTIONS = {
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "ddp_find_unused_parameters": False,
}


@pytest.fixture(scope="module", autouse=True)
def between_launches():
    with tempfile.TemporaryDirectory() as folder:
        cases.env["PACELINE_TEST_FOLDER"] = folder
        yield


def texts(count):
    return Dataset.from_dict({"text": [sentence(index, 3 + index * 5 % 7) for index in range(count)]})


def trainer_for(name, folder=None):
    folder, options = Path(folder or os.environ["PACELINE_TEST_FOLDER"], name), OPTIONS | {"bf16": "bf16" in name}
    if "SFT" not in name:
        return build(folder, language_model(), sequences(), extra={"eval_dataset": sequences(11)}, **options)
    data = {"train_dataset": texts(SAMPLES), "eval_dataset": texts(11)}
    arguments = SFTConfig(str(folder), **SETTINGS | options)
    return SFTTrainer(model=language_model(), args=arguments, processing_class=tokenizer(), **data)


def signal_at_step_3(state):
    if state.global_step == 3 and state.is_world_process_zero:
        signal.raise_signal(signal.SIGTERM)


@cases.recorded(on=[2])
def unbroken_and_stopped(folder):
    results = {}
    for name in NAMES:
        with global_batch_size():
            results[name] = outcome(trainer_for(name, folder))["weights"]
        with global_batch_size(), launched_with(checkpoint_every=2, max_restarts=3):
            trainer = trainer_for(name)
            trainer.add_callback(on("on_step_end", signal_at_step_3))
            with pytest.raises(SystemExit, match="75"):
                trainer.train()
    return results


@cases.recorded(on=[3])
def continued():
    results = {}
    for name in NAMES:
        with global_batch_size(), launched_with(checkpoint_every=2, max_restarts=3):
            trainer, steps = trainer_for(name), []
            trainer.add_callback(on("on_step_end", lambda state, steps=steps: steps.append(state.global_step)))
            results[name] = outcome(trainer)["weights"], steps
    return results


@pytest.mark.parametrize("name", NAMES)
def test_it_ends_with_the_unbroken_runs_weights(name):
    expected = cases.results(unbroken_and_stopped, 2)[0][name]
    weights, steps = cases.results(continued, 3)[0][name]
    assert steps == list(range(5, 11))
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)
