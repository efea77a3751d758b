"""An Accelerator's checkpoints: where each goes, when it is written, and which is loaded."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, cast

from paceline._internal.checkpoint.async_save import AsyncSaver, SaveFuture, background_group
from paceline._internal.checkpoint.awaiting_averages import AwaitingAverages
from paceline._internal.checkpoint.best import BestCheckpoints, agreed_metric, best_first
from paceline._internal.checkpoint.dataloader_state import ResumePoint, SavedPosition
from paceline._internal.checkpoint.errors import (
    CheckpointError,
    DamagedCheckpointError,
    MissingCheckpointError,
    all_ranks_succeed,
    run_on_all_ranks,
)
from paceline._internal.checkpoint.frozen import StartingWeights, note_start
from paceline._internal.checkpoint.loading import CheckpointLoader, read_position
from paceline._internal.checkpoint.manifest import Manifest
from paceline._internal.checkpoint.participation import all_ranks_participate
from paceline._internal.checkpoint.periodic import PeriodicCheckpoint
from paceline._internal.checkpoint.retention import Retention
from paceline._internal.checkpoint.saving import Collector
from paceline._internal.checkpoint.staging import Stager
from paceline._internal.checkpoint.storage.base import Folder
from paceline._internal.checkpoint.storage.fsspec_store import folder_at
from paceline._internal.checkpoint.training_state import TrainingState
from paceline._internal.checkpoint.transaction import Transaction
from paceline._internal.checkpoint.verification import opened
from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.kwargs_handlers import ProjectConfiguration
from paceline._internal.core.settings import Resolved
from paceline._internal.core.settings.checkpointing import BEST_MODE, KEEP_BEST, SAVE_TRAINABLE_ONLY
from paceline._internal.loop.callbacks.weight_average import (
    refuse_loading_if_applied,
    trained_weights,
)
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group

Place = str | os.PathLike[str]
_KEPT_BY_DEFAULT = 3


class CheckpointManager:
    """All ranks call its methods together, except as `participation` allows.

    Args:
        project: Gives the configuration, which scripts change and replace.
    """

    _has_saved = _has_metric = _watches_frozen = False

    def __init__(
        self, run: TrainingState, project: Callable[[], ProjectConfiguration], every: Resolved[int | str | None]
    ) -> None:
        self.run = run
        self._project = project
        self._async_saver, self._stager, self._warnings = AsyncSaver(), Stager(), process.Warnings()
        self._has_loaded = False
        self._periodic: PeriodicCheckpoint | None = None
        if every.value is not None:
            self._retention(str(every))
            self._periodic = PeriodicCheckpoint(
                run, every.value, partial(self.save, None, blocking=False), self._save_last
            )
            run.loop.callbacks.add(self._periodic)
            self._limit()
        KEEP_BEST.resolve(project().keep_best)  # A bad value shows now, and not at the first save.
        BEST_MODE.resolve(project().best_mode)
        self._follow_frozen()

    @cached_property
    def _best(self) -> BestCheckpoints:
        return BestCheckpoints()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_async_saver": AsyncSaver(), "_stager": Stager()}

    def save(
        self,
        output_dir: Place | None,
        safe_serialization: bool = True,
        blocking: bool = True,
        engine_options: dict[str, Any] | None = None,
        metric: Any = None,
    ) -> str | SaveFuture:
        with trained_weights(self.run.loop):
            return self._save(output_dir, safe_serialization, blocking, engine_options, metric)

    def _save(
        self,
        output_dir: Place | None,
        safe_serialization: bool,
        blocking: bool,
        engine_options: dict[str, Any] | None,
        metric: Any,
    ) -> str | SaveFuture:
        run, world, project = self.run, self.run.world, self._project()
        run.loop.end_step()  # So that the callbacks' state includes it.
        if output_dir is not None and blocking and not project.automatic_checkpoint_naming:
            folder = folder_at(output_dir)
            world = self._participants("save_state", folder)
            if world is not run.world and run.world.rank != 0:
                process.warn(
                    "The main process has saved alone, so its checkpoint lacks this process's random state. Call "
                    "accelerator.wait_for_everyone(), then save_state on all processes, with the same folder.",
                    True,
                )
                return str(folder)
        self._async_saver.finish(world)
        agreed = agreed_metric(metric, BEST_MODE.resolve(project.best_mode).value, world, self._warnings)
        target, number, afterwards = self._target(output_dir)
        self._note_metric(metric is not None, number is not None)
        self._warn_if_mid_step()
        trainable_only = self._follow_frozen()
        run.loop.before_save(target, may_wait=blocking)
        async_group = None if blocking else background_group(world)
        transaction = Transaction(target, world, project.save_on_each_node, agreed)
        with transaction.discarded_on_error():
            contents = Collector(run, world, transaction, safe_serialization).collect(
                engine_options or {}, trainable_only
            )
            if async_group is not None:
                run_on_all_ranks(world, "save_state (copy)", lambda: contents.detach(self._stager))

        def write() -> str:
            contents.write(transaction, async_group or world, afterwards)
            return str(target)

        result: str | SaveFuture = self._async_saver.start(write) if async_group is not None else write()
        if number is not None:
            project.iteration = number + 1
        if not blocking and async_group is None:
            self._warnings.once("blocking", "Gloo cannot connect the processes, so background saves block instead.")
            return SaveFuture.finished(str(target))
        return result

    def load(self, input_dir: Place | None, file_options: dict[str, Any], model_options: dict[str, Any]) -> None:
        if input_dir is not None:
            group = self._participants("load_state", folder_at(input_dir))
            self._async_saver.finish(group)
            self._load(folder_at(input_dir), group, False, file_options, model_options, None)
            return
        self._async_saver.finish(self.run.world)
        folders = self._retention("load_state without a folder").newest_first(also_named=False)
        if not folders:
            raise MissingCheckpointError(
                f"There is no numbered checkpoint under {self._project().project_dir}. Pass a folder, or call "
                "resume(), which starts afresh when there is none."
            )
        self._load_first_good(folders, False, file_options, model_options)

    def resume(
        self, input_dir: Place | None, file_options: dict[str, Any], model_options: dict[str, Any]
    ) -> ResumePoint:
        folders = self._candidates("resume()", input_dir)
        self._follow_frozen()  # What a first run does to them from here on, a resumed run may not repeat.
        if not folders:
            return ResumePoint()
        run = self.run
        if not any((*vars(run.loop.prepared).values(), run.custom, run.load_hooks, run.loop.callbacks.with_state())):
            raise UsageError("Nothing is prepared, so resume() would restore nothing. Call it after prepare().")
        if input_dir is not None:
            return cast(ResumePoint, self._load(folders[0], self.run.world, True, file_options, model_options, None))
        return self._load_first_good(folders, True, file_options, model_options)

    def saved_position(self, input_dir: Place | None, file_options: dict[str, Any]) -> SavedPosition:
        failures: list[DamagedCheckpointError] = []
        for folder in self._candidates("saved_position()", input_dir):
            try:
                with opened(folder, self.run.world) as checkpoint:
                    return read_position(checkpoint, file_options)
            except DamagedCheckpointError as error:
                if input_dir is not None:
                    raise
                failures.append(error)  # `resume` warns of it.
        if failures:
            raise self._none_is_whole(failures)
        return SavedPosition()

    def best(self) -> str:
        folders, world = self._candidates("best_checkpoint()", None)[::-1], self.run.world
        reports = run_on_all_ranks(
            world, "best_checkpoint", lambda: [each.metric() for each in folders] if world.rank == 0 else []
        )
        metrics = [(folder, metric) for folder, metric in zip(folders, reports[0], strict=True) if metric is not None]
        if not metrics:
            raise MissingCheckpointError(
                f"No checkpoint under {self._project().project_dir} has a metric. Save with save_state(metric=...)."
            )
        mode = BEST_MODE.resolve(self._project().best_mode)
        failures: list[str] = []
        for folder in best_first(metrics, mode.value if mode.is_given else metrics[-1][1].mode):
            try:
                with opened(folder, world):
                    if failures:
                        process.warn(f"{' '.join(failures)} The best whole one is {folder}.")
                    return str(folder)
            except DamagedCheckpointError as error:
                failures.append(str(error))
        raise DamagedCheckpointError(f"No checkpoint with a metric is whole. The best: {failures[0]}")

    def finish(self) -> None:
        """Needs no other rank, since some scripts end their training on the main process only."""
        keep_best = KEEP_BEST.resolve(self._project().keep_best)
        if keep_best.value is not None and self._has_saved and not self._has_metric:
            self._warnings.once(
                "no metric",
                f"{keep_best} ranks checkpoints by a metric, and this run gave save_state(metric=...) none.",
            )
        try:
            self._async_saver.finish()
        finally:
            self._stager.release()

    def _follow_frozen(self) -> bool:
        """Whether to save only trainable weights. If so, the frozen ones are noted before anything changes them."""
        setting, loop = SAVE_TRAINABLE_ONLY.resolve(self._project().save_trainable_only), self.run.loop
        if setting.value and not self._watches_frozen:
            if loop.steps or self._has_loaded:
                raise SettingError(
                    f"{setting} comes too late to know which weights have changed. Set it from the start."
                )
            loop.callbacks.add(StartingWeights(loop))
            self._watches_frozen = True
        if setting.value:
            note_start(self.run.access, loop.prepared.models)
        return setting.value

    def _candidates(self, purpose: str, input_dir: Place | None) -> list[Folder]:
        self._async_saver.finish(self.run.world)
        return self._retention(purpose).newest_first(also_named=True) if input_dir is None else [folder_at(input_dir)]

    def _participants(self, operation: str, folder: Folder) -> Group:
        """All ranks, or this one alone."""
        run = self.run
        prepared = run.loop.prepared
        reason = run.access.why_all_must_save(prepared.optimizers) if operation == "save_state" else None
        if run.access.communicates(prepared.models, prepared.optimizers) or all_ranks_participate(
            run.world, operation, folder.name, run.loop.steps, reason is not None
        ):
            return run.world
        if reason is not None:
            raise UsageError(
                f"{reason}, and not all called save_state with {folder}. Nothing was saved. Call it on every process, "
                "with the same folder."
            )
        if operation == "save_state":
            self._warnings.once(
                "alone",
                "The other processes did not call save_state with this folder, so the main one saves alone, without "
                "their random states. Call it on all processes: that resumes exactly, and needs no wait.",
            )
        return Group(device=run.world.device)

    def _save_last(self) -> str:
        try:
            self._async_saver.finish(self.run.world)
        except CheckpointError as error:
            process.warn(f"The save before this last one failed: {error}")
        return str(self.save(None))

    def _target(self, output_dir: Place | None) -> tuple[Folder, int | None, Callable[[], None]]:
        """The folder, its number if it has one, and what to do after the commit."""
        project = self._project()
        if output_dir is not None and not project.automatic_checkpoint_naming:
            return folder_at(output_dir), None, lambda: None
        retention, limit = self._retention("A numbered checkpoint (save_state got no folder to use)"), self._limit()
        if output_dir is not None:
            self._warnings.once(
                "output_dir",
                f"automatic_checkpoint_naming is on, so the checkpoint goes under project_dir and not to {output_dir}.",
            )
        number = retention.next_number(project.iteration)
        count = KEEP_BEST.resolve(project.keep_best).value
        if number > project.iteration and (limit or count) and not self._has_loaded:
            self._warnings.once(
                "not resumed",
                f"{project.project_dir} has checkpoints of an earlier run, which this one has not loaded and will "
                "delete as it saves its own. Call accelerator.resume() after prepare(), or use another project_dir."
                + " Those with better metrics will stay in place of this run's best."
                * bool(count),
            )
        best = partial(self._best.among, count=count, may_lack_files=project.save_on_each_node) if count else None
        return retention.folder(number), number, lambda: retention.prune(limit, best)

    def _note_metric(self, is_given: bool, is_numbered: bool) -> None:
        self._has_saved, self._has_metric = True, self._has_metric or is_given
        keep_best = KEEP_BEST.resolve(self._project().keep_best)
        if is_given and keep_best.value is not None and not is_numbered:
            self._warnings.once(
                "named best",
                f"{keep_best} removes numbered checkpoints only, so all that the script names stay. Call "
                "save_state(metric=...) without a folder.",
            )
        elif is_given and keep_best.value is None and is_numbered and (limit := self._limit()):
            self._warnings.once(
                "best not kept",
                f"Only the newest {limit} checkpoints are kept, whatever their metrics. To keep the best too, pass "
                "ProjectConfiguration(keep_best=1), or launch with --keep_best 1.",
            )

    def _retention(self, purpose: str) -> Retention:
        project_dir = self._project().project_dir
        if project_dir is None:
            raise SettingError(
                f"{purpose} needs a project folder. Pass Accelerator(project_dir=...), or launch with --project_dir."
            )
        return Retention(folder_at(project_dir), self.run.world)

    def _limit(self) -> int | None:
        limit = self._project().total_limit
        if limit is None:
            return None if self._periodic is None else _KEPT_BY_DEFAULT
        if not isinstance(limit, int) or limit < 1:
            raise SettingError(f"total_limit is {limit!r}, but it must be a whole number of at least 1, or None.")
        return limit

    def _warn_if_mid_step(self) -> None:
        if self.run.positions.is_mid_step and not self.run.loop.policy.repeats_unfinished_step:
            self._warnings.once(
                "mid-step",
                "save_state was called in the middle of gradient accumulation. The gradients so far are not saved, so "
                "a resumed run loses those batches. Save when accelerator.sync_gradients is true, or use "
                "checkpoint_every.",
            )

    def _load_first_good(
        self, folders: list[Folder], position: bool, file_options: dict[str, Any], model_options: dict[str, Any]
    ) -> ResumePoint:
        failures: list[DamagedCheckpointError] = []
        for folder in folders:
            if failures:
                process.warn(f"{failures[-1]} Taking {folder} instead.")
            start = self._load(folder, self.run.world, position, file_options, model_options, failures)
            if start is not None:
                return start
        raise self._none_is_whole(failures)

    def _none_is_whole(self, failures: list[DamagedCheckpointError]) -> DamagedCheckpointError:
        return DamagedCheckpointError(
            f"No checkpoint under {self._project().project_dir} is whole. To start afresh, move them away. The newest: "
            f"{failures[0]}"
        )

    def _load(
        self,
        folder: Folder,
        group: Group,
        position: bool,
        file_options: dict[str, Any],
        model_options: dict[str, Any],
        failures: list[DamagedCheckpointError] | None,
    ) -> ResumePoint | None:
        """With `failures`, damage that is found before anything has changed is noted there instead of raised."""
        refuse_loading_if_applied(self.run.loop)
        self._follow_frozen()
        try:
            with opened(folder, group) as checkpoint:
                loader = CheckpointLoader(self.run, checkpoint, position, file_options, model_options)
                loader.read()
                failures = None
                start = loader.apply()
        except DamagedCheckpointError as error:
            if failures is None:
                raise
            failures.append(error)
            return None
        self._has_loaded = True
        load_later = partial(self._load_callback, folder, checkpoint.manifest, file_options)
        unused = loader.unused_averages if group is self.run.world else set()
        AwaitingAverages(self.run.loop, unused, load_later, str(folder) if position else "")
        if self._periodic is not None and group is self.run.world:
            self._periodic.forget_steps()
        return start

    def _load_callback(
        self, folder: Folder, manifest: Manifest | None, file_options: dict[str, Any], name: str, callback: Any
    ) -> None:
        """For one that was added after the rest was loaded."""
        self._async_saver.finish(self.run.world)
        with opened(folder, self.run.world) as checkpoint:
            if checkpoint.manifest != manifest:
                raise CheckpointError(f"{folder} has changed since it was loaded. Call add_callback before loading.")
            loader = CheckpointLoader(self.run, checkpoint, False, file_options, {})
            load = all_ranks_succeed(self.run.world, "add_callback", lambda: loader.read_callback(name, callback))
            run_on_all_ranks(self.run.world, "add_callback", load)
