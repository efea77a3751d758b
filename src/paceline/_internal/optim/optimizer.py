"""An optimizer that waits for the end of gradient accumulation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from paceline._internal.core.attributes import FixedAttributes, belongs_to_wrapped, require_unchanged
from paceline._internal.core.errors import SettingError
from paceline._internal.optim.fused import Fusion, has_fused_kernels
from paceline._internal.optim.state import (
    has_torchs_step,
    move_state_to_parameters,
    move_stray_step_counts,
    state_mismatch,
)
from paceline._internal.optim.step import Closure, StepCall, StepTransform, Transforms, call_optimizer, install
from paceline._internal.runtime.state_views import OF_ANOTHER_ACCELERATOR, state_view

__all__ = ["AcceleratedOptimizer", "Closure", "StepControl"]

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
            return optimizer.run_step(closure)
        before = optimizer.scaler.get_scale()
        result = optimizer.scaler.step(optimizer.optimizer, *([closure] if closure else []))
        optimizer.scaler.update()
        optimizer.overflowed = optimizer.scaler.get_scale() < before
        return result


class AcceleratedOptimizer(FixedAttributes, Optimizer):
    """The optimizer that `prepare` returns. `step` and `zero_grad` do nothing while gradients are being accumulated.

    Every other attribute is that of the optimizer inside it.

    Args:
        optimizer: The optimizer to wrap.
        device_placement: Whether to move the optimizer's state to the devices of its parameters, at the first step.
        scaler: The gradient scaler of fp16 training.

    Example:
        ```python
        import torch
        from paceline import Accelerator

        accelerator, model = Accelerator(), torch.nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        accelerator.backward(model(torch.ones(4, device=accelerator.device)).sum())
        optimizer.step()
        assert not optimizer.step_was_skipped
        ```
    """

    _fixed: ClassVar[Mapping[str, str]] = dict.fromkeys(("accelerator_state", "gradient_state"), OF_ANOTHER_ACCELERATOR)
    accelerator_state = state_view("state", "control")
    gradient_state = state_view("gradient_state", "control")

    def __init__(
        self, optimizer: Optimizer, device_placement: bool = True, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        self.device_placement = device_placement
        self.scaler = scaler
        self.control = StepControl()
        self.transforms = Transforms()
        # Read with `bool`, and only when someone asks, since that may wait for the device.
        self.overflowed: object = False
        self._is_on_fast_path = False
        self._state_is_placed = False
        self.optimizer = optimizer  # Last, since assignments go to it from here on, if it has such an attribute.

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if belongs_to_wrapped(self, vars(self).get("optimizer"), name):
            setattr(self.optimizer, name, value)
        elif name == "scaler" and type(vars(self).get("control", StepControl())) is not StepControl:
            require_unchanged(self, name, value, "Assign to accelerator.scaler, which all its optimizers share.")
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler puts a closure over this very object in `step`.
        state = {name: value for name, value in vars(self).items() if name != "step"}
        transforms = Transforms(each for each in self.transforms if each.follows_copies)
        return state | {"control": StepControl(), "transforms": transforms, "overflowed": self.step_was_skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"transforms": Transforms(), "_is_on_fast_path": False} | state)
        # Older pickles have a `fusion` that left `fused` on between steps.
        fusion = vars(self).pop("fusion", None)
        if fusion is not None:
            for index in vars(fusion)["_chosen"]:
                self.param_groups[index]["fused"] = None
            self.use_fast_path()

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
        return bool(self.overflowed)

    def parameters(self) -> list[torch.Tensor]:
        """The parameters of all groups, in order."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to the optimizer.

        Args:
            param_group: The parameters, under `params`, and any options that differ from the defaults.
        """
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state, as the optimizer would give it without Paceline."""
        return self.transforms.state_dict(self.optimizer, self.optimizer.state_dict())

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Under `shard_optimizer`, gather the state so that `state_dict` works. Every rank must call this.

        Args:
            to: The rank that gets the state, or None for all ranks.
        """
        if hasattr(self.optimizer, "consolidate_state_dict"):
            self.optimizer.consolidate_state_dict(to)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state, unless its shapes are not those of the parameters.

        Args:
            state_dict: What `state_dict` returned, on any device.
        """
        mismatch = state_mismatch(self.optimizer, state_dict)
        if mismatch is not None:
            raise SettingError(mismatch)
        self.transforms.load(self.optimizer, self.optimizer.load_state_dict, state_dict)
        if has_torchs_step(self.optimizer):
            move_stray_step_counts(self.optimizer)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Reset the gradients, unless they are still being accumulated.

        Args:
            set_to_none: False to fill them with zeros. By default the optimizer decides, and torch's drop them.
        """
        if not self.control.allows_zero_grad(self):
            return
        is_torchs_own = getattr(self.optimizer.zero_grad, "__func__", None) is _TORCH_ZERO_GRAD
        if is_torchs_own and self._is_on_fast_path and set_to_none in (None, True):
            # torch's method spends most of its time on a label for the profiler.
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        elif set_to_none is None:
            self.optimizer.zero_grad()
        else:
            self.optimizer.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        """Update the parameters, unless gradients are still being accumulated.

        Args:
            closure: A function that computes the loss and the gradients, for optimizers that need one.
        """
        return self.control.step(self, closure) if self.control.allows_step(self) else None

    def train(self) -> None:
        """Switch a schedule-free optimizer to training. Others have no modes."""
        self._set_mode("train")

    def eval(self) -> None:
        """Switch a schedule-free optimizer to evaluation. Others have no modes."""
        self._set_mode("eval")

    def use_fast_path(self) -> None:
        """Use fused kernels where they suit. `prepare` calls this."""
        self._is_on_fast_path = True
        if has_fused_kernels(self.optimizer):
            self.transforms.add(self.optimizer, Fusion())

    def add_transform(self, transform: StepTransform) -> None:
        """Change how this optimizer steps. Strategies call this.

        Args:
            transform: It takes the place of any transform of the same stage.
        """
        if transform.stage.is_inner:
            install(self.optimizer, transform)
        else:
            self.transforms.add(self.optimizer, transform)

    def run_step(self, closure: Closure | None, peers: Sequence[AcceleratedOptimizer] = ()) -> Any:
        """Step now, through all transforms. The Accelerator calls this when a step is due.

        Args:
            closure: As for `step`.
            peers: The optimizers that share the gradient scaler.
        """
        if not self._state_is_placed:  # Not earlier, because the optimizer may be prepared before its model.
            self._state_is_placed = True
            if self.device_placement:
                move_state_to_parameters(self.optimizer)
        call = StepCall(self.optimizer, closure, peers, self.scaler is not None)
        result = self.transforms.step(call_optimizer, call)
        self.__dict__["overflowed"] = call.skipped  # Past `__setattr__`, since this runs at every step.
        return result

    def _set_mode(self, mode: str) -> None:
        for optimizer in (self.optimizer, getattr(self.optimizer, "optimizer", None)):
            if callable(getattr(optimizer, mode, None)):
                getattr(optimizer, mode)()
                return
