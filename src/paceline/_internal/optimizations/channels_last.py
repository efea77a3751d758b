"""Running a convolutional model on channels-last tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from paceline._internal.core.forward_wrappers import unwrap_forward, wrap_forward
from paceline._internal.core.nested import recursively_apply
from paceline._internal.optimizations.base import Optimization, OptimizationWrapper

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class ChannelsLast(Optimization):
    """Only the inputs change, and convolutions pass their layout on.

    The weights keep theirs, which DDP's buckets, the optimizer's state and safetensors all depend on.
    """

    name = "channels_last"

    def obstacle(self) -> str | None:
        if not any(isinstance(each, _CONVOLUTIONS) for each in self.model.modules()):
            return "the model has no convolution"
        return None

    def apply(self) -> None:
        wrap_forward(self.model, _ChannelsLastForward, self.model)

    def remove(self) -> None:
        unwrap_forward(self.model, _ChannelsLastForward)


class _ChannelsLastForward(OptimizationWrapper):
    def __init__(self, function: Any, model: nn.Module) -> None:
        super().__init__(function)
        self._model, self._was_training = model, model.training

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Another mode may take branches that no trial has checked, where a `view` may need the usual layout.
        if self._model.training != self._was_training or not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        args = tuple(map(_to_channels_last, args))
        outputs = self.__wrapped__(*args, **{name: _to_channels_last(each) for name, each in kwargs.items()})
        return recursively_apply(torch.Tensor.contiguous, outputs, test_type=_is_channels_last)


def _to_channels_last(value: Any) -> Any:
    if type(value) is torch.Tensor and value.ndim in _FORMATS and value.is_floating_point() and value.is_contiguous():
        # Unlike `contiguous`, this also marks an image with one channel, whose two layouts look alike.
        return value.to(memory_format=_FORMATS[value.ndim])
    return value


def _is_channels_last(value: Any) -> bool:
    is_image = isinstance(value, torch.Tensor) and value.ndim in _FORMATS
    return is_image and value.is_contiguous(memory_format=_FORMATS[value.ndim])
