"""Trainer, saved on two processes and resumed on three, between ZeRO and other layouts."""

import os
import tempfile
from pathlib import Path

import deepspeed  # noqa: F401 - imported once, before the ranks are forked
import pytest
from peft import LoraConfig, get_peft_model
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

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


def train(folder, layout, has_adapter, resume=None, **options):
    """transformers keeps its DeepSpeed config in a global, and 4.x leaves its choice in the environment."""
    unset_hf_deepspeed_config()
    for name in [name for name in os.environ if name.startswith(("FSDP_", "ACCELERATE_USE_F", "ACCELERATE_USE_D"))]:
        del os.environ[name]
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
