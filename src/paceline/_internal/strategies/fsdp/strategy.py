"""FSDP2, tensor and context parallelism, alone or together, on one mesh."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from paceline._internal.core.enums import DistributedType
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.settings import conflict
from paceline._internal.core.settings.fsdp import CPU_RAM_EFFICIENT_LOADING
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.core.torch_private.fsdp import abandon_pass, awaiting_reduction, gathered_weights
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.devices import distributed_type_for
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.mesh import Mesh, connected, mesh_of
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.base import RunShape, StrategyOptions
from paceline._internal.strategies.fsdp import gradients
from paceline._internal.strategies.fsdp.context_parallel import check_loss, split_sequences
from paceline._internal.strategies.fsdp.expert_dispatch import spread_experts
from paceline._internal.strategies.fsdp.expert_plan import has_experts, refuse_without_experts
from paceline._internal.strategies.fsdp.parallelize import shard_model
from paceline._internal.strategies.fsdp.param_init import (
    Weights,
    anywhere,
    current_parameters,
    follow_shards,
    note_successors,
)
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin
from paceline._internal.strategies.sharded_base import ShardedStrategyBase, cannot_copy
from paceline._internal.strategies.state.model_tensors import bare, live_tensors, reshard
from paceline._internal.strategies.state.whole import gather_state

# Every model that is split, by whichever Accelerator, with the names of the weights that FSDP leaves whole.
_sharded_models: weakref.WeakKeyDictionary[nn.Module, list[str]] = weakref.WeakKeyDictionary()


class FSDPStrategy(ShardedStrategyBase):
    state_layout = "dtensor"
    _has_experts = False

    def __init__(self, process: DistributedContext, precision: Precision, options: StrategyOptions) -> None:
        super().__init__(connected(process), precision, options)
        plugin = options.fsdp_plugin
        self.distributed_type = (
            DistributedType.FSDP if plugin else distributed_type_for(process.device, process.rank_info.size)
        )
        # Ordered sets: averaging and unscaling are collectives.
        self._models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[AcceleratedOptimizer, None] = weakref.WeakKeyDictionary()
        self._unsynced: list[nn.Module] = []
        self._may_hold_back: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._has_averaged = False
        self._partly_whole: dict[nn.Module, list[str]] = {}
        if plugin is not None:
            plugin.follow_precision(precision.dtype)
        if precision.scaling is not None:
            precision.scaling.scaler = self.adapt_scaler(precision.scaling.scaler)
        _ = self.mesh

    def __getstate__(self) -> dict[str, Any]:
        if self._models:
            raise cannot_copy("FSDP or tensor parallelism")
        return vars(self) | dict.fromkeys(("_models", "_optimizers", "_may_hold_back"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._models, self._may_hold_back = weakref.WeakKeyDictionary(), weakref.WeakSet()
        self._optimizers = weakref.WeakKeyDictionary()
        scaling = self.precision.scaling
        if scaling is not None:
            scaling.scaler = gradients.ShardedGradScaler.replacing(scaling.scaler, self.process.world)

    @property
    def mesh(self) -> Mesh:
        layout, plugin = self.options.parallelism_config, self.options.fsdp_plugin
        if layout is not None:
            return layout.mesh(self.process)
        kind, world = str(plugin and plugin.sharding_strategy), self.process.world
        shards = 1 if "NO_SHARD" in kind else self._ranks_per_node if "HYBRID" in kind else world.size
        return mesh_of(self.process, {"dp_replicate": world.size // shards, "dp_shard": shards})

    @property
    def data_group(self) -> Group:
        return self.process.world if self.options.parallelism_config is None else self.mesh.group("dp")

    def configure(self, batch_sizes: Sequence[int], schedulers: Sequence[Any], run: RunShape) -> None:
        layout = self.options.parallelism_config
        if (
            layout is not None
            and layout.ep_handler
            and layout.ep_handler.aux_loss_over_ranks
            and not run.has_equal_steps
        ):
            fix = "The loss would depend on the number of processes. Remove one of them."
            raise conflict("aux_loss_over_ranks", "global_batch_size", fix)

    def prepare_model(
        self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], place: bool, evaluation_mode: bool
    ) -> nn.Module:
        module, layout = bare(model), self.options.parallelism_config
        if self.options.fsdp_plugin is None and layout is not None and layout.needs_fsdp:
            self.options.fsdp_plugin = FullyShardedDataParallelPlugin()
        plugin = self.options.fsdp_plugin
        lacks_values = CPU_RAM_EFFICIENT_LOADING.resolve().value or any(each.is_meta for each in module.parameters())
        must_sync = anywhere(lacks_values, self.process.world)
        if evaluation_mode:
            if must_sync:
                self._fill_whole(module)
            return super().prepare_model(model, optimizers, place, evaluation_mode)
        if layout is not None and layout.ep_enabled and not self._has_experts:
            if not has_experts(module, layout):  # A later model, such as a critic, may be dense.
                refuse_without_experts(module, layout)
            self._has_experts = True
        if plugin is not None:
            plugin.translate()
            plugin.set_cpu_offload()
        syncs = plugin is None or plugin.sync_module_states is not False or must_sync
        _sharded_models[module] = shard_model(
            module, self.mesh, self.process.world, self.precision, self.options, syncs
        )
        for optimizer in optimizers:
            follow_shards(optimizer)
        self._register(module)
        return model

    def is_prepared(self, model: nn.Module) -> bool:
        module = bare(model)
        is_split = module in _sharded_models or isinstance(module, FSDPModule)
        if is_split:
            self._register(module)
        return is_split

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, place: bool) -> AcceleratedOptimizer:
        note_successors(gathered_weights(self._models))  # It may have been built after a forward pass.
        follow_shards(optimizer)
        prepared = super().prepare_optimizer(optimizer, place)
        self._optimizers[prepared] = None
        if type(prepared.optimizer).__module__.startswith("torch.") and not isinstance(optimizer, torch.optim.LBFGS):
            prepared.add_transform(gradients.StepByMesh())
        return prepared

    def adapt_scaler(self, scaler: torch.amp.GradScaler) -> torch.amp.GradScaler:
        return gradients.ShardedGradScaler.replacing(scaler, self.process.world)

    def context_parallel(
        self, models: Sequence[nn.Module], buffers: Sequence[torch.Tensor], dims: Sequence[int], keep: Iterable[Any]
    ) -> AbstractContextManager[Any]:
        layout = self.options.parallelism_config
        if layout is None or not layout.cp_enabled:
            return nullcontext()
        method = (layout.cp_handler and layout.cp_handler.cp_comm_strategy) or "allgather"
        return split_sequences(self.mesh, method, [bare(model) for model in models], buffers, dims, keep)

    def join_sequence_parts(self, loss: torch.Tensor, weight: Any) -> tuple[torch.Tensor, Any]:
        layout = self.options.parallelism_config
        if weight is None or layout is None or not layout.cp_enabled or getattr(weight, "numel", lambda: 1)() != 1:
            return loss, weight
        group = self.mesh.group("cp")
        own = torch.as_tensor(weight).detach().reshape(()).to(loss.device, torch.float32)
        mean = group.all_reduce(own.clone()) / group.size
        return loss * torch.where(mean > 0, own / mean, 0.0), mean

    def gradient_receivers(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        gathered = [each for each in gathered_weights(self._models) if each.requires_grad]
        experts = spread_experts(self._models)
        theirs = {each for pair in gathered_weights(experts).items() for each in pair}
        own = [each for each in dict.fromkeys([*parameters, *gathered]) if each not in theirs]
        return own + cast(list[torch.Tensor], list(experts.values()))

    def teardown(self, released: Sequence[object]) -> None:
        self._partly_whole.clear()

    def backward(self, loss: torch.Tensor, is_last: bool, **kwargs: Any) -> None:
        check_loss(loss)
        loss.backward(**kwargs)
        self._average_whole_weights()
        self._has_averaged = not self._unsynced

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        module = bare(model)
        self._unsynced.append(module)
        _set_sync(module, False)
        try:
            yield
        finally:
            self._unsynced.remove(module)
            self._may_hold_back.add(module)
            _set_sync(module, module not in self._unsynced)

    @contextmanager
    def trial(self, model: nn.Module) -> Iterator[None]:
        _set_sync(model, True)  # Otherwise the gradients would stay inside FSDP, and join the script's.
        try:
            yield
        except Exception:
            abandon_pass(model)
            raise
        finally:
            _set_sync(model, model not in self._unsynced)

    def before_step(self, optimizer: AcceleratedOptimizer) -> None:
        self._require_reduced_gradients(optimizer)
        if not self._has_averaged:  # The script called `loss.backward()` itself.
            self._average_whole_weights()
        self._has_averaged = False
        for model in self._models:
            # Copies that were gathered since the backward pass would go stale.
            reshard(model)

    def replicated_parameters(self, model: nn.Module) -> dict[str, torch.Tensor]:
        module = bare(model)
        # transformers' own tensor parallelism may leave shards as plain tensors.
        are_whole = module in _sharded_models and not getattr(module, "tp_size", None)
        named = module.named_parameters() if module in self._models else ()
        return {name: each for name, each in named if are_whole or is_dtensor(each)}

    def models_training_apart(self) -> list[nn.Module]:
        return self._unsynced

    def scale_gradients(self, parameters: Iterable[torch.Tensor], factor: torch.Tensor) -> None:
        gradients.scale(gradients.local_gradients(parameters), factor)

    def clip_grad_norm(self, parameters: list[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
        parameters = self._ready_for_clipping(parameters)
        norm = gradients.gradient_norm(parameters, float(norm_type), self.process.world)
        if max_norm != float("inf"):
            self.scale_gradients(parameters, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def clip_grad_value(self, parameters: list[torch.Tensor], clip_value: float) -> None:
        for part in gradients.local_gradients(self._ready_for_clipping(parameters)):
            part.clamp_(-clip_value, clip_value)

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        tensors, plugin = live_tensors(model), self.options.fsdp_plugin
        if not any(map(is_dtensor, tensors.values())):
            return super().full_state_dict(model)
        everywhere = plugin is None or not getattr(plugin.state_dict_config, "rank0_only", True)
        return dict(gather_state(tensors, self.process.world, everywhere))

    def _ready_for_clipping(self, listed: list[torch.Tensor]) -> list[torch.Tensor]:
        """The shards of tensors that were listed before sharding, or while they were gathered."""
        if any(each.requires_grad and each.grad is None and not is_dtensor(each) for each in listed):
            note_successors(gathered_weights(self._models))
        parameters, scaling = current_parameters(listed), self.precision.scaling
        if scaling is not None:
            # The Accelerator has unscaled only the optimizers that hold the listed tensors themselves.
            found = set(parameters) - set(listed)
            for optimizer in list(self._optimizers):
                if optimizer.control.sync_gradients and not found.isdisjoint(optimizer.parameters()):
                    scaling.unscale(optimizer.optimizer)
        return parameters

    def _require_reduced_gradients(self, optimizer: AcceleratedOptimizer) -> None:
        waiting = awaiting_reduction({*self._may_hold_back, *self._unsynced})
        if not waiting:
            self._may_hold_back.clear()
        elif not waiting.isdisjoint(optimizer.parameters()):
            raise UnsupportedError(
                "optimizer.step() follows a backward pass that did not synchronise, so FSDP has not given the shards "
                "their gradients. Run each model's last backward of a step outside no_sync, or pass "
                "GradientAccumulationPlugin(sync_each_batch=True)."
            )

    def _fill_whole(self, model: nn.Module) -> None:
        weights = Weights(model, self.process.world, False, None)
        for module in model.modules():
            weights.fill(module)

    def _register(self, model: nn.Module) -> None:
        self._models[model] = None
        if _sharded_models.get(model):
            # Held strongly: if one rank collected the model earlier than another, they would fall out of step.
            self._partly_whole[model] = _sharded_models[model]

    def _average_whole_weights(self) -> None:
        for model in self._models:
            if _sharded_models.get(model) and model not in self._partly_whole:  # It has gained parameters.
                self._register(model)
        for model, names in self._partly_whole.items():
            if model not in self._unsynced:
                gradients.average_gradients([model.get_parameter(name) for name in names], self.mesh.group("dp_cp"))

    @functools.cached_property
    def _ranks_per_node(self) -> int:
        local_ranks: list[int] = self.process.world.all_gather_object("HYBRID_SHARD", self.process.rank_info.local_rank)
        count = max(local_ranks) + 1
        if local_ranks != list(range(count)) * (len(local_ranks) // count):
            raise SettingError(
                "HYBRID_SHARD shards within each node, and the nodes have different numbers of processes. "
                "Use ParallelismConfig(dp_replicate_size=..., dp_shard_size=...)."
            )
        return count


def _set_sync(module: nn.Module, syncs: bool) -> None:
    if isinstance(module, FSDPModule):
        module.set_requires_gradient_sync(syncs)
