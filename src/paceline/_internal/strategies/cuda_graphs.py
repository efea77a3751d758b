"""Keeping results out of the memory of CUDA graphs, which the next run of any compiled function may overwrite."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from paceline._internal.core.torch_private.pytree import tree_map_only


def uses_cuda_graphs(arguments: Mapping[str, Any]) -> bool:
    """Whether these arguments of `torch.compile` ask for CUDA graphs."""
    return (
        arguments.get("backend") == "cudagraphs"
        or arguments.get("mode") in ("reduce-overhead", "max-autotune")
        or bool((arguments.get("options") or {}).get("triton.cudagraphs"))
    )


def guard_gradients(model: nn.Module, fsdp_units: Sequence[nn.Module]) -> None:
    """Autograd takes a backward graph's output as `.grad` without a copy, so the next batch would overwrite it."""
    guard = functools.partial(_guard, set())
    guard(model)
    for unit in fsdp_units:  # Their gradients accumulate on gathered weights, which the first forward pass makes.
        unit.register_forward_pre_hook(torch.compiler.disable(guard))


def copy_inference_outputs(outputs: Any) -> Any:
    """Unless a backward pass is pending, torch takes the call of the next compiled block for a new iteration."""
    return tree_map_only(torch.Tensor, lambda each: each if each.requires_grad else each.clone(), outputs)


def _guard(guarded: set[nn.Parameter], module: nn.Module, *_: Any) -> None:
    for parameter in set(module.parameters()) - guarded:
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            guarded.add(parameter)
            # Only a trainable tensor takes a hook, and a frozen layer may be unfrozen later.
            was_trainable, parameter.requires_grad = parameter.requires_grad, True
            parameter.register_hook(unserializable_hook(functools.partial(_copy_if_first, parameter)))
            parameter.requires_grad = was_trainable


def _copy_if_first(parameter: nn.Parameter, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Later gradients are added to this one in place."""
    return gradient.clone() if gradient is not None and parameter.grad is None else gradient
