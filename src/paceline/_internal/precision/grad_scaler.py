"""Loss scaling for fp16, with any number of optimizers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from paceline._internal.core.torch_private.grad_scaler import overflow_flags
from paceline._internal.core.torch_private.optimizer import SKIPS_OVERFLOW
from paceline._internal.optim.step import Proceed, Stage, StepCall, StepTransform


class LossScaling(StepTransform):
    """Drives one `GradScaler`.

    A step changes the scale, and makes the scaler forget who is unscaled, while other optimizers may still hold
    gradients. So after each change those gradients are brought to the new scale.
    """

    stage = Stage.LOSS_SCALING
    follows_copies = False

    def __init__(self, scaler: torch.amp.GradScaler, device: torch.device) -> None:
        self.scaler = scaler
        self._device = device
        self._unscaled: list[Optimizer] = []

    def scale(self, loss: torch.Tensor, optimizers: Iterable[Optimizer]) -> torch.Tensor:
        if self._unscaled:  # The loop unscaled, and then left out the step.
            self._update([each for each in optimizers if _gradients(each)])
        return self.scaler.scale(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        if optimizer not in self._unscaled and _gradients(optimizer):
            if not overflow_flags(self.scaler, optimizer):  # The script may have called the scaler itself.
                self.scaler.unscale_(optimizer)
            self._unscaled.append(optimizer)

    def step(self, proceed: Proceed, call: StepCall) -> Any:
        """The scaler calls the optimizer itself, unless a gradient overflowed."""
        optimizer, gradients = call.optimizer, _gradients(call.optimizer)
        if not gradients or not self.scaler.is_enabled():
            return proceed(call)
        # Only a fused kernel can unscale the gradients of fp16 weights.
        if all(each.dtype is not torch.float16 for each in gradients):
            self.unscale(optimizer)
            call.skipped = _Overflow(overflow_flags(self.scaler, optimizer), self._device)
        own_claim = getattr(optimizer, SKIPS_OVERFLOW, False)
        vars(optimizer)[SKIPS_OVERFLOW] = own_claim if call.skips_on_device is None else call.skips_on_device
        try:
            result = self.scaler.step(optimizer)
        finally:
            vars(optimizer)[SKIPS_OVERFLOW] = own_claim
        if call.skipped is False:
            call.skipped = _Overflow(overflow_flags(self.scaler, optimizer), self._device)
        self._update([each.optimizer for each in call.peers if each.optimizer is not optimizer])
        return result

    def _update(self, holders: list[Optimizer]) -> None:
        one = torch.ones((), device=self._device)
        before = self.scaler.scale(one)
        self.scaler.update()
        after = self.scaler.scale(one)
        for optimizer in holders:
            factor = after if optimizer in self._unscaled else after / before
            for gradient in _gradients(optimizer):
                gradient.mul_(factor.to(gradient.device))
        self._unscaled.clear()


class _Overflow:
    """Whether gradients overflowed. The answer starts for the host before the optimizer's kernels are queued.

    So whoever asks, such as a scheduler, waits for the backward pass only, and the device still has work after that.

    Attributes:
        on_device: Not zero after an overflow. It is for work that must not wait at all.
    """

    def __init__(self, flags: list[torch.Tensor], device: torch.device) -> None:
        self._count = self.on_device = torch.stack([each.to(device) for each in flags]).sum()
        self._arrival = None
        if device.type in ("cuda", "xpu"):
            self._count = self._count.to("cpu", non_blocking=True)
            self._arrival = torch.get_device_module(device).current_stream(device).record_event()

    def __bool__(self) -> bool:
        if self._arrival is not None:
            self._arrival.synchronize()
        return bool(self._count)


def _gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
