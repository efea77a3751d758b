"""A gather that autograd goes back through."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from paceline._internal.core.nested import recursively_apply, tensors_in
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.runtime.distributed import collectives
from paceline._internal.runtime.distributed.group import Group


def gather_with_grad(group: Group, data: Any, batch: collectives.BatchMark | None, has_loss: bool = True) -> Any:
    """Like `gather`. In the backward pass, each rank's rows get the sum of all ranks' gradients for them.

    Args:
        has_loss: False on a rank whose loss counts for nothing. Its gradient may be NaN, and is left out of the sum.
    """
    if group.size == 1:
        return data
    data = recursively_apply(lambda each: torch.atleast_1d(each.full_tensor() if is_dtensor(each) else each), data)
    own = tensors_in(data)
    # Small and on the CPU, this rides in the message with the shapes.
    notes = torch.tensor([[(len(each), each.requires_grad) for each in own]], dtype=torch.int64, device="cpu")
    with torch.no_grad():
        joined, notes = collectives.gather(group, (recursively_apply(torch.detach, data), notes), batch)
    columns = zip(own, zip(*notes.tolist(), strict=True), strict=True)

    def connect(rows: torch.Tensor) -> Any:
        local, by_rank = next(columns)
        if not any(needs_gradient for _, needs_gradient in by_rank):
            return rows
        if not local.requires_grad:  # The other ranks still need this one's gradient for their rows.
            local = rows.new_empty(0, requires_grad=True)
        start = sum(length for length, _ in by_rank[: group.rank])
        return _Gathered.apply(local, rows, start, group, has_loss)  # type: ignore[no-untyped-call]

    return recursively_apply(connect, joined)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, rows: torch.Tensor, start: int, group: Group, has_loss: bool) -> Any:
        ctx.own, ctx.like = slice(start, start + len(local)), (local.shape, local.device, local.dtype)
        ctx.group, ctx.has_loss = group, has_loss
        return rows.clone()  # An input would come back as a view, which the script could not change in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        total = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
        if total.numel():
            ctx.group.all_reduce(total if ctx.has_loss else total.zero_())
        shape, device, dtype = ctx.like
        return total[ctx.own].reshape(shape).to(device, dtype), None, None, None, None
