"""The training loop's moving parts, joined: loaders, backward passes, optimizers and callbacks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch import nn

from paceline._internal.core.callback import BatchEvent, StepEvent
from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.kwargs_handlers import GradientAccumulationPlugin
from paceline._internal.core.settings import Resolved
from paceline._internal.data.iteration import LoaderIteration, LoaderListener, active_iterations
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.origin import Origin
from paceline._internal.loop.batch_use import BatchUse
from paceline._internal.loop.callbacks.registry import CallbackList, Methods
from paceline._internal.loop.epochs import Epochs
from paceline._internal.loop.global_batch import GlobalBatchSteps
from paceline._internal.loop.loss_weighting import Contribution, Weight, known_value
from paceline._internal.loop.padding_batches import BufferGuard, gradients_discarded
from paceline._internal.loop.prepared import Prepared
from paceline._internal.loop.step_policy import NOTHING, StepPolicy
from paceline._internal.optim.optimizer import AcceleratedOptimizer, Closure, StepControl
from paceline._internal.strategies.base import Strategy


class StepCoordinator(LoaderListener, StepControl):
    """Prepared loaders and optimizers report to this object.

    Attributes:
        steps: Optimizer steps so far. A step lasts until one of its optimizers steps again.
        is_joined: The loop is inside `join_uneven_inputs`, where ranks take different numbers of steps.
        finished_iteration: The iteration that ended last.
        fetches_whole_steps: The loop fetches all batches of a step before it works on the first.
    """

    fetches_whole_steps = False

    def __init__(
        self, strategy: Strategy, plugin: GradientAccumulationPlugin, global_batch_size: Resolved[int | None]
    ) -> None:
        self.strategy = strategy
        self.global_batch_size = global_batch_size
        self.prepared = Prepared()
        self.callbacks = CallbackList()
        parts = plugin, self, strategy, self.prepared
        self.policy = GlobalBatchSteps(global_batch_size, *parts) if global_batch_size.value else StepPolicy(*parts)
        self.usage, self.weighting = self.policy.usage, self.policy.weighting
        self.steps = 0
        self.is_joined = False
        self.finished_iteration: LoaderIteration | None = None
        self.forget_loops()
        self._buffer_guards: dict[LoaderIteration, BufferGuard] = {}
        self._batch_events: dict[LoaderIteration, tuple[BatchEvent, Methods]] = {}
        self._open_blocks = 0
        self._unsynced_blocks = 0
        self._stepped: list[AcceleratedOptimizer] = []
        # Of the step whose `on_step_end` is still to come: each optimizer's overflow, and the iterations under way.
        self._overflows: list[Any] | None = None
        self._step_iterations: list[LoaderIteration] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no loop."""
        state: dict[str, Any] = vars(self) | {"_buffer_guards": {}, "_batch_events": {}, "finished_iteration": None}
        del state["batch_use"]
        state["epochs"] = self.epochs.epoch + bool(self.epochs.loops)
        return state | {"_open_blocks": 0, "_unsynced_blocks": 0, "_overflows": None, "_step_iterations": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Prepared objects leave this one out of their own copies."""
        vars(self).update(state)
        self.forget_loops()
        self.epochs.epoch = state.get("epochs", 0)
        for loader in self.prepared.loaders:
            loader.report_to(self)
        for optimizer in self.prepared.optimizers:
            optimizer.control = self
        for scheduler in self.prepared.schedulers:
            scheduler.control = self

    @property
    def sync_gradients(self) -> bool:  # type: ignore[override]
        return self.policy.sync_gradients

    @property
    def all_have_stepped(self) -> bool:
        """Whether every prepared optimizer has taken the latest step."""
        return len(self._stepped) >= len(self.prepared.optimizers)

    @property
    def latest_optimizer(self) -> AcceleratedOptimizer:
        """The one that has stepped last."""
        return self._stepped[-1]

    def before_save(self, place: object, may_wait: bool = True) -> None:
        for method in self.callbacks.before_save:
            method(str(place), may_wait)

    def reset(self) -> None:
        self.end_step()
        self.prepared.clear()
        self.policy.restart()
        self.weighting.reference = None
        self.usage.forget_optimizers()
        self.steps = 0
        self.finished_iteration = None
        self.forget_loops()
        self._stepped.clear()
        for method in self.callbacks.after_reset:
            method()

    def forget_loops(self) -> None:
        self.batch_use, self.epochs = BatchUse(), Epochs(self.prepared.loaders)

    def iteration_requested(self, loader: Any, origin: Origin) -> bool:
        self.epochs.note_request(origin)
        return all(method(loader, origin) for method in self.callbacks.allows_iteration)

    def iteration_begins(self, loader: Any, origin: Origin) -> None:
        for method in self.callbacks.before_iteration:
            method(loader, origin)

    def iteration_ends(self, current: LoaderIteration) -> None:
        for method in self.callbacks.after_iteration:
            method(current)

    def batch_begins(self, current: LoaderIteration, batch: Any) -> None:
        self.batch_use.note_batch(current, batch)
        self.strategy.batch_begins(current, batch)
        info, callbacks = current.info, self.callbacks
        if info.is_padding:
            self._buffer_guards[current] = BufferGuard(self.prepared.models)
        self.policy.batch_begins()
        if callbacks.on_batch_start or callbacks.on_batch_end:
            loader = cast(PreparedLoader, current.loader)
            event = BatchEvent(batch, loader, current.epoch, info.size, info.real, info.is_padding, current.is_last)
            self._batch_events[current] = event, callbacks.on_batch_end
            for method in callbacks.on_batch_start:
                method(event)

    def batch_ends(self, current: LoaderIteration, is_complete: bool) -> None:
        if current in self._buffer_guards:
            self._buffer_guards.pop(current).remove()
        self.policy.batch_ends(current)
        self.strategy.batch_ends(current)
        self.finished_iteration = current if current.is_last else None
        # An exception may be ending this rank alone, and callbacks count on all ranks to end a step together.
        if is_complete and current in self._step_iterations:
            self.end_step()
        if current in self._batch_events:
            event, methods = self._batch_events.pop(current)
            event.is_abandoned = not is_complete
            for method in methods:
                if method in self.callbacks.on_batch_end:
                    method(event)
        if is_complete:
            for method in self.callbacks.between_batches:
                method(current)

    @contextmanager
    def accumulate(self, models: tuple[nn.Module, ...]) -> Iterator[None]:
        for method in self.callbacks.before_work:
            method()
        self.policy.enter(models)
        self._open_blocks += 1
        try:
            with self.policy.block_context(models):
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
        policy = self.policy
        for method in self.callbacks.before_work:
            method()
        current = policy.training_iteration()
        if current is not None:
            current.needs_everyone()
            current.trained = True
        self.epochs.note_backward(self.batch_use.note_backward(current is not None))
        for method in self.callbacks.on_before_backward:
            method(loss)
        loss, weight = self.strategy.join_sequence_parts(loss, weight)
        call = policy.contribution(current, weight, self._open_blocks > 0, self._unsynced_blocks > 0)
        if policy.is_mid_step and self.strategy.keeps_gradients_local and not policy.other_models():
            self.usage.check_gradients_survived()
        factor, correction = self.weighting.factors(call)
        if isinstance(factor, torch.Tensor):
            loss = loss * factor.to(loss.device)
        elif factor != 1:
            loss = loss * factor
        scaling = self.strategy.precision.scaling
        if scaling is not None:
            loss = scaling.scale(loss, [each.optimizer for each in self.prepared.optimizers])
        with self._discarding_if_weightless(call):
            self.strategy.backward(loss, call.ends_step, **options)
        for method in self.callbacks.after_backward:
            method()
        if correction is not None:
            self.strategy.scale_gradients(call.parameters(), correction)
        policy.after_backward(current)
        for guard in self._buffer_guards.values():
            guard.restore()
        policy.is_mid_step = not call.ends_step
        if policy.is_mid_step and not policy.sync_gradients:
            self.usage.note_held_backward()

    def allows_step(self, optimizer: AcceleratedOptimizer) -> bool:
        return self.policy.allows_step(optimizer)

    def allows_zero_grad(self, optimizer: AcceleratedOptimizer) -> bool:
        return self.policy.allows_zero_grad(optimizer)

    def step(self, optimizer: AcceleratedOptimizer, closure: Closure | None) -> Any:
        callbacks, scaling = self.callbacks, self.strategy.precision.scaling
        if closure is not None:
            fix = "Call backward before step()."
            if scaling is not None:
                raise UsageError(f"optimizer.step(closure) does not work with fp16's gradient scaler. {fix}")
            self.policy.refuse_rank_dependent("optimizer.step(closure)", fix, UsageError)
        is_new_step = not self._stepped or optimizer in self._stepped
        if is_new_step and self._overflows is not None:
            self.end_step()
        self.strategy.before_step(optimizer)
        for method in callbacks.before_optimizer_step:
            method()
        for method in callbacks.on_before_optimizer_step:
            if scaling is not None:
                scaling.unscale(optimizer.optimizer)
            method(optimizer)
        with self.policy.step_context(optimizer):
            result = optimizer.run_step(closure, self.prepared.optimizers)
        self.strategy.after_step()
        if is_new_step and not self.batch_use.has_backward:  # The script calls `loss.backward()` itself.
            self.epochs.note_backward(self.batch_use.note_backward(self.policy.latest_iteration() is not None))
        self.batch_use.note_step()
        self.usage.note_settled(optimizer)
        self.policy.is_mid_step = False
        if is_new_step:
            self.steps += 1
            self._stepped = [optimizer]
            self._overflows = [] if callbacks.on_step_end else None
        else:
            self._stepped.append(optimizer)
        for method in callbacks.after_optimizer_step:
            method()
        if self._overflows is not None:
            self._overflows.append(optimizer.overflowed)
            if self.all_have_stepped:
                self.end_step()
            else:
                self._step_iterations = active_iterations.of(self)
        return result

    def end_step(self) -> None:
        """Tell the callbacks that the latest step is over, unless they know. Some optimizers may have had no turn."""
        if self._overflows is not None:
            event = StepEvent(self.steps, tuple(self._overflows))
            self._overflows, self._step_iterations = None, []
            for method in self.callbacks.on_step_end:
                method(event)

    def _discarding_if_weightless(self, call: Contribution) -> AbstractContextManager[None]:
        value = 0 if call.is_padding else 1 if call.weight is None else known_value(call.weight)
        if value:
            return NOTHING
        receivers = self.strategy.gradient_receivers(self.prepared.parameters())
        return gradients_discarded(receivers, unless=None if value == 0 else torch.as_tensor(call.weight).sum() > 0)
