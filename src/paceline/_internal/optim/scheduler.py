"""A learning-rate scheduler that advances only when its optimizer does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch.optim.lr_scheduler import LinearLR, OneCycleLR, PolynomialLR, ReduceLROnPlateau

from paceline._internal.core.attributes import FixedAttributes, belongs_to_wrapped
from paceline._internal.optim.optimizer import AcceleratedOptimizer, StepControl
from paceline._internal.runtime import process
from paceline._internal.runtime.state_views import OF_ANOTHER_ACCELERATOR, state_view


class AcceleratedScheduler(FixedAttributes):
    """The scheduler that `prepare` returns. It stands still while gradients accumulate, and when fp16 skips a step.

    Every other attribute is that of the scheduler inside it.

    Args:
        scheduler: The learning-rate scheduler to wrap.
        optimizers: The prepared optimizers, one of which it schedules.
        step_with_optimizer: False to advance once at every call, whatever the optimizer did.
        split_batches: True to advance once per optimizer step, instead of once per rank.

    Example:
        ```python
        import torch
        from paceline import Accelerator

        optimizer = torch.optim.SGD(torch.nn.Linear(4, 1).parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer, scheduler = Accelerator().prepare(optimizer, scheduler)
        optimizer.step()
        scheduler.step()
        assert scheduler.get_last_lr() == [0.5]
        ```
    """

    _fixed: ClassVar[Mapping[str, str]] = {"gradient_state": OF_ANOTHER_ACCELERATOR}
    _lr_was_positive = False
    _data_shards: int | None = None  # Fewer than the ranks, if several of those share a batch.
    advances_per_step: int
    gradient_state = state_view("gradient_state", "control")

    def __init__(
        self,
        scheduler: Any,
        optimizers: AcceleratedOptimizer | Sequence[AcceleratedOptimizer],
        step_with_optimizer: bool = True,
        split_batches: bool = False,
    ) -> None:
        self.optimizers = optimizers if isinstance(optimizers, Sequence) else [optimizers]
        self.step_with_optimizer = step_with_optimizer
        self.split_batches = split_batches
        self.control: StepControl | None = None
        self._warnings = process.Warnings()
        self.scheduler = scheduler  # Last, since assignments go to it from here on, if it has such an attribute.

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if belongs_to_wrapped(self, vars(self).get("scheduler"), name):
            setattr(self.scheduler, name, value)
            return
        super().__setattr__(name, value)
        if name in ("split_batches", "_data_shards"):
            self.advances_per_step = 1 if self.split_batches else self._data_shards or process.rank_info().size

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"control": None}

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Advance the schedule, if the optimizer has just stepped.

        Args:
            *args: Passed on, such as the metric of `ReduceLROnPlateau`. The schedule then advances once only.
            **kwargs: Passed on in the same way.
        """
        if self.step_with_optimizer and not self._optimizer_has_stepped():
            return
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self._report(*args, **kwargs)
        elif args or kwargs or not self.step_with_optimizer:
            # An argument is a metric or an epoch number, and giving it twice would be a second report.
            self.scheduler.step(*args, **kwargs)
        else:
            self._advance()

    def get_last_lr(self) -> Any:
        """The learning rate that the scheduler last set, for each parameter group."""
        return self.scheduler.get_last_lr()

    def get_lr(self) -> Any:
        """The scheduler's own `get_lr`. To log the learning rate, use `get_last_lr`."""
        return self.scheduler.get_lr()

    def print_lr(self, *args: Any, **kwargs: Any) -> Any:
        """Call the scheduler's own `print_lr`, if it has one.

        Args:
            *args: Passed on.
            **kwargs: Passed on.
        """
        return self.scheduler.print_lr(*args, **kwargs)

    def state_dict(self) -> Any:
        """The scheduler's own state."""
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved position in the schedule.

        Args:
            state_dict: What `state_dict` returned.
        """
        self.scheduler.load_state_dict(state_dict)

    def _optimizer_has_stepped(self) -> bool:
        target = getattr(self.scheduler, "optimizer", None)
        own = [each for each in self.optimizers if target is each or target is getattr(each, "optimizer", None)]
        own = own or list(self.optimizers)
        control = self.control or (getattr(own[0], "control", None) if own else None)
        if control is not None and not control.sync_gradients:
            return False
        return not any(getattr(each, "step_was_skipped", False) for each in own)

    def _report(self, metrics: Any, *args: Any, **kwargs: Any) -> None:
        """Ranks that saw different metrics would cut their learning rates at different times, and drift apart."""
        reports = process.current().world.all_gather_object("scheduler.step(metric)", float(metrics))
        if len(set(map(repr, reports))) > 1:
            metrics = sum(reports) / len(reports)
            self._warnings.once(
                "metric",
                "The ranks gave ReduceLROnPlateau different metrics, so it uses their mean. "
                "accelerator.mean_over(loader, ...) gives all of them the exact value.",
            )
        self.scheduler.step(metrics, *args, **kwargs)

    def _advance(self) -> None:
        scheduler, times = self.scheduler, self.advances_per_step
        if times == 1:
            if not (isinstance(scheduler, OneCycleLR) and scheduler.last_epoch >= scheduler.total_steps):
                scheduler.step()
            return
        length, position = _length_of(scheduler), getattr(scheduler, "last_epoch", 0)
        was_zero = self._lr_is_zero()
        if not (was_zero or self._lr_was_positive):
            self._lr_was_positive = True
        if isinstance(scheduler, OneCycleLR):
            times = min(times, scheduler.total_steps - position)  # It raises beyond its end.
        for _ in range(times):
            scheduler.step()
        is_over = position >= length if length else self._lr_was_positive and was_zero and self._lr_is_zero()
        if is_over:
            self._warnings.once(
                "ran out",
                f"The learning-rate schedule has run out while training goes on. A prepared scheduler advances once "
                f"per rank, here {self.advances_per_step} times for each optimizer step. Pass "
                'Accelerator(scheduler_unit="step") to advance it once, or make the schedule that many times longer.',
            )

    def _lr_is_zero(self) -> bool:
        groups = getattr(getattr(self.scheduler, "optimizer", None), "param_groups", ())
        return bool(groups) and all(isinstance(group["lr"], (int, float)) and group["lr"] <= 0 for group in groups)


def _length_of(scheduler: Any) -> int | None:
    """The number of steps after which a schedule has nothing left to do, where it says."""
    is_decay = isinstance(scheduler, LinearLR) and scheduler.end_factor < scheduler.start_factor
    if is_decay or isinstance(scheduler, PolynomialLR):
        return int(scheduler.total_iters)
    # transformers and diffusers bind the length to a function.
    bound = [getattr(function, "keywords", {}) for function in getattr(scheduler, "lr_lambdas", ())]
    lengths = [getattr(scheduler, "total_steps", None), getattr(scheduler, "T_max", None)]
    lengths += [keywords.get("num_training_steps") for keywords in bound]
    return next((length for length in lengths if isinstance(length, int)), None)
