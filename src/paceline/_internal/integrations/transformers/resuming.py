"""Which checkpoint `train()` starts from, and what a resumed run has to make up for or leave out."""

from __future__ import annotations

import inspect
import os
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import Trainer
from transformers.trainer_callback import EarlyStoppingCallback, ExportableState, TrainerCallback
from transformers.trainer_utils import has_length

from paceline._internal.checkpoint.errors import DamagedCheckpointError, run_on_all_ranks
from paceline._internal.checkpoint.trainer_format import folders, newest
from paceline._internal.checkpoint.trainer_format.folders import TrainerFolder
from paceline._internal.checkpoint.trainer_format.record import Record
from paceline._internal.core.transformers_private import saving as private
from paceline._internal.integrations.transformers.overrides import replaced
from paceline._internal.integrations.transformers.preemption import save_now
from paceline._internal.integrations.transformers.saver import Saver
from paceline._internal.runtime import process


def choose_checkpoint(saver: Saver, asked: Any, by_itself: bool) -> Any:
    """What to pass on as `resume_from_checkpoint`. All ranks call.

    Args:
        asked: What the script has passed.
        by_itself: The job goes on from its own newest checkpoint, also unasked.
    """
    world, output_dir = saver.world, saver.trainer.args.output_dir
    run = Path(os.path.abspath(output_dir))
    asked = _agreed(saver, asked, run)
    if not asked and not by_itself:
        run_on_all_ranks(world, "Trainer's start", lambda: folders.clear_leftovers(run))
        return asked
    was_cut_short, search = newest.finish_commits(run, world), newest.Search()
    is_path, call = asked is not True and bool(asked), saver.record.train_call
    if is_path and by_itself:
        origin = world.broadcast_object(os.path.abspath(asked))
        saver.record = replace(saver.record, origin=origin)
        search = newest.newest_of_all(run, world, lambda each: _descends(each, origin, call))
    elif not is_path:
        search = newest.newest_of_all(run, world, lambda each: asked is True or Record.of(each.path).train_call == call)
    if is_path and search.found is None:
        search = _named(saver, TrainerFolder(Path(asked)), run, search)
    search.report()
    if is_path and search.found is not None and _is_in_run(saver, search.found, run):
        # The script's `get_last_checkpoint` may have passed over some, and has warned of them.
        step = folders.step_of(search.found.name) or 0
        search.faults = newest.newest_of_all(run, world, lambda each: (folders.step_of(each.name) or 0) > step).faults
    saver.damaged = list(search.faults)
    # An unfinished folder is only known as such until the leftovers go.
    for folder in [each for each, fault in search.faults.items() if fault == newest.UNFINISHED]:
        run_on_all_ranks(world, "Trainer's start", folder.remove)
    is_own = by_itself or search.found is None or search.found.path.parent == run
    run_on_all_ranks(world, "Trainer's start", lambda: folders.clear_leftovers(run, of_any_process=is_own))
    if search.found is None:
        if asked and was_cut_short:
            process.warn(f"A crash cut the first save in {output_dir} short, so the training starts afresh.")
        return None if by_itself or was_cut_short else asked
    newest.copy_to_other_nodes(search.found, world)
    if is_path and search.found.path == Path(os.path.abspath(asked)):
        return asked
    if by_itself and world.rank == 0:
        print(f"Resuming from {search.found}.", file=sys.stderr)
    return os.path.join(output_dir, search.found.name)


def _agreed(saver: Saver, asked: Any, run: Path) -> Any:
    """After a crash, a script that looks for the newest checkpoint may find another on each node."""
    path = Path(os.path.abspath(asked)) if asked and asked is not True else None
    is_own = path is None or (path.parent == run and folders.step_of(path.name) is not None)
    answers = saver.world.all_gather_object("Trainer's start", (path.name if path else bool(asked), is_own))
    return True if len(set(answers)) > 1 and all(is_own for _, is_own in answers) else asked


def _is_in_run(saver: Saver, folder: TrainerFolder, run: Path) -> bool:
    is_named_so = folder.path.parent == run and folders.step_of(folder.name) is not None
    return saver.world.broadcast_object(is_named_so and folder.path.is_dir())


def _descends(folder: TrainerFolder, origin: str, call: int) -> bool:
    record = Record.of(folder.path)
    return (record.origin, record.train_call) == (origin, call)


def _named(saver: Saver, folder: TrainerFolder, run: Path, newer: newest.Search) -> newest.Search:
    """Verify the checkpoint that the script names. If it is the run's newest, the one before may stand in for it."""
    world = saver.world
    is_own, has_manifest = _is_in_run(saver, folder, run), world.broadcast_object(folder.manifest_path() is not None)
    fault = newest.fault_on_any_rank(folder, world) if is_own or has_manifest else None
    if fault is None:
        return newest.Search(folder, newer.faults)
    if is_own:
        search = newest.newest_of_all(run, world)
        if any(each.name == folder.name for each in search.faults):
            return search
    raise DamagedCheckpointError(f"{newest.describe_damage(folder, fault)} Nothing was loaded.")


class Resumed(TrainerCallback):  # type: ignore[misc]
    """Makes a resumed run end as the unbroken one does.

    Args:
        by_itself: The script may not know that it resumes, so its callbacks get their state back.
        stack: Closes when `train()` returns.
    """

    def __init__(self, saver: Saver, checkpoint: Any, by_itself: bool, ignore_keys: Any, stack: ExitStack) -> None:
        self._saver, self._checkpoint, self._by_itself = saver, checkpoint, by_itself
        self._ignore_keys, self._stack = ignore_keys, stack
        self._record: Record = saver.world.broadcast_object(Record.of(Path(checkpoint)))
        self._is_finished = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._saver.trainer
        self._saver.keep_best.note_resume(self._checkpoint)
        if self._by_itself and not args.restore_callback_states_from_checkpoint:
            _restore_callbacks(trainer.callback_handler.callbacks, state.stateful_callbacks)
        self._find_place_in_stream(args, state, trainer.callback_handler.train_dataloader)
        if self._record.owes_evaluation:
            self._evaluate(state, control)
            self._record = replace(self._record, owes_evaluation=False)
        stoppers = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
        has_stopped = any(each.early_stopping_patience_counter >= each.early_stopping_patience > 0 for each in stoppers)
        if self._is_finished or state.global_step >= state.max_steps or (self._by_itself and has_stopped):
            # Trainer looks whether it is done only after a step, so it would take one too many.
            self._is_finished = True
            if self._by_itself and self._saver.world.rank == 0:
                print("That run has finished, so no step is taken. A new run needs a new output_dir.", file=sys.stderr)
            self._stack.enter_context(replaced(trainer, "get_batch_samples", lambda *_, **__: ([], None)))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= self._is_finished

    def _find_place_in_stream(self, args: Any, state: Any, loader: Any) -> None:
        """Only the loader of a global batch size counts a stream's epochs."""
        if has_length(loader) or args.ignore_data_skip:
            return
        if not self._record.owes_epoch_end:
            self._saver.epoch_ended_at = state.global_step
        if hasattr(loader, "leave_epoch_end_to_trainer"):
            loader.leave_epoch_end_to_trainer(self._record.owes_epoch_end)
        elif (state.epoch or 0) >= 1 and state.global_step < state.max_steps:
            process.warn(
                "Trainer finds its place in an iterable dataset only within the first epoch, and this checkpoint is "
                "from a later one. So the data starts again at its beginning. A run with --global_batch_size resumes "
                "at the right sample."
            )

    def _evaluate(self, state: Any, control: Any) -> None:
        """The checkpoint is saved again afterwards, and Trainer takes its random state from that."""
        saver, trainer = self._saver, self._saver.trainer
        getattr(trainer, private.LOAD_RANDOM_STATE)(self._checkpoint)
        known = {
            "tr_loss": torch.zeros((), device=trainer.args.device),
            "model": trainer.model_wrapped,
            "epoch": int(state.epoch),
            "ignore_keys_for_eval": self._ignore_keys,
            "start_time": time.time(),
        }
        parameters = list(inspect.signature(getattr(Trainer, private.AFTER_STEP)).parameters.values())[1:]
        control.should_log, control.should_evaluate, control.should_save = False, True, not self._record.is_extra
        saves = saver.saves
        getattr(trainer, private.AFTER_STEP)(
            *(known.get(each.name) for each in parameters if each.default is each.empty)
        )
        if saver.saves == saves:
            save_now(saver, is_extra=True)
        saver.finish()
        self._is_finished = control.should_training_stop


def _restore_callbacks(callbacks: list[Any], states: dict[str, Any]) -> None:
    """Trainer's own way builds new objects, which the script would not hold."""
    for name, saved in states.items():
        present = [each for each in callbacks if type(each).__name__ == name and isinstance(each, ExportableState)]
        # For several callbacks of one class, Trainer appends to a list at every save.
        latest = saved[-len(present) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(present, latest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)
