"""Making a model that returns predictions return its loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from paceline._internal.core.errors import SettingError
from paceline._internal.core.forward_wrappers import Forward, ForwardWrapper
from paceline._internal.precision.autocast import convert_to_fp32

LossFunction = Callable[[Any, Any], torch.Tensor]


class LossOutput(NamedTuple):
    loss: torch.Tensor
    output: Any


class LossForward(ForwardWrapper):
    def __init__(self, function: Forward, loss_fn: LossFunction) -> None:
        if not callable(loss_fn):
            raise SettingError(f"loss_fn is a {type(loss_fn).__name__}. Pass a function of the output and the labels.")
        super().__init__(function)
        self.loss_fn = loss_fn

    def __call__(self, *args: Any, labels: Any = None, **kwargs: Any) -> Any:
        output = self.__wrapped__(*args, **kwargs)
        if labels is None:
            return output
        device = labels.device.type if isinstance(labels, torch.Tensor) else "cpu"
        if torch.is_autocast_enabled(device):
            output = convert_to_fp32(output)
        with torch.autocast(device, enabled=False):  # As if the script had computed it.
            loss = self.loss_fn(output, labels)
        if not isinstance(loss, torch.Tensor) or loss.ndim:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
            raise SettingError(f"loss_fn must return one number as a tensor, but it returned {found}. Take its mean.")
        return LossOutput(loss, output)
