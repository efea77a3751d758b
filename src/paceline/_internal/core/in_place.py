"""Which tensors a call of a torch function changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from paceline._internal.core.torch_private.pytree import tree_leaves

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "div", "mod", "pow", "matmul", "and", "or", "xor")
_WRITING_METHODS = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)}


def written_tensors(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """For `__torch_function__`, where `nn.init` passes its tensor as the first keyword."""
    name = getattr(function, "__name__", "")
    if name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return list(tree_leaves([*args, *kwargs.values()][:1]))
    return list(tree_leaves(kwargs.get("out")))
