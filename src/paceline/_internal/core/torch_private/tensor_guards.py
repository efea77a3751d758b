"""The check with which torch.compile tells whether tensors are still of one kind, at a tenth of Python's cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


def guard_tensors(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """A function that takes as many objects, and says whether they have these types, dtypes, devices and layouts.

    It may say no to tensors that do, as under another autocast mode. None if these are not all dense tensors.
    """
    if not all(isinstance(e, torch.Tensor) and e.layout is torch.strided and not e.is_nested for e in tensors):
        return None
    guards: Any = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check
