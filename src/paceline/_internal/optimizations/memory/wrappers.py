"""Choosing at each call of a model, from the size of its inputs, which of its blocks are recomputed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from paceline._internal.core.forward_wrappers import Forward
from paceline._internal.core.nested import tensors_in
from paceline._internal.core.torch_private.autograd import is_traced_or_transformed
from paceline._internal.core.torch_private.memory import saving_is_redirected
from paceline._internal.optimizations.base import OptimizationWrapper
from paceline._internal.optimizations.memory.meter import Meter
from paceline._internal.optimizations.memory.profile import Mode, Scale
from paceline._internal.strategies.recomputation import Arguments, run_recomputed


class _Pass:
    """A forward pass. Its graph holds this object until the backward pass."""

    def __init__(self, scale: Scale) -> None:
        self.scale = scale


class Switch:
    """What the blocks of one model do.

    Attributes:
        choose: Gives the blocks' modes for a scale. Without it, as outside a call of the model, all are in `least`.
        first: The shapes of the measured batch.
    """

    def __init__(self, blocks: int, least: Mode) -> None:
        self.least = self.modes = (least,) * blocks
        self.choose: Callable[[Scale], Sequence[Mode]] | None = None
        self.meter: Meter | None = None
        self.first: dict[Any, torch.Size] = {}
        self.is_in_call = False
        self.unseen_passes = 0
        self._waiting: weakref.WeakSet[_Pass] = weakref.WeakSet()
        self._usual_passes = self._passes = 1

    def run(self, forward: Forward, arguments: Arguments) -> Any:
        args, kwargs = arguments
        if self.meter is not None:
            self.first = _shapes(arguments)
        if self.choose is None:
            return forward(*args, **kwargs)
        current = _Pass(self._scale_of(_shapes(arguments)))
        # A script that has made several forward passes for one backward pass will do so again.
        scales = [current.scale, *(each.scale for each in self._waiting)]
        self._passes = len(scales) + self.unseen_passes
        size = sum(each.size for each in scales) + current.scale.size * max(self._usual_passes - len(scales), 0)
        self.modes, self.is_in_call = tuple(self.choose(Scale(size, max(each.length for each in scales)))), True
        try:
            outputs = forward(*args, **kwargs)
        finally:
            self.modes, self.is_in_call = self.least, False
        self._waiting.add(current)
        for node in filter(None, (each.grad_fn for each in tensors_in(outputs))):
            node.register_prehook(functools.partial(self._end, current))
        return outputs

    def _end(self, finished: _Pass, _: Any) -> None:
        self._waiting.discard(finished)
        self._usual_passes, self.unseen_passes = self._passes, 0

    def _scale_of(self, shapes: dict[Any, torch.Size]) -> Scale:
        """The input that has grown most counts. Inputs with other names than at first are compared as a whole."""
        pairs = [(shape, self.first[key]) for key, shape in shapes.items() if key in self.first]
        if not pairs and shapes and self.first:
            pairs = [(max(shapes.values(), key=torch.Size.numel), max(self.first.values(), key=torch.Size.numel))]
        sizes = [now.numel() / first.numel() for now, first in pairs]
        lengths = [now[1:].numel() / first[1:].numel() for now, first in pairs]
        return Scale(max(sizes, default=1.0), max(lengths, default=1.0))


def _shapes(arguments: Arguments) -> dict[Any, torch.Size]:
    given: dict[int | str, Any] = dict([*enumerate(arguments[0]), *arguments[1].items()])
    found = {(key, index): each for key, value in given.items() for index, each in enumerate(tensors_in(value))}
    shapes = {key: each.shape for key, each in found.items() if not each.is_nested and each.ndim and each.numel()}
    # A list of tensors may grow in number, and not in size.
    totals = {
        key: sum(shape.numel() for (of, _), shape in shapes.items() if of == key) for key, index in shapes if index
    }
    return shapes | {key: torch.Size([total]) for key, total in totals.items()}


class ModelForward(OptimizationWrapper):
    def __init__(self, function: Forward, switch: Switch) -> None:
        super().__init__(function)
        self._switch = switch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._switch.is_in_call or not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return self._switch.run(self.__wrapped__, (args, kwargs))


class BlockForward(OptimizationWrapper):
    # A compiled block then stays one graph, whether it is recomputed or not.
    stays_outermost = True

    def __init__(self, function: Forward, block: nn.Module, index: int, switch: Switch) -> None:
        super().__init__(function)
        self._block, self._index, self._switch = block, index, switch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._switch.modes[self._index] is Mode.KEEP or not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return self._recompute(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _recompute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block, switch = self._block, self._switch
        checkpoints_itself = block.training and getattr(block, "gradient_checkpointing", False)
        if checkpoints_itself or saving_is_redirected() or is_traced_or_transformed():
            return self.__wrapped__(*args, **kwargs)
        offloads = switch.modes[self._index] is Mode.OFFLOAD
        run = functools.partial(run_recomputed, block, self.__wrapped__, (args, kwargs), offloads)
        return run() if switch.meter is None else switch.meter.visit(self._index, tensors_in((args, kwargs)), run)
