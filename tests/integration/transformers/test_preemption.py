"""Trainer under `--checkpoint_every` and `--max_restarts`."""

import contextlib
import errno
import importlib
import io
import os
import signal
import threading
from unittest import mock

import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_utils import get_last_checkpoint

from paceline import CheckpointError
from paceline._internal.checkpoint.transaction import Transaction
from paceline.utils import wait_for_everyone
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import rank
from tests.support.trainer_runs import (
    assert_same,
    assert_whole,
    build,
    launched_with,
    listed,
    on,
    remove,
    train,
)

cases = Cases(__file__)
# A worse loss counts as better, so the best checkpoint is an old one, and the early stopping counts up.
BEST = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}


def signalling(event, step):
    """The last rank gets one signal."""
    sent = []

    def send(state):
        if state.global_step == step and rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1 and not sent:
            sent.append(signal.raise_signal(signal.SIGTERM))

    return on(event, send)


def stopped(trainer):
    with pytest.raises(SystemExit, match="75"):
        trainer.train()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    return trainer.state.global_step


def evaluations(trainer):
    return [(each["step"], each["eval_loss"]) for each in trainer.state.log_history if "eval_loss" in each]


def first_step_of(trainer):
    steps = []
    trainer.add_callback(on("on_step_end", lambda state: steps.append(state.global_step)))
    return steps


@cases.on(1, 2)
def test_a_signal_in_the_middle_of_accumulation(folder):
    reference = train(build(folder / "unbroken"))
    with launched_with(max_restarts=1):
        step = stopped(build(folder / "run", save_strategy="no", callbacks=[signalling("on_substep_end", 0)]))
    assert step == int(os.environ.get("WORLD_SIZE", 1)) and listed(folder / "run") == [f"checkpoint-{step}"]
    with launched_with(max_restarts=1):
        steps = first_step_of(trainer := build(folder / "run", save_strategy="no"))
        assert_same(train(trainer), reference)
    assert steps[0] == step + 1


@cases.on(2)
def test_a_signal_ends_an_evaluation_which_the_restart_repeats(folder):
    for name, step, options in [
        ("steps", 2, {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 4}),
        ("epoch", 3, {"eval_strategy": "epoch", "save_strategy": "epoch", **BEST}),
    ]:
        options |= {"per_device_eval_batch_size": 1}
        reference = train(unbroken := build(folder / f"{name}-unbroken", **options))
        with launched_with(checkpoint_every=100):
            trainer = build(folder / name, callbacks=[signalling("on_prediction_step", step)], **options)
            assert stopped(trainer) == step and not evaluations(trainer)
        with launched_with(checkpoint_every=100):
            assert_same(train(trainer := build(folder / name, **options)), reference)
        assert evaluations(trainer) == evaluations(unbroken)


@pytest.mark.slow
@cases.on(2)
def test_an_evaluation_with_code_around_it_runs_to_its_end(folder):
    options = {"eval_strategy": "epoch", "save_strategy": "no"}
    reference = train(build(folder / "unbroken", **options))
    with launched_with(checkpoint_every=100):
        callbacks = [signalling("on_prediction_step", 3), on("on_evaluate", lambda _: None)]
        trainer = build(folder / "run", callbacks=callbacks, **options)
        assert stopped(trainer) == 3 and len(evaluations(trainer)) == 1
    with launched_with(checkpoint_every=100):
        assert_same(train(build(folder / "run", **options)), reference)


def saves_in_the_background(folder, **options):
    """Nothing is written until two more steps have changed the state."""
    reference, released, commit = train(build(folder / "unbroken", **options)), threading.Event(), Transaction.run

    def held(transaction, group, phase, work):
        assert phase == "begin" or released.wait(60)
        return commit(transaction, group, phase, work)

    def release(state):
        if state.global_step == 4:
            assert not list(folder.glob("run/checkpoint-*"))
            large = [file for file in folder.glob("run/_paceline/**/*") if file.suffix in (".safetensors", ".distcp")]
            assert not large
            wait_for_everyone()
            released.set()
            assert get_last_checkpoint(folder / "run") == str(folder / "run/checkpoint-2")

    with launched_with(checkpoint_every=2), mock.patch.object(Transaction, "run", held):
        trainer = build(folder / "run", **options, save_strategy="no")
        trainer.add_callback(on("on_step_end", release))
        assert_same(train(trainer), reference)
    remove(folder / "run/checkpoint-4")
    assert_same(train(build(folder / "run", **options), True), reference)


@cases.on(2)
def test_a_save_in_the_background_holds_its_own_step(folder):
    for strategy in ("DDP", "FSDP", "FSDP in shards"):
        saves_in_the_background(folder / strategy, strategy=strategy)


@pytest.mark.slow
@cases.on(2)
def test_so_it_does_with_trl_and_zero(folder):
    for kind, strategy in [("SFT", "DDP"), (Trainer, "ZeRO 2"), (Trainer, "ZeRO 3")]:
        saves_in_the_background(folder / strategy, kind=kind, strategy=strategy)


@cases.on(2)
def test_the_best_model_and_the_limit_see_finished_folders(folder):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 1, **BEST}
    reference = train(unbroken := build(folder / "unbroken", **options))
    with launched_with(checkpoint_every=1):
        assert_same(train(trainer := build(folder / "run", **options)), reference)
    assert listed(folder / "run") == listed(folder / "unbroken")
    assert trainer.state.best_model_checkpoint == unbroken.state.best_model_checkpoint.replace("unbroken", "run")


@cases.on(1)
def test_an_extra_checkpoint_never_becomes_the_best(folder):
    """The best evaluation is at a step that Trainer does not save."""
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2, "max_steps": 4, **BEST}
    reference = train(build(folder / "unbroken", **options))
    with launched_with(checkpoint_every=1):
        assert_same(train(build(folder / "periodic", **options)), reference)
    with launched_with(max_restarts=1):
        assert stopped(build(folder / "signalled", callbacks=[signalling("on_step_end", 1)], **options)) == 1
    with launched_with(max_restarts=1):
        assert_same(train(build(folder / "signalled", **options)), reference)


@cases.on(1)
def test_no_reporting_callback_makes_a_save_block(folder):
    trainer = build(folder, report_to="tensorboard", disable_tqdm=False, callbacks=[EarlyStoppingCallback()])
    # Most of the trackers are not installed, so they cannot be constructed.
    trainer.callback_handler.callbacks += [object.__new__(each) for each in INTEGRATION_TO_CALLBACK.values()]
    saver = importlib.import_module("paceline._internal.integrations.transformers.saver").Saver(trainer)
    assert not saver._needs_the_folder()
    trainer.add_callback(on("on_save", print))
    assert saver._needs_the_folder()


@cases.on(2)
def test_on_save_sees_a_finished_folder(folder):
    """transformers' own trackers hear of a save later. Any other callback, even on one rank, makes the save block."""
    for package in ("transformers.integrations", "script"):
        run, seen = folder / package, []
        names = {"__name__": package, "seen": seen, "assert_whole": assert_whole}
        source = "lambda self, args, state, control, **_: (assert_whole(f'{args.output_dir}/checkpoint-{state.global_step}'), seen.append(state.global_step))[0]"  # noqa: E501
        callbacks = [type("Listener", (TrainerCallback,), {"on_save": eval(source, names)})()] * (rank() == 0)
        with launched_with(checkpoint_every=1):
            trainer = build(run, callbacks=callbacks, save_strategy="no")
            train(trainer)
        assert seen == [1, 2, 3, 4, 5] * (rank() == 0)


@cases.on(1)
def test_three_extra_checkpoints_are_kept_beside_trainers_own(folder):
    with launched_with(checkpoint_every=1):
        train(build(folder, max_steps=3, save_steps=2))
    with launched_with(checkpoint_every=1):
        train(build(folder, max_steps=10, save_steps=2))
    assert set(listed(folder)) == {f"checkpoint-{step}" for step in range(2, 11)}


@cases.on(2)
def test_an_error_in_the_background_ends_the_run_on_all_ranks(folder):
    save = torch.save

    def failing(state, path, **options):
        if str(path).endswith("checkpoint-2/optimizer.pt"):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, path, **options)

    with launched_with(1), mock.patch("torch.save", failing), pytest.raises(CheckpointError, match="No space left"):
        train(build(folder, save_total_limit=1))
    assert get_last_checkpoint(folder) == str(folder / "checkpoint-1")


@cases.on(1)
def test_a_second_training_does_not_resume_from_the_first(folder):
    def script(run):
        train(build(run, max_steps=2))
        steps = first_step_of(trainer := build(run, learning_rate=0.02, max_steps=4, save_steps=1))
        return train(trainer), steps

    reference, _ = script(folder / "unbroken")
    for restart in range(2):
        with launched_with(max_restarts=1):
            weights, steps = script(folder / "run")
        assert_same(weights, reference)
        assert steps == ([4] if restart else [1, 2, 3, 4])
        remove(folder / "run/checkpoint-4")


@cases.on(1)
def test_a_restart_goes_on_from_beyond_the_checkpoint_that_the_script_names(folder):
    reference, start = train(build(folder)), str(folder / "checkpoint-2")
    for expected in ([3, 4, 5], [5]):
        with launched_with(max_restarts=1):
            steps = first_step_of(trainer := build(folder))
            assert_same(train(trainer, start), reference)
        assert steps == expected
        remove(folder / "checkpoint-5")


@cases.on(1)
def test_a_restart_with_no_checkpoint_starts_afresh_and_saves_the_optimizer(folder):
    reference = train(build(folder / "unbroken"))
    with launched_with(max_restarts=1), paceline_warnings() as texts:
        assert_same(train(trainer := build(folder / "run", save_only_model=True), True), reference)
    assert "optimizer.pt" in listed(folder / "run/checkpoint-2") and trainer.args.save_only_model
    assert len(texts) == 1 and "save_only_model" in texts[0]


@cases.on(1)
def test_early_stopping_survives_a_restart(folder):
    def run(name, *callbacks):
        stopping = EarlyStoppingCallback(early_stopping_patience=2, early_stopping_threshold=100)
        options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, **BEST}
        return build(folder / name, callbacks=[stopping, *callbacks], **options)

    reference = train(run("unbroken"))
    with launched_with(max_restarts=1):
        assert stopped(run("run", signalling("on_save", 2))) == 2
    for _ in range(2):
        with launched_with(max_restarts=1):
            assert_same(train(trainer := run("run")), reference)
        assert trainer.state.global_step == 3


@cases.on(1)
def test_a_restart_does_not_evaluate_on_start_again(folder):
    options = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "max_steps": 2}
    train(unbroken := build(folder / "unbroken", **options))
    with launched_with(max_restarts=1):
        assert stopped(build(folder / "run", callbacks=[signalling("on_step_end", 1)], **options)) == 1
    for is_finished in (False, True):
        with launched_with(max_restarts=1), contextlib.redirect_stderr(io.StringIO()) as output:
            train(trainer := build(folder / "run", **options))
        assert evaluations(trainer) == evaluations(unbroken) and trainer.args.eval_on_start
        assert ("A new run needs a new output_dir" in output.getvalue()) == is_finished


@pytest.mark.slow
@cases.on(2)
def test_a_signal_under_a_global_batch_size(folder):
    os.environ["PACELINE_GLOBAL_BATCH_SIZE"] = "5"
    options = {"gradient_accumulation_steps": 1, "save_strategy": "no", "eval_strategy": "epoch"}
    reference = train(build(folder / "unbroken", **options))
    for event, step in (("on_step_end", 1), ("on_prediction_step", 3)):
        with launched_with(checkpoint_every=100):
            stopped(build(folder / "run", callbacks=[signalling(event, step)], **options))
    for _ in range(2):
        with launched_with(checkpoint_every=1):
            assert_same(train(build(folder / "run", **options)), reference)
