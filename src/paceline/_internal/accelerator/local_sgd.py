"""Local SGD: ranks train apart, and average their weights now and then."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import nn

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.settings import conflict


class LocalSGD:
    """Inside this context, gradients stay local. Call `step()` after each batch.

    Args:
        accelerator: The Accelerator that prepared the model.
        model: The prepared model.
        local_sgd_steps: Average the weights at every so many calls of `step`, and at the end.
        enabled: False for ordinary training.
    """

    def __init__(
        self, accelerator: AcceleratorBase, model: nn.Module, local_sgd_steps: int, enabled: bool = True
    ) -> None:
        self._strategy = accelerator._strategy
        if enabled and (not isinstance(local_sgd_steps, int) or local_sgd_steps < 1):
            raise SettingError(f"local_sgd_steps is {local_sgd_steps!r}, but it must be a whole number of at least 1.")
        if enabled:
            what = "LocalSGD, whose result depends on the number of ranks,"
            accelerator._loop.policy.refuse_rank_dependent(what, "Use one or the other.")
        if enabled and self._strategy.state_layout != "replicated":
            raise UnsupportedError("LocalSGD needs the whole model on every rank. Use it without sharding.")
        if enabled and self._strategy.shards_optimizer:
            setting = self._strategy.options.shard_optimizer
            raise conflict("LocalSGD, where every rank updates all weights,", setting, "Use one or the other.")
        self.model = model
        self.local_sgd_steps = local_sgd_steps
        self.enabled = enabled and accelerator.use_distributed
        self.num_steps = 0
        self._stack = ExitStack()

    def __enter__(self) -> LocalSGD:
        if self.enabled:
            self._stack.enter_context(self._strategy.no_sync(self.model))
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        self._stack.close()
        if self.enabled and error_type is None:
            self._average()

    def step(self) -> None:
        """Count a batch, and average the weights if it is time."""
        self.num_steps += 1
        if self.enabled and self.num_steps % self.local_sgd_steps == 0:
            self._average()

    def _average(self) -> None:
        group = self._strategy.data_group
        with torch.no_grad():
            for parameter in self.model.parameters():
                if parameter.requires_grad:
                    parameter.copy_(group.all_reduce(parameter.to(_at_least_fp32(parameter), copy=True)) / group.size)


def _at_least_fp32(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
