"""Helpers for code that runs both with and without an optional engine."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from paceline._internal.accelerator.state import AcceleratorState, is_initialized
from paceline._internal.accelerator.state_plugins import get_active_deepspeed_plugin
from paceline._internal.core.objects import get_pretty_name
from paceline._internal.core.packages import require


def deepspeed_required(func: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that raises a `ValueError` at a call if the latest Accelerator does not use DeepSpeed.

    Args:
        func: The function to guard.
    """

    @functools.wraps(func)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_initialized():
            get_active_deepspeed_plugin(AcceleratorState())
        return func(*args, **kwargs)

    return guarded


def torchao_required(func: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that raises an `ImportError` at a call if torchao is not installed.

    Args:
        func: The function to guard.
    """

    @functools.wraps(func)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        require("torchao", get_pretty_name(func))
        return func(*args, **kwargs)

    return guarded


def GatheredParameters(
    params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> AbstractContextManager[Any]:
    """A block in which parameters that ZeRO 3 has split are whole. With any others it does nothing.

    Args:
        params: A parameter, or several.
        modifier_rank: The rank whose changes to them are kept.
        fwd_module: A module whose forward pass uses them, though they are not its own.
        enabled: False does nothing.
    """
    deepspeed = sys.modules.get("deepspeed")
    if deepspeed is None:
        return nullcontext()
    block: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(params, modifier_rank, fwd_module, enabled)
    return block
