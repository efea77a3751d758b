"""Checking and placing the state of an optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from paceline._internal.core.torch_private.optimizer import has_load_hooks

# What torch's optimizers keep in a tensor of the parameter's shape.
ELEMENTWISE_STATE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "sum"}
    | {"square_avg", "acc_delta", "grad_avg", "ax", "prev", "step_size"}
)


def has_torchs_step(optimizer: object) -> bool:
    """True also for a subclass without a `step` of its own."""
    return isinstance(optimizer, Optimizer) and inspect.unwrap(type(optimizer).step).__module__.startswith(
        "torch.optim."
    )


def state_mismatch(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> str | None:
    """Sentences about the first parameter whose saved state has another shape. torch pairs the two by position alone.

    The optimizer is a bare one. The tensors may be on the meta device.
    """
    loads_as_torch = has_torchs_step(optimizer) and type(optimizer).load_state_dict is Optimizer.load_state_dict
    if not loads_as_torch or has_load_hooks(optimizer):  # Such code may well adapt the state.
        return None
    # torch itself reports other numbers of groups and parameters.
    for number, (group, saved) in enumerate(zip(optimizer.param_groups, state_dict["param_groups"], strict=False)):
        for index, (parameter, key) in enumerate(zip(group["params"], saved["params"], strict=False)):
            for name, value in state_dict["state"].get(key, {}).items():
                is_comparable = isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(parameter)
                # An empty parameter stands for one that another rank holds, and checks.
                if name in ELEMENTWISE_STATE and is_comparable and parameter.numel() and value.shape != parameter.shape:
                    label = f" ({group['param_names'][index]})" if "param_names" in group else ""
                    return (
                        f"Parameter {index}{label} of the optimizer's group {number} has the shape "
                        f"{tuple(parameter.shape)}, but its saved {name} has {tuple(value.shape)}. Nothing was "
                        "loaded. Give the optimizer the same parameters, in the same order, as the run that saved it."
                    )
    return None


def move_state_to_parameters(optimizer: Optimizer) -> None:
    """For state that was made or loaded before the model moved. Counters stay on the host, where torch keeps them."""
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            state: Any = optimizer.state.get(parameter)
            for name, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and value.device != parameter.device:
                    moves = value.ndim or name in ELEMENTWISE_STATE or counts_on_device
                    state[name] = value.to(parameter.device if moves else "cpu")


def move_stray_step_counts(optimizer: Optimizer) -> None:
    """torch leaves a loaded `step` on the device that it was saved from, which may be another rank's."""
    for parameter, state in optimizer.state.items():
        step = state.get("step") if isinstance(parameter, torch.Tensor) else None
        if isinstance(step, torch.Tensor) and step.device != parameter.device:
            state["step"] = step.cpu()
