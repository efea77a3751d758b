"""Mixed precision for code that has no Accelerator at hand."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from paceline._internal.accelerator.state import AcceleratorState
from paceline._internal.core.enums import DistributedType
from paceline._internal.core.kwargs_handlers import AutocastKwargs
from paceline._internal.precision.policy import AUTOCAST_DTYPES
from paceline._internal.runtime import process
from paceline._internal.strategies.fsdp.gradients import ShardedGradScaler


def get_grad_scaler(distributed_type: DistributedType | None = None, **kwargs: Any) -> torch.amp.GradScaler:
    """A `GradScaler` for this rank's device.

    Args:
        distributed_type: Has no effect, since one kind of scaler serves every type, sharded ones too.
        **kwargs: Arguments of `torch.amp.GradScaler`.
    """
    return torch.amp.GradScaler(**{"device": process.current().device.type, **kwargs})


def get_fsdp2_grad_scaler(**kwargs: Any) -> torch.amp.GradScaler:
    """A `GradScaler` for this rank's device, with which all ranks skip a step if any shard overflows.

    Args:
        **kwargs: Arguments of `torch.amp.GradScaler`.
    """
    return ShardedGradScaler.replacing(get_grad_scaler(**kwargs), process.current().world)


def get_mixed_precision_context_manager(
    native_amp: bool = False, autocast_kwargs: AutocastKwargs | None = None
) -> AbstractContextManager[Any]:
    """A context that autocasts in the latest Accelerator's precision.

    Args:
        native_amp: Pass True to autocast. Otherwise the context does nothing.
        autocast_kwargs: Options of `torch.autocast`.
    """
    if not native_amp:
        return nullcontext()
    state = AcceleratorState()
    if state.mixed_precision not in AUTOCAST_DTYPES:
        return nullcontext()
    options = autocast_kwargs.to_dict() if autocast_kwargs else {}
    return torch.autocast(state.device.type, AUTOCAST_DTYPES[state.mixed_precision], **options)
