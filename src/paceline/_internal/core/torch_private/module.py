"""What `nn.Module` keeps to itself: its tables of tensors and submodules, its hooks, and a few methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

SUBMODULES_ATTRIBUTE = "_modules"
CALL_FRAME_NAME = "_wrapped_call_impl"
# Ends the key under which a state dict has the result of `get_extra_state`.
EXTRA_STATE_KEY = "_extra_state"
# The methods in which `to`, `state_dict` and `load_state_dict` read a module's tables.
TENSOR_MANAGING_METHODS = ("_apply", "_save_to_state_dict", "_load_from_state_dict")
STATE_DICT_METHOD = "_save_to_state_dict"
# A tensor of any class is an `nn.Parameter` to `isinstance` if this attribute is true.
PARAMETER_MARK = "_is_param"


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters, by name. Some are None. Writing here runs no registration hook."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The same for its buffers."""
    return module._buffers


def submodule_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """The same for its children. Unlike `named_children`, it has a child under each of its names."""
    return module._modules


def replace_table(module: nn.Module, old: dict[str, Any], new: dict[str, Any]) -> None:
    """`old` is its table of parameters or of buffers."""
    vars(module)["_parameters" if old is module._parameters else "_buffers"] = new


def non_persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def refresh_flat_weights(rnn: nn.RNNBase) -> None:
    """A recurrent layer keeps a second list of its weights, which a write to its table leaves stale."""
    rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def apply_to_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace every parameter, gradient and buffer by the function's result, as `module.to` does."""
    module._apply(function)


def has_custom_loading(module: nn.Module) -> bool:
    """Whether the module reads its entries of a state dict with code that is not torch's."""
    return not module._load_from_state_dict.__module__.startswith("torch.nn.")


def is_batch_or_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The live tables of the hooks that run around the module's forward and backward passes."""
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]
