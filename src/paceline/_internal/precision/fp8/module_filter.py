"""Choosing the layers that compute in FP8."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from paceline._internal.runtime.process import warn

_KERNEL_TILE = 16


def fits_fp8_kernels(module: nn.Module) -> bool:
    """Subclasses, such as quantized layers, and layers with a patched `forward` compute something of their own."""
    return (
        type(module) is nn.Linear
        and "forward" not in vars(module)
        and module.in_features % _KERNEL_TILE == 0
        and module.out_features % _KERNEL_TILE == 0
    )


def choose_linear_layers(
    model: nn.Module, wanted: Callable[..., bool] | None, is_converted: Callable[[nn.Module], bool]
) -> dict[str, nn.Linear]:
    """The layers to convert, by name. Without a filter, the first and the last keep their precision, for stability."""
    linear = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    candidates = linear[1:-1] if wanted is None else [(name, layer) for name, layer in linear if wanted(layer, name)]
    chosen = {name: layer for name, layer in candidates if fits_fp8_kernels(layer)}
    if not chosen and not is_converted(model):
        warn_of_no_layers(model)
    return chosen


def warn_of_no_layers(model: nn.Module) -> None:
    warn(
        f"No layer of this {type(model).__name__} was converted to FP8, so it computes in bf16. FP8 needs plain "
        f"nn.Linear layers whose sizes are multiples of {_KERNEL_TILE}, and that the module filter accepts."
    )
