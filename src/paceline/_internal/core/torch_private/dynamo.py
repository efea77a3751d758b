"""The module that `torch.compile` returns, and the model inside it."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

# The wrapper's name for the model, and so a part of every name in its state dict.
COMPILED_CHILD = "_orig_mod"


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


def is_optimized_module(module: object) -> bool:
    """Importing dynamo is slow, and no instance can exist before something has imported it."""
    kind = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", None)
    return kind is not None and isinstance(module, kind)


def without_compilation(module: nn.Module) -> nn.Module:
    """The model inside a compiled module, or any other module itself."""
    return module.get_submodule(COMPILED_CHILD) if is_optimized_module(module) else module


def compiled_like(compiled: Any, module: nn.Module) -> nn.Module:
    """`module`, compiled with the options of another compiled module."""
    twin: nn.Module = type(compiled)(module, compiled.dynamo_ctx)
    return twin
