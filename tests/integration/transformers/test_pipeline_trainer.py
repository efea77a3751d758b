"""Trainer in a pipeline. The reference is the same Trainer on one rank."""

import pytest
import torch
from transformers import LlamaForCausalLM

from paceline import ParallelismConfig
from paceline.errors import UnsupportedError
from tests.support.harness import Cases
from tests.support.pipelines import deep_llama
from tests.support.trainers import assert_same, build, global_batch_size, outcome, sequences
from tests.support.versions import transformers_is_at_least

cases = Cases(__file__, timeout=200)
pytestmark = pytest.mark.slow


def train(folder, layout=None, resume=None, **options):
    if not transformers_is_at_least("4.57"):
        pytest.skip("needs parallelism_config in the training arguments")
    extra = {"eval_dataset": sequences(12), "compute_metrics": lambda found: {"sum": found.predictions[:, 0].sum()}}
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3} | options
    options["include_num_input_tokens_seen"] = "non_padding"
    options |= {"parallelism_config": ParallelismConfig(**layout)} if layout else {}
    model = deep_llama(num_hidden_layers=2, tie_word_embeddings=True)
    trainer = build(folder, model, sequences(), extra=extra, **options)
    result, metrics = outcome(trainer, resume), trainer.evaluate()
    trainer.save_model(folder / "final")
    trainer.accelerator.wait_for_everyone()
    return {
        "weights": LlamaForCausalLM.from_pretrained(folder / "final").state_dict(),
        "tokens": trainer.state.num_input_tokens_seen,
        "losses": [entry["loss"] for entry in result["log"] if "loss" in entry],
        "evaluated": [metrics["eval_loss"], metrics["eval_sum"]] if not layout or len(layout) == 1 else None,
    }


@cases.recorded(on=[1])
def reference(folder):
    with global_batch_size():
        weighted = train(folder / "global", gradient_accumulation_steps=1)
    return train(folder), weighted


@cases.recorded(on=[2])
def two_stages(folder):
    layout = {"pp_size": 2}
    unbroken = train(folder, layout, save_strategy="steps", save_steps=2, gradient_checkpointing=True)
    resumed = train(folder / "resumed", layout, folder / "checkpoint-2")
    with pytest.raises(UnsupportedError, match="gradients flow only from the loss"):
        train(folder / "smoothed", layout, label_smoothing_factor=0.1)
    with global_batch_size():
        return unbroken, resumed, train(folder / "global", layout, gradient_accumulation_steps=1)


@cases.recorded(on=[4])
def two_sharded_stages(folder):
    layout, options = {"pp_size": 2, "dp_shard_size": 2}, {"gradient_accumulation_steps": 1}
    options["average_tokens_across_devices"] = True
    unbroken = train(folder, layout, save_strategy="steps", save_steps=2, **options)
    return unbroken, train(
        folder / "resumed", {"dp_shard_size": 4}, folder / "checkpoint-2", **options, per_device_train_batch_size=2
    )


def test_trainer_trains_evaluates_saves_and_resumes():
    plain, weighted = cases.results(reference, 1)[0]
    for result, expected in zip(cases.results(two_stages, 2)[0], (plain, plain, weighted), strict=True):
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-5)
        assert_same(result["weights"], expected["weights"])


def test_a_pipeline_of_sharded_stages_resumes_under_fsdp():
    for result in cases.results(two_sharded_stages, 4)[0]:
        assert_same(result["weights"], cases.results(reference, 1)[0][0]["weights"])
