"""What `prepare` takes and returns under DeepSpeed, in place of optimizers and schedulers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from paceline._internal.core.errors import UnsupportedError, UsageError
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.scheduler import AcceleratedScheduler
from paceline._internal.optim.step import Proceed, Stage, StepCall, StepTransform
from paceline._internal.strategies.deepspeed.engine import DeepSpeedEngineWrapper


class DummyOptim:
    """Stands for the optimizer of DeepSpeed's config. Its arguments fill that optimizer's `"auto"` values.

    Args:
        params: The parameters to train, or groups of them.
        lr: The learning rate.
        weight_decay: The weight decay.
        **kwargs: Other arguments of that optimizer, such as `betas`.
    """

    def __init__(self, params: Iterable[Any], lr: float = 0.001, weight_decay: float = 0, **kwargs: Any) -> None:
        self.params = [{**each, "params": list(each["params"])} if isinstance(each, dict) else each for each in params]
        self.lr = lr
        self.weight_decay = weight_decay
        self.kwargs = kwargs

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.params if self.params and isinstance(self.params[0], dict) else [{"params": self.params}]


class DummyScheduler:
    """Stands for the scheduler of DeepSpeed's config. Its arguments fill that scheduler's `"auto"` values.

    Args:
        optimizer: The optimizer, or the `DummyOptim`, that is prepared with it.
        total_num_steps: The length of the whole schedule.
        warmup_num_steps: The length of its warm-up.
        lr_scheduler_callable: If the config has none: makes a scheduler from the optimizer that DeepSpeed builds.
        **kwargs: Other arguments of that scheduler.
    """

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int | None = None,
        warmup_num_steps: int = 0,
        lr_scheduler_callable: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.optimizer = optimizer
        self.total_num_steps = total_num_steps
        self.warmup_num_steps = warmup_num_steps
        self.lr_scheduler_callable = lr_scheduler_callable
        self.kwargs = kwargs


class _EngineStep(StepTransform):
    """The engine unscales and clips the gradients, and calls the optimizer itself."""

    stage = Stage.ENGINE

    def __init__(self, engine: Callable[[], DeepSpeedEngineWrapper]) -> None:
        self._engine = engine

    def step(self, proceed: Proceed, call: StepCall) -> None:
        if call.closure is not None:
            raise UnsupportedError("DeepSpeed cannot run optimizer.step(closure). Call backward before step().")
        call.skipped = self._engine().step()


class DeepSpeedOptimizerWrapper(AcceleratedOptimizer):
    """The engine's optimizer. `step` makes the engine step.

    Args:
        optimizer: The optimizer that the engine holds.
    """

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, device_placement=False)
        self.engine: DeepSpeedEngineWrapper | None = None
        self.add_transform(_EngineStep(self._engine))

    @property
    def defaults(self) -> dict[str, Any]:
        found: dict[str, Any] = getattr(self.optimizer, "optimizer", self.optimizer).defaults
        return found

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        getattr(self.optimizer, "optimizer", self.optimizer).defaults = defaults

    def parameters(self) -> list[torch.Tensor]:
        return [each for each in self._engine().engine.module.parameters() if each.requires_grad]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UnsupportedError("DeepSpeed has flattened the optimizer's weights. Add the group before prepare().")

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.control.allows_zero_grad(self):
            self._engine().discard_gradients()

    def _engine(self) -> DeepSpeedEngineWrapper:
        if self.engine is None:
            raise UsageError("This DeepSpeedOptimizerWrapper has no engine. Use the one that prepare() returns.")
        return self.engine


class DeepSpeedSchedulerWrapper(AcceleratedScheduler):
    """The engine's scheduler, which advances when the optimizer steps.

    Args:
        scheduler: The scheduler that the engine holds.
        optimizers: The prepared optimizer that it belongs to.
    """

    def __init__(self, scheduler: Any, optimizers: AcceleratedOptimizer | Sequence[AcceleratedOptimizer]) -> None:
        super().__init__(scheduler, optimizers, split_batches=True)

    def step(self) -> None:
        """The engine has done it already."""
