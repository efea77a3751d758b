"""An exponential moving average of a model's weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import nn

from paceline._internal.core.callback import StepEvent
from paceline._internal.core.errors import SettingError, UnsupportedError, UsageError
from paceline._internal.core.torch_private.foreach import lerp_all
from paceline._internal.core.torch_private.module import non_persistent_buffer_names
from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.runtime import process
from paceline._internal.strategies.parameter_list import ParameterList
from paceline._internal.strategies.state.access import StateAccess
from paceline._internal.strategies.state.model_tensors import bare, reshard
from paceline._internal.strategies.state.parts import WeightPart, local
from paceline._internal.strategies.unwrap import without_compile_prefix


class _Entry(NamedTuple):
    part: WeightPart
    average: torch.Tensor


class WeightAverage(InternalCallback):
    """Keeps an exponential moving average of a model's weights. Pass it to `Accelerator.add_callback` on every rank.

    After each step that is not skipped, `average = decay * average + (1 - decay) * weight`. The average starts at the
    weights as they are when it is added or, if the model is not prepared yet, before its first step. It has at least
    32 bits, is sharded like the weights, and is part of every checkpoint. Frozen weights take no memory.

    Args:
        model: The model, or a part of it, prepared or not.
        decay: A number from 0 to 1, such as 0.999. You may assign another to `decay` between steps.
        device: `"cpu"` keeps the average in host memory. Each step then waits for a copy of the weights.
        buffers: Whether to average floating-point buffers too, such as BatchNorm's statistics.

    Example:
        ```python
        import torch
        from paceline import Accelerator
        from paceline.callbacks import WeightAverage

        accelerator, model = Accelerator(), torch.nn.Linear(2, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        average = WeightAverage(model, decay=0.99)
        accelerator.add_callback(average)
        accelerator.backward(model(torch.ones(2, device=accelerator.device)).sum())
        optimizer.step()
        with average.applied():
            accelerator.save_model(model, "averaged")
        ```
    """

    _decay: float
    _overflows: tuple[object, ...] = ()  # Of the model's optimizers that have stepped since the last update.

    def __init__(
        self, model: nn.Module, decay: float, *, device: str | torch.device | None = None, buffers: bool = False
    ) -> None:
        if not isinstance(model, nn.Module):
            raise SettingError(f"WeightAverage got a {type(model).__name__}. Pass the model itself.")
        if device is not None and str(device) != "cpu":
            raise SettingError(f'device is {device!r}, but it must be "cpu", or None for the devices of the weights.')
        self.decay = decay
        self._model, self._device, self._has_buffers = bare(model), torch.device("cpu") if device else None, buffers
        self._parameters = ParameterList(self._model)
        self._loop: StepCoordinator | None = None
        self._entries: dict[str, _Entry] = {}
        self._trained: list[tuple[torch.Tensor, torch.Tensor]] | None = None  # The model's memory, and what it held.

    @property
    def decay(self) -> float:
        """The share of the average that a step keeps."""
        return self._decay

    @decay.setter
    def decay(self, decay: float) -> None:
        if isinstance(decay, bool) or not isinstance(decay, Real) or not 0 <= decay <= 1:
            raise SettingError(f"decay is {decay!r}, but it must be a number from 0 to 1, such as 0.999.")
        self._decay = float(decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a block, and the trained weights back afterwards, also after an error.

        In the block, `save_model` writes the average, and `save_state` still writes the trained weights. If the model
        is sharded, or under DeepSpeed, every rank must enter it.
        """
        if self._trained is not None:
            yield
            return
        try:
            self._put_in(keeps_trained=True)
            yield
        finally:
            self._take_out()

    def copy_to_model(self) -> None:
        """Replace the model's weights by the average for good, once training is over. Call it on every rank."""
        self._put_in(keeps_trained=False)
        self._trained = None if self._trained is None else []

    def restart(self) -> None:
        """Start the average afresh from the weights as they are now, for example after a warm-up."""
        self._refuse_if_applied("restart()")
        self._entries.clear()
        self._follow_model()

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Under `weights`, the average of each weight by name. It is a DTensor where the average is sharded."""
        self._follow_model()
        return {"weights": {name: part.for_checkpoint(average) for name, (part, average) in self._entries.items()}}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state. A trainable weight that it lacks starts from its present value.

        Args:
            state: What `state_dict` returned, on any number of ranks and under any strategy.
        """
        self._refuse_if_applied("Loading")
        saved, weights = state.get("weights", {}), self._weights()
        for name, average in saved.items():
            shape = self._access.part_of(weights[name]).shape if name in weights else "missing"
            # A pipeline's stage has an empty tensor in place of another stage's weight.
            if shape not in (tuple(average.shape), (0, *average.shape[1:])):
                raise SettingError(
                    f"{name} is {tuple(average.shape)} in the saved average, and {shape} in this one. Give "
                    "WeightAverage the same model, and the same `buffers`, as the run that saved it."
                )
        self._entries.clear()
        self._follow_model(also=saved)
        for name, (part, average) in self._entries.items():
            if name in saved and all(part.shape):
                part.load(average, saved[name])

    def after_add(self, loop: StepCoordinator) -> None:
        """Called by `add_callback`.

        Args:
            loop: The Accelerator's loop.
        """
        self._loop = loop
        # `prepare` may still shard the weights, give them rank 0's values, or leave them to a checkpoint.
        is_prepared = any(self._model in each.modules() for each in loop.prepared.models)
        if is_prepared and not any(each.is_meta for each in self._model.parameters()):
            self._follow_model()
        for method in loop.callbacks.restore_added:
            method(self)

    def before_optimizer_step(self) -> None:
        """Start averaging the weights that have become trainable, while they still have their old values."""
        self._refuse_if_applied("optimizer.step()")
        self._follow_model()

    def after_optimizer_step(self) -> None:
        """Of several optimizers, only the model's own count: a generator may step once to a critic's five times."""
        assert self._loop is not None
        own, optimizer = self._own_optimizers(), self._loop.latest_optimizer
        if optimizer in own:
            self._overflows += (optimizer.overflowed,)
            if len(self._overflows) >= len(own):
                self._count_step(self._overflows)

    def on_step_end(self, step: StepEvent) -> None:
        """Update the average, unless the step was only another model's.

        Args:
            step: The step that has ended.
        """
        if overflows := self._overflows if self._own_optimizers() else step._overflows:
            self._count_step(overflows)

    def _own_optimizers(self) -> list[AcceleratedOptimizer]:
        """Empty if there is only one, or if none trains the model, as when the script updates it by hand."""
        assert self._loop is not None
        if len(optimizers := self._loop.prepared.optimizers) < 2:
            return []
        weights = {each.part.weight for each in self._entries.values()}
        return [each for each in optimizers if not weights.isdisjoint(each.parameters())]

    @torch.no_grad()
    def _count_step(self, overflows: tuple[object, ...]) -> None:
        """Whether fp16 gradients have overflowed is read on the device, so nothing waits."""
        self._overflows, flags = (), [getattr(each, "on_device", each) for each in overflows]
        if any(each for each in flags if not isinstance(each, torch.Tensor)):
            return
        counts = [each for each in flags if isinstance(each, torch.Tensor)]
        kinds: dict[tuple[torch.device, torch.dtype], list[_Entry]] = defaultdict(list)
        for entry in self._entries.values():
            kinds[entry.average.device, entry.average.dtype].append(entry)
        with self._suspended():
            for (device, dtype), entries in kinds.items():
                share: Any = 1 - self.decay
                _update(entries, torch.stack(counts).sum().eq(0).to(device, dtype) * share if counts else share)

    @property
    def _access(self) -> StateAccess:
        if self._loop is None:
            raise UsageError("This WeightAverage sees no steps. Pass it to accelerator.add_callback first.")
        return self._loop.strategy.state

    def _weights(self) -> dict[str, Any]:
        """Tied weights come once, under their first name."""
        reshard(self._model)
        self._parameters.refresh(self._model)
        named = self._parameters.named
        if self._has_buffers:
            named = named | {
                name: buffer
                for prefix, module in self._model.named_modules()
                for name, buffer in module.named_buffers(prefix, recurse=False)
                if name.rpartition(".")[2] not in non_persistent_buffer_names(module)
            }
        return without_compile_prefix({name: each for name, each in named.items() if _is_number(each)})

    @torch.no_grad()
    def _follow_model(self, also: Mapping[str, Any] = {}) -> None:
        """A weight that is frozen later stays, since its average has not caught up with it."""
        access, entries = self._access, {}
        for name, weight in self._weights().items():
            changes = weight.requires_grad or not isinstance(weight, nn.Parameter) or weight.grad is not None
            if changes or name in self._entries or name in also:
                part, old = access.part_of(weight), self._entries.get(name)
                is_same = old is not None and old.part.layout == part.layout
                entries[name] = _Entry(part, old.average if old and is_same else self._new_average(name, part, old))
        self._entries = entries

    def _new_average(self, name: str, part: WeightPart, old: _Entry | None) -> torch.Tensor:
        if part.weight.is_meta:
            raise UnsupportedError(f"{name} is on the meta device, so it cannot be averaged. Load the weights first.")
        with torch.inference_mode(False), torch.no_grad():
            average = part.new_copy(torch.promote_types(part.weight.dtype, torch.float32), self._device)
        if old is not None and old.part.shape == part.shape:
            part.load(average, old.part.for_checkpoint(old.average))
        elif old is not None:
            process.warn(f"{name} has changed its shape from {old.part.shape}, so its average starts afresh.")
        return average

    @torch.no_grad()
    def _put_in(self, keeps_trained: bool) -> None:
        self._follow_model()
        self._refuse_second_average()
        self._drop_derived_weights()
        if keeps_trained:
            memories = (each.part.memory() for each in self._entries.values())
            self._trained = [(each, each.to(self._device or each.device, copy=True)) for each in memories]
        for part, average in self._entries.values():
            part.assign(average)

    @torch.no_grad()
    def _take_out(self) -> None:
        trained, self._trained = self._trained, None
        if trained is None:
            return
        try:
            self._drop_derived_weights()
        finally:  # An error in the middle of a forward pass may have left the strategy unable to do that.
            for memory, values in trained:
                memory.copy_(values)

    def _refuse_second_average(self) -> None:
        """The inner one would take the outer one's values for the trained weights."""
        assert self._loop is not None
        own = {each.part.weight for each in self._entries.values()}
        for other in averages_of(self._loop).values():
            if other is not self and not own.isdisjoint(each.part.weight for each in other._entries.values()):
                other._refuse_if_applied("Applying another average of the same weights")

    def _drop_derived_weights(self) -> None:
        assert self._loop is not None
        for model in {self._model: None} | dict.fromkeys(self._loop.prepared.models):  # A parent may gather them.
            self._access.release_gathered(model)
        torch.clear_autocast_cache()

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        was_applied = self._trained is not None
        self._take_out()
        try:
            yield
        finally:
            if was_applied:
                self._put_in(keeps_trained=True)

    def _refuse_if_applied(self, what: str) -> None:
        if self._trained is not None:
            raise UsageError(
                f"{what} cannot be inside WeightAverage.applied(), whose end puts the earlier weights back. Move it "
                "out of that block."
            )


def averages_of(loop: StepCoordinator) -> dict[str, WeightAverage]:
    return {name: each for name, each in loop.callbacks.with_state().items() if isinstance(each, WeightAverage)}


@contextmanager
def trained_weights(loop: StepCoordinator) -> Iterator[None]:
    """In this block the models have their trained weights, also inside `applied`."""
    with ExitStack() as stack:
        for average in averages_of(loop).values():
            stack.enter_context(average._suspended())
        yield


def copy_applied(loop: StepCoordinator, state: dict[str, Any]) -> dict[str, Any]:
    """A state dict shares the model's memory, which gets the trained weights back when `applied` ends."""
    shared = {memory.data_ptr() for each in averages_of(loop).values() for memory, _ in each._trained or ()}
    if shared:
        live = {name: each for name, each in state.items() if type(each) is torch.Tensor and each.data_ptr() in shared}
        state.update(deepcopy(live))  # Tied weights stay tied.
    return state


def refuse_loading_if_applied(loop: StepCoordinator) -> None:
    for average in averages_of(loop).values():
        average._refuse_if_applied("Loading")


def _is_number(weight: torch.Tensor) -> bool:
    return (weight.is_floating_point() or weight.is_complex()) and weight.dtype.itemsize > 1


def _update(entries: list[_Entry], share: float | torch.Tensor) -> None:
    """Weights that must be converted first go one by one, so that no second copy of the model is made."""
    averages, weights = [], []
    for part, holder in entries:
        average, values = local(holder), part.values()
        if not isinstance(part.weight, nn.Parameter):  # A mask may hold infinities, which lerp would make NaN.
            values = values.to(average)
            average.copy_(torch.where(average.isfinite(), average.lerp(values, share), values))
        elif isinstance(share, torch.Tensor) or (values.device, values.dtype) != (average.device, average.dtype):
            average.lerp_(values.to(average), share)
        else:
            averages.append(average)
            weights.append(values)
    if averages:
        lerp_all(averages, weights, float(share))
