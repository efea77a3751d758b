"""Adam with its first moment in 8 bits.

What is stored is the first moment divided by the root of the second. Adam keeps that ratio near 1 whatever the size of
the gradients, so it fits an 8-bit float without any scaling factors, and a shard of it needs nothing from the others.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.adam import adam

from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.torch_private.dtensor import is_dtensor, local_tensor
from paceline._internal.core.torch_private.optimizer import SKIPS_OVERFLOW
from paceline._internal.optim.step import Proceed, Stage, StateDict, StepCall, StepTransform, install, replaced_step

MOMENT = "exp_avg_8bit"
_DTYPE = torch.float8_e4m3fn
_LIMITS = torch.finfo(_DTYPE)
_MANTISSA_BITS = 3
# With the usual betas the ratio stays below 7.3. This moves it into the upper part of the type's range.
_GAIN = 8.0


class EightBitMoments(StepTransform):
    """The state dict is that of plain Adam, so checkpoints move freely between the two.

    Args:
        is_step_replaced: The script has put a function of its own around Adam's `step`.
    """

    stage = Stage.EIGHT_BIT_MOMENTS

    def __init__(self, is_step_replaced: bool = False) -> None:
        self._is_step_replaced = is_step_replaced

    def step(self, proceed: Proceed, call: StepCall) -> Any:
        if self._is_step_replaced:
            return self._step_plainly(proceed, call)
        with torch.enable_grad():
            loss = None if call.closure is None else call.closure()
        for index, (group, parameter) in enumerate(_with_groups(call.optimizer)):
            if parameter.grad is not None:
                self._update(parameter, call.optimizer.state[parameter], group, index)
        return loss

    def on_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
        return state_dict | {"state": {key: _expanded(state) for key, state in state_dict["state"].items()}}

    def after_load(self, optimizer: Optimizer) -> None:
        for state in optimizer.state.values():
            self._compress(state)

    def _step_plainly(self, proceed: Proceed, call: StepCall) -> Any:
        """The script's function calls Adam's own `step`, so all first moments have their full size while it runs."""
        states, pairs = call.optimizer.state, _with_groups(call.optimizer)
        for group, parameter in pairs:
            if states.get(parameter):
                states[parameter] = _expanded(states[parameter])
                if group["fused"]:
                    states[parameter]["step"] = states[parameter]["step"].to(parameter.device)
        try:
            return proceed(call)
        finally:
            for index, (_, parameter) in enumerate(pairs):
                if "exp_avg" in (state := states.get(parameter, {})):
                    first = local_tensor(state["exp_avg"])
                    self._compress(state)
                    if parameter.grad is not None:
                        _store(state, first, index)

    @torch.no_grad()
    def _update(self, parameter: Any, state: dict[str, Any], group: dict[str, Any], index: int) -> None:
        if parameter.grad.is_sparse or parameter.is_complex():
            raise UsageError("The FP8 level O2 needs real parameters with dense gradients. Use O1.")
        if not state:
            state["step"] = torch.zeros(())
            for name in ("exp_avg_sq", "max_exp_avg_sq")[: 1 + group["amsgrad"]]:
                state[name] = torch.zeros_like(parameter)
            state[MOMENT] = torch.zeros_like(state["exp_avg_sq"], dtype=_DTYPE)
        self._compress(state)
        second = local_tensor(state["exp_avg_sq"])
        first = _decode(local_tensor(state[MOMENT]), second)
        adam(
            [local_tensor(parameter)],
            [_local_gradient(parameter)],
            [first],
            [second],
            [local_tensor(state["max_exp_avg_sq"])] if group["amsgrad"] else [],
            [state["step"]],
            foreach=False,
            fused=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("amsgrad", "lr", "weight_decay", "eps", "maximize")},
            decoupled_weight_decay=group["decoupled_weight_decay"],
        )
        _store(state, first, index)

    @staticmethod
    @torch.no_grad()
    def _compress(state: dict[str, Any]) -> None:
        if "exp_avg" in state:
            state[MOMENT] = torch.empty_like(state["exp_avg_sq"], dtype=_DTYPE)
            local_tensor(state[MOMENT]).copy_(
                _ratio(local_tensor(state.pop("exp_avg")), local_tensor(state["exp_avg_sq"]))
            )
        if "step" in state:
            state["step"] = state["step"].cpu()


def keep_first_moment_in_8_bits(optimizer: Optimizer) -> None:
    if type(optimizer) not in (Adam, AdamW):
        kind = type(optimizer)
        raise SettingError(
            f"The FP8 level O2 keeps Adam's first moment in 8 bits, but the optimizer is {kind.__module__}."
            f"{kind.__name__}. Use torch.optim.Adam or torch.optim.AdamW, or the level O1."
        )
    for option in ("capturable", "differentiable"):
        if any(group[option] for group in optimizer.param_groups):
            raise SettingError(f"The FP8 level O2 does not work with {option}=True. Remove it, or use the level O1.")
    vars(optimizer).pop(SKIPS_OVERFLOW, None)  # Only fused kernels skip an overflow.
    install(optimizer, EightBitMoments(replaced_step(optimizer) is not None))


def _with_groups(optimizer: Optimizer) -> list[tuple[dict[str, Any], Any]]:
    return [(group, parameter) for group in optimizer.param_groups for parameter in group["params"]]


def _store(state: dict[str, Any], first: torch.Tensor, index: int) -> None:
    second = local_tensor(state["exp_avg_sq"])
    # Seeded by the step, so that replicas agree and a resumed run repeats the unbroken one.
    generator = torch.Generator(second.device).manual_seed(int(state["step"]) * 1_000_003 + index)
    local_tensor(state[MOMENT]).copy_(_round_randomly(_ratio(first, second), generator))


def _local_gradient(parameter: Any) -> torch.Tensor:
    """Tensor parallelism may leave each rank a term of the gradient, for the optimizer's operators to add up."""
    gradient = parameter.grad
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return local_tensor(gradient)


def _unit(second: torch.Tensor) -> torch.Tensor:
    return second.float().sqrt().clamp_min_(1e-30).div_(_GAIN)


def _ratio(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first / _unit(second)).float().clamp_(-_LIMITS.max, _LIMITS.max)


def _decode(stored: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return stored.float().mul_(_unit(second)).to(second.dtype)


def _round_randomly(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Rounding to the nearest would undo any decay of less than 6% a step, and the moment would never fade."""
    spacing = values.abs().clamp_min_(_LIMITS.smallest_normal).log2_().floor_().sub_(_MANTISSA_BITS).exp2_()
    noise = torch.rand(values.shape, generator=generator, device=values.device)
    return values.div_(spacing).add_(noise).floor_().mul_(spacing).clamp_(-_LIMITS.max, _LIMITS.max)


@torch.no_grad()
def _expanded(state: dict[str, Any]) -> dict[str, Any]:
    if MOMENT not in state:
        return state
    first = torch.empty_like(state["exp_avg_sq"])
    local_tensor(first).copy_(_decode(local_tensor(state[MOMENT]), local_tensor(state["exp_avg_sq"])))
    return {name: value for name, value in state.items() if name != MOMENT} | {"exp_avg": first}
