"""Whole weights for a method other than `forward` that computes with one, as in `x @ self.projection`.

A weight is gathered only for an operation that torch has just refused, so no call that works on shards, or on one rank
alone, gets a collective.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial
from torch.overrides import TorchFunctionMode

from paceline._internal.core.in_place import written_tensors
from paceline._internal.core.torch_private.fsdp import is_gathered
from paceline._internal.core.torch_private.pytree import tree_leaves, tree_map_only

# Their methods that name a weight manage it.
_LIBRARIES = ("builtins", "torch", "torchao", "transformers", "peft", "diffusers", "bitsandbytes", "paceline")


class _GatherWhereMixed(TorchFunctionMode):
    def __init__(self, casts: bool) -> None:
        super().__init__()
        self._casts = casts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            plain = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            plain = [each for each in plain if not isinstance(each, DTensor)]
            writes_shard = any(isinstance(each, DTensor) for each in written_tensors(function, args, kwargs))
            if "mixed torch.Tensor and DTensor" not in str(error) or not plain or writes_shard:
                raise
        # Under mixed precision the layers before have computed in 16 bits, and the shards have 32.
        dtype = next((each.dtype for each in plain if self._casts and each.is_floating_point()), None)
        args, kwargs = tree_map_only(DTensor, lambda each: _whole(each, dtype), (args, kwargs))
        return function(*args, **kwargs)


def _whole(shard: Any, dtype: torch.dtype | None) -> Tensor:
    """Its gradient is averaged over the ranks, as FSDP would average it."""
    mesh = shard.device_mesh
    if shard.device.type != mesh.device_type:  # FSDP has offloaded it.
        shard = shard.to(mesh.device_type)
    whole: Tensor = shard.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda gradient: gradient / mesh.size())
    return whole if dtype is None or not whole.is_floating_point() else whole.to(dtype)


def gather_for_weight_reads(model: nn.Module, casts: bool) -> None:
    """Wrap each method whose code has the name of one of its module's parameters."""
    for module in model.modules():
        own_classes = [each for each in type(module).__mro__ if each.__module__.partition(".")[0] not in _LIBRARIES]
        keys = {_key_of(name) for name, _ in module.named_parameters(remove_duplicate=False)} if own_classes else set()
        for name in {name for each in own_classes for name in vars(each)} - {"forward"}:
            method = inspect.getattr_static(module, name)
            is_method = inspect.isfunction(method) and name not in vars(module) and not name.startswith("__")
            if is_method and not keys.isdisjoint(getattr(inspect.unwrap(method), "__code__", method.__code__).co_names):
                vars(module)[name] = _gathering(getattr(module, name), model, casts)


def _key_of(name: str) -> str:
    """An entry of a `ParameterList` is read through the list's name."""
    return next((part for part in reversed(name.split(".")) if not part.isdigit()), "")


def _gathering(method: Callable[..., Any], root: nn.Module, casts: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_gathered(root):
            return method(*args, **kwargs)
        with _GatherWhereMixed(casts):
            return method(*args, **kwargs)

    return call
