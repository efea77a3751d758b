"""Splitting sequences over ranks, with torch's ring attention where no mask is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.torch_private.context_parallel import prepare_ring_attention
from paceline._internal.runtime.distributed.mesh import Mesh
from paceline._internal.strategies.fsdp.context_masks import Masks
from paceline._internal.strategies.fsdp.context_models import Models
from paceline._internal.strategies.fsdp.context_warnings import warn_if_taken_for_whole
from paceline._internal.strategies.fsdp.sequence_parts import Parts

_RING_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_EFFICIENT_KERNEL_BLOCK = 32  # CUDA's memory-efficient kernel pads its log-sum-exp to a multiple of this.
_open_blocks: list[Parts] = []


def current_parts() -> Parts | None:
    """Those of the running block."""
    return _open_blocks[-1] if _open_blocks else None


def check_loss(loss: torch.Tensor) -> None:
    if _open_blocks:
        warn_if_taken_for_whole(loss, _open_blocks[-1])


@contextmanager
def split_sequences(
    mesh: Mesh,
    method: str,
    models: Sequence[nn.Module],
    buffers: Sequence[torch.Tensor],
    dims: Sequence[int],
    keep: Iterable[torch.Tensor],
) -> Iterator[None]:
    group = mesh.group("cp")
    dims_of = _checked(buffers, dims, group.size)
    first, dim = next(iter(dims_of.items()))
    positions = torch.arange(first.shape[dim], device=first.device)
    for buffer in dims_of:
        # torch resizes each in place, which would spoil other views of its memory, such as the dataset.
        buffer.data = buffer.detach().clone(memory_format=torch.contiguous_format)
    prepare_ring_attention(method)
    plain_attention = nn.functional.scaled_dot_product_attention
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(_RING_KERNELS))
        ring = context_parallel(
            mesh["cp"],
            buffers=[*dims_of, positions],
            buffer_seq_dims=[*dims_of.values(), 0],
            no_restore_buffers={*keep, positions},
        )
        ring.__enter__()
        # It is not told of an exception, after which torch 2.9 would leave ring attention in place for good.
        stack.callback(ring.__exit__, None, None, None)
        ring_attention = nn.functional.scaled_dot_product_attention
        parts = Parts(group, positions, list(dims_of))
        _open_blocks.append(parts)
        stack.callback(_open_blocks.pop)
        stack.callback(parts.close)
        masks = Masks(parts)
        called = Models(parts, masks, stack)
        attention = _Attention(plain_attention, ring_attention, parts, masks, called)
        vars(nn.functional)["scaled_dot_product_attention"] = attention
        stack.callback(setattr, nn.functional, "scaled_dot_product_attention", ring_attention)
        for model in models:
            called.adopt(model, is_prepared=True)
        called.adopt_when_called()
        yield


def _attend(
    ring_attention: Callable[..., torch.Tensor],
    size: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    **kwargs: Any,
) -> torch.Tensor:
    """Meets the limits of the memory-efficient kernel, where torch cannot fall back on its math kernel."""
    if _needs_efficient_kernel(query):
        if query.shape[-2] % (2 * _EFFICIENT_KERNEL_BLOCK):
            multiple = 2 * _EFFICIENT_KERNEL_BLOCK * size
            raise SettingError(
                f"In fp32, or on a GPU older than Ampere, cp_size={size} needs sequences whose length is a multiple of "
                f"{multiple}, and theirs is {query.shape[-2] * size}. Pad on the right to a multiple of {multiple}."
            )
        if kwargs.pop("enable_gqa", False):  # That kernel takes grouped heads only from torch 2.14 on.
            key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    return ring_attention(query, key, value, **kwargs)


def _needs_efficient_kernel(query: torch.Tensor) -> bool:
    """CUDA's other two take only half precision, on Ampere or later."""
    if not query.is_cuda or torch.version.hip:
        return False
    is_fp32 = query.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    return is_fp32 or torch.cuda.get_device_capability(query.device) < (8, 0)


def _checked(buffers: Sequence[torch.Tensor], dims: Sequence[int], size: int) -> dict[torch.Tensor, int]:
    if not buffers or len(buffers) != len(dims):
        raise SettingError(
            f"maybe_context_parallel got {len(buffers)} buffers and {len(dims)} buffer_seq_dims. "
            "Pass every tensor that has a sequence dimension, and that dimension for each."
        )
    dims_of = {buffer: dim % buffer.ndim for buffer, dim in zip(buffers, dims, strict=True)}
    lengths = sorted({buffer.shape[dim] for buffer, dim in dims_of.items()})
    if len(lengths) > 1:
        raise SettingError(f"The buffers have sequences of different lengths, {lengths}. Check buffer_seq_dims.")
    if lengths[0] % (2 * size):
        raise SettingError(
            f"cp_size={size} cuts each sequence into {2 * size} pieces, and its length is {lengths[0]}. "
            f"Pad on the right to a multiple of {2 * size}."
        )
    return dims_of


class _Attention:
    """What the block has in place of `scaled_dot_product_attention`."""

    def __init__(
        self,
        plain: Callable[..., torch.Tensor],
        ring: Callable[..., torch.Tensor],
        parts: Parts,
        masks: Masks,
        models: Models,
    ) -> None:
        self._plain, self._ring, self._parts, self._masks, self._models = plain, ring, parts, masks, models
        self.__name__ = plain.__name__  # torch.compile reads the names of torch's functions.

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        if self._masks.are_off:
            with sdpa_kernel([*_RING_KERNELS, SDPBackend.MATH]):
                return self._plain(query, key, value, attn_mask, dropout_p, is_causal, **options)
        self._models.check_attention()
        if attn_mask is not None or not is_causal:
            raise UnsupportedError(
                "Under cp_size, scaled_dot_product_attention takes is_causal=True and no attn_mask, which would cover "
                "one rank's part of a sequence only. Use dp_shard_size or tp_size for other kinds of attention."
            )
        if self._masks.current is not None:
            sequences, window = self._masks.current
            return sequences.attend(self._plain, window, query, key, value, dropout_p, options.get("scale"))
        size = self._parts.group.size
        output = _attend(self._ring, size, query, key, value, dropout_p=dropout_p, is_causal=True, **options)
        self._parts.forbid_late_backward(output)
        return output
