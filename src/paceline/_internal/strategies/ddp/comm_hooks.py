"""Compressing gradients on their way between ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline._internal.core.enums import DDPCommunicationHookType as HookType
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.strategies.unwrap import fsdp_units

Hook = Callable[[Any, Any], Any]

LOW_RANK = (HookType.POWER_SGD, HookType.BATCHED_POWER_SGD)
_BLOCK = 256
_FLOAT8 = torch.float8_e4m3fn
_TINY = torch.finfo(torch.float32).tiny


def register_torch_hook(
    model: DistributedDataParallel, hook: HookType, wrapper: HookType, options: Mapping[str, Any]
) -> None:
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    function: Any = {
        HookType.NO: default_hooks.allreduce_hook,
        HookType.FP16: default_hooks.fp16_compress_hook,
        HookType.BF16: default_hooks.bf16_compress_hook,
        HookType.POWER_SGD: powerSGD_hook.powerSGD_hook,
        HookType.BATCHED_POWER_SGD: _power_sgd_on_one_matrix,
    }[hook]
    if hook in LOW_RANK:
        function = _forgetting_overflows(function)
    if wrapper is not HookType.NO:
        function = getattr(default_hooks, f"{wrapper}_compress_wrapper")(function)
    state: Any = model.process_group
    if hook in LOW_RANK:
        try:
            state = powerSGD_hook.PowerSGDState(state, **options)
        except (TypeError, ValueError) as error:
            raise SettingError(f"comm_state_option is {dict(options)}, which PowerSGD refuses: {error}") from None
    # PowerSGD starts collectives from callbacks. gloo runs those in threads, in an order that differs by rank.
    _register(model, state, function, one_at_a_time=hook in LOW_RANK and model.device_type == "cpu")


def _forgetting_overflows(power_sgd: Hook) -> Hook:
    """PowerSGD carries its error and a factor into the next step, so one overflow would spoil all later gradients."""

    def hook(state: Any, bucket: Any) -> Any:
        if (error := state.error_dict.get(bucket.index())) is not None:
            error.nan_to_num_(0.0, 0.0, 0.0)
        if (factor := state.q_memory_dict.get(bucket.index())) is not None:
            # All ranks must have the same factor. Asking first whether one is needed would stall a GPU.
            fresh = torch.empty_like(factor).normal_(generator=torch.Generator(factor.device).manual_seed(state.iter))
            factor.copy_(factor.where(factor.isfinite(), fresh))
        return power_sgd(state, bucket)

    return hook


def _power_sgd_on_one_matrix(state: Any, bucket: Any) -> torch.futures.Future[torch.Tensor]:
    """The whole bucket as one square matrix. torch's own batched hook fails an assertion when it starts to compress."""
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import powerSGD_hook

    gradients = bucket.buffer()
    side = math.isqrt(gradients.numel() - 1) + 1
    flat = torch.cat([gradients, gradients.new_zeros(side * side - gradients.numel())])
    square: Any = SimpleNamespace(
        buffer=lambda: flat, gradients=lambda: [flat.view(side, side)], index=bucket.index, is_last=bucket.is_last
    )
    future: torch.futures.Future[torch.Tensor] = powerSGD_hook(state, square).then(
        lambda averaged: gradients.copy_(averaged.value()[: gradients.numel()])
    )
    return future


def average_in_8_bits(model: DistributedDataParallel) -> None:
    _register(model, model.process_group, _all_reduce_in_8_bits)


def _register(model: DistributedDataParallel, state: Any, function: Hook, one_at_a_time: bool = False) -> None:
    # DDP compares a hook's annotations with classes, and refuses the name of torch's bf16 hook even on gloo.
    def compressing_hook(state, bucket):  # type: ignore[no-untyped-def]
        future = function(state, bucket)
        if one_at_a_time:
            future.wait()
        return future

    model.register_comm_hook(state, compressing_hook)


def reduce_shards_in_8_bits(model: nn.Module) -> None:
    """Make FSDP send gradients as 8-bit floats."""
    for unit in fsdp_units(model):
        unit.set_custom_reduce_scatter(_ReduceScatterIn8Bits())


class _ReduceScatterIn8Bits:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise UnsupportedError("8-bit gradients do not work with FSDP's own divide factor. Use the FP8 backend AO.")
        total = _sum_of_my_part(input_tensor.view(group.size(), -1), group)
        output_tensor.copy_(total / group.size() if op == dist.ReduceOp.AVG else total)


def _all_reduce_in_8_bits(group: dist.ProcessGroup, bucket: Any) -> torch.futures.Future[torch.Tensor]:
    """The two halves of an all-reduce. Values are added in fp32, so rounding does not grow with the ranks."""
    gradients: torch.Tensor = bucket.buffer()
    size = group.size()
    parts = nn.functional.pad(gradients, (0, -gradients.numel() % size)).view(size, -1)
    mine = _pack(_sum_of_my_part(parts, group).div_(size)[None])[0]
    of_all_ranks = mine.new_empty((size, mine.numel()))
    length = parts.shape[1]

    def finish(gathered: torch.futures.Future[Any]) -> torch.Tensor:
        gathered.value()  # Raises if the collective failed.
        return gradients.copy_(_unpack(of_all_ranks, length).flatten()[: gradients.numel()])

    work = dist.all_gather(list(of_all_ranks), mine, group=group, async_op=True)
    future: torch.futures.Future[torch.Tensor] = work.get_future().then(finish)
    return future


def _sum_of_my_part(parts: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Row `r` of every rank's `parts` goes to rank `r`, which adds them up."""
    outgoing = _pack(parts)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    return _unpack(incoming, parts.shape[1]).sum(0)


def _pack(rows: torch.Tensor) -> torch.Tensor:
    """Each row as bytes: blocks of 8-bit floats, each followed by its fp32 scale. An overflow arrives as NaN."""
    blocks = nn.functional.pad(rows.float(), (0, -rows.shape[1] % _BLOCK)).view(len(rows), -1, _BLOCK)
    scales = (blocks.abs().amax(2, keepdim=True) / torch.finfo(_FLOAT8).max).clamp_min_(_TINY)
    return torch.cat([(blocks / scales).to(_FLOAT8).view(torch.uint8), scales.view(torch.uint8)], 2).flatten(1)


def _unpack(rows: torch.Tensor, length: int) -> torch.Tensor:
    blocks = rows.view(len(rows), -1, _BLOCK + torch.float32.itemsize)
    values, scales = blocks[..., :_BLOCK].view(_FLOAT8), blocks[..., _BLOCK:].view(torch.float32)
    return values.float().mul_(scales).flatten(1)[:, :length]
