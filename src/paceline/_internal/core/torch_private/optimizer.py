"""How torch runs an optimizer's step hooks, and what its schedulers and gradient scaler read from an optimizer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

# A scheduler wraps `optimizer.step`, unless that has the first mark, in order to set the second on the optimizer.
SCHEDULER_MARK = "_wrapped_by_lr_sched"
STEP_CALLED = "_opt_called"
# If this is true, `GradScaler.step` always calls the optimizer, which must leave out an overflowed step itself.
SKIPS_OVERFLOW = "_step_supports_amp_scaling"
# The lists of a `SequentialLR` or a `ChainedScheduler` that have no entry for each parameter group.
SCHEDULER_CHAIN = ("_schedulers", "_milestones")

_MODULE = sys.modules[Optimizer.__module__]
_HOOK_RUNNER = Optimizer.profile_hook_step(len).__code__


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the optimizer that runs its step hooks around `step`."""
    return Optimizer.profile_hook_step(step)


def without_step_hooks(step: Any) -> Callable[..., Any] | None:
    """The function inside an optimizer class's `step`, or None if that is not torch's runner of the hooks."""
    inner: Callable[..., Any] | None = step.__wrapped__ if getattr(step, "__code__", None) is _HOOK_RUNNER else None
    return inner


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Hooks for all optimizers count too."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _MODULE._global_optimizer_pre_hooks or _MODULE._global_optimizer_post_hooks)


def has_load_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks)


def is_schedulers_wrapper(step: Any, optimizer: Optimizer) -> bool:
    """Whether `step` is what a scheduler put around the class's method. A decorator around that copies the mark."""
    return (
        SCHEDULER_MARK in getattr(step, "__dict__", ()) and getattr(step, "__wrapped__", None) is type(optimizer).step
    )


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
