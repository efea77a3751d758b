"""Seeing the tensors that operators make, and whether autograd is already being told what to keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from paceline._internal.core.torch_private.compiler import has_saved_tensor_hooks, is_in_backward

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


class OperatorWatch(TorchDispatchMode):
    """Calls `note(arguments, result, is_collective)` after each operator on plain tensors, also in backward passes."""

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[Any, Any, bool], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # The subclass turns it into operators on plain tensors, which come back here.
        result = func(*args, **kwargs or {})
        self._note((args, kwargs), result, func.namespace in _COLLECTIVES)
        return result


def saving_is_redirected() -> bool:
    """Whether a checkpoint or an offloading context is open, or a backward pass is running a checkpoint again."""
    return has_saved_tensor_hooks() or is_in_backward()
