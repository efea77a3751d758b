"""What FSDP and DeepSpeed have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, UnsupportedError, UsageError
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.base import Strategy, StrategyOptions
from paceline._internal.strategies.ddp.strategy import DistributedDataParallelKwargs


def broadcast_replicated(tensors: Iterable[torch.Tensor], group: Group) -> None:
    """Broadcast from rank 0 the tensors that every rank holds whole, as DDP does."""
    for tensor in tensors if group.size > 1 else ():
        is_dense = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
        if is_dense and tensor.numel() and not tensor.is_meta:
            arrived = group.broadcast(tensor.data.contiguous())
            if not tensor.is_contiguous():
                tensor.data = arrived


def cannot_copy(engine: str) -> UsageError:
    return UsageError(
        f"This Accelerator has prepared a model with {engine}, so a copy or a pickle of it would hold one rank's "
        "shards only. To keep the training state, use save_state. To give another process or function a value such as "
        "accelerator.device, pass that value."
    )


class ShardedStrategyBase(Strategy):
    """No rank holds all of the training state, so all must take part in every step."""

    keeps_gradients_local = False

    def __init__(self, process: DistributedContext, precision: Precision, options: StrategyOptions) -> None:
        super().__init__(process, precision, options)
        handler = options.handler(DistributedDataParallelKwargs)
        if handler is not None and handler.compresses():
            raise SettingError("comm_hook compresses DDP's gradients, and a sharded run has no DDP. Remove it.")

    def refresh_precision(self, model: nn.Module) -> None:
        if self.precision.fp8_backend is None:  # Layers cannot be converted once their weights are split.
            super().refresh_precision(model)

    def join(self, joinables: Sequence[Any]) -> AbstractContextManager[Any]:
        raise UnsupportedError(
            "join_uneven_inputs lets a process stop early, and a sharded model needs all of them. "
            "Leave even_batches on, or set global_batch_size."
        )
