"""Giving DDP the gradient buckets that it had when the checkpoint was saved.

After its first backward pass DDP rearranges its buckets, in the order in which the gradients arrived. With three
ranks or more, a number's place in a bucket decides the order of its sum, and so its rounding. A resumed run would
take its first step with the initial buckets, and differ from an unbroken one in the last bit.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline._internal.core.torch_private import ddp
from paceline._internal.core.torch_private.dynamo import without_compilation
from paceline._internal.strategies.ddp.trainable import WrapperFollower, followers


def arrival_order(model: nn.Module) -> list[int] | None:
    """The order in which DDP got the gradients, where that matters."""
    wrapper = _rearranging_wrapper(model)
    times = [] if wrapper is None else ddp.arrival_times(wrapper)
    return sorted(range(len(times)), key=times.__getitem__) if any(times) else None


def replay(model: nn.Module, order: list[int] | None) -> None:
    """Show DDP a backward pass of zeros that arrive in `order`. All ranks call."""
    wrapper = _rearranging_wrapper(model)
    if wrapper is not None and order is not None and isinstance(follower := followers.get(wrapper), WrapperFollower):
        follower.catch_up(wrapper)
    if wrapper is None or order is None or any(ddp.arrival_times(wrapper)):
        return
    parameters, is_sparse = ddp.reduced_parameters(wrapper)
    if any(is_sparse) or not len(parameters) == len(order) == len(ddp.arrival_times(wrapper)):
        return
    with torch.inference_mode(False), torch.enable_grad():
        sums = [parameters[index].sum() for index in reversed(order)]  # Autograd runs the newest node first.
        ddp.note_forward(wrapper)
        ddp.expect_backward(wrapper)
        torch.autograd.backward(sums, [torch.zeros_like(each) for each in sums])
    for parameter in parameters:
        parameter.grad = None


def _rearranging_wrapper(model: nn.Module) -> Any:
    wrapper: Any = without_compilation(model)
    if not isinstance(wrapper, DistributedDataParallel) or wrapper.process_group.size() < 3:
        return None
    keeps_buckets = wrapper.find_unused_parameters or wrapper.static_graph
    return None if keeps_buckets else wrapper
