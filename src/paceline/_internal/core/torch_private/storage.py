"""Who else holds a tensor's memory."""

from __future__ import annotations

import torch
from torch import Tensor


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor, such as a view or an entry of a state dict, uses this one's storage."""
    return _use_count(tensor) == _use_count(torch.empty(1, device="cpu"))


def _use_count(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)
