"""The interface of a strategy, which is also the strategy for a single device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from paceline._internal.core.callback import Callback
from paceline._internal.core.enums import DistributedType
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.scheduler import AcceleratedScheduler
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.options import StrategyOptions
from paceline._internal.strategies.state.access import Layout, StateAccess

__all__ = ["RunShape", "Strategy", "StrategyOptions"]


class RunShape(NamedTuple):
    """What an engine's own config must agree with.

    Attributes:
        has_equal_steps: A step is `accumulation_steps` real batches on every rank, and needs no padding batches.
        default_clipping: The gradient norm to clip to where the config gives none. None leaves that to the engine.
    """

    accumulation_steps: int
    scheduler_advances: int
    has_equal_steps: bool = True
    default_clipping: float | None = None


class Strategy:
    """Gradients are averaged over the ranks of `data_group`.

    Attributes:
        keeps_gradients_local: While synchronisation is skipped, everything accumulated so far is in `.grad`.
        state_layout: How the models that it trains are laid out.
        state: Gets and sets the state of models and optimizers, for checkpoints.
        shards_optimizer: The weights are replicated, but each has one rank that updates it for all.
    """

    distributed_type = DistributedType.NO
    keeps_gradients_local = True
    state_layout: Layout = "replicated"
    shards_optimizer = False

    def __init__(self, process: DistributedContext, precision: Precision, options: StrategyOptions) -> None:
        self.process = process
        self.precision = precision
        self.options = options
        self.state = StateAccess(process)

    @property
    def data_group(self) -> Group:
        """One rank for each shard of the data, this one among them. Its rank in the group is the shard's number."""
        return self.process.world

    @property
    def stage_size(self) -> int:
        """How many ranks hold each layer, whole or in shards. Only in a pipeline is that not all of them."""
        return self.process.world.size

    def takes_as_optimizer(self, value: object) -> bool:
        return isinstance(value, torch.optim.Optimizer)

    def configure(self, batch_sizes: Sequence[int], schedulers: Sequence[Any], run: RunShape) -> None:
        """Models are about to be prepared, beside loaders of these batch sizes and these schedulers."""

    def expect_models(self, models: Sequence[nn.Module]) -> None:
        """One call of `prepare` is about to prepare these, in turn. With none, that call is done with its models."""

    def prepare_model(
        self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], place: bool, evaluation_mode: bool
    ) -> nn.Module:
        """Return the model to train. If its parameters are replaced, replace them in `optimizers` too."""
        if place:
            model.to(self.process.device)
        self.precision.prepare_model(model)
        return model

    def blocks_to_compile(self, model: nn.Module) -> Sequence[nn.Module] | None:
        """Those of a prepared model, if its forward as a whole cannot be compiled."""
        return None

    def is_prepared(self, model: nn.Module) -> bool:
        """Whether this is a wrapper that must not be wrapped again."""
        return False

    def register_wrapped_model(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """A model has come to `prepare` in its wrapper."""

    def refresh_precision(self, model: nn.Module) -> None:
        """Give this Accelerator's precision to a model that was prepared before."""
        self.precision.prepare_model(model)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, place: bool) -> AcceleratedOptimizer:
        prepared = self.precision.prepare_optimizer(optimizer, place)
        if self.options.fast_path:
            prepared.use_fast_path()
        return prepared

    def adapt_scaler(self, scaler: torch.amp.GradScaler) -> torch.amp.GradScaler:
        """The scaler to use in place of one that the script has assigned."""
        return scaler

    def engines(self) -> Sequence[Any]:
        """The `DeepSpeedEngineWrapper` of each model that trains, oldest first."""
        return ()

    def own_scheduler(self, scheduler: Any) -> AcceleratedScheduler | None:
        """The prepared form of a scheduler that the strategy steps itself."""
        return None

    def adapt_loader(self, loader: PreparedLoader) -> None:
        """A loader has just been sharded."""
        loader.uses_side_stream = self.options.fast_path

    def callbacks(self) -> Sequence[Callback]:
        """Callbacks that the Accelerator adds before any of the script's."""
        return ()

    def batch_begins(self, current: LoaderIteration, batch: Any) -> None:
        """The loop is about to get this batch."""

    def batch_ends(self, current: LoaderIteration) -> None:
        """The loop has finished with its batch."""

    def split_sequences(self, loader: Any) -> Any:
        """What to iterate in place of a prepared loader, once the model is prepared."""
        return loader

    def context_parallel(
        self, models: Sequence[nn.Module], buffers: Sequence[torch.Tensor], dims: Sequence[int], keep: Iterable[Any]
    ) -> AbstractContextManager[Any]:
        """Give each rank its part of the buffers' sequences. Those in `keep` stay split afterwards."""
        return nullcontext()

    def join_sequence_parts(self, loss: torch.Tensor, weight: Any) -> tuple[torch.Tensor, Any]:
        """From the loss and weight of this rank's part of a batch, to a weight that all its parts share."""
        return loss, weight

    def gradient_receivers(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors that autograd hands the gradients of `parameters` to."""
        return parameters

    def teardown(self, released: Sequence[object]) -> None:
        """Free what the strategy holds for the prepared objects. The script is giving up those in `released`."""

    def backward(self, loss: torch.Tensor, is_last: bool, **kwargs: Any) -> None:
        """`loss` is already scaled. `is_last` says that an optimizer step follows."""
        loss.backward(**kwargs)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[Any]:
        return nullcontext()

    def obstacle_to_trials(self, model: nn.Module) -> str | None:
        """Why the model cannot run forward and backward passes outside its wrapper, as `optimize` would have it."""
        return None

    def trial(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Such a pass runs in this block. It may fail."""
        return nullcontext()

    def join(self, joinables: Sequence[Any]) -> AbstractContextManager[Any]:
        """Let ranks run different numbers of steps."""
        return nullcontext()

    def before_unscaling(self) -> None:
        """The gradient scaler is about to look for an overflow, and all ranks must get the same answer."""

    def after_unscaling(self) -> None:
        """The gradients have their true size, and the script may now clip them."""

    def before_step(self, optimizer: AcceleratedOptimizer) -> None:
        """The optimizer is about to step."""

    def after_step(self) -> None:
        """An optimizer has stepped."""

    def replicated_parameters(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """Those that are kept equal on all ranks, by name. A DTensor is equal on the ranks that have the same shard."""
        return {}

    def models_training_apart(self) -> list[nn.Module]:
        """Those whose latest gradients differ between the ranks by the script's wish, as under `no_sync`."""
        return []

    def scale_gradients(self, parameters: Iterable[torch.Tensor], factor: torch.Tensor) -> None:
        factors: dict[torch.device, torch.Tensor] = {}
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is not None:
                if gradient.device not in factors:
                    factors[gradient.device] = factor.to(gradient.device)
                gradient.mul_(factors[gradient.device])

    def clip_grad_norm(self, parameters: list[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value(self, parameters: list[torch.Tensor], clip_value: float) -> None:
        if any(parameter.grad is not None for parameter in parameters):
            nn.utils.clip_grad_value_(parameters, clip_value)

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The whole model's tensors under their own names, at least on the main process. All must call."""
        return self.state.get_model_state(model)
