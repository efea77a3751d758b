"""`checkpoint_every` under Trainer, and saving before a signal ends the job."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from transformers.trainer_callback import TrainerCallback

from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.checkpoint.periodic import EXIT_CODE, SignalVote
from paceline._internal.checkpoint.schedule import SaveSchedule
from paceline._internal.core.transformers_private import saving as private
from paceline._internal.integrations.transformers.overrides import extended, overrides_of, package_of
from paceline._internal.integrations.transformers.saver import Saver
from paceline._internal.runtime import process, rng
from paceline._internal.runtime.signals import StopSignal


def save_now(saver: Saver, is_extra: bool, owes_evaluation: bool = False) -> None:
    """As Trainer saves when its `save_strategy` says so."""
    trainer, before = saver.trainer, saver.record
    saver.record = replace(before, is_extra=is_extra, owes_evaluation=owes_evaluation)
    try:
        getattr(trainer, private.SAVE_CHECKPOINT)(trainer.model_wrapped, None)
    finally:
        saver.record = before
    trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


class _Interrupted(BaseException):
    """Leaves an evaluation, on all ranks at the same batch."""


class Preemption(TrainerCallback):  # type: ignore[misc]
    """Acts once Trainer has logged, evaluated and saved after a step or an epoch, so a resumed run misses nothing."""

    def __init__(self, saver: Saver, schedule: SaveSchedule) -> None:
        self._saver, self._schedule, self._world = saver, schedule, saver.world
        self._signal, self._vote = StopSignal(), SignalVote()
        self._event: str | None = None
        self._is_due = self._is_saved = self._may_interrupt = False
        self._own_save_at: int | None = None

    @contextmanager
    def installed(self) -> Iterator[Preemption]:
        try:
            with extended(self._saver.trainer, private.AFTER_STEP, self._after_step):
                yield self
        finally:
            self._signal.unsubscribe()
            self._vote.wait()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._schedule.restart_clock()
        if not self._signal.subscribe():
            process.warn("Only the main thread gets signals, so SIGTERM will not lead to a save.")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._event, self._is_saved = "step", False
        self._is_due |= self._schedule.is_due(state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._event = "epoch"

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Trainer gathers after every batch, so the ranks wait for each other here anyway.
        if self._may_interrupt and self._world.any(self._signal.was_received):
            raise _Interrupted

    def _after_step(self, log_save_evaluate: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        saver, trainer = self._saver, self._saver.trainer
        event, self._event = self._event, None
        if event is None:
            return log_save_evaluate(*args, **kwargs)
        saves, random = saver.saves, None
        if trainer.control.should_evaluate:
            saver.finish()  # Its callbacks may look at the best checkpoint.
            self._is_saved, self._may_interrupt = False, not self._world.any(not _is_evaluation_plain(trainer))
            random = rng.capture(trainer.args.device)
        try:
            log_save_evaluate(*args, **kwargs)
        except _Interrupted:
            assert random is not None
            rng.restore(random, trainer.args.device)
            self._stop(owes_evaluation=True)
        finally:
            self._may_interrupt = False
        if saver.saves > saves:
            self._is_saved, self._own_save_at = True, trainer.state.global_step
        control = trainer.control
        is_epoch_over = control.should_epoch_stop or control.should_training_stop or trainer.state.epoch % 1 == 0
        if event == "epoch" or not is_epoch_over:
            self._act(waits=event == "epoch" or self._is_saved)
        if event == "epoch" and (control.should_training_stop or trainer.state.epoch >= trainer.state.num_train_epochs):
            saver.finish()
        return None

    def _act(self, waits: bool) -> None:
        saver, world = self._saver, self._world
        is_due, self._is_due = self._is_due, False
        has_news = self._has_news()
        # A save makes the ranks wait for each other anyway.
        if self._vote.result() or ((waits or is_due or world.size == 1) and world.any(has_news)):
            if world.any(self._signal.was_received):
                self._stop()
            saver.finish()  # It raises the error of the save in the background.
            is_due = is_due or world.any(self._schedule.is_time())
        if is_due and not self._is_saved:
            self._save()
        if self._is_saved:
            self._schedule.restart_clock()
        if world.size > 1:
            self._vote.start(world, self._has_news())

    def _has_news(self) -> bool:
        return self._signal.was_received or self._saver.poll() or self._schedule.is_time()

    def _save(self, owes_evaluation: bool = False) -> None:
        trainer = self._saver.trainer
        is_wanted = self._own_save_at == trainer.state.global_step or trainer.control.should_save
        save_now(self._saver, not is_wanted, owes_evaluation)
        self._is_saved = True

    def _stop(self, owes_evaluation: bool = False) -> NoReturn:
        saver, trainer = self._saver, self._saver.trainer
        self._vote.result()
        try:
            saver.finish()
        except CheckpointError as error:
            process.warn(f"The save before this last one failed: {error}")
            self._is_saved = False
        saver.in_background = False
        if not self._is_saved:
            self._save(owes_evaluation)
        if self._world.rank == 0:
            step, folder = trainer.state.global_step, trainer.args.output_dir
            print(f"Stopping on a signal. Step {step} is saved in {folder}.", file=sys.stderr)
        raise SystemExit(EXIT_CODE)


def _is_evaluation_plain(trainer: Any) -> bool:
    """Other code around an evaluation may swap averaged weights in, or may not keep the ranks at the same batch."""
    overrides = [each for name in private.EVALUATORS for each in overrides_of(trainer, name)]
    listeners = [each.on_evaluate for each in trainer.callback_handler.callbacks]
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    is_known = all(package_of(each) in ("transformers", "trl") for each in (*overrides, *listeners))
    return is_known and not hasattr(optimizer, "eval")  # Schedule-free optimizers swap the weights too.
