"""Trainer, saved on two processes and resumed on three, between ZeRO and other layouts."""

import os
import tempfile
from pathlib import Path

import deepspeed  # noqa: F401 - imported once, before the ranks are forked
import pytest
from peft import LoraConfig, get_peft_model
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from paceline.integrations.transformers import WeightAverageCallback
from tests.support.harness import Cases
from tests.support.trainers import assert_same, build, fsdp, global_batch_size, language_model, outcome, sequences, zero

cases = Cases(__file__, timeout=600)
pytestmark = pytest.mark.slow
LAYOUTS = {
    "DDP": dict,
    "FSDP": lambda: fsdp(state_dict_type="SHARDED_STATE_DICT"),
    "ZeRO 2": lambda: zero(2),
    "ZeRO 3": lambda: zero(3),
}
# The saving layout, the resuming one, and whether the model has an adapter.
RUNS = [
    ("ZeRO 3", "ZeRO 3", False),
    ("ZeRO 3", "FSDP", False),
    ("FSDP", "ZeRO 2", False),
    ("ZeRO 2", "DDP", True),
    ("DDP", "ZeRO 3", True),
]


@pytest.fixture(scope="module", autouse=True)
def _between_launches():
    with tempfile.TemporaryDirectory() as folder:
        cases.env["PACELINE_TEST_FOLDER"] = folder
        yield


def folder_of(layout, has_adapter):
    return Path(os.environ["PACELINE_TEST_FOLDER"], f"{layout} {has_adapter}")


def forget_strategy():
    """transformers keeps its DeepSpeed config in a global, and 4.x leaves its choice in the environment."""
    unset_hf_deepspeed_config()
    for name in [name for name in os.environ if name.startswith(("FSDP_", "ACCELERATE_USE_F", "ACCELERATE_USE_D"))]:
        del os.environ[name]


def train(folder, layout, has_adapter, resume=None, **options):
    forget_strategy()
    model = language_model()
    if has_adapter:  # It has no weight without decay, so DeepSpeed drops one of Trainer's two groups.
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    with global_batch_size():
        trainer = build(folder, model, sequences(), **LAYOUTS[layout](), max_steps=4, **options)
    return outcome(trainer, resume)["weights"]


@cases.recorded(on=[2])
def unbroken():
    saving = {"save_strategy": "steps", "save_steps": 2}
    return {run: train(folder_of(*run), *run, **saving) for run in dict.fromkeys(each[::2] for each in RUNS)}


@cases.recorded(on=[3])
def resumed(folder):
    return {run: train(folder, *run[1:], resume=folder_of(*run[::2]) / "checkpoint-2") for run in RUNS}


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_a_run_ends_with_the_unbroken_runs_weights(run):
    expected = cases.results(unbroken, 2)[0][run[::2]]
    assert_same(cases.results(resumed, 3)[0][run], expected)


@cases.on(2)
def test_an_average_and_a_checkpoint_without_frozen_weights_carry_over(folder):
    def run(layout, name, resume=None):
        forget_strategy()
        model, callback = language_model(), WeightAverageCallback(0.5)
        model.get_input_embeddings().requires_grad_(False)
        options = LAYOUTS[layout]() | {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}
        with global_batch_size():
            trainer = build(folder / name, model, sequences(), extra={"callbacks": [callback]}, **options)
        weights = outcome(trainer, resume)["weights"]
        with callback.average.applied():
            averaged = trainer.accelerator.get_state_dict(trainer.model_wrapped)
            return weights, {name: each.clone() for name, each in averaged.items()}

    os.environ["PACELINE_SAVE_TRAINABLE_ONLY"] = "1"
    expected = run("DDP", "first")
    results = [
        run("ZeRO 2", "second", folder / "first" / "checkpoint-1"),
        run("FSDP", "third", folder / "second" / "checkpoint-2"),
        run("DDP", "fourth", folder / "third" / "checkpoint-3"),
    ]
    for result in results if os.environ["RANK"] == "0" else ():
        assert_same(result, expected)
