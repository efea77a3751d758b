"""Selecting torch's fused optimizer kernels, for the steps in which they compute what the plain ones do.

The kernels walk raw memory and check little. So `fused` is on only during a step, and only in the parameter groups
whose weights, gradients and state have just been found to suit them.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from paceline._internal.core.torch_private import optimizer as private
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.core.torch_private.tensor_guards import guard_tensors
from paceline._internal.optim.state import ELEMENTWISE_STATE
from paceline._internal.optim.step import Proceed, Stage, StepCall, StepTransform, installed_on, replaced_step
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
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_GRADIENT = operator.attrgetter("grad")
_VALUES = operator.methodcaller("values")

_Group = dict[str, Any]
_Selected = list[tuple[_Group, list[torch.Tensor]]]


def has_fused_kernels(optimizer: Optimizer) -> bool:
    return type(optimizer) in _KERNELS and all(e.stage != Stage.EIGHT_BIT_MOMENTS for e in installed_on(optimizer))


class Fusion(StepTransform):
    """Acts on the parameter groups whose implementation the script left open."""

    stage = Stage.FUSION

    def __init__(self) -> None:
        # By the group's position: a description of the tensors that last passed the check, which is slow.
        self._accepted: dict[int, tuple[object, Callable[..., bool] | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_accepted": {}}

    def step(self, proceed: Proceed, call: StepCall) -> Any:
        optimizer, hook = call.optimizer, None
        if torch.compiler.is_compiling() or not any(map(_is_open, optimizer.param_groups)):
            return proceed(call)
        selected: _Selected = []
        call.skips_on_device = False
        try:
            if private.has_step_hooks(optimizer) or replaced_step(optimizer):
                # The script's code may change anything, and must not run for a step that the host can skip.
                if call.is_scaled and _has_fp16_gradients(optimizer):
                    self._select(selected, optimizer, (optimizer, call.closure), {})
                    call.skips_on_device = _skips_on_device(optimizer, selected)
                    while selected:
                        selected.pop()[0]["fused"] = None
                hook = optimizer.register_step_pre_hook(functools.partial(self._select, selected))
            else:
                self._select(selected, optimizer, (optimizer, call.closure), {})
                is_intact = not installed_on(optimizer)
                call.bypasses_hooks = is_intact and call.closure is None and not private.is_profiling()
                call.skips_on_device = call.is_scaled and _skips_on_device(optimizer, selected)
            return proceed(call)
        finally:
            if hook is not None:
                hook.remove()
            for group, parameters in selected:
                group["fused"] = None
                # The kernels do not, and autograd would then miss a backward through weights that have changed.
                torch.autograd.graph.increment_version(parameters)

    def after_load(self, optimizer: Optimizer) -> None:
        """A checkpoint's tensors are usually contiguous, also those of weights that are channels-last."""
        for parameter, state in optimizer.state.items():
            for name in ELEMENTWISE_STATE.intersection(state) if type(parameter) in _PLAIN else ():
                value = state[name]
                if _is_like(value, parameter) and not _has_same_strides(value, parameter):
                    state[name] = torch.empty_like(parameter).copy_(value)

    def _select(self, selected: _Selected, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A closure computes the gradients only after this check.
        has_closure = (args[1] if args[1:] else kwargs.get("closure")) is not None
        for index, group in enumerate(optimizer.param_groups):
            if not _is_open(group):
                continue
            parameters = [each for each in group["params"] if each.grad is not None]
            states: list[Any] = list(map(optimizer.state.get, parameters, itertools.repeat({})))
            outline, tensors = _describe(group, parameters, states)
            accepted, are_unchanged = self._accepted.get(index, (None, None))
            if has_closure or are_unchanged is None or outline != accepted or not are_unchanged(*tensors):
                is_suited = not has_closure and _suits_kernel(optimizer, group, parameters, states)
                _place_step_counts(parameters, states, on_device=is_suited or bool(group.get("capturable")))
                if not is_suited:
                    continue
                outline, tensors = _describe(group, parameters, states)
                self._accepted[index] = outline, guard_tensors(tensors)
            group["fused"] = True
            selected.append((group, parameters))


def _is_open(group: _Group) -> bool:
    if group.get("fused") is not None or group["foreach"] is not None or group["differentiable"]:
        return False
    return {type(group["lr"]), *map(type, group.get("betas", ()))}.isdisjoint(_PLAIN)


def _describe(group: _Group, parameters: list[torch.Tensor], states: list[Any]) -> tuple[object, list[Any]]:
    """All that `_suits_kernel` reads: the structure of the group, and its tensors. It runs in every step."""
    values = itertools.chain.from_iterable(map(_VALUES, states))
    tensors = [*parameters, *map(_GRADIENT, parameters), *values]
    return ([*map(tuple, states)], len({*map(id, tensors)}), not group.get("momentum")), tensors


def _suits_kernel(optimizer: Optimizer, group: _Group, parameters: list[torch.Tensor], states: list[Any]) -> bool:
    sharded = sharded_state_of(optimizer)
    written: list[object] = []
    for parameter, state in zip(parameters, states, strict=True):
        if not _has_kernel(optimizer, parameter) or not _is_count(state.get("step", torch.zeros(()))):
            return False
        moments = [state[name] for name in ELEMENTWISE_STATE.intersection(state) if state[name] is not None]
        if not all(_is_like(e, parameter) and _has_same_strides(e, parameter) for e in (parameter.grad, *moments)):
            return False
        # Fused SGD creates the buffers of all parameters or of none, and leaves garbage in them if it skips.
        lacks_momentum = group.get("momentum") and state.get("momentum_buffer") is None
        if lacks_momentum and not (sharded and sharded.is_foreign(parameter)):
            return False
        written += [parameter, *moments, *([state["step"]] if "step" in state else [])]
    # The plain path updates a tensor that is listed twice in two turns.
    return len({*map(id, written)}) == len(written)


def _has_kernel(optimizer: Optimizer, parameter: torch.Tensor) -> bool:
    return (
        (type(parameter) in _PLAIN or (is_dtensor(parameter) and isinstance(optimizer, Adam)))
        and parameter.dtype in _KERNELS.get(type(optimizer), {}).get(parameter.device.type, ())
        and parameter.layout is torch.strided
        and (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last))
    )


def _is_like(value: Any, parameter: torch.Tensor) -> bool:
    return (
        (is_dtensor(value) if is_dtensor(parameter) else type(value) in _PLAIN)
        and value.layout is torch.strided
        and (value.dtype, value.device, value.shape) == (parameter.dtype, parameter.device, parameter.shape)
    )


def _has_same_strides(value: Any, parameter: torch.Tensor) -> bool:
    strides = zip(parameter.shape, value.stride(), parameter.stride(), strict=True)
    return all(size < 2 or first == second for size, first, second in strides)


def _is_count(step: Any) -> bool:
    return type(step) is torch.Tensor and step.numel() == 1


def _place_step_counts(parameters: list[torch.Tensor], states: list[Any], on_device: bool) -> None:
    """The fused kernels read a float32 beside the parameter. The plain ones would wait for the device to read that."""
    for parameter, state in zip(parameters, states, strict=True):
        step = state.get("step")
        if not _is_count(step):
            continue
        if not on_device:
            state["step"] = step.cpu()
        elif step.is_cpu and not parameter.is_cpu:  # A copy from the host would wait for the device.
            state["step"] = torch.full((), float(step), dtype=torch.float32, device=parameter.device)
        else:
            state["step"] = step.to(parameter.device, torch.float32)


def _skips_on_device(optimizer: Optimizer, selected: _Selected) -> bool:
    """The scaler adds up the devices' flags, and the kernels skip only if the sum is exactly 1.

    Under ZeRO-1 the ranks' answers could differ, and one that skipped on the host would miss the broadcasts. With fp16
    gradients that rank raises instead.
    """
    return (
        len(selected) == len(optimizer.param_groups)
        and len({each.device for _, parameters in selected for each in parameters}) == 1
        and not isinstance(optimizer, Adagrad)
        and (sharded_state_of(optimizer) is None or _has_fp16_gradients(optimizer))
    )


def _has_fp16_gradients(optimizer: Optimizer) -> bool:
    """The scaler refuses to unscale those, so only a fused kernel can."""
    gradients = (each.grad for group in optimizer.param_groups for each in group["params"])
    return any(each is not None and each.dtype is torch.float16 for each in gradients)
