"""`report_every` and `throughput()` under a Trainer whose script knows of neither."""

import contextlib
import io
import os
from unittest import mock

import pytest
from transformers import TrainerCallback

from tests.support import trainers
from tests.support.harness import Cases, paceline_warnings
from tests.support.timing import entries, own_time

cases = Cases(__file__)


class Tracker(TrainerCallback):
    def __init__(self):
        self.logged = {}

    def on_log(self, args, state, control, logs, **kwargs):
        if "throughput/loss" in logs:
            self.logged[state.global_step] = logs


def build(folder, samples=24, **arguments):
    extra = {"eval_dataset": trainers.sequences(9)} | arguments.pop("extra", {})
    model, data = trainers.language_model(), trainers.sequences(samples)
    return trainers.build(folder, model, data, extra=extra, num_train_epochs=1, **arguments)


def reporting(every=2, **variables):
    return mock.patch.dict(os.environ, PACELINE_REPORT_EVERY=str(every), **variables)


@cases.on(2)
def test_reports_have_trainers_losses_steps_and_folder_and_change_nothing(folder):
    arguments = {"samples": 48, "gradient_accumulation_steps": 2, "logging_steps": 2}
    arguments |= {"save_strategy": "steps", "save_steps": 3}
    expected = trainers.outcome(build(folder / "plain", **arguments))
    with reporting(PACELINE_PEAK_FLOPS="1e9"), contextlib.redirect_stderr(io.StringIO()) as screen:
        trainer = build(folder, **arguments)
        trainer.add_callback(tracker := Tracker())
        trainers.assert_same(trainers.outcome(trainer), expected)
        build(folder, **arguments).train(str(folder / "checkpoint-3"))
    assert list(tracker.logged) == [2, 4, 6]  # On every rank, or an `on_log` that communicates would hang.
    if trainer.is_world_process_zero():
        assert sum(line.startswith("step ") for line in screen.getvalue().splitlines()) == 5
        own = {entry["step"]: entry["loss"] for entry in expected["log"] if "loss" in entry}
        assert {step: logs["throughput/loss"] for step, logs in tracker.logged.items()} == pytest.approx(own, abs=1e-3)
        assert " ".join(f"{each['kind']} {each['step']}" for each in entries(folder)) == (
            "start 0 report 2 save 3 report 4 report 6 save 6 start 3 report 4 report 6 save 6"
        )
        for each in entries(folder, "report"):
            assert each["samples_per_second"] * each["step_seconds"] == pytest.approx(8)
        assert entries(folder, "report")[2]["mfu"] > 0


@cases.on(1)
def test_batches_that_are_fetched_ahead_and_evaluations_are_told_apart(folder):
    def collate(samples):
        clock.passes(1)
        return trainers.collate(samples)

    arguments = {"gradient_accumulation_steps": 3, "eval_strategy": "steps", "eval_steps": 1}
    with own_time() as clock, paceline_warnings():
        trainer = build(folder, extra={"data_collator": collate}, save_strategy="steps", save_steps=2, **arguments)
        trainer.model.register_forward_pre_hook(lambda *_: clock.passes(3))
        trainer.train()
        figures = trainer.accelerator.throughput()
    tokens = sum(len(each["input_ids"]) for each in trainers.sequences(24))
    assert (figures["step_seconds"], figures["data_wait_fraction"]) == (12, 0.25)
    assert (figures["samples_per_second"], figures["tokens_per_second"]) == pytest.approx((0.5, tokens / 48))
    assert not (folder / "paceline-metrics.jsonl").exists()


@cases.on(2)
def test_under_a_global_batch_size(folder):
    with reporting(1), trainers.global_batch_size():
        trainer = build(folder, 21)
        log = trainers.outcome(trainer)["log"]
    if trainer.is_world_process_zero():
        reports = entries(folder, "report")
        assert [each["loss"] for each in reports] == pytest.approx([each["loss"] for each in log[:3]], abs=1e-3)
        assert [each["samples_per_second"] * each["step_seconds"] for each in reports] == pytest.approx([8, 8, 5])
