"""XLA: every rank holds the whole model on one device, and work is recorded as graphs that are compiled."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from paceline._internal.core.callback import Callback
from paceline._internal.core.enums import DistributedType
from paceline._internal.core.errors import UnsupportedError, UsageError
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.step import StateDict
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime import xla
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.base import StrategyOptions
from paceline._internal.strategies.ddp.strategy import DistributedDataParallelKwargs
from paceline._internal.strategies.replicas import ReplicaStrategy, ReplicaSync
from paceline._internal.strategies.xla.recompilation_monitor import RecompilationMonitor
from paceline._internal.strategies.xla.replicas import XlaReplicas, move_model


class _XlaReplicaSync(ReplicaSync):
    """Also gives the state on the CPU, so that a checkpoint loads anywhere."""

    def on_state_dict(self, optimizer: torch.optim.Optimizer, state_dict: StateDict) -> StateDict:
        on_host: StateDict = xla.on_host(state_dict)
        return on_host


class XLAStrategy(ReplicaStrategy):
    replicas: XlaReplicas
    distributed_type = DistributedType.XLA

    def __init__(self, process: DistributedContext, precision: Precision, options: StrategyOptions) -> None:
        super().__init__(process, precision, options, XlaReplicas(process.world))
        _refuse_unsupported(precision, options)
        self._watch = RecompilationMonitor()

    def adapt_scaler(self, scaler: torch.amp.GradScaler) -> torch.amp.GradScaler:
        raise UnsupportedError("XLA takes no gradient scaler. Use bf16, which needs none.")

    def prepare_model(
        self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], place: bool, evaluation_mode: bool
    ) -> nn.Module:
        if not evaluation_mode:
            self.replicas.equalise(model)
        if place:
            move_model(model, self.process.device, optimizers)
        if not evaluation_mode:
            self.replicas.follow(model)
        self._watch.announce()
        return super().prepare_model(model, optimizers, False, evaluation_mode)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, place: bool) -> AcceleratedOptimizer:
        prepared = AcceleratedOptimizer(optimizer, place)
        prepared.add_transform(_XlaReplicaSync(self.replicas))
        return prepared

    def adapt_loader(self, loader: PreparedLoader) -> None:
        loader.batch_source.sharder.pads_alone = True
        if loader.device is not None:
            loader.preload = functools.partial(xla.upload, device=loader.device)

    def callbacks(self) -> Sequence[Callback]:
        return [self._watch]

    def batch_begins(self, current: LoaderIteration, batch: Any) -> None:
        xla.sync()

    def batch_ends(self, current: LoaderIteration) -> None:
        xla.sync()

    def before_step(self, optimizer: AcceleratedOptimizer) -> None:
        if self.replicas.holds_stale_copies(optimizer.parameters()):
            raise UsageError(
                "The optimizer holds parameters that are not the model's: model.to(device) makes new ones on XLA. "
                "Leave the move to prepare(), or make the optimizer after it."
            )
        super().before_step(optimizer)

    def after_step(self) -> None:
        xla.sync()


def _refuse_unsupported(precision: Precision, options: StrategyOptions) -> None:
    if precision.mode not in ("no", "bf16"):
        raise UnsupportedError(f"mixed_precision={precision.mode!r} does not run on XLA. Use bf16.")
    ddp_options = options.handler(DistributedDataParallelKwargs)
    others = {
        "DeepSpeed": options.deepspeed_plugin is not None,
        "FSDP": options.fsdp_plugin is not None,
        "parallelism_config": options.parallelism_config is not None,
        "A communication hook": ddp_options is not None and ddp_options.compresses(),
    }
    for name, is_chosen in others.items():
        if is_chosen:
            raise UnsupportedError(f"{name} does not run on XLA, where each chip holds the whole model. Remove it.")
