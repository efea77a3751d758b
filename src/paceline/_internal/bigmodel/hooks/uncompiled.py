"""Keeping torch.compile from tracing the swapping of weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from paceline._internal.core.torch_private.dynamo import is_dynamo_imported

F = TypeVar("F", bound=Callable[..., Any])
_disabled: dict[Callable[..., Any], Callable[..., Any]] = {}


def uncompiled(function: F) -> F:
    """`torch.compiler.disable` imports the compiler, which is slow, so it is applied only once that is in use."""
    if function not in _disabled and is_dynamo_imported():
        _disabled[function] = torch.compiler.disable(function)
    return cast(F, _disabled.get(function, function))
