"""Training steps of one layout, by a real `Accelerator`, on fake tensors in a fake process group."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.settings import all_settings
from paceline._internal.core.torch_private.fake_group import fake_group
from paceline._internal.core.torch_private.fake_tensors import fake_like, faking
from paceline._internal.core.torch_private.gpu_kernels import gpu_kernels
from paceline._internal.optim.zero1.partition import ParamPartition
from paceline._internal.optimizations.loss.chunked_loss import ChunkedLoss
from paceline._internal.planning.depth import Stack, fake_copy, variants
from paceline._internal.planning.job import Job
from paceline._internal.planning.layouts import Layout
from paceline._internal.planning.ledger import Kind, Ledger, Reading
from paceline._internal.planning.model import loss_of, make_batch, transformers_model
from paceline._internal.runtime import process
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin
from paceline._internal.strategies.parallelism_config import ParallelismConfig

OPTIMIZERS: dict[str, Callable[[list[nn.Parameter]], torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,  # The fast path fuses it.
    "adamw_foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, foreach=True),
}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without the settings of this shell, and without warnings about a run that is not real."""
    with mock.patch.dict(os.environ), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        for setting in all_settings():
            os.environ.pop(setting.env or "", None)
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.WARNING)
        yield


@contextlib.contextmanager
def simulated_rank(job: Job, processes: int) -> Iterator[None]:
    """The collector is off meanwhile: what it frees at chance moments would be taken for a trend with the depth."""
    with fake_group(0, processes), contextlib.nullcontext() if job.cpu else gpu_kernels():
        process.init(cpu=True)
        gc.disable()
        try:
            yield
        finally:
            gc.enable()
            gc.collect(0)


class Simulation:
    """Of the whole model, from runs of shallow ones. Make and use it in a `simulated_rank`.

    Attributes:
        first_step: With one sample, and before the optimizer has a state.
    """

    def __init__(self, job: Job, model: nn.Module, stacks: list[Stack], layout: Layout) -> None:
        self._runs = [(Run(job, fake_copy(model, depths), layout), times) for depths, times in variants(stacks)]
        self._owned = _most_owned(model, layout.processes) if layout.shard_optimizer else None
        self.first_step = self.step(1, accumulates=False, syncs_each_batch=False)

    def step(self, micro_batch: int, accumulates: bool, syncs_each_batch: bool) -> Reading:
        readings = []
        for run, times in self._runs:
            reading = run.step(micro_batch, accumulates, syncs_each_batch)
            if self._owned is not None:  # Whole weights are dealt out, so a rank's share does not follow the depth.
                scale = self._owned / sum(each.numel() for each, state in run.optimizer.state.items() if state)
                for held in reading.held.values():
                    held[Kind.OPTIMIZER] *= scale
            readings.append((reading, times))
        return readings[0][0].extended(readings[1:])


class Run:
    """One fake copy of the model, prepared.

    Attributes:
        idle: The names of the trainable weights that got no gradient in the latest step.
    """

    def __init__(self, job: Job, module: nn.Module, layout: Layout) -> None:
        self._job, self._ledger = job, Ledger(job.devices_per_node, has_workspaces=not job.cpu)
        self._module = module
        if layout.activation_checkpointing and not layout.uses_fsdp:
            _enable_gradient_checkpointing(transformers_model(module))
        plugin = FullyShardedDataParallelPlugin(activation_checkpointing=layout.activation_checkpointing)
        self._accelerator = Accelerator(
            cpu=True,
            mixed_precision=job.mixed_precision,
            shard_optimizer=layout.shard_optimizer,
            fsdp_plugin=plugin if layout.uses_fsdp else None,
            parallelism_config=ParallelismConfig(**layout.sizes) if layout.sizes else None,  # type: ignore[arg-type]
            replica_check_every=0,
        )
        with faking(self._ledger):
            self._ledger.mark([*module.parameters(), *module.buffers()], Kind.WEIGHTS)
            optimizer = OPTIMIZERS[job.optimizer]([each for each in module.parameters() if each.requires_grad])
            self._model, self.optimizer = self._accelerator.prepare(module, optimizer)
        # Its trial compares values, so it is put into effect directly.
        if ChunkedLoss.name in job.optimize:
            ChunkedLoss(self._model, vars(self._accelerator)["_loop"]).apply()
        self.idle: list[str] = []

    def step(self, micro_batch: int, accumulates: bool, syncs_each_batch: bool) -> Reading:
        """Two batches stand for any number of them."""
        ledger, accelerator = self._ledger, self._accelerator
        ledger.restart()
        with faking(ledger):
            if accumulates:
                with contextlib.nullcontext() if syncs_each_batch else accelerator.no_sync(self._model):
                    self._train_on(micro_batch, "earlier")
            self._train_on(micro_batch, "last")
            self._update()
        return ledger.read()

    def _train_on(self, micro_batch: int, which: str) -> None:
        self._ledger.begin(f"{which} forward", Kind.ACTIVATIONS)
        batch = make_batch(self._module, self._job, micro_batch)
        with self._accelerator.maybe_context_parallel(list(batch.values()), [1] * len(batch)):
            loss = self._call(batch)
            self._ledger.begin(f"{which} backward", Kind.ACTIVATIONS)
            self._accelerator.backward(loss)
        self._ledger.mark([each.grad for each in self._module.parameters() if each.grad is not None], Kind.GRADIENTS)

    def _call(self, batch: dict[str, Any]) -> Tensor:
        return loss_of(self._model(**batch))

    def _update(self) -> None:
        self.idle = [name for name, each in self._module.named_parameters() if each.requires_grad and each.grad is None]
        self._ledger.begin("step", Kind.OPTIMIZER)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _enable_gradient_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UnsupportedError(f"{type(model).__name__} has no gradient checkpointing of its own.")
    model.gradient_checkpointing_enable({"use_reentrant": False})


def _most_owned(model: nn.Module, ranks: int) -> int:
    """The number of weights that the busiest rank updates under `shard_optimizer`."""
    totals = [0] * ranks
    ParamPartition(totals).assign([fake_like(each) for each in model.parameters() if each.requires_grad])
    return max(totals)
