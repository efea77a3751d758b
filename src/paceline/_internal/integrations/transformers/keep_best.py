"""`keep_best` under Trainer: checkpoints are ranked by the evaluation of their step."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline._internal.checkpoint.best import BestCheckpoints, agreed_metric
from paceline._internal.checkpoint.manifest import Metric
from paceline._internal.checkpoint.trainer_format.folders import TrainerFolder, checkpoints_in, step_of
from paceline._internal.checkpoint.trainer_format.record import Record
from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import conflict
from paceline._internal.core.settings.checkpointing import BEST_MODE, CHECKPOINT_EVERY, KEEP_BEST
from paceline._internal.runtime import process


class KeepBest:
    """For one call of `train`. Without the setting, it records nothing and spares nothing."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._setting = trainer, KEEP_BEST.resolve()
        self._best, self._warnings = BestCheckpoints(), process.Warnings()
        self._metrics: dict[int, Metric | None] = {}
        self._starts_afresh = True
        self._mode = "max" if trainer.args.greater_is_better else "min"

    def check(self) -> None:
        args, setting, mode = self._trainer.args, self._setting, BEST_MODE.resolve()
        if setting.value is None:
            return
        if args.eval_strategy == "no":
            raise conflict(setting, 'eval_strategy="no"', "Evaluate, so that checkpoints have a metric.")
        if args.save_strategy == "no" and CHECKPOINT_EVERY.resolve().value is None:
            raise conflict(setting, 'save_strategy="no"', "Save at the steps that are evaluated.")
        if mode.is_given and mode.value != self._mode:
            fix = "Under Trainer, set metric_for_best_model and greater_is_better, and leave best_mode out."
            raise conflict(mode, f"greater_is_better={bool(args.greater_is_better)}", fix)

    def note_resume(self, checkpoint: str) -> None:
        """That step may be saved again, without another evaluation. All ranks call."""
        folder, self._starts_afresh = TrainerFolder(Path(checkpoint)), False
        self._metrics[self._trainer.state.global_step] = process.current().world.broadcast_object(folder.metric())

    def evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results, trainer = evaluate(*args, **kwargs), self._trainer
        if self._setting.value is None:
            return results
        name = f"eval_{(trainer.args.metric_for_best_model or 'loss').removeprefix('eval_')}"
        world, value = process.current().world, (results or {}).get(name)
        if not world.any(value is not None):
            raise SettingError(
                f"{self._setting} ranks checkpoints by {name}, but the evaluation gave {', '.join(results or ())}. "
                "Set metric_for_best_model to one of those."
            )
        self._metrics[trainer.state.global_step] = agreed_metric(value, self._mode, world, self._warnings)
        return results

    def metric_of_save(self, may_lack_one: bool) -> Metric | None:
        step, run = self._trainer.state.global_step, Path(self._trainer.args.output_dir)
        is_first, self._starts_afresh = self._starts_afresh, False
        if is_first and self._setting.value is not None and any(each.metric() for each in checkpoints_in(run)):
            process.warn(
                f"{run} has checkpoints of an earlier run, which this one has not resumed. Under {self._setting}, "
                "those with better metrics stay in place of this run's best. Resume, or use another output_dir."
            )
        if self._setting.value is not None and not may_lack_one and step not in self._metrics:
            self._warnings.once(
                "not evaluated",
                f"Step {step} is saved but was not evaluated, so it cannot be one of the best for {self._setting}. "
                "Give saving and evaluation the same strategy and the same steps.",
            )
        return self._metrics.get(step)

    def names_in(self, run: Path) -> set[str]:
        """The checkpoints that must stay."""
        return self._best.among(checkpoints_in(run), self._setting.value) if self._setting.value else set()

    def remove_others(self, newest: TrainerFolder, train_call: int) -> None:
        """Without `save_total_limit`, the newest of Trainer's own checkpoints stays beside the best."""
        present, best = checkpoints_in(newest.path.parent), self.names_in(newest.path.parent)
        if not any(each.metric() for each in present if each.name in best):
            return
        best.add(os.path.basename(self._trainer.state.best_model_checkpoint or ""))
        for folder in present:
            record, is_older = Record.of(folder.path), (step_of(folder.name) or 0) < (step_of(newest.name) or 0)
            if is_older and folder.name not in best and record.train_call == train_call and not record.is_extra:
                folder.remove()
