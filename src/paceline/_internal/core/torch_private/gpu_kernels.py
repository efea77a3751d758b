"""Making fake CPU tensors take the operators that CUDA tensors would, where those hold other memory."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paceline._internal.core.packages import is_torch_version

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
# CUDA's autocast runs these in fp32, and the CPU's leaves them alone.
_IN_FP32 = (
    *("exp", "expm1", "log", "log1p", "reciprocal", "rsqrt", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "softplus"),
    *("layer_norm", "group_norm", "logsumexp", "softmax.int", "log_softmax.int", "cumsum", "sum", "sum.dim_IntList"),
)
_WIDEST_FLASH_HEAD = 256


@contextlib.contextmanager
def gpu_kernels() -> Iterator[None]:
    """As on an Ampere GPU or a later one. The attention operators cannot run on tensors that have values."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
        library.impl("dropout", _dropout, "AutogradCPU")
        for name in _IN_FP32:
            overload = operator.attrgetter(name if "." in name else f"{name}.default")(_aten)
            library.impl(name, functools.partial(_in_fp32, overload), "AutocastCPU")
        yield


def workspace(name: str, inputs: list[Tensor]) -> int:
    """The bytes that a GPU's kernel takes while it runs: attention sums the queries' gradient in fp32."""
    if "_attention_backward" not in name:
        return 0
    _, query, key, *_ = inputs
    has_grouped_heads = key.shape[1] < query.shape[1]  # Each query head first gets its own keys' and values' gradient.
    return 4 * query.numel() + has_grouped_heads * 2 * key.nbytes * query.shape[1] // key.shape[1]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    has_one_width = query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
    if query.ndim == 4 and query.dtype in _HALVES and attn_mask is None and has_one_width:
        return _aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    arguments = attn_mask, dropout_p, is_causal
    is_grouped = enable_gqa and key.shape[-3] != query.shape[-3]
    if is_grouped and not torch.backends.cuda.math_sdp_enabled():  # As context parallelism does on a GPU.
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    elif query.ndim != 4 or (is_grouped and is_torch_version("<", "2.14")):  # This builds the attention matrix.
        return _aten._scaled_dot_product_attention_math(query, key, value, *arguments, scale=scale, enable_gqa=True)[0]
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
    return _aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, *arguments[1:], scale=scale)[0]


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """It keeps a mask of one byte an element, where the CPU keeps a float."""
    return torch.native_dropout(input, p, True)[0] if train and p > 0 else input


def _in_fp32(overload: Any, *args: Any, **kwargs: Any) -> Any:
    widened = [each.float() if getattr(each, "dtype", None) in _HALVES else each for each in args]
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        return overload(*widened, **kwargs)
