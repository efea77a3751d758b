"""Filling the `"auto"` values of a config for one engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.settings import conflict
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.base import RunShape
from paceline._internal.strategies.deepspeed.config import AUTO, HfDeepSpeedConfig, leaves, put
from paceline._internal.strategies.deepspeed.plugin import CONFLICT_FIX, DeepSpeedPlugin
from paceline._internal.strategies.deepspeed.wrappers import DummyOptim, DummyScheduler

_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_BATCH = "train_batch_size"


class EngineConfig(HfDeepSpeedConfig):
    """A copy of the plugin's config, so that the plugin can serve another model."""

    def __init__(self, plugin: DeepSpeedPlugin) -> None:
        super().__init__(plugin.deepspeed_config)
        self._plugin = plugin
        if self.get_value("tensor_parallel.autotp_size", 1) > 1:
            raise UnsupportedError(
                f"{plugin.describe('tensor_parallel.autotp_size')} is not supported. "
                "Use ParallelismConfig(tp_size=..., dp_shard_size=...) without DeepSpeed."
            )

    def fill(self, key: str, value: Any) -> None:
        if self.get_value(key) == AUTO and value is not None:
            put(self.config, key, value)

    def fill_batches(self, batch_sizes: Sequence[int], run: RunShape, copies: int) -> None:
        """The engine only checks these against each other: the loaders and the Accelerator decide them."""
        config, plugin = self.config, self._plugin
        given = {key: config[key] for key in (_MICRO_BATCH, _ACCUMULATION, _BATCH) if config.get(key, AUTO) != AUTO}
        chosen = (min if plugin.is_train_batch_min else max)(batch_sizes, default=1)
        micro, steps = given.get(_MICRO_BATCH, chosen), given.get(_ACCUMULATION, run.accumulation_steps)
        if plugin.is_from_trainer and not run.has_equal_steps:
            steps = run.accumulation_steps  # Trainer takes each step for one batch.
        if not plugin.is_from_trainer:
            if batch_sizes and micro not in batch_sizes:
                ours = f"The prepared loader's batch size, {chosen},"
                raise conflict(ours, plugin.describe(_MICRO_BATCH), CONFLICT_FIX)
            if steps != run.accumulation_steps and run.accumulation_steps > 1:
                ours = f"The Accelerator's {run.accumulation_steps} batches per step"
                raise conflict(ours, plugin.describe(_ACCUMULATION), CONFLICT_FIX)
            is_total_known = (batch_sizes or _MICRO_BATCH in given) and run.has_equal_steps
            if is_total_known and given.get(_BATCH) not in (None, micro * steps * copies):
                ours = f"A batch of {micro} x {steps} accumulated x {copies} processes"
                raise conflict(ours, plugin.describe(_BATCH), CONFLICT_FIX)
        config.update({_MICRO_BATCH: micro, _ACCUMULATION: steps, _BATCH: micro * steps * copies})

    def fill_sizes(self, model: nn.Module) -> None:
        """DeepSpeed's advice for transformers. For another model, its defaults."""
        outer = getattr(model, "config", None)
        configs = (outer, getattr(outer, "text_config", None))
        widths = [getattr(each, "hidden_size", None) or max(getattr(each, "hidden_sizes", [0])) for each in configs]
        width = next(filter(None, widths), 0)
        for name, value in (
            ("reduce_bucket_size", width * width),
            ("stage3_prefetch_bucket_size", int(0.9 * width * width)),
            ("stage3_param_persistence_threshold", 10 * width),
        ):
            self.fill(f"zero_optimization.{name}", value or None)
            if self.get_value(f"zero_optimization.{name}") == AUTO:
                self.del_config_sub_tree(f"zero_optimization.{name}")

    def fill_optimizer(self, optimizer: Any, on_cpu: bool) -> None:
        config = self.config
        if optimizer is None:
            for key in ("optimizer", "scheduler", "zero_optimization.offload_optimizer"):
                self.del_config_sub_tree(key)
            if not self.is_zero3():  # The lower stages split only what training needs.
                put(config, "zero_optimization.stage", 0)
        elif not isinstance(optimizer, DummyOptim):
            if "optimizer" in config:
                raise conflict(
                    f"The {type(optimizer).__name__} passed to prepare()",
                    self._plugin.describe("optimizer.type"),
                    "Remove it from the config, or pass a DummyOptim.",
                )
            config.setdefault("zero_allow_untested_optimizer", True)
            config.setdefault("zero_force_ds_cpu_optimizer", False)
        elif "optimizer" not in config:
            raise SettingError("DummyOptim stands for the optimizer in DeepSpeed's config, which has none. Add one.")
        else:
            defaults = {"betas": (0.9, 0.999), "eps": 1e-8}
            given = optimizer.kwargs | {"lr": optimizer.lr, "weight_decay": optimizer.weight_decay}
            for name, value in (defaults | given).items():
                self.fill(f"optimizer.params.{name}", value)
            self._warn_of_overruled(optimizer)
            if on_cpu and str(self.get_value("optimizer.type")).lower() in ("adam", "adamw"):
                # The same arithmetic, without minutes of compiling.
                config["optimizer"].setdefault("params", {}).setdefault("torch_adam", True)

    def fill_scheduler(self, scheduler: Any, run: RunShape) -> None:
        has_own = "scheduler" in self.config
        if not isinstance(scheduler, DummyScheduler):
            if has_own and scheduler is not None:
                raise conflict(
                    f"The {type(scheduler).__name__} passed to prepare()",
                    self._plugin.describe("scheduler.type"),
                    "Remove it from the config, or pass a DummyScheduler.",
                )
        elif has_own == (scheduler.lr_scheduler_callable is not None):
            raise SettingError(
                "DummyScheduler needs either a scheduler in DeepSpeed's config or an lr_scheduler_callable, and it "
                f"has {'both' if has_own else 'neither'}. Give it one."
            )
        elif has_own:
            # The total is counted as for a prepared scheduler, which advances once per rank.
            total = scheduler.total_num_steps and math.ceil(scheduler.total_num_steps / run.scheduler_advances)
            learning_rate = self.get_value("optimizer.params.lr") or scheduler.optimizer.param_groups[0]["lr"]
            values = {
                "warmup_min_lr": 0,
                "warmup_max_lr": learning_rate,
                "warmup_num_steps": scheduler.warmup_num_steps,
            }
            for name, value in (values | {"total_num_steps": total} | scheduler.kwargs).items():
                self.fill(f"scheduler.params.{name}", value)

    def follow_precision(self, mode: str) -> None:
        """For a plugin that was selected, or a config that was replaced, after the Accelerator was made."""
        for name, modes in (("fp16", ("fp16",)), ("bf16", ("bf16", "fp8"))):
            key = f"{name}.enabled"
            if self.get_value(key) in (None, AUTO):
                put(self.config, key, mode in modes)

    def take_clipping(self) -> float | None:
        """The norm that the config clips to. Paceline sets it for each step, since the script may clip too."""
        norm, self.config["gradient_clipping"] = self.config.get("gradient_clipping", AUTO), 0.0
        return None if norm == AUTO else float(norm)

    def warn_of_idle_offload(self) -> None:
        stage = self._plugin.get_value("zero_optimization.stage", 0)
        for part, least in (("optimizer", 1), ("param", 3)):
            key = f"zero_optimization.offload_{part}.device"
            if stage < least and self.get_value(key) in ("cpu", "nvme"):
                warn(f"{self._plugin.describe(key)} does nothing at stage {stage}. It needs stage {least} at least.")

    def _warn_of_overruled(self, optimizer: DummyOptim) -> None:
        """The config wins. A value that is DummyOptim's default was probably never chosen."""
        unset = DummyOptim(())
        given = {name: getattr(optimizer, name) for name in ("lr", "weight_decay")}
        for name, value in (given | optimizer.kwargs).items():
            key = f"optimizer.params.{name}"
            used = self.get_value(key)
            is_same = used == value or (isinstance(value, tuple) and used == list(value))
            if not is_same and value != getattr(unset, name, None):
                theirs = f"it has no {key}" if used is None else f"it has {self._plugin.describe(key)}"
                warn(f'DummyOptim has {name}={value!r}, but the config decides, and {theirs}. Write "auto" there.')

    def check_complete(self) -> None:
        for key, value in leaves(self.config):
            if value == AUTO:
                raise SettingError(f"{self._plugin.describe(key)}, and nothing in this run gives it. Write its value.")
