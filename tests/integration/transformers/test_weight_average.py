"""`WeightAverage` under Trainer."""

import deepspeed  # noqa: F401
import pytest
import torch

from paceline.callbacks import WeightAverage
from paceline.integrations.transformers import WeightAverageCallback
from tests.support.harness import Cases, paceline_warnings
from tests.support.trainer_runs import assert_same, assert_whole, build, launched_with, on, remove, train

cases = Cases(__file__)
pytestmark = pytest.mark.slow
DECAY = 0.6


def parts(model):
    found = (getattr(each, "ds_tensor", each) for each in model.parameters())
    return [(each.to_local() if hasattr(each, "to_local") else each).detach().clone() for each in found]


def by_hand(folder, **options):
    """The average after each step, in a run that has no `WeightAverage`."""
    averages = []

    def update(state):
        now = parts(trainer.model)
        before = averages[-1] if averages else now
        averages.append([DECAY * old + (1 - DECAY) * new for old, new in zip(before, now, strict=True)])

    callbacks = [on("on_train_begin", update), on("on_step_end", update)]
    trainer = build(folder, callbacks=callbacks, save_strategy="no", **options)
    train(trainer)
    return averages


@cases.on(2)
def test_the_model_ends_with_the_average_also_after_a_restart(folder):
    for strategy in ("DDP", "FSDP in shards", "ZeRO 2", "ZeRO 3"):
        expected, run = by_hand(folder, strategy=strategy)[-1], folder / strategy
        results = []
        for _ in range(2):
            with launched_with(checkpoint_every=2):
                results.append(train(build(run, strategy=strategy, callbacks=[WeightAverageCallback(DECAY)])))
            assert_whole(run / "checkpoint-4")
            remove(run / "checkpoint-4", run / "checkpoint-5")
        torch.testing.assert_close(results[0], expected, atol=1e-5, rtol=0)
        assert_same(*results)


@cases.on(2)
def test_the_average_is_what_is_evaluated_and_what_the_best_checkpoint_gives(folder):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    trainer = build(folder, callbacks=[WeightAverageCallback(DECAY)], metric_for_best_model="loss", **options)
    weights = train(trainer)
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, abs=1e-6)
    torch.testing.assert_close(weights, by_hand(folder, eval_strategy="steps", eval_steps=2)[2], atol=1e-5, rtol=0)


@cases.on(2)
def test_an_average_on_trainers_accelerator(folder):
    expected = by_hand(folder)[-1]
    for resume, is_late in ((None, False), ("checkpoint-2", False), ("checkpoint-2", True)):
        trainer = build(folder)
        average = WeightAverage(trainer.model, DECAY)
        add = on("on_train_begin", lambda _: trainer.accelerator.add_callback(average))  # noqa: B023
        trainer.add_callback(add) if is_late else trainer.accelerator.add_callback(average)
        with paceline_warnings() as warned:
            train(trainer, resume and str(folder / resume))
        with average.applied():
            torch.testing.assert_close(parts(trainer.model), expected, atol=1e-5, rtol=0)
        assert not warned
