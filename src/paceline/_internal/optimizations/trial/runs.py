"""One forward and backward pass on the first batch, and what is noted of it."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paceline._internal.core.nested import tensors_in
from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.optimizations.loss.lazy_logits import is_unbuilt
from paceline._internal.optimizations.trial.isolation import Isolation
from paceline._internal.runtime.devices import accelerator_type, wait_for_stream
from paceline._internal.strategies.base import Strategy

_SAMPLE_SIZE = 4096
_FP16_LOSS_SCALE = 256.0

Samples = dict[str, torch.Tensor]
Watcher = Callable[[], AbstractContextManager[Any]]


@dataclass
class Run:
    """Samples stand for whole tensors, since a second set of gradients might not fit.

    Attributes:
        held_bytes: The memory that the forward pass leaves for the backward pass. Only accelerators tell.
    """

    outputs: Samples
    gradients: Samples
    seconds: float
    held_bytes: int | None

    @property
    def result(self) -> tuple[Samples, Samples]:
        return self.outputs, self.gradients


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A short vector on the CPU that every element adds to, so that the distance of two is near that of the tensors."""
    flat = local_tensor(tensor).detach().reshape(-1)
    dtype = torch.promote_types(flat.dtype, torch.float32)
    if flat.numel() <= _SAMPLE_SIZE:
        return flat.to("cpu", dtype, copy=True)
    # A prime width keeps a row's or a column's elements apart, where they might cancel.
    width = _SAMPLE_SIZE - 3
    whole = flat.numel() // width * width
    return torch.cat([flat[:whole].view(-1, width).sum(0, dtype=dtype), flat[whole:].to(dtype)]).cpu()


class Runner:
    """Runs a model on one batch, any number of times, from the same random state."""

    def __init__(self, model: nn.Module, strategy: Strategy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self._strategy, self._inputs = model, strategy, (args, kwargs)
        self._device = strategy.process.device
        self._isolation = Isolation(model, self._device)
        self._unit = 0.0

    def run(self, *watchers: Watcher) -> Run:
        """The watchers' blocks hold what the script's own forward and backward pass would."""
        with self._strategy.trial(self._model), self._isolation.run() as trainable, ExitStack() as watching:
            for watcher in watchers:
                watching.enter_context(watcher())
            args, kwargs = self._copy_of_inputs()
            before = self._allocated()
            wait_for_stream(self._device)
            start = time.perf_counter()
            outputs, objective = _objective(returned := self._model(*args, **kwargs))
            held = self._allocated() - before
            if not watchers:  # Lazy logits that outlive their backward pass cost a copy of the output layer's weight.
                returned = None
            # The script's own `backward` stands outside any autocast block, as torch advises.
            with torch.autocast(self._device.type, enabled=False):
                (objective * (_FP16_LOSS_SCALE if self._strategy.precision.scaling else 1.0)).backward()
            wait_for_stream(self._device)
            seconds = time.perf_counter() - start
            watching.close()
            del returned
            gradients = {name: sample(each.grad) for name, each in trainable.items() if each.grad is not None}
            for each in trainable.values():  # The compiler's garbage may refer to these tensors for a long time.
                each.grad = None
            samples = {f"output {index}": sample(each) for index, each in enumerate(outputs)}
        torch.clear_autocast_cache()  # Inside the script's autocast block, it would hold this run's weights.
        return Run(samples, gradients, seconds, held or None)

    @contextmanager
    def rounding_inputs(self, unit: float) -> Iterator[None]:
        """A watcher, under which each fraction in the inputs is off by this part of its value."""
        self._unit = unit
        try:
            yield
        finally:
            self._unit = 0.0

    def _copy_of_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A forward pass may write to its inputs, and they may belong to another model's graph."""
        copies = {
            id(each): each.detach().requires_grad_(each.requires_grad).clone() for each in tensors_in(self._inputs)
        }
        for each in copies.values() if self._unit else ():
            if each.is_floating_point():  # Whole numbers may be masks or labels.
                each.detach().add_((each.detach() * random_signs(each) * self._unit).where(each.frac().abs() > 0, 0))
        return copy.deepcopy(self._inputs, copies)

    def _allocated(self) -> int:
        return torch.accelerator.memory_allocated(self._device) if self._device.type == accelerator_type() else 0


def _objective(returned: Any) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The model's own loss if it has one, and otherwise one that depends on every output. Also what to compare."""
    loss = returned.get("loss") if isinstance(returned, Mapping) else getattr(returned, "loss", None)
    candidates = [loss] if isinstance(loss, torch.Tensor) else tensors_in([returned, getattr(returned, "__dict__", ())])
    outputs = list({id(each): each for each in candidates if each.requires_grad}.values())
    if not outputs:
        raise ValueError("the model returns no tensor that has a gradient")
    outputs = [each for each in outputs if each.ndim == 0] or outputs
    outputs = [_loss_of_logits(each) if is_unbuilt(each) else each for each in outputs]
    terms = [each if each.ndim == 0 else (each * random_signs(each)).mean() for each in outputs]
    return outputs, torch.stack([term.real.float().to(terms[0].device) for term in terms]).sum()


def _loss_of_logits(logits: torch.Tensor) -> torch.Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    return nn.functional.cross_entropy(rows, torch.arange(len(rows), device=rows.device) * 7919 % rows.shape[1])


def random_signs(like: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator(like.device).manual_seed(0)
    return torch.randint(2, like.shape, generator=generator, device=like.device, dtype=torch.int8) * 2 - 1
