"""What a batch says about the work in it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch

from paceline._internal.core.nested import tensors_in

Shapes = tuple[tuple[int, ...], ...]
_TOKEN_TYPES = (torch.int64, torch.int32)
_FOLLOW_THE_TOKENS = ("mask", "position_ids", "token_type_ids", "input_ids")


def tokens_of(batch: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The token ids and their mask: a mapping's `input_ids`, or a first tensor that is a matrix of integers."""
    mask = None
    if type(batch) is list or isinstance(batch, tuple):
        ids = batch[0] if batch else None
    elif isinstance(batch, Mapping):
        keys = set(batch)  # A script's own mapping may answer a missing key with any error.
        ids, mask = (batch[key] if key in keys else None for key in ("input_ids", "attention_mask"))
    else:
        ids = batch
    if not _is_dense(ids) or ids.dtype not in _TOKEN_TYPES or ids.ndim < 2:
        return None, None
    if ids.ndim > 2 and not isinstance(batch, Mapping):
        return None, None
    return ids, mask if _is_dense(mask) and mask.shape == ids.shape else None


def _is_dense(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def count_tokens(batch: Any, size: int, samples: int, reads_masks: bool) -> int | torch.Tensor | None:
    """Those of the first `samples` samples, without padding. A count on a device stays there."""
    ids, mask = tokens_of(batch)
    if ids is None:
        return None
    rows = len(ids) if samples == size else len(ids) * samples // size
    if mask is None or not reads_masks:
        return ids.numel() * rows // max(len(ids), 1)
    count = (mask if samples == size else mask[:rows]).count_nonzero()
    return int(count) if count.is_cpu else count


def shapes_of(batch: Any) -> Shapes:
    """Of the first few tensors whose sizes may decide the work, with the tokens first."""
    ids, _ = tokens_of(batch)
    if ids is not None and isinstance(batch, Mapping):
        batch = [ids, *(value for key, value in batch.items() if not str(key).endswith(_FOLLOW_THE_TOKENS))]
    tensors = [each for each in tensors_in(batch) if each.ndim and not each.is_nested]
    return tuple(tuple(each.shape) for each in [each for each in tensors if each.ndim > 1][:3] or tensors[:1])
