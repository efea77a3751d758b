"""Averaging gradients that no engine averages, after the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch.utils.hooks import RemovableHandle

from paceline._internal.core.torch_private.foreach import copy_all
from paceline._internal.runtime.distributed.group import Group

_BUCKET_BYTES = 25 << 20
_SPARSE = 1 << 32  # The bits above it count the ranks whose gradient is sparse.


def on_gradient(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
    """Call `hook` whenever the parameter has got a gradient. It may be frozen for now."""
    is_trained = parameter.requires_grad
    handle: RemovableHandle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(is_trained)
    return handle


def used_on_any_rank(parameters: Sequence[torch.Tensor], is_used: Sequence[bool], group: Group) -> list[torch.Tensor]:
    """Ranks may have used different layers. They agree on the host, and fill in zeros for those that they have not."""
    marks = [used and 1 + _SPARSE * _gradient(each).is_sparse for each, used in zip(parameters, is_used, strict=True)]
    totals = group.all_reduce(torch.tensor(marks, dtype=torch.int64, device="cpu")).tolist()
    for parameter, total in zip(parameters, totals, strict=True):
        if total and parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if total >= _SPARSE else zeros
    return [parameter for parameter, total in zip(parameters, totals, strict=True) if total]


@torch.no_grad()
def average_gradients(parameters: Sequence[torch.Tensor], is_used: Sequence[bool], group: Group) -> None:
    """All ranks call, with the same parameters. Averaging a gradient twice changes nothing."""
    dense = []
    for parameter in used_on_any_rank(parameters, is_used, group):
        gradient = _gradient(parameter)
        if gradient.is_sparse:  # Not every backend carries sparse tensors.
            mean = group.all_reduce(gradient.to_dense() / group.size)
            parameter.grad = mean.to_sparse(gradient.sparse_dim())
        else:
            dense.append(gradient)
    for gradients in _buckets(dense):
        flat = group.all_reduce(torch.cat([each.flatten() for each in gradients]).div_(group.size))
        parts = flat.split([each.numel() for each in gradients])
        copy_all(gradients, [part.view(each.shape) for part, each in zip(parts, gradients, strict=True)])


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    for kind in dict.fromkeys((each.device, each.dtype) for each in tensors):
        bucket, size = [], 0
        for tensor in (each for each in tensors if (each.device, each.dtype) == kind):
            bucket.append(tensor)
            size += tensor.nbytes
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket


def _gradient(parameter: torch.Tensor) -> torch.Tensor:
    return cast(torch.Tensor, parameter.grad)
