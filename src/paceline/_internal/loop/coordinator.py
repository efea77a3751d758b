"""The training loop's moving parts, joined: loaders, backward passes and optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.kwargs_handlers import GradientAccumulationPlugin
from paceline._internal.core.settings import Resolved
from paceline._internal.data.iteration import LoaderIteration, LoaderListener
from paceline._internal.loop.accumulation import Accumulation, LoaderDrivenAccumulation
from paceline._internal.loop.global_batch import GlobalBatchSteps
from paceline._internal.loop.loss_weighting import Contribution, LossWeighting, Weight, known_value
from paceline._internal.loop.padding_batches import BufferGuard, gradients_discarded
from paceline._internal.loop.prepared import Prepared
from paceline._internal.loop.usage_warnings import UsageWarnings
from paceline._internal.optim.optimizer import AcceleratedOptimizer, Closure, StepControl
from paceline._internal.strategies.base import Strategy

_NOTHING = nullcontext()


class StepCoordinator(LoaderListener, StepControl):
    """Prepared loaders and optimizers report to this object.

    Attributes:
        steps: Optimizer steps so far. Optimizers that step on the same batch count once.
        is_mid_step: Gradients are accumulated that no optimizer has used yet.
        between_batches: Called when the loop has finished with a batch, before it gets the next.
        before_work: Called when an `accumulate` block or a backward pass begins.
        after_step: Called when an optimizer has stepped.
        on_batch: Called with each batch that the loop gets.
        finished_pass: The pass that ended last.
    """

    def __init__(
        self, strategy: Strategy, plugin: GradientAccumulationPlugin, global_batch_size: Resolved[int | None]
    ) -> None:
        self.strategy = strategy
        self.global_batch_size = global_batch_size
        self.uses_global_batch = global_batch_size.value is not None
        self.prepared = Prepared()
        self.usage = UsageWarnings(self.prepared)
        self.policy = Accumulation(plugin, self)
        self._exact: GlobalBatchSteps | None = None
        if self.uses_global_batch:
            self.policy = LoaderDrivenAccumulation(plugin, self, self.prepared)
            self._exact = GlobalBatchSteps(global_batch_size, self.policy, strategy, self.prepared, self.usage)
        self.weighting = LossWeighting(
            strategy, rounds_alike=self.uses_global_batch and strategy.precision.mode != "no"
        )
        self.steps = 0
        self.is_mid_step = False
        self.between_batches: list[Callable[[LoaderIteration], None]] = []
        self.before_work: list[Callable[[], None]] = []
        self.after_step: list[Callable[[], None]] = []
        self.on_batch: list[Callable[[LoaderIteration, Any], None]] = []
        self.finished_iteration: LoaderIteration | None = None
        self._buffer_guards: dict[LoaderIteration, BufferGuard] = {}
        self._open_blocks = 0
        self._unsynced_blocks = 0
        self._backwards = 0
        self._stepped: list[AcceleratedOptimizer] = []

    @property
    def sync_gradients(self) -> bool:  # type: ignore[override]
        return self.policy.sync_gradients

    @property
    def all_have_stepped(self) -> bool:
        """Whether every prepared optimizer has taken the latest step."""
        return len(self._stepped) >= len(self.prepared.optimizers)

    def reset(self) -> None:
        self.prepared.clear()
        self.policy.reset()
        self.weighting.reset()
        self.steps = 0
        self.is_mid_step = False
        self.finished_iteration = None
        self._stepped.clear()

    def batch_begins(self, current: LoaderIteration, batch: Any) -> None:
        self.strategy.batch_begins(current, batch)
        for listener in self.on_batch:
            listener(current, batch)
        if current.info.is_padding:
            self._buffer_guards[current] = BufferGuard(self.prepared.models)
        if self._exact is not None:
            self._exact.batch_begins()

    def batch_ends(self, current: LoaderIteration, is_complete: bool) -> None:
        if current in self._buffer_guards:
            self._buffer_guards.pop(current).remove()
        if self._exact is not None:
            self._exact.batch_ends(current)
        self.strategy.batch_ends(current)
        self.finished_iteration = current if current.is_last else None
        if is_complete:
            for listener in self.between_batches:
                listener(current)

    @contextmanager
    def accumulate(self, models: tuple[nn.Module, ...]) -> Iterator[None]:
        for listener in self.before_work:
            listener()
        accumulation = self.policy
        accumulation.enter(models)
        self._open_blocks += 1
        try:
            if self.uses_global_batch or accumulation.sync_gradients or accumulation.plugin.sync_each_batch:
                yield
            else:
                with ExitStack() as stack:
                    for model in models:
                        stack.enter_context(self.strategy.no_sync(model))
                    yield
        finally:
            self._open_blocks -= 1

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        self._unsynced_blocks += 1
        try:
            with self.strategy.no_sync(model):
                yield
        finally:
            self._unsynced_blocks -= 1

    def backward(self, loss: torch.Tensor, weight: Weight | None, options: dict[str, Any]) -> None:
        if not isinstance(loss, torch.Tensor):
            raise SettingError(
                f"backward needs the loss as a tensor, but got {type(loss).__name__}. "
                "A transformers model computes its loss only if the batch has labels."
            )
        for listener in self.before_work:
            listener()
        current = self.policy.training_iteration()
        if current is not None:
            current.needs_everyone()
            current.trained = True
        loss, weight = self.strategy.join_sequence_parts(loss, weight)
        call = self._exact_call(current, weight) if self.uses_global_batch else self._counted_call(current, weight)
        if self.is_mid_step and self.strategy.keeps_gradients_local and not self.policy.other_models():
            self.usage.check_gradients_survived()
        factor, correction = self.weighting.factors(call)
        if isinstance(factor, torch.Tensor):
            loss = loss * factor.to(loss.device)
        elif factor != 1:
            loss = loss * factor
        scaling = self.strategy.precision.scaling
        if scaling is not None:
            loss = scaling.scale(loss, self._bare_optimizers())
        with self._discarding_if_weightless(call):
            self.strategy.backward(loss, call.ends_step, **options)
        if correction is not None:
            self.strategy.scale_gradients(call.parameters(), correction)
        for guard in self._buffer_guards.values():
            guard.restore()
        self.is_mid_step = not call.ends_step
        if not self.sync_gradients:
            self.usage.note_held_backward()

    def allows_step(self, optimizer: AcceleratedOptimizer) -> bool:
        if self._exact is not None:
            self._exact.note_step_call(optimizer)
        if self.sync_gradients:
            return True
        if not self.uses_global_batch:
            self.usage.note_wait(optimizer, self.policy.num_steps)
        return False

    def allows_zero_grad(self, optimizer: AcceleratedOptimizer) -> bool:
        if self._exact is not None:
            return self._exact.allows_zero_grad(optimizer)
        if not self.sync_gradients:
            return False
        if self.usage.holds_gradients(optimizer):
            if self.is_mid_step:
                self.usage.note_early_zero_grad()
            self.usage.note_settled(optimizer)
        return True

    def step(self, optimizer: AcceleratedOptimizer, closure: Closure | None) -> Any:
        self.strategy.before_step(optimizer)
        scaling = self.strategy.precision.scaling
        if closure is not None and (scaling is not None or self.uses_global_batch):
            cause = "fp16's gradient scaler" if scaling is not None else str(self.global_batch_size)
            raise UsageError(f"optimizer.step(closure) does not work with {cause}. Call backward before step().")
        with self._exact.same_randomness_everywhere(optimizer) if self._exact else _NOTHING:
            result = optimizer.run_step(closure, self.prepared.optimizers)
        self.strategy.after_step()
        self.usage.note_settled(optimizer)
        self.is_mid_step = False
        if not self._stepped or optimizer in self._stepped:
            self.steps += 1
            self._stepped.clear()
        self._stepped.append(optimizer)
        for listener in self.after_step:
            listener()
        return result

    def _bare_optimizers(self) -> list[torch.optim.Optimizer]:
        return [each.optimizer for each in self.prepared.optimizers]

    def _window_parameters(self) -> list[torch.Tensor]:
        own = {parameter for model in self.policy.models for parameter in model.parameters()}
        others = {p for model in self.policy.other_models() for p in model.parameters() if p not in own}
        return [parameter for parameter in self.prepared.parameters() if parameter not in others]

    def _counted_call(self, current: LoaderIteration | None, weight: Weight | None) -> Contribution:
        accumulation = self.policy
        self._backwards += 1
        batches = accumulation.num_steps * self.strategy.data_group.size
        return Contribution(
            window=tuple(map(id, accumulation.models)),
            batch=("block", accumulation.blocks) if self._open_blocks else ("call", self._backwards),
            weight=weight,
            fraction=1 / batches,
            is_filler=current is not None and current.info.is_padding,
            ends_step=accumulation.sync_gradients and not self._unsynced_blocks,
            batches=batches,
            parameters=self._window_parameters,
        )

    def _exact_call(self, current: LoaderIteration | None, weight: Weight | None) -> Contribution:
        assert self._exact is not None
        step, is_first = self._exact.admit_backward(current, bool(self._unsynced_blocks))
        assert current is not None
        info = current.info
        if is_first:
            if self.is_mid_step:
                self._exact.drop_unfinished_step()
            self.weighting.reset()
            self.is_mid_step = False
        return Contribution(
            window=tuple(map(id, self.policy.models)),
            batch=info.after,
            weight=weight,
            fraction=info.size / step.samples,
            is_filler=info.is_padding,
            ends_step=step.is_ending,
            batches=current.loader.batch_source.sharder.batches_per_step or 1,
            parameters=self._window_parameters,
        )

    def _discarding_if_weightless(self, call: Contribution) -> AbstractContextManager[None]:
        value = 0 if call.is_filler else 1 if call.weight is None else known_value(call.weight)
        if value:
            return _NOTHING
        receivers = self.strategy.gradient_receivers(self.prepared.parameters())
        return gradients_discarded(receivers, unless=None if value == 0 else torch.as_tensor(call.weight).sum() > 0)
