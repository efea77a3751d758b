"""Who else holds a tensor's memory, and how a tensor is pickled."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch import Tensor

# The functions that a plain pickle of a tensor calls, each as its module and its name.
STORAGE_LOADER = ("torch.storage", "_load_from_bytes")
TENSOR_BUILDER = ("torch._utils", "_rebuild_tensor_v2")

# The tensor that a view was taken from, or None for a tensor that is not a view.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor, such as a view or an entry of a state dict, uses this one's storage."""
    return count_users(tensor) == count_users(torch.empty(1, device="cpu"))


def count_users(tensor: Tensor) -> int:
    """A number that is higher by one for each further tensor on this tensor's storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)
