"""Questions about how a model is built and split."""

from __future__ import annotations

from torch import nn

from paceline._internal.core.torch_private.dtensor import is_dtensor


def model_has_dtensor(model: nn.Module) -> bool:
    """Whether any parameter is a `DTensor`.

    Args:
        model: The model.
    """
    return any(map(is_dtensor, model.parameters()))


def get_model_tp_size(model: nn.Module) -> int | None:
    """The number of ranks over which transformers has split a model's layers, or None if it has not.

    Args:
        model: The model.
    """
    return getattr(model, "tp_size", None)


def is_repeated_blocks(module: nn.Module) -> bool:
    """Whether a module is a `ModuleList` whose entries all have one class.

    Args:
        module: The module.
    """
    return isinstance(module, nn.ModuleList) and len({type(each).__name__ for each in module}) == 1


def has_repeated_blocks(module: nn.Module) -> bool:
    """Whether `is_repeated_blocks` holds for a module, or for any module in it.

    Args:
        module: The model.
    """
    return any(map(is_repeated_blocks, module.modules()))
