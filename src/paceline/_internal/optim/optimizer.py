"""An optimizer that waits for the end of gradient accumulation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from paceline._internal.optim.fused import Fusion

Closure = Callable[[], Any]
_TORCH_ZERO_GRAD = Optimizer.zero_grad


class StepControl:
    """Decides when a prepared optimizer acts, and how. This default always does."""

    sync_gradients = True

    def allows_step(self, optimizer: AcceleratedOptimizer) -> bool:
        return True

    def allows_zero_grad(self, optimizer: AcceleratedOptimizer) -> bool:
        return True

    def step(self, optimizer: AcceleratedOptimizer, closure: Closure | None) -> Any:
        if optimizer.scaler is None:
            return optimizer.plain_step(closure)
        before = optimizer.scaler.get_scale()
        result = optimizer.scaler.step(optimizer.optimizer, *([closure] if closure else []))
        optimizer.scaler.update()
        optimizer.overflowed = optimizer.scaler.get_scale() < before
        return result


class AcceleratedOptimizer(Optimizer):
    """Wraps `optimizer`. `step` and `zero_grad` do nothing while gradients are being accumulated.

    Args:
        device_placement: Move the optimizer's state to its parameters' devices.
        scaler: The gradient scaler of fp16 training.
    """

    def __init__(
        self, optimizer: Optimizer, device_placement: bool = True, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        self.optimizer = optimizer
        self.device_placement = device_placement
        self.scaler = scaler
        self.control = StepControl()
        self.fusion: Fusion | None = None
        # A tensor until someone asks, since asking waits for the device.
        self.overflowed: bool | torch.Tensor = False
        self._state_is_placed = not device_placement

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler puts a closure over this very object in `step`.
        return {name: value for name, value in vars(self).items() if name != "step"} | {"control": StepControl()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, param_groups: list[dict[str, Any]]) -> None:
        self._withdraw_fusion()
        self.optimizer.param_groups = param_groups

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.optimizer.defaults = defaults

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step was left out because fp16 gradients overflowed."""
        self.overflowed = bool(self.overflowed)
        return self.overflowed

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def use_fused_kernels(self) -> None:
        self.fusion = self.fusion or Fusion(self.optimizer)
        self.fusion.select()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        if self.fusion is not None:
            self.fusion.select()

    def state_dict(self) -> dict[str, Any]:
        state_dict = self.optimizer.state_dict()
        if self.fusion is not None:
            self.fusion.hide_in(state_dict)
        return state_dict

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Under `shard_optimizer`, let `state_dict` work on rank `to`, or on all for None. Every process must call."""
        if hasattr(self.optimizer, "consolidate_state_dict"):
            self.optimizer.consolidate_state_dict(to)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._withdraw_fusion()
        self.optimizer.load_state_dict(state_dict)
        if self.fusion is not None:
            self.fusion.select()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self.control.allows_zero_grad(self):
            return
        is_torchs_own = getattr(self.optimizer.zero_grad, "__func__", None) is _TORCH_ZERO_GRAD
        if is_torchs_own and self.fusion is not None and set_to_none in (None, True):
            # torch's method spends most of its time on a label for the profiler.
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        elif set_to_none is None:
            self.optimizer.zero_grad()
        else:
            self.optimizer.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        if not self.control.allows_step(self):
            return None
        if not self._state_is_placed:
            self._place_state()
        if self.fusion is None:
            return self.control.step(self, closure)
        self.fusion.before_step(closure is not None)
        try:
            return self.control.step(self, closure)
        finally:
            self.fusion.after_step()

    def plain_step(self, closure: Closure | None) -> Any:
        return self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def train(self) -> None:
        """Switch a schedule-free optimizer to training. Others have no modes."""
        self._set_mode("train")

    def eval(self) -> None:
        """Switch a schedule-free optimizer to evaluation. Others have no modes."""
        self._set_mode("eval")

    def _set_mode(self, mode: str) -> None:
        for optimizer in (self.optimizer, getattr(self.optimizer, "optimizer", None)):
            if callable(getattr(optimizer, mode, None)):
                getattr(optimizer, mode)()
                return

    def _withdraw_fusion(self) -> None:
        if self.fusion is not None:
            self.fusion.withdraw()

    def _place_state(self) -> None:
        """Done at the first step, because the optimizer may be prepared before its model."""
        self._state_is_placed = True
        for parameter, state in self.optimizer.state.items():
            if isinstance(parameter, torch.Tensor) and isinstance(state, dict):
                for name, value in state.items():
                    if isinstance(value, torch.Tensor) and value.ndim and value.device != parameter.device:
                        state[name] = value.to(parameter.device)
