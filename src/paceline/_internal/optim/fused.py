"""Selecting torch's fused optimizer kernels, where they compute the same thing."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from paceline._internal.optim.zero1.sharded_optimizer import sharded_state_of

_FULL = (torch.float32, torch.float64)
_ANY = (*_FULL, torch.float16, torch.bfloat16)
# Exact types only: a subclass may have its own step. Fused SGD on the CPU skips most of a 16-bit tensor.
_KERNELS: dict[type, dict[str, tuple[torch.dtype, ...]]] = {
    Adam: {"cpu": _ANY, "cuda": _ANY, "xpu": _ANY, "mps": _ANY},
    AdamW: {"cpu": _ANY, "cuda": _ANY, "xpu": _ANY, "mps": _ANY},
    SGD: {"cpu": _FULL, "cuda": _ANY, "xpu": _ANY, "mps": _ANY},
    Adagrad: {"cpu": _ANY},
}


class Fusion:
    """Turns `fused` on in the parameter groups whose implementation the user left open."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._devices = _KERNELS.get(type(optimizer), {})
        self._chosen: list[int] = []
        self._is_current = False

    def select(self) -> None:
        self.withdraw()
        for index, group in enumerate(self._optimizer.param_groups):
            if self._is_open(group) and all(map(self._has_kernel, group["params"])):
                group["fused"] = True
                self._chosen.append(index)
                for parameter in group["params"]:
                    _lay_out_like(parameter, self._optimizer.state.get(parameter, {}))

    def withdraw(self) -> None:
        for group in self._groups():
            group["fused"] = None
        self._chosen = []
        self._is_current = False

    def hide_in(self, state_dict: dict[str, Any]) -> None:
        """A checkpoint records the user's choices, not Paceline's."""
        for index in self._chosen:
            state_dict["param_groups"][index]["fused"] = None

    def before_step(self, has_closure: bool) -> None:
        """Leave the kernel out for this step wherever the gradients do not suit it."""
        if not self._is_current:
            self.select()  # The model may have moved since `prepare`.
            self._is_current = True
        if not self._chosen:
            return
        for group in self._groups():
            if has_closure or not self._suits_kernel(group):
                group["fused"] = None
        # This lets the gradient scaler skip a step without asking the device. Fused SGD would leave garbage behind.
        vars(self._optimizer)["_step_supports_amp_scaling"] = isinstance(self._optimizer, Adam) and all(
            group["fused"] for group in self._optimizer.param_groups
        )

    def after_step(self) -> None:
        for group in self._groups():
            group["fused"] = True
            # The kernels do not, and autograd would then miss a backward through weights that have changed.
            torch.autograd.graph.increment_version([p for p in group["params"] if p.grad is not None])

    def _groups(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [groups[index] for index in self._chosen if index < len(groups)]

    def _is_open(self, group: dict[str, Any]) -> bool:
        return (
            bool(self._devices)
            and group.get("fused") is None
            and group.get("foreach") is None
            and not group.get("differentiable")
            and not any(isinstance(value, torch.Tensor) for value in (group["lr"], *group.get("betas", ())))
        )

    def _has_kernel(self, parameter: torch.Tensor) -> bool:
        kind = type(parameter).__name__
        return (
            (kind in ("Parameter", "Tensor") or (kind == "DTensor" and isinstance(self._optimizer, Adam)))
            and parameter.dtype in self._devices.get(parameter.device.type, ())
            and parameter.layout is torch.strided
            and (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last))
        )

    def _suits_kernel(self, group: dict[str, Any]) -> bool:
        needs_momentum = bool(group.get("momentum"))
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse or gradient.dtype != parameter.dtype or not _has_same_layout(gradient, parameter):
                return False
            if needs_momentum and self._optimizer.state.get(parameter, {}).get("momentum_buffer") is None:
                share = sharded_state_of(self._optimizer)
                if share is None or not share.is_foreign(parameter):
                    return False
        return True


def _has_same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The kernels walk raw memory."""
    return (first.is_contiguous() and second.is_contiguous()) or first.stride() == second.stride()


def _lay_out_like(parameter: torch.Tensor, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            continue
        if name == "step":
            state[name] = value.to(parameter.device, torch.float32)
        elif value.shape == parameter.shape and not _has_same_layout(value, parameter):
            state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
