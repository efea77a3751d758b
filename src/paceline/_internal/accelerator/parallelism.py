"""The Accelerator's view of sharded training."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.core.attributes import require_unchanged
from paceline._internal.core.errors import UsageError
from paceline._internal.strategies.deepspeed.engine import DeepSpeedEngineWrapper
from paceline._internal.strategies.deepspeed.plugin import DeepSpeedPlugin
from paceline._internal.strategies.parallelism_config import ParallelismConfig


class Parallelism(AcceleratorBase):
    _chosen_engine: weakref.ref[DeepSpeedEngineWrapper] | None = None

    @property
    def parallelism_config(self) -> ParallelismConfig | None:
        """The sizes of the kinds of parallelism, if the code or the launcher gave any."""
        return self.state.parallelism_config

    @property
    def torch_device_mesh(self) -> Any:
        """The `DeviceMesh` of `parallelism_config`, if there is one."""
        return self.state.device_mesh

    @property
    def deepspeed_plugin(self) -> DeepSpeedPlugin | None:
        """The plugin that `prepare` uses now."""
        return self.state.deepspeed_plugin

    @property
    def deepspeed_engine_wrapped(self) -> DeepSpeedEngineWrapper | None:
        """Under DeepSpeed, what drives the first engine that trains, or the one that was assigned here."""
        if self.deepspeed_plugin is None:
            raise AttributeError("Only an Accelerator that uses DeepSpeed has deepspeed_engine_wrapped.")
        engines: Sequence[DeepSpeedEngineWrapper] = self._strategy.engines()
        chosen = self._chosen_engine() if self._chosen_engine else None
        return chosen if chosen in engines else next(iter(engines), None)

    @deepspeed_engine_wrapped.setter
    def deepspeed_engine_wrapped(self, wrapper: DeepSpeedEngineWrapper | None) -> None:
        # Scripts with several models assign this to choose whose backward pass runs. Here the loss decides that.
        for each in self._strategy.engines():
            if wrapper is each or (type(wrapper) is DeepSpeedEngineWrapper and wrapper.engine is each.engine):
                self._chosen_engine = weakref.ref(each)
                return
        fix = "Paceline drives each engine that prepare() made. To release one, call free_memory(model)."
        require_unchanged(self, "deepspeed_engine_wrapped", wrapper, fix)

    @property
    def is_fsdp2(self) -> bool:
        """Whether FSDP is in use. It is always version 2."""
        return self.state.is_fsdp2

    @property
    def is_composable_parallelism_enabled(self) -> bool:
        """Whether FSDP2 is in use, with which tensor and context parallelism compose."""
        return self.is_fsdp2

    @property
    def should_save_model(self) -> bool:
        """Whether this rank must take part when the model is saved: all do if it is sharded, else only rank 0."""
        return self._strategy.state_layout != "replicated" or self.is_main_process

    @property
    def data_parallel_rank(self) -> int:
        """Which copy of the model this rank belongs to: its place along `dp_replicate`."""
        return self._rank_along("dp_replicate")

    @property
    def data_parallel_shard_rank(self) -> int:
        """This process's rank along the mesh's `dp_shard` axis."""
        return self._rank_along("dp_shard")

    @property
    def tensor_parallel_rank(self) -> int:
        """This process's rank along the mesh's `tp` axis."""
        return self._rank_along("tp")

    @property
    def context_parallel_rank(self) -> int:
        """This process's rank along the mesh's `cp` axis."""
        return self._rank_along("cp")

    @property
    def pipeline_parallel_rank(self) -> int:
        """This process's rank along the mesh's `pp` axis."""
        return self._rank_along("pp")

    def maybe_context_parallel(
        self,
        buffers: Sequence[torch.Tensor] | None = None,
        buffer_seq_dims: Sequence[int] | None = None,
        no_restore_buffers: Iterable[torch.Tensor] | None = None,
    ) -> AbstractContextManager[Any]:
        """Wrap one batch's forward and backward pass. Without context parallelism this does nothing.

        Args:
            buffers: Every tensor of the batch that has a sequence dimension. Each is cut, in place, to this rank's
                part, and made whole again at the end.
            buffer_seq_dims: That dimension, for each.
            no_restore_buffers: Those that need not be made whole again.
        """
        models = self._loop.prepared.models
        return self._strategy.context_parallel(models, buffers or (), buffer_seq_dims or (), no_restore_buffers or ())

    def deepspeed_ulysses_dl_adapter(self, dl: Any, model: nn.Module) -> Any:
        """Split the sequences of a loader that was prepared before its model. `prepare` does it if it gets both.

        Args:
            dl: The prepared loader.
            model: The prepared model.
        """
        if not self._strategy.is_prepared(model):
            raise UsageError("deepspeed_ulysses_dl_adapter needs the model that prepare() returned.")
        return self._strategy.split_sequences(dl)

    def _rank_along(self, axis: str) -> int:
        layout = self.parallelism_config
        if layout is None:
            raise UsageError(f"There is no rank along {axis} without a mesh. Pass a parallelism_config.")
        return layout.mesh(self._strategy.process).rank(axis)
