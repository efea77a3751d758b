"""One Trainer's saves. Its own code writes the files, into a folder that is then committed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import trainer as trainer_module
from transformers import trainer_utils

from paceline._internal.checkpoint.async_save import AsyncSaver, SaveFuture, background_group
from paceline._internal.checkpoint.errors import run_on_all_ranks
from paceline._internal.checkpoint.staging import Stager
from paceline._internal.checkpoint.trainer_format.deferred import DeferredWrites
from paceline._internal.checkpoint.trainer_format.folders import Stamps, TrainerFolder
from paceline._internal.checkpoint.trainer_format.record import Record
from paceline._internal.checkpoint.transaction import Transaction
from paceline._internal.core.transformers_private import saving as private
from paceline._internal.integrations.transformers import tensor_writes
from paceline._internal.integrations.transformers.keep_best import KeepBest
from paceline._internal.integrations.transformers.overrides import (
    are_done_before_super,
    extended,
    overrides_of,
    package_of,
    replaced,
)
from paceline._internal.integrations.transformers.rotation import RemovingWhole, remove_older_extras
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group

_OPERATION = "Trainer's save"
active: list[Saver] = []


@dataclass
class _Save:
    """One checkpoint in the making.

    Attributes:
        run_dir: The folder above it, spelt as Trainer spells it.
        group: The ranks, if they write in the background.
        amends: This rank keeps the manifest in step with what the script writes afterwards.
        best_before: Trainer's best checkpoint when the save began.
    """

    folder: TrainerFolder
    run_dir: str
    record: Record
    group: Group | None
    amends: bool
    best_before: str | None = None
    stamps: Stamps = field(default_factory=dict)
    scratch: str | None = None
    rotations: list[Callable[[], Any]] = field(default_factory=list)
    write: Callable[[], None] | None = None


class Saver:
    """All ranks call its methods together, except `wait` and `poll`.

    Attributes:
        record: Goes into the next checkpoints.
        damaged: The checkpoints that the resume has passed over.
        saves: How many have begun.
        epoch_ended_at: The step after which Trainer has last ended an epoch.
    """

    def __init__(self, trainer: Any, is_training: bool = True) -> None:
        self.trainer, self.world = trainer, process.current().world
        self.record, self.in_background, self.saves = Record(), False, 0
        self.keep_best, self._announced = KeepBest(trainer), 0
        self.damaged: list[TrainerFolder] = []
        self.epoch_ended_at: int | None = None
        # Outside `train()`, Paceline gets to see only Trainer's own part of a save.
        self._is_training = is_training
        self._overrides = overrides_of(trainer, private.SAVE_CHECKPOINT) if is_training else []
        self._async_saver = AsyncSaver()
        self._stagers: list[Stager] = []
        self._future: SaveFuture | None = None
        self._current: _Save | None = None
        self._latest: _Save | None = None
        self._notify: Callable[[], Any] | None = None

    @contextmanager
    def installed(self) -> Iterator[Saver]:
        trainer, handler = self.trainer, self.trainer.callback_handler
        with ExitStack() as stack:
            active.append(self)
            stack.callback(active.remove, self)
            stack.enter_context(extended(trainer, private.SAVE_CHECKPOINT, self._save))
            stack.enter_context(extended(trainer, private.LOAD_BEST_MODEL, self._after_finishing))
            stack.enter_context(extended(trainer, private.EVALUATORS[0], self.keep_best.evaluate))
            if hasattr(trainer, private.ROTATE):
                stack.enter_context(extended(trainer, private.ROTATE, self.rotate))
            stack.enter_context(extended(handler, "on_save", self._on_save))
            stack.enter_context(extended(handler, "on_epoch_end", self._on_epoch_end))
            stack.enter_context(extended(handler, "on_train_end", self._on_train_end))
            for module in (trainer_module, trainer_utils):
                stack.enter_context(replaced(module, "shutil", RemovingWhole(self.keep_best.names_in)))
            stack.callback(self._close)
            yield self

    @property
    def is_saving(self) -> bool:
        return self._current is not None

    def wait(self) -> None:
        """Return when no save is in the background. Its error is left to `finish`."""
        if self._future is not None:
            self._future.wait()

    def poll(self) -> bool:
        """Whether the save in the background has failed. If it has succeeded, the trackers hear of it."""
        if self._future is None or not self._future.done():
            return False
        if self._future.wait() is not None:
            return True
        notify, self._notify = self._notify, None
        if notify is not None:
            notify()
        return False

    def finish(self) -> None:
        """Wait for the save in the background, and raise its error on all ranks."""
        self.wait()
        self.poll()
        self._future = self._notify = None
        self._async_saver.finish(self.world)

    def stage(self, write_files: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run Trainer's own method for a save. A subclass that calls it finds the folder committed afterwards."""
        trainer, save = self.trainer, self._current
        if save is None:
            return self._save(partial(self.stage, write_files), *args, **kwargs)
        metric = self.keep_best.metric_of_save(save.record.is_extra or save.record.owes_evaluation)
        transaction = Transaction(save.folder, self.world, on_each_node=True, metric=metric)
        if are_done_before_super(self._overrides) and not save.folder.path.exists():
            save.folder.unfinished.remove()
        writes, pushes = DeferredWrites(transaction.staged, self._stagers), []
        defers = save.group is not None and tensor_writes.can_defer(trainer)
        save.scratch, save.amends = str(transaction.staged.parent), transaction.is_writer
        with (
            transaction.discarded_on_error(),
            replaced(trainer, private.OUTPUT_DIR, lambda *_, **__: save.scratch),
            extended(trainer, private.PUSH, lambda push, *_, **__: pushes.append(push)),
            tensor_writes.deferred_to(writes) if defers else nullcontext(),
        ):
            try:
                result = write_files(*args, **kwargs)
            finally:
                self.name_best()
            if transaction.is_writer:
                save.record.write(transaction.staged)
        commit = partial(self._commit, save, transaction, writes, trainer.state.global_step)
        if save.group is not None:
            save.write = commit
            return result
        commit()
        for push in pushes:
            push(os.path.join(save.run_dir, save.folder.name))
        return result

    def rotate(self, rotate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Put off the removal of older checkpoints until the new one is whole."""
        save = self._current
        if save is None:
            return rotate(*args, **kwargs)
        args = tuple(_in_place(save, each) for each in args)
        return save.rotations.append(partial(rotate, *args, **{key: _in_place(save, kwargs[key]) for key in kwargs}))

    def final_path(self, path: str) -> str:
        """Where something in the staged folder will be after the commit."""
        return path if self._current is None else str(_in_place(self._current, path))

    def name_best(self) -> None:
        """Trainer has looked for the best checkpoint beside the staged one.

        An extra checkpoint is never the best, or the moment of a signal would decide the final weights.
        """
        state, save = self.trainer.state, self._current
        if save is None or save.scratch is None:
            return
        if save.record.is_extra:
            state.best_model_checkpoint = save.best_before
            return
        state.best_model_checkpoint = _in_place(save, state.best_model_checkpoint)
        if step := getattr(state, "best_global_step", None):
            best = os.path.join(save.run_dir, f"checkpoint-{step}")
            if step == state.global_step or (os.path.isdir(best) and not Record.of(Path(best)).is_extra):
                state.best_model_checkpoint = best

    def _save(self, save_checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        self.finish()
        self._rotate(self._latest)
        run_dir = os.fspath(getattr(trainer, private.OUTPUT_DIR)(trial=args[1] if args[1:] else kwargs.get("trial")))
        folder = TrainerFolder(Path(run_dir, f"checkpoint-{trainer.state.global_step}"))
        blocks = not self.in_background or self.world.any(self._needs_the_folder())
        loader, has_ended = trainer.callback_handler.train_dataloader, self.epoch_ended_at == trainer.state.global_step
        is_stream = self._is_training and not trainer_utils.has_length(loader)
        record = replace(self.record, owes_epoch_end=is_stream and not has_ended)
        save = _Save(folder, run_dir, record, None if blocks else background_group(self.world), False)
        save.best_before = trainer.state.best_model_checkpoint
        while self.damaged:
            run_on_all_ranks(self.world, _OPERATION, self.damaged.pop().set_aside)
        if self._overrides:
            self.world.all_gather_object(_OPERATION, None)
            run_on_all_ranks(self.world, _OPERATION, partial(self._mark_unfinished, save))
        self._current, self._latest, self.saves = save, save, self.saves + 1
        try:
            result = save_checkpoint(*args, **kwargs)
        except BaseException:
            save.rotations.clear()
            raise
        finally:
            self._current = None
        if save.write is not None:
            self._future = self._async_saver.start(partial(self._write_in_background, save))
            return result
        if self._overrides:
            self._amend(save)
            run_on_all_ranks(self.world, _OPERATION, partial(_mark_finished, folder))
        # While a callback rewrites a file, the new checkpoint is not whole, and must not be the only one.
        if not (self._is_training and trainer.args.save_total_limit == 1 and self._has_own_on_save()):
            self._rotate(save)
        return result

    def _mark_unfinished(self, save: _Save) -> None:
        save.amends, save.stamps = self.trainer.args.should_save, save.folder.stamps()
        if save.folder.manifest_path() is None:
            save.folder.unfinished.claim(save.folder.name)

    def _commit(self, save: _Save, transaction: Transaction, writes: DeferredWrites, step: int) -> None:
        group = save.group or self.world

        def write_own() -> None:
            for write in writes.own:
                write(group)

        with transaction.discarded_on_error():
            for write in writes.collective:
                transaction.run(group, "shards", partial(write, group))
            transaction.run(group, "write", write_own)
            transaction.run(group, "beside", transaction.deliver_files_beside)
            transaction.commit(group, step, partial(_take_stamps, save), lists_all_sites=False)

    def _write_in_background(self, save: _Save) -> str:
        write, save.write = save.write, None  # It holds copies of the tensors.
        assert write is not None and save.group is not None
        try:
            write()
        except BaseException:
            save.rotations.clear()
            raise
        run_on_all_ranks(save.group, _OPERATION, partial(_mark_finished, save.folder))
        run_on_all_ranks(save.group, _OPERATION, partial(self._rotate, save))
        return str(save.folder)

    def _rotate(self, save: _Save | None) -> None:
        if save is None or not save.rotations:
            return
        rotations, save.rotations = save.rotations, []
        for rotate in rotations:
            rotate()
        if self.trainer.args.save_total_limit:
            return
        if save.record.is_extra:
            best = {os.path.basename(self.trainer.state.best_model_checkpoint or "")}
            best |= self.keep_best.names_in(save.folder.path.parent)
            remove_older_extras(save.folder, save.record.train_call, best)
        else:
            self.keep_best.remove_others(save.folder, save.record.train_call)

    def _has_own_on_save(self) -> bool:
        return any(package_of(each.on_save) != "transformers" for each in self.trainer.callback_handler.callbacks)

    def _needs_the_folder(self) -> bool:
        """Whether code that runs right after the save may read the folder, or add the model's present state to it."""
        trainer = self.trainer
        return bool(trainer.args.push_to_hub or self._has_own_on_save() or not are_done_before_super(self._overrides))

    def _on_save(self, on_save: Callable[..., Any], args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if self._future is not None:  # Only trackers listen, and they need nothing but the folder and the step.
            control.should_save = False
            self._notify = partial(on_save, args, copy(state), deepcopy(control), **kwargs)
            return control
        control = on_save(args, state, control, **kwargs)
        if self._announced < self.saves:  # Otherwise the script has called this, perhaps on one rank.
            self._announced = self.saves
            self._amend(self._latest)
            self._rotate(self._latest)
        return control

    def _on_epoch_end(self, on_epoch_end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.epoch_ended_at = self.trainer.state.global_step
        return on_epoch_end(*args, **kwargs)

    def _on_train_end(self, on_train_end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.wait()  # Optuna's pruning calls this on the main process alone.
        self.poll()
        control = on_train_end(*args, **kwargs)
        if (save := self._latest) is not None and save.amends:
            save.stamps = save.folder.amend(save.stamps, self.world.size)
        return control

    def _after_finishing(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.finish()
        return method(*args, **kwargs)

    def _amend(self, save: _Save | None) -> None:
        def amend() -> None:
            if save is not None and save.amends:
                save.stamps = save.folder.amend(save.stamps, self.world.size)

        self.world.all_gather_object(_OPERATION, None)  # Any rank may still be writing.
        run_on_all_ranks(self.world, _OPERATION, amend)

    def _close(self) -> None:
        """Needs no other rank, since an error may be ending the training."""
        try:
            self._async_saver.finish()
        finally:
            for stager in self._stagers:
                stager.release()


def announce_save(trainer: Any, folder: str | os.PathLike[str]) -> None:
    """Trainer saves weights without the Accelerator, whose callbacks compare the replicas first."""
    path = os.fspath(folder)
    for saver in active:
        path = saver.final_path(path)
    trainer.accelerator._loop.before_save(path)


def _take_stamps(save: _Save) -> None:
    save.stamps = save.folder.stamps()


def _mark_finished(folder: TrainerFolder) -> None:
    folder.unfinished.remove()
    folder.tidy()


def _in_place(save: _Save, value: Any) -> Any:
    """A path into the staging folder becomes the path that it will have."""
    if save.scratch is None or not isinstance(value, str) or not value.startswith(save.scratch):
        return value
    rest = value.removeprefix(save.scratch).lstrip(os.sep)
    return os.path.join(save.run_dir, rest) if rest else save.run_dir
