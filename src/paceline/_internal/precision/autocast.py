"""Running a model's forward pass under autocast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from paceline._internal.core.forward_wrappers import ForwardWrapper
from paceline._internal.core.nested import recursively_apply

_HALVES = (torch.float16, torch.bfloat16)


def convert_to_fp32(tensor: Any) -> Any:
    """Convert every fp16 and bf16 tensor to fp32.

    Args:
        tensor: A tensor, or any nesting of lists, tuples and mappings. Other values are returned as they are.
    """
    return recursively_apply(
        torch.Tensor.float, tensor, test_type=lambda leaf: isinstance(leaf, torch.Tensor) and leaf.dtype in _HALVES
    )


class AutocastForward(ForwardWrapper):
    """Calls a function, under autocast if it has arguments for that, and converts the outputs to fp32."""

    # Compiled code and recomputed activations must run under it, and return their 16-bit outputs to it.
    stays_outermost = True

    def __init__(self, function: Callable[..., Any], autocast: dict[str, Any] | None = None) -> None:
        super().__init__(function)
        self.autocast = autocast

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.autocast is None:
            return convert_to_fp32(self.__wrapped__(*args, **kwargs))
        with torch.autocast(**self.autocast):
            outputs = self.__wrapped__(*args, **kwargs)
        return convert_to_fp32(outputs)


def convert_outputs_to_fp32(model_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that its fp16 and bf16 outputs are converted to fp32.

    Args:
        model_forward: The function, usually a model's `forward`.
    """
    return AutocastForward(model_forward)


class ConvertOutputsToFp32(AutocastForward):
    """`convert_outputs_to_fp32` as a class.

    Args:
        model_forward: The function, usually a model's `forward`.
    """

    def __init__(self, model_forward: Callable[..., Any]) -> None:
        super().__init__(model_forward)

    @property
    def model_forward(self) -> Callable[..., Any]:
        return self.__wrapped__
