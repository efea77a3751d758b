"""Distributed data parallel: every rank holds the whole model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline._internal.core.enums import DDPCommunicationHookType
from paceline._internal.core.errors import SettingError
from paceline._internal.core.kwargs_handlers import KwargsHandler
from paceline._internal.core.settings import Given, Resolved, conflict
from paceline._internal.core.settings.parsers import choice
from paceline._internal.core.settings.sharding import SHARD_OPTIMIZER
from paceline._internal.core.torch_private.ddp import expect_backward, has_plain_reducer
from paceline._internal.core.torch_private.dynamo import without_compilation
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.devices import distributed_type_for
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.base import Strategy, StrategyOptions
from paceline._internal.strategies.ddp.bucket_views import BucketViews
from paceline._internal.strategies.ddp.comm_hooks import LOW_RANK, average_in_8_bits, register_torch_hook
from paceline._internal.strategies.ddp.state import DDPState
from paceline._internal.strategies.ddp.trainable import (
    Follower,
    FrozenModelFollower,
    WrapperFollower,
    followers,
    forget_followers,
)
from paceline._internal.strategies.unwrap import without_compile_prefix

_Hook = DDPCommunicationHookType
_HOOK_FIELDS = ("comm_hook", "comm_wrapper", "comm_state_option")


@dataclass
class DistributedDataParallelKwargs(KwargsHandler):
    """Arguments of torch's `DistributedDataParallel`.

    Args:
        dim: The dimension along which inputs are split, for a model on several devices.
        broadcast_buffers: Send rank 0's buffers to all ranks before each forward pass.
        bucket_cap_mb: The size, in MiB, of the buckets in which gradients are averaged.
        find_unused_parameters: Allow a forward pass to leave some trainable parameters unused.
        check_reduction: An option that torch no longer uses.
        gradient_as_bucket_view: Make gradients views of the buckets. Unless this is given, the fast path turns it on.
        static_graph: Promise that every step uses the same parameters in the same order.
        comm_hook: Compress gradients before they are sent.
        comm_wrapper: Run that hook in fp16 or bf16.
        comm_state_option: Arguments of `PowerSGDState`.
        shard_optimizer: Shard the optimizers' state over the ranks, as the Accelerator's argument of that name does.
    """

    dim: int = 0
    broadcast_buffers: bool = True
    bucket_cap_mb: int = 25
    find_unused_parameters: bool = False
    check_reduction: bool = False
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    comm_hook: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_wrapper: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_state_option: dict[str, Any] = field(default_factory=dict)
    shard_optimizer: bool | None = field(default=None, kw_only=True)

    def to_dict(self, ignore_keys: Sequence[str] = _HOOK_FIELDS) -> dict[str, Any]:
        """The arguments for `DistributedDataParallel`.

        Args:
            ignore_keys: Fields to leave out. Default: those of the communication hook.
        """
        ignored = {*ignore_keys, "shard_optimizer"}
        return {name: value for name, value in super().to_dict().items() if name not in ignored}

    def __post_init__(self) -> None:
        self._hooks()

    def register_comm_hook(self, model: DistributedDataParallel) -> None:
        """Install the chosen gradient compression.

        Args:
            model: A model that is wrapped in DDP.
        """
        if self.compresses():
            register_torch_hook(model, *self._hooks(), self.comm_state_option)

    def compresses(self) -> bool:
        """Whether a hook or a wrapper is chosen."""
        return self._hooks() != (_Hook.NO, _Hook.NO)

    def _hooks(self) -> tuple[DDPCommunicationHookType, DDPCommunicationHookType]:
        hook = _hook_named("comm_hook", self.comm_hook, _Hook.list())
        wrapper = _hook_named("comm_wrapper", self.comm_wrapper, ["no", "fp16", "bf16"])
        if self.comm_state_option and hook not in LOW_RANK:
            raise SettingError(f"comm_state_option is for PowerSGD, but comm_hook is {hook}. Remove it.")
        return hook, wrapper


def resolve_shard_optimizer(argument: bool | None, handler: DistributedDataParallelKwargs | None) -> Resolved[bool]:
    resolved = SHARD_OPTIMIZER.resolve(argument)
    if handler is None or handler.shard_optimizer is None:
        return resolved
    of_handler = SHARD_OPTIMIZER.read(Given(handler.shard_optimizer, "set in DistributedDataParallelKwargs"))
    if argument is not None and resolved.value != of_handler.value:
        raise conflict(resolved, of_handler, "Pass one of them.")
    return of_handler


def _hook_named(option: str, value: object, names: list[str]) -> DDPCommunicationHookType:
    try:
        return _Hook(choice(*names)(value))
    except ValueError as error:
        raise SettingError(f"{option} is {str(value)!r}, but it must be {error}.") from None


class DDPStrategy(Strategy):
    def __init__(self, process: DistributedContext, precision: Precision, options: StrategyOptions) -> None:
        super().__init__(process, precision, options)
        self.distributed_type = distributed_type_for(process.device, process.rank_info.size)
        self.state = DDPState(process)
        self._viewed: weakref.WeakKeyDictionary[DistributedDataParallel, BucketViews] = weakref.WeakKeyDictionary()
        # An ordered set of wrappers and of wholly frozen models: averaging is a collective.
        self._followed: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_viewed": list(self._viewed), "_followed": list(self._followed)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of DDP has buckets of its own."""
        views = {each: BucketViews(each.module) for each in state["_viewed"]}
        vars(self).update(state, _viewed=weakref.WeakKeyDictionary(views), _followed=weakref.WeakKeyDictionary())
        for model in state.get("_followed", ()):
            self._follow(model)

    def prepare_model(
        self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], place: bool, evaluation_mode: bool
    ) -> nn.Module:
        model = super().prepare_model(model, optimizers, place, evaluation_mode)
        if evaluation_mode:
            return model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            if not any(parameter.is_meta for parameter in model.parameters()):  # Offloaded weights cannot train.
                self._follow(without_compilation(model))
            return model
        handler = self.options.handler(DistributedDataParallelKwargs) or DistributedDataParallelKwargs()
        if self.precision.reduces_in_8_bits and handler.compresses():
            level = f"the FP8 level {self.precision.level}, which sends gradients in 8 bits"
            raise conflict("A communication hook", level, "Remove the hook, or use the FP8 backend AO.")
        if (
            handler.shard_optimizer is not None
            and resolve_shard_optimizer(None, handler).value != self.shards_optimizer
        ):
            raise SettingError("shard_optimizer was changed after the Accelerator was made. Pass it to Accelerator().")
        arguments = handler.to_kwargs()
        chooses_views = self.options.fast_path and not handler.was_chosen("gradient_as_bucket_view")
        if chooses_views:
            arguments["gradient_as_bucket_view"] = True
        devices = {parameter.device for parameter in model.parameters()}
        group = self.data_group
        on_host = all(device.type == "cpu" for device in devices)
        wrapped = DistributedDataParallel(
            model,
            device_ids=list(devices) if len(devices) == 1 and not on_host else None,
            process_group=group.cpu_group if on_host and group.device.type != "cpu" else group.device_group,
            **arguments,
        )
        set_up = functools.partial(self._set_up_reducer, handler, chooses_views)
        set_up(wrapped)
        self._follow(wrapped, set_up)
        return wrapped

    def register_wrapped_model(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        wrapper = wrapper_of(model)
        if wrapper is not None and wrapper in followers:
            self._followed[wrapper] = None
        elif wrapper is not None and wrapper.process_group.size() == self.data_group.size:
            self._follow(wrapper)

    def is_prepared(self, model: nn.Module) -> bool:
        return wrapper_of(model) is not None

    def backward(self, loss: torch.Tensor, is_last: bool, **kwargs: Any) -> None:
        viewed = list(self._viewed.items())
        for wrapper, views in viewed:
            views.before_backward(may_average=is_last or wrapper.require_backward_grad_sync)
        following = self._followers()
        for model, follower in following:
            follower.before_backward(model)
        super().backward(loss, is_last, **kwargs)
        for wrapper, views in viewed:
            views.after_backward(wrapper)
        for _, follower in following if is_last else ():
            follower.after_last_backward()

    def no_sync(self, model: nn.Module) -> AbstractContextManager[Any]:
        if (wrapper := wrapper_of(model)) is not None:
            return wrapper.no_sync()
        follower = followers.get(without_compilation(model)) if isinstance(model, nn.Module) else None
        return nullcontext() if follower is None else follower.no_sync()

    def join(self, joinables: Sequence[Any]) -> AbstractContextManager[Any]:
        from torch.distributed.algorithms.join import Join

        bare = [each.optimizer if isinstance(each, AcceleratedOptimizer) else each for each in joinables]
        return Join([wrapper_of(each) or each for each in bare])  # type: ignore[misc]

    def before_step(self, optimizer: AcceleratedOptimizer) -> None:
        for model, follower in self._followers():
            follower.before_step(model)
        # Other people's optimizers may keep a gradient for later, or detach it in place. Neither works on a view.
        if self._viewed and not type(optimizer.optimizer).__module__.startswith(("torch.", "paceline.")):
            for parameter in optimizer.parameters():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()

    def replicated_parameters(self, model: nn.Module) -> dict[str, torch.Tensor]:
        follower = followers.get(without_compilation(model))
        return {} if follower is None else without_compile_prefix(follower.averaged())

    def models_training_apart(self) -> list[nn.Module]:
        return [model for model, follower in self._followers() if follower.trains_apart(model)]

    def _set_up_reducer(
        self, handler: DistributedDataParallelKwargs, uses_views: bool, wrapper: DistributedDataParallel
    ) -> None:
        if uses_views:
            self._viewed[wrapper] = BucketViews(wrapper.module)
        handler.register_comm_hook(wrapper)
        if self.precision.reduces_in_8_bits:
            average_in_8_bits(wrapper)

    def _follow(self, model: nn.Module, set_up: Callable[[DistributedDataParallel], None] | None = None) -> None:
        if not isinstance(model, DistributedDataParallel):
            forget_followers(model)
            followers[model] = FrozenModelFollower(model, self.data_group)
        elif has_plain_reducer(model):
            from paceline._internal.strategies.ddp.forward_hook import before_forward

            forget_followers(without_compilation(model.module))
            followers[model] = WrapperFollower(model, self.data_group, set_up)
            model.register_forward_pre_hook(before_forward)
        self._followed[model] = None

    def _followers(self) -> list[tuple[nn.Module, Follower]]:
        return [(model, follower) for model in self._followed if (follower := followers.get(model)) is not None]


@contextmanager
def trigger_sync_in_backward(model: nn.Module) -> Iterator[None]:
    """Average gradients in this block's backward, although its forward ran under `no_sync`.

    Args:
        model: The prepared model. Unless it is wrapped in DDP, the block does nothing.
    """
    wrapper = wrapper_of(model)
    if wrapper is None:
        yield
        return
    before = wrapper.require_backward_grad_sync
    wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = True
    expect_backward(wrapper)
    if (follower := followers.get(wrapper)) is not None:
        follower.syncs, follower.holds_local_gradients = True, False
    try:
        yield
    finally:
        wrapper.require_backward_grad_sync = before


def wrapper_of(model: Any) -> DistributedDataParallel | None:
    model = without_compilation(model)
    return model if isinstance(model, DistributedDataParallel) else None
