"""Choosing the layers that compute in FP8."""

from __future__ import annotations

from collections.abc import Callable, Collection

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


def find_first_last_linear_layers(model: nn.Module) -> tuple[str | None, str | None]:
    """The names of the first and the last linear layer, or None twice.

    Args:
        model: The model.
    """
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return (names[0], names[-1]) if names else (None, None)


def filter_linear_layers(module: nn.Module, fqn: str, layers_to_filter: Collection[str | None]) -> bool:
    """A module filter for FP8. It rejects the named layers, and linear ones whose sizes are not multiples of 16.

    Args:
        module: The module in question.
        fqn: Its full name.
        layers_to_filter: The full names of the layers to reject.
    """
    sizes = (module.in_features, module.out_features) if isinstance(module, nn.Linear) else ()
    return fqn not in layers_to_filter and all(size % _KERNEL_TILE == 0 for size in sizes)


def filter_first_and_last_linear_layers(module: nn.Module, fqn: str) -> bool:
    """`filter_linear_layers` that rejects the names of the first and the last linear layer inside `module`.

    A single layer cannot tell where it stands in its model. To spare those of a whole model, pass no filter.

    Args:
        module: The module in question.
        fqn: Its full name.
    """
    return filter_linear_layers(module, fqn, find_first_last_linear_layers(module))
