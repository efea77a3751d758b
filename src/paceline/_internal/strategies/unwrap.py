"""Recognising and removing the wrappers around a model."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from paceline._internal.core.forward_wrappers import unwrap_forward
from paceline._internal.core.torch_private import dynamo
from paceline._internal.precision.autocast import AutocastForward

# Looked up only among modules that are loaded: nothing else can have made an instance.
_PARALLEL_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel"),
    ("torch.nn.parallel", "DataParallel"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    ("deepspeed", "DeepSpeedEngine"),
    ("paceline._internal.strategies.deepspeed.shared_engine", "SharedEngineModel"),
)


def _is_instance(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_compiled_module(module: nn.Module) -> bool:
    """Whether this is the result of `torch.compile`.

    Args:
        module: The module to look at. Its submodules do not count.
    """
    return dynamo.is_optimized_module(module)


def has_fsdp1(model: nn.Module) -> bool:
    """Whether any part of the model is wrapped in the first version of FSDP."""
    return any(_is_instance(each, "torch.distributed.fsdp", "FullyShardedDataParallel") for each in model.modules())


def fsdp_units(model: nn.Module) -> list[Any]:
    """The modules that FSDP2 has sharded."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [] if kind is None else [each for each in model.modules() if isinstance(each, kind)]


def is_peft_model(model: nn.Module) -> bool:
    """Whether this is a PEFT model, wrapped or not.

    Args:
        model: The model to look at.
    """
    return _is_instance(extract_model_from_parallel(model, keep_torch_compile=False), "peft.peft_model", "PeftModel")


def extract_model_from_parallel(
    model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True, recursive: bool = False
) -> nn.Module:
    """The model inside its distributed wrappers. The wrapped model goes on working as before.

    Args:
        model: A model, prepared or not.
        keep_fp32_wrapper: False to also remove autocast from its forward, in place.
        keep_torch_compile: False to also look inside `torch.compile`.
        recursive: Whether to also replace wrapped submodules, in place.
    """
    bare, compiled = model, None
    while True:
        if not keep_fp32_wrapper:
            unwrap_forward(bare, AutocastForward)
        if is_compiled_module(bare):
            compiled, bare = bare, dynamo.without_compilation(bare)
        elif any(_is_instance(bare, *wrapper) for wrapper in _PARALLEL_WRAPPERS):
            bare = bare.get_submodule("module")
        else:
            break
    if recursive:
        for name, child in bare.named_children():
            setattr(bare, name, extract_model_from_parallel(child, keep_fp32_wrapper, keep_torch_compile, True))
    if compiled is None or not keep_torch_compile:
        return bare
    return compiled if dynamo.without_compilation(compiled) is bare else dynamo.compiled_like(compiled, bare)


def without_compile_prefix(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict with the names that the uncompiled model has."""
    prefix = f"{dynamo.COMPILED_CHILD}."
    if isinstance(state, dict) and not any(prefix in name for name in state):
        return copy.copy(state)
    return {name.replace(prefix, ""): value for name, value in state.items()}
