"""Loading the state that Transformer Engine's layers pickle, without running code from a checkpoint.

A layer keeps its recipe and its scaling history as pickled bytes in a tensor. It unpickles those without limits, and so
only if an environment variable allows it. Here the bytes are first unpickled with the few types that belong there, and
the layer is allowed to load a new pickle of the result.
"""

from __future__ import annotations

import collections
import enum
import functools
import io
import os
import pickle
import sys
from typing import Any

import torch
from torch import nn

from paceline._internal.core.environment import patch_environment
from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.torch_private.storage import STORAGE_LOADER, TENSOR_BUILDER

_PACKAGE = "transformer_engine"
_RECIPES = f"{_PACKAGE}.common.recipe"
_PERMISSION = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"


def is_engine_layer(module: nn.Module) -> bool:
    return any(kind.__module__.startswith(f"{_PACKAGE}.") for kind in type(module).__mro__)


def allow_checked_extra_state(model: nn.Module) -> None:
    """Make every way of loading the model work, `load_state_dict` and DeepSpeed's included."""
    for module in filter(is_engine_layer, model.modules() if _PACKAGE in sys.modules else ()):
        if type(module).set_extra_state is not nn.Module.set_extra_state:
            vars(module)["set_extra_state"] = functools.partial(set_checked_extra_state, module)


def set_checked_extra_state(module: nn.Module, state: Any) -> None:
    if not isinstance(state, torch.Tensor) or not state.numel() or os.environ.get(_PERMISSION) == "1":
        return type(module).set_extra_state(module, state)
    checked = _RecipeUnpickler(io.BytesIO(state.numpy(force=True).tobytes())).load()
    with patch_environment(**{_PERMISSION: "1"}):
        type(module).set_extra_state(module, torch.frombuffer(bytearray(pickle.dumps(checked)), dtype=torch.uint8))


def _storage_from_bytes(content: bytes) -> Any:
    """torch's function of this purpose would unpickle anything."""
    return torch.load(io.BytesIO(content), "cpu", weights_only=True)


def _member_of(kind: Any, name: str) -> enum.Enum:
    """Some versions of Python pickle an enum's member as a call of `getattr`."""
    if not isinstance(kind, enum.EnumMeta):
        raise _refusal("builtins.getattr")
    return kind[name]


class _RecipeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        replacements = {
            ("collections", "OrderedDict"): collections.OrderedDict,
            STORAGE_LOADER: _storage_from_bytes,
            ("builtins", "getattr"): _member_of,
        }
        if (module, name) in replacements:
            return replacements[module, name]
        if (module, name) == TENSOR_BUILDER:
            return super().find_class(module, name)
        found = vars(sys.modules[module]).get(name) if module == _RECIPES and module in sys.modules else None
        if isinstance(found, type) and found.__module__ == _RECIPES:
            return found
        raise _refusal(f"{module}.{name}")


def _refusal(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"The saved state of a Transformer Engine layer holds a {name}, and loading that could run code. "
        f"If you trust the checkpoint, set {_PERMISSION}=1."
    )
