"""Following a script that changes what is trainable after `prepare`.

DDP's reducer averages the parameters that were trainable when it was built: it misses any other, and fails if one of
its own gets no gradient. So at a change the reducer is retired, and gradients are averaged after the backward pass.
Once the same parameters have been trainable for a few steps, they get a new reducer, which overlaps that work with the
backward pass again. A loop that switches at every step never pays for one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.torch_private import ddp
from paceline._internal.core.torch_private.dynamo import without_compilation
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.gradient_averaging import average_gradients, on_gradient
from paceline._internal.strategies.parameter_list import ParameterList

_Signature = list[tuple[int, torch.dtype, torch.Size]]
_FIRST_PATIENCE = 2  # Steps.

# By DDP wrapper, or by model for one that was wholly frozen at `prepare`.
followers: weakref.WeakKeyDictionary[nn.Module, Follower] = weakref.WeakKeyDictionary()


class Follower:
    """Averages a model's gradients at the end of each backward pass, once `start_averaging` is called.

    Attributes:
        syncs: The gradients of the coming backward pass are to be averaged.
        holds_local_gradients: The model has been trained without that, since it was last averaged.
    """

    def __init__(self, model: nn.Module, group: Group, ignored: Iterable[str] = ()) -> None:
        self.group, self.syncs, self.holds_local_gradients = group, True, False
        self._list, self._ignored_names = ParameterList(model), set(ignored)
        self._ignored: set[torch.Tensor] = set()
        self._equalised = WeakIdKeyDictionary()  # A set.
        self._hooks: dict[torch.Tensor, RemovableHandle] = {}
        self._unaveraged: set[torch.Tensor] = set()
        self._find_ignored(model)

    def averaged(self) -> dict[str, torch.Tensor]:
        """The parameters that are kept equal on all ranks."""
        return {name: each for name, each in self._list.named.items() if each in self._equalised}

    def trains_apart(self, model: Any) -> bool:
        """Whether the ranks may have different gradients, by the script's wish."""
        return self.holds_local_gradients

    def start_averaging(self) -> None:
        """Gradients that are there already may be local, so they are averaged with the next ones."""
        self.stop_averaging()
        follower = weakref.ref(self)  # A hook must not keep the model alive.
        self._hooks = {each: on_gradient(each, lambda p: _note_gradient(follower(), p)) for each in self._own()}
        self._unaveraged = {each for each in self._hooks if each.grad is not None}

    def stop_averaging(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._unaveraged.clear()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncs = self.syncs, False
        try:
            yield
        finally:
            self.syncs = before

    def note_gradient(self, parameter: torch.Tensor) -> None:
        self._unaveraged.add(parameter)
        self.holds_local_gradients = True
        if self.syncs:
            ddp.call_after_backward(self.average)

    def average(self) -> None:
        if self._unaveraged:
            self._equalise()
            own = list(self._hooks)
            average_gradients(own, [each in self._unaveraged and each.grad is not None for each in own], self.group)
            self._unaveraged.clear()
            self.holds_local_gradients = False

    def before_backward(self, model: nn.Module) -> None:
        """`accelerator.backward` is about to run."""

    def after_last_backward(self) -> None:
        """A model that is frozen for a step's last batch still holds the gradients of the earlier ones."""
        if self.syncs:
            self.average()

    def before_step(self, model: nn.Module) -> None:
        """An optimizer is about to step."""

    def _equalise(self) -> None:
        """Give rank 0's values to parameters that are new, as DDP does at its start."""
        for parameter in self._own():
            if parameter not in self._equalised and type(parameter.data) is torch.Tensor:
                self.group.broadcast(parameter.data)
            self._equalised[parameter] = None

    def _own(self) -> list[torch.Tensor]:
        kinds = (each for each in self._list.named.values() if each.is_floating_point() or each.is_complex())
        return [each for each in kinds if each not in self._ignored and not (each.is_meta or each.is_inference())]

    def _refresh(self, model: nn.Module) -> bool:
        if has_changed := self._list.refresh(model):
            self._find_ignored(model)
        return has_changed

    def _find_ignored(self, model: nn.Module) -> None:
        named = model.named_parameters(remove_duplicate=False) if self._ignored_names else ()
        self._ignored = {each for name, each in named if name in self._ignored_names}


class FrozenModelFollower(Follower):
    """`prepare` returns a wholly frozen model as it is, so there is no wrapper whose forward pass could be hooked."""

    def before_backward(self, model: nn.Module) -> None:
        self._look_for_changes(model)

    def before_step(self, model: nn.Module) -> None:
        """The script may have called `loss.backward()` itself."""
        if self._look_for_changes(model) and self.syncs:
            self.average()

    def _look_for_changes(self, model: nn.Module) -> bool:
        if not ((self._refresh(model) or not self._hooks) and self._list.trainable()):
            return False
        wrapped = (each for each in followers.values() if isinstance(each, WrapperFollower))
        self._ignored |= {parameter for each in wrapped for parameter in each.averaged().values()}
        self.start_averaging()
        return True


class WrapperFollower(Follower):
    """Looks for changes at each forward pass that may be followed by a backward pass.

    Args:
        set_up: Gives a new reducer what Paceline gave the first.
    """

    def __init__(
        self, wrapper: DistributedDataParallel, group: Group, set_up: Callable[[DistributedDataParallel], None] | None
    ) -> None:
        super().__init__(wrapper.module, group, wrapper.parameters_to_ignore)
        self._equalised.update(dict.fromkeys(self._own()))
        self._set_up, self._own_hooks = set_up, 0 if set_up is None else ddp.count_comm_hooks(wrapper)
        self._latest = self._signature()
        self._reduced: _Signature | None = self._latest  # None while the reducer is retired.
        self._has_run = self._has_stepped = self._has_averaged = self._was_frozen = False
        self._steady_steps, self._patience = 0, _FIRST_PATIENCE

    def before_forward(self, wrapper: DistributedDataParallel) -> None:
        if self._refresh(wrapper.module):
            self._equalise()
            if self._hooks:
                self.start_averaging()
        now = self._signature()
        syncs = wrapper.require_backward_grad_sync
        self._was_frozen = syncs and not now
        if not now:  # No gradient comes, and the reducer is content with that.
            return
        self._steady_steps = self._steady_steps + self._has_stepped if now == self._latest else 0
        is_between_steps = self._has_stepped and not self.holds_local_gradients
        may_rebuild = not self._has_run or (is_between_steps and self._steady_steps >= self._patience)
        self._latest, self._has_run, self.syncs = now, True, syncs
        self._has_stepped = self._has_averaged = False
        if now != self._reduced and not self._finds_unused(wrapper, now):
            self._adapt(wrapper, may_rebuild)
        if self._reduced is not None:
            self.holds_local_gradients = not syncs

    def after_last_backward(self) -> None:
        if self._was_frozen and self.holds_local_gradients:
            own = self._own()
            average_gradients(own, [each.grad is not None for each in own], self.group)
            self._unaveraged.clear()
            self.holds_local_gradients = self._was_frozen = False

    def average(self) -> None:
        self._has_averaged = True
        super().average()

    def before_step(self, model: nn.Module) -> None:
        self._has_stepped = True
        # As with the reducer, a later backward pass that has not gone through the wrapper stays local.
        self.syncs &= not self._has_averaged

    def catch_up(self, wrapper: DistributedDataParallel) -> None:
        """Give the reducer what is trainable now. All ranks call, between two steps."""
        self._has_run = False
        self.before_forward(wrapper)

    def trains_apart(self, model: DistributedDataParallel) -> bool:
        return self.holds_local_gradients or ddp.has_joined(model) or self._has_foreign_hook(model)

    def _has_foreign_hook(self, wrapper: DistributedDataParallel) -> bool:
        return ddp.count_comm_hooks(wrapper) > self._own_hooks

    def _finds_unused(self, wrapper: DistributedDataParallel, now: _Signature) -> bool:
        """Then a frozen parameter is one more that the forward pass has not used."""
        return wrapper.find_unused_parameters and not wrapper.static_graph and set(now) <= set(self._reduced or ())

    def _adapt(self, wrapper: DistributedDataParallel, may_rebuild: bool) -> None:
        if self._has_foreign_hook(wrapper):
            raise UnsupportedError(
                "The model's trainable parameters have changed since prepare(), and its communication hook is tied to "
                "the earlier ones. Wrap the model afresh: call free_memory(), prepare the unwrapped model, and "
                "register the hook again."
            )
        if self._reduced is not None:
            ddp.retire_reducer(wrapper)
            self._reduced = None
        # A rank that has joined takes part in the reducer's collectives only. With it, changes belong between blocks.
        if not (may_rebuild or ddp.has_joined(wrapper)):
            if not self._hooks:
                self.start_averaging()
            return
        self.stop_averaging()
        ddp.rebuild_reducer(wrapper)
        if self._set_up is not None:
            self._set_up(wrapper)
        self._reduced = self._latest
        if self._steady_steps:
            self._patience *= 2

    def _signature(self) -> _Signature:
        return [(id(each), each.dtype, each.shape) for each in self._list.trainable() if each not in self._ignored]


def forget_followers(model: nn.Module) -> None:
    """The model is prepared afresh, and the script may have kept an earlier wrapper."""
    for known in list(followers):
        if without_compilation(known.module if isinstance(known, DistributedDataParallel) else known) is model:
            followers.pop(known).stop_averaging()


def _note_gradient(follower: Follower | None, parameter: torch.Tensor) -> None:
    if follower is not None:
        follower.note_gradient(parameter)
