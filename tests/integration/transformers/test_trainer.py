"""Unmodified transformers and PEFT, on Paceline and on Accelerate."""

import os

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

from tests.support.callbacks import logged
from tests.support.harness import Cases, assert_no_real_accelerate
from tests.support.versions import transformers_is_at_least

cases = Cases(__file__)


def examples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(30, (count, 6), generator=generator)
    return Dataset.from_dict({"input_ids": tokens.tolist(), "labels": (tokens[:, 0] % 2).tolist()})


def build_trainer(folder, lora=False, stream=False, unused=False, **arguments):
    set_seed(0)
    config = BertConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    model = BertForSequenceClassification(config)
    if unused:
        model.unused = torch.nn.Linear(1, 1)
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"]))
    settings = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "save_steps": 2,
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
        "report_to": "none",
    }
    train = examples(21, seed=1)
    return Trainer(
        model,
        TrainingArguments(str(folder), **settings | arguments),
        train_dataset=train.to_iterable_dataset() if stream else train,
        eval_dataset=examples(11, seed=2),
        compute_metrics=lambda result: {"count": len(result.label_ids), "logits": float(result.predictions.sum())},
    )


def numbers_of(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    metrics = trainer.evaluate()
    return {
        "weights": trainer.model.state_dict(),
        "log": [[entry[name] for name in ("loss", "learning_rate", "grad_norm")] for entry in steps],
        "metrics": [metrics[name] for name in ("eval_loss", "eval_count", "eval_logits")],
    }


def let_the_reference_resume():
    """On Accelerate, transformers 4 loads onto `cpu:0`, which torch refuses, and 4.46 cannot read its random state."""
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    torch.load = lambda *args, **options: torch.serialization.load(*args, **options | {"map_location": "cpu"})


def train_and_resume(folder, **options):
    import accelerate

    is_paceline = accelerate.Accelerator.__module__.startswith("paceline")
    if not is_paceline and not transformers_is_at_least("5"):
        let_the_reference_resume()
    unbroken = numbers_of(build_trainer(folder, **options))
    resumed = numbers_of(build_trainer(folder / "again", **options), resume=str(folder / "checkpoint-2"))
    if is_paceline:
        assert_no_real_accelerate()
    return is_paceline, unbroken, resumed


@cases.recorded
def full(folder):
    return train_and_resume(folder)


@cases.recorded
def with_an_unused_weight(folder):
    return train_and_resume(folder, unused=True, ddp_find_unused_parameters=True)


@cases.recorded
def lora(folder):
    return train_and_resume(folder, lora=True)


@cases.recorded
def stream(folder):
    return train_and_resume(folder, stream=True, max_steps=5)


@cases.recorded
def without_seedable_sampler(folder):
    return train_and_resume(folder, accelerator_config={"use_seedable_sampler": False}, save_steps=2, max_steps=3)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("case", [full, with_an_unused_weight, lora, stream, without_seedable_sampler])
def test_trainer_trains_evaluates_and_resumes_with_accelerates_numbers(case, processes):
    ours, theirs = cases.results(case, processes), cases.results(case, processes, library="accelerate")
    for (is_paceline, *runs), (reference_is_paceline, *expected) in zip(ours, theirs, strict=True):
        assert is_paceline and not reference_is_paceline
        torch.testing.assert_close(runs, expected, atol=1e-5, rtol=1e-5)
        assert runs[0]["metrics"][1] == 11


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("case", [full, lora])
def test_a_resumed_trainer_ends_where_an_unbroken_one_does(case, processes):
    _, unbroken, resumed = cases.results(case, processes)[0]
    torch.testing.assert_close(resumed["weights"], unbroken["weights"], atol=1e-6, rtol=0)


@cases.on(2)
def test_auto_find_batch_size_when_memory_runs_out_on_one_process(folder):
    def run_out_above_two(model, args, inputs):
        if len(inputs["input_ids"]) > 2 and trainer.accelerator.is_last_process:
            torch.empty(2**60, dtype=torch.uint8)

    options = {"max_steps": 2, "save_strategy": "no"}
    trainer = build_trainer(folder, per_device_train_batch_size=3, auto_find_batch_size=True, **options)
    trainer.model.register_forward_pre_hook(run_out_above_two, with_kwargs=True)
    trainer.train()
    weights = torch.cat([each.detach().flatten() for each in trainer.model.parameters()])
    assert trainer.state.train_batch_size == 2 and trainer.state.global_step == 2
    assert torch.equal(*trainer.accelerator.gather(weights[None]))


@cases.on(2)
def test_callbacks_get_each_of_trainers_steps_and_batches(folder):
    trainer = build_trainer(folder, num_train_epochs=1, save_strategy="no")
    log = logged(trainer.accelerator)
    trainer.train()
    assert [event for event in log.events if event not in ("start", "end")] == [
        event for step in (1, 2, 3) for event in ("backward", "backward", "update", step)
    ]
    assert log.events.count("start") == log.events.count("end") == 6
