"""Driving one DeepSpeed engine by the calls of a plain PyTorch loop. Its optimizers' internals are used only here."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.runtime.process import Warnings

_DEFAULT_CLIPPING = 1.0
_PASSES_BEFORE_A_STEP = 32  # A script may add up several synchronised backward passes on purpose.


class DeepSpeedEngineWrapper:
    """Drives one engine. It clips and rescales as part of its step, so requests for either wait here until then.

    Args:
        engine: What `deepspeed.initialize` returned.

    Attributes:
        clipping: The norm that the config clips to. If it gives none, and neither does the script, 1.0.
        holds_gradients: There has been a backward pass since the last step.
    """

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.clipping: float | None = engine.gradient_clipping()
        self.holds_gradients = False
        self._is_complete = False
        self._limit = math.inf
        self._script_clips = False
        self._factor = 1.0
        self._warnings = Warnings()
        self._complete_passes = 0
        self._steps_at_start: int | None = None

    def backward(self, loss: torch.Tensor, sync_gradients: bool = True, **kwargs: Any) -> None:
        """Run the engine's backward pass.

        Args:
            loss: The loss. It is not divided by the accumulation count here.
            sync_gradients: Whether an optimizer step follows.
            **kwargs: `retain_graph`.
        """
        kwargs.pop("scale_wrt_gas", None)
        unknown = kwargs.keys() - {"retain_graph"}
        if unknown:
            raise UnsupportedError(f"DeepSpeed's backward takes only retain_graph. Remove {', '.join(unknown)}.")
        self.expect_gradients(sync_gradients)
        self.engine.backward(loss if self._factor == 1 else loss / self._factor, scale_wrt_gas=False, **kwargs)

    def expect_gradients(self, is_last: bool) -> None:
        """Tell the engine that a backward pass is about to run.

        Args:
            is_last: Whether an optimizer step follows it.
        """
        if self._steps_at_start is None:
            self._steps_at_start = self.engine.global_steps
        starts_accumulating_again = self._is_complete and not is_last
        patience = max(_PASSES_BEFORE_A_STEP, 2 * self.engine.gradient_accumulation_steps())
        if starts_accumulating_again or self._complete_passes >= patience:
            self._warn_if_never_stepped()
        self.engine.set_gradient_accumulation_boundary(is_last)
        self.holds_gradients, self._is_complete = True, is_last
        self._complete_passes += is_last

    def check_trained(self) -> None:
        """Warn if there have been several whole backward passes and no step. Saving the weights calls this."""
        if self._complete_passes > 1:
            self._warn_if_never_stepped()

    def _warn_if_never_stepped(self) -> None:
        """Only before the first step: a script that has stepped once knows that it has to."""
        if self.engine.global_steps == self._steps_at_start:
            self._warnings.once(
                "no step",
                "The model has not trained: backward has completed its gradients, and optimizer.step() has never "
                "followed. Accelerate steps DeepSpeed's engine inside backward, and Paceline does not. Call step() on "
                "the prepared optimizer, and then on the scheduler, after accelerator.backward(loss).",
            )

    def get_global_grad_norm(self) -> float | None:
        """The gradients' norm at the last step, or at a later call of `clip_grad_norm_`."""
        norm = self.engine.get_global_grad_norm()
        return None if norm is None else float(norm)

    def scale(self, factor: float) -> None:
        """Multiply the gradients that have accumulated.

        Args:
            factor: The number to multiply by.
        """
        optimizer = self.engine.optimizer
        if self._is_zero:
            self._factor *= factor
            return
        gradients = getattr(optimizer, "fp32_groups_gradients_flat", None)
        for gradient in gradients or [each.grad for each in self.engine.module.parameters() if each.grad is not None]:
            gradient.mul_(factor)

    def clip(self, max_norm: float, norm_type: float) -> torch.Tensor:
        """Have the next step clip the gradients, and return their norm.

        Args:
            max_norm: The norm to clip to.
            norm_type: Must be 2.
        """
        if norm_type != 2:
            raise UnsupportedError(f"DeepSpeed clips by the 2-norm only, and norm_type is {norm_type}. Use FSDP.")
        self._script_clips = True
        if not self._is_complete:
            # Gradients are not averaged yet. Scripts that clip at every batch do so at the last one too.
            return torch.full((), math.nan, device=self.engine.device)
        self._limit = min(self._limit, max_norm)
        # transformers 4 asks the engine for the norm next, which would answer with that of the step before.
        norm = self.engine._global_grad_norm = self._norm()
        return norm

    def step(self) -> bool:
        """Returns whether the engine left the step out because gradients overflowed."""
        if not self.holds_gradients:
            return False
        if not self._is_complete:
            raise UnsupportedError(
                "optimizer.step() follows a backward pass that did not synchronise, so DeepSpeed has no whole "
                "gradients. Run the last backward of a step outside no_sync."
            )
        is_default = self.clipping is None and not self._script_clips
        limit = min(self._limit, _DEFAULT_CLIPPING if is_default else self.clipping or math.inf)
        optimizer, norm = self.engine.optimizer, None
        if hasattr(optimizer, "clip_grad"):
            optimizer.clip_grad = 0.0 if math.isinf(limit) else limit
        elif not math.isinf(limit):
            norm = nn.utils.clip_grad_norm_(self.engine.module.parameters(), limit)
        with self._rescaled():
            self.engine.step()
        self._reset()
        was_skipped = not self.engine.was_step_applied()
        if is_default and not was_skipped and float(norm or self.get_global_grad_norm() or 0) > limit:
            self._warnings.once(
                "default clipping",
                "DeepSpeed has clipped the gradients to its default norm of 1.0, which other strategies do not do. "
                "Set gradient_clipping to 0 to turn that off, or to the norm that you want.",
            )
        return was_skipped

    def discard_gradients(self) -> None:
        """For a script that leaves a step out. The engine drops gradients only by stepping, so it takes an idle one."""
        if not self._is_complete:
            return
        optimizer, inner = self.engine.optimizer, self.engine.basic_optimizer
        if optimizer is not inner:
            own = vars(inner).get("step")
            inner.step = lambda *args, **kwargs: None
            try:
                optimizer.step()
            finally:
                del inner.step
                vars(inner).update({"step": own} if own else {})
        optimizer.zero_grad()
        self._reset()

    @property
    def _is_zero(self) -> bool:
        optimizer = self.engine.optimizer
        return hasattr(optimizer, "scaled_global_norm") or hasattr(optimizer, "_get_norm_groups")

    def _norm(self) -> torch.Tensor:
        optimizer, device = self.engine.optimizer, self.engine.device
        if hasattr(optimizer, "scaled_global_norm"):
            parts = [optimizer.scaled_global_norm()]
        elif self._is_zero:
            parts = optimizer._get_norm_groups()
        else:
            full_gradient = importlib.import_module("deepspeed.utils").safe_get_full_grad
            gradients = (full_gradient(each) for each in self.engine.module.parameters() if each.requires_grad)
            parts = [each.float().norm() for each in gradients if each is not None]
        norms = torch.stack([torch.as_tensor(each).to(device, torch.float32).reshape(()) for each in parts])
        # The engine reports an overflow as a norm of -1.
        norm: torch.Tensor = torch.where(norms < 0, math.inf, norms).norm()
        return norm * (self._factor / float(getattr(optimizer, "loss_scale", 1)))

    @contextmanager
    def _rescaled(self) -> Iterator[None]:
        """The step divides the gradients by the loss scale, which saves a pass over them."""
        optimizer = self.engine.optimizer
        if self._factor == 1:
            yield
            return
        before = optimizer.custom_loss_scaler, optimizer.external_loss_scale
        optimizer.external_loss_scale, optimizer.custom_loss_scaler = optimizer.loss_scale / self._factor, True
        try:
            yield
        finally:
            optimizer.custom_loss_scaler, optimizer.external_loss_scale = before

    def _reset(self) -> None:
        self.holds_gradients = self._is_complete = False
        self._limit, self._factor = math.inf, 1.0
