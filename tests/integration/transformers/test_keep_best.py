"""`keep_best`, `checkpoint_every` by the clock and `gather(with_grad=True)` under Trainer."""

import os
from unittest import mock

import pytest
import torch
from transformers import Trainer, TrainingArguments

from paceline import Accelerator
from paceline.errors import SettingError
from tests.distributed.checkpoint.test_clock import stopped_clock
from tests.support.contrastive import Towers, contrastive_loss, pairs, plain_weights, sgd
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import rank
from tests.support.trainer_runs import SETTINGS, assert_same, build, launched_with, listed, on, remove, train

cases = Cases(__file__)
pytestmark = pytest.mark.slow
SCORES = {1: 0.3, 2: 0.9, 3: 0.1, 4: 0.8, 5: 0.5, 6: 0.85, 7: 0.2, 8: 0.4}
RANKED = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "score", "max_steps": 8}


class Scored(Trainer):
    def evaluate(self, *args, **kwargs):
        return {"eval_score": SCORES[self.state.global_step]}


def steps_in(folder):
    return sorted(int(name.removeprefix("checkpoint-")) for name in listed(folder))


def keeping(count):
    return mock.patch.dict(os.environ, PACELINE_KEEP_BEST=str(count))


@cases.on(2)
def test_the_best_stay_beside_save_total_limit(folder):
    for name, options, every, expected in (
        ("limit", {"save_total_limit": 2}, None, [2, 6, 8]),
        ("no limit", {}, None, [2, 6, 8]),
        ("background", {"save_total_limit": 3}, 1, [2, 6, 7, 8]),
        ("lowest", {"greater_is_better": False}, None, [3, 7, 8]),
        ("end", {"save_total_limit": 1, "load_best_model_at_end": True}, None, [2, 6]),
    ):
        run = folder / name
        with keeping(2), launched_with(every):
            train(build(run, Scored, **RANKED | options | {"max_steps": 5}))
        with keeping(2), launched_with(every):
            train(build(run, Scored, **RANKED | options), resume=True)
        assert steps_in(run) == expected, name
        assert Accelerator(project_dir=run).best_checkpoint().endswith(f"checkpoint-{expected[0]}")


@cases.on(2)
def test_a_run_hears_that_it_competes_with_an_earlier_one(folder):
    for steps, resume, expected in ((2, None, 0), (3, True, 0), (2, None, 1)):
        with keeping(1), paceline_warnings() as texts:
            train(build(folder, Scored, **RANKED | {"max_steps": steps}), resume=resume)
        assert sum("has not resumed" in each for each in texts) == expected * (rank() == 0)


@cases.on(2)
def test_what_cannot_be_ranked_is_refused(folder):
    with keeping(1):
        with pytest.raises(SettingError, match="eval_strategy"):
            train(build(folder))
        with pytest.raises(SettingError, match="by eval_loss, but the evaluation gave eval_score"):
            train(build(folder, Scored, **RANKED | {"metric_for_best_model": None}))
        with mock.patch.dict(os.environ, PACELINE_BEST_MODE="min"), pytest.raises(SettingError, match="greater_is"):
            train(build(folder, Scored, **RANKED))


@cases.on(2)
def test_saving_by_the_clock(folder):
    def run():
        with stopped_clock() as clock, launched_with("25m"):
            tick = on("on_step_begin", lambda _: setattr(clock, "now", clock.now + 600 * int(os.environ["RANK"])))
            return train(
                build(folder, callbacks=[tick], save_strategy="no", max_steps=10, gradient_accumulation_steps=1)
            )

    expected = run()
    assert steps_in(folder) == [4, 8]
    remove(folder / "checkpoint-8")
    assert_same(run(), expected)


class Contrastive(Trainer):
    def compute_loss(self, model, inputs, **_):
        left, right, scale = model(**inputs)
        return contrastive_loss(*self.accelerator.gather((left, right), with_grad=True), scale)

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@cases.on(2)
def test_a_contrastive_loss(folder):
    for count, accumulation, global_size in ((22, 1, ""), (30, 2, ""), (19, 1, "8")):
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": accumulation, "max_steps": -1}
        options |= {"num_train_epochs": 1, "max_grad_norm": 0, "save_strategy": "no", "warmup_steps": 0}
        with mock.patch.dict(os.environ, PACELINE_GLOBAL_BATCH_SIZE=global_size):
            model, arguments = Towers(), TrainingArguments(str(folder), **SETTINGS | options)
            Contrastive(model, arguments, train_dataset=pairs(count), optimizers=(sgd(model), None)).train()
        torch.testing.assert_close(model.state_dict(), plain_weights(count, 8, accumulation), atol=1e-5, rtol=1e-5)
