"""Keeping `torch.compile` out of bookkeeping, at no cost to a call, and without importing the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F) -> F:
    """Like `torch.compiler.disable`: compiled code breaks its graph at the call, and what that calls runs eagerly."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="Paceline times the step here")
    return function
