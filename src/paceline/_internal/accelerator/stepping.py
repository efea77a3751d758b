"""The calls inside a training step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sized
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from paceline._internal.accelerator.mixed_precision import MixedPrecision
from paceline._internal.core.callback import Callback
from paceline._internal.core.errors import SettingError, UnsupportedError, UsageError
from paceline._internal.core.kwargs_handlers import AutocastKwargs
from paceline._internal.core.nested import leaves
from paceline._internal.core.settings.training import GRADIENT_ACCUMULATION_STEPS
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.loop.callbacks.registry import CallbackHandle, InternalCallback
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.strategies.ddp.strategy import trigger_sync_in_backward

Parameters = torch.Tensor | Iterable[torch.Tensor]


class Stepping(MixedPrecision):
    @property
    def sync_gradients(self) -> bool:
        """Whether the current batch ends an optimizer step."""
        return self._loop.policy.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, sync_gradients: bool) -> None:
        self._loop.policy.sync_gradients = sync_gradients

    @property
    def gradient_accumulation_steps(self) -> int:
        """Batches per optimizer step, on each rank."""
        return self._loop.policy.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, gradient_accumulation_steps: int) -> None:
        self._loop.policy.num_steps = GRADIENT_ACCUMULATION_STEPS.resolve(gradient_accumulation_steps).value

    @property
    def step(self) -> int:
        """`accumulate` blocks since the end of the last epoch."""
        return self._loop.policy.count

    @step.setter
    def step(self, step: int) -> None:
        self._loop.policy.reset(step)

    @property
    def is_filler(self) -> bool:
        """Whether the current batch only keeps this rank in step with the others, and counts for nothing."""
        current = self._loop.policy.latest_iteration()
        return current is not None and current.info.is_padding

    @property
    def has_lomo_optimizer(self) -> bool:
        """Whether a prepared optimizer updates the weights during the backward pass. See `lomo_backward`."""
        return bool(self._lomo_optimizers())

    @property
    def optimizer_step_was_skipped(self) -> bool:
        """Whether the last step was left out because fp16 gradients overflowed."""
        return any(optimizer.step_was_skipped for optimizer in self._loop.prepared.optimizers)

    def steps_per_epoch(self, loader: DataLoader[Any]) -> int:
        """The number of optimizer steps in one epoch.

        Args:
            loader: A prepared loader. Under `global_batch_size`, an unprepared one will do too.
        """
        if not isinstance(loader, PreparedLoader):
            return self._steps_of_unprepared(loader)
        if loader.training_error is not None:
            raise loader.training_error
        try:
            return self._loop.policy.steps_per_epoch(loader)
        except TypeError as error:
            raise UsageError(f"This loader's steps cannot be counted: {error}. Train for a number of steps.") from None

    def add_callback(self, callback: Callback) -> CallbackHandle:
        """Have a callback's methods called at the events of this Accelerator's loop, after those added before.

        Add the same callbacks on every rank. If they have state, add them before `resume` or `load_state`.

        Args:
            callback: An instance of a subclass of `paceline.callbacks.Callback`.

        Returns:
            A handle whose `remove()` takes the callback away again.
        """
        handle = self._loop.callbacks.add(callback)
        if isinstance(callback, InternalCallback):
            try:
                callback.after_add(self._loop)
            except BaseException:
                handle.remove()
                raise
        return handle

    def accumulate(self, *models: nn.Module) -> AbstractContextManager[None]:
        """Wrap one batch's forward, backward and optimizer calls. The optimizer acts on the last batch of a step.

        Args:
            *models: The prepared models that the block trains. Their gradients are averaged on that last batch only.
        """
        if len(models) != 1 or not isinstance(models[0], nn.Module):
            models = tuple(each for each in leaves(models) if isinstance(each, nn.Module))
        return self._loop.accumulate(models)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """Keep the gradients of a forward and backward pass on this rank, instead of averaging them.

        Args:
            model: The prepared model.
        """
        return self._loop.no_sync(model)

    trigger_sync_in_backward = staticmethod(trigger_sync_in_backward)

    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> AbstractContextManager[Any]:
        """Run a block in mixed precision. A prepared model's forward pass already does.

        Args:
            autocast_handler: Options for this block, in place of those in `kwargs_handlers`.
        """
        return self._strategy.precision.autocast(autocast_handler)

    def backward(self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None, **kwargs: Any) -> None:
        """Use this instead of `loss.backward()`.

        Args:
            loss: The mean over this batch.
            weight: What `loss` is a mean over, such as its number of tokens. The step's gradient is then the mean over
                all its batches on all ranks, weighted so.
            **kwargs: Arguments of `Tensor.backward`. Under DeepSpeed, `scale_wrt_gas=False` says not to divide `loss`
                by the number of accumulation steps.
        """
        if kwargs.get("scale_wrt_gas") is False and weight is None and not self._loop.global_batch_size.value:
            loss = loss * self.gradient_accumulation_steps  # The loop divides by it.
        self._loop.backward(loss, weight, kwargs)

    def lomo_backward(self, loss: torch.Tensor, learning_rate: float) -> None:
        """Run the backward pass of LOMO optimizers, which update the weights as it goes.

        Args:
            loss: The loss of this batch.
            learning_rate: The learning rate of that update.
        """
        optimizers = self._lomo_optimizers()
        if not optimizers:
            raise UsageError("lomo_backward needs a prepared LOMO optimizer. With any other, call backward.")
        if self.use_distributed:
            raise UnsupportedError("LOMO updates weights before gradients are averaged. Run it on one rank.")
        self._loop.policy.refuse_rank_dependent("LOMO", "Use one or the other.", UnsupportedError)
        for optimizer in optimizers:
            optimizer.fused_backward(loss, learning_rate)

    def unscale_gradients(self, optimizer: Optimizer | Iterable[Optimizer] | None = None) -> None:
        """Under fp16, give `.grad` its true size, at the end of a step. The clipping methods do this themselves.

        Args:
            optimizer: The optimizers whose gradients to unscale. The default is all prepared ones.
        """
        scaling = self._strategy.precision.scaling
        if scaling is None or not self.sync_gradients:
            return
        self._strategy.before_unscaling()
        chosen = self._loop.prepared.optimizers if optimizer is None else optimizer
        for each in [chosen] if isinstance(chosen, Optimizer) else chosen:
            scaling.unscale(each.optimizer if isinstance(each, AcceleratedOptimizer) else each)
        self._strategy.after_unscaling()

    def clip_grad_norm_(self, parameters: Parameters, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Scale the gradients down so that their joint norm is at most `max_norm`.

        Args:
            parameters: The parameters whose gradients to clip.
            max_norm: The greatest norm allowed.
            norm_type: The p of the p-norm, or `math.inf`.

        Returns:
            The norm before clipping.
        """
        tensors, may_clip = self._ready_for_clipping(parameters)
        return self._strategy.clip_grad_norm(tensors, max_norm if may_clip else math.inf, norm_type)

    def clip_grad_value_(self, parameters: Parameters, clip_value: float) -> None:
        """Clip each entry of the gradients.

        Args:
            parameters: The parameters whose gradients to clip.
            clip_value: The greatest absolute value allowed.
        """
        tensors, may_clip = self._ready_for_clipping(parameters)
        if may_clip:
            self._strategy.clip_grad_value(tensors, clip_value)

    def _lomo_optimizers(self) -> list[AcceleratedOptimizer]:
        return [each for each in self._loop.prepared.optimizers if hasattr(each.optimizer, "fused_backward")]

    def _ready_for_clipping(self, parameters: Parameters) -> tuple[list[torch.Tensor], bool]:
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if self.scaler is not None:
            wanted = set(tensors)
            self.unscale_gradients([o for o in self._loop.prepared.optimizers if not wanted.isdisjoint(o.parameters())])
        # Partial gradients have no true size yet if they are scaled, for fp16 or by a provisional weight.
        is_true_size = self.scaler is None and not self._loop.policy.scales_provisionally
        return tensors, is_true_size or self.sync_gradients

    def _steps_of_unprepared(self, loader: DataLoader[Any]) -> int:
        batches = len(cast(Sized, loader))
        samples, batch_size = self._loop.global_batch_size.value, getattr(loader.batch_sampler, "batch_size", None)
        if samples is None or batch_size is None or samples % batch_size:
            raise SettingError("This loader's steps depend on how it is divided. Pass what prepare() returned.")
        return math.ceil(batches / int(samples // batch_size))
