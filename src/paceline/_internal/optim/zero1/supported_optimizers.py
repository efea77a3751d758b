"""Which optimizers can be sharded: those that update a parameter from its own gradient and state alone."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.nested import tensors_in
from paceline._internal.core.torch_private.optimizer import version_of
from paceline._internal.optim.step import replaced_step

DECLARATION = "updates_parameters_separately"

# By where `step` is defined, so that a subclass counts unless it has a step of its own.
_TORCH = "_adafactor _muon adadelta adagrad adam adamax asgd nadam radam rmsprop rprop sgd sparse_adam"
_TORCH_MODULES = {f"torch.optim.{name}" for name in _TORCH.split()}
_OTHER_STEPS = {
    "bitsandbytes.optim.optimizer.Optimizer8bit.step",
    "transformers.optimization.Adafactor.step",
}


def require_shardable(optimizer: Optimizer) -> None:
    kind, step = type(optimizer), inspect.unwrap(type(optimizer).step)
    if hasattr(optimizer, "consolidate_state_dict"):
        raise UnsupportedError(f"{kind.__name__} shards its state already. Remove it, or shard_optimizer.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UnsupportedError(
            "LBFGS computes each update from all parameters, so it cannot be sharded. Remove shard_optimizer."
        )
    if replaced_step(optimizer):
        raise UnsupportedError(
            f"This {kind.__name__}'s step has been replaced, and shard_optimizer would bypass the replacement. Use "
            "register_step_pre_hook and register_step_post_hook instead, or remove shard_optimizer."
        )
    is_known = step.__module__ in _TORCH_MODULES or f"{step.__module__}.{step.__qualname__}" in _OTHER_STEPS
    if not is_known and not getattr(optimizer, DECLARATION, False):
        raise UnsupportedError(
            f"shard_optimizer does not know {kind.__module__}.{kind.__name__}, and would change its result if its "
            "update of one parameter depended on others, as in Prodigy, LAMB with clipping or schedule-free AdamW. "
            "Remove shard_optimizer or, if each update uses only that parameter's gradient and its entry in "
            f"optimizer.state, set optimizer.{DECLARATION} = True before prepare()."
        )


@contextmanager
def declaration_checked(optimizer: Optimizer) -> Iterator[None]:
    """Around a step. Catches the commonest ways in which a declared optimizer is not what it was said to be."""
    if not getattr(optimizer, DECLARATION, False):
        yield
        return
    before = _settings(optimizer)
    yield
    fault = None
    if _settings(optimizer) != before:
        fault = "its step changes param_groups"
    elif not all(isinstance(key, torch.Tensor) for key in optimizer.state):
        fault = "it keeps state that belongs to no one parameter"
    elif any(type(each.data) is not torch.Tensor for each in tensors_in(list(optimizer.state.values()))):
        fault = "its state holds tensor subclasses, which a sharded checkpoint cannot"
    if fault is not None:
        raise UnsupportedError(
            f"{type(optimizer).__name__} is marked with {DECLARATION}, but {fault}. Remove shard_optimizer."
        )


def _settings(optimizer: Optimizer) -> list[dict[str, object]]:
    """A tensor is represented by its count of changes, since reading it would wait for the device."""
    return [
        {
            name: (id(value), version_of(value)) if isinstance(value, torch.Tensor) else repr(value)
            for name, value in group.items()
            if name not in ("params", "param_names")
        }
        for group in optimizer.param_groups
    ]
