"""Tensor subclasses without storage, and what autograd keeps to itself."""

from __future__ import annotations

import contextlib
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import return_and_correct_aliasing

T = TypeVar("T", bound=Tensor)

# What `Tensor.to` and `Tensor.float` come down to.
TO_COPY = torch.ops.aten._to_copy.default
# What `reshape` comes down to, beside `view`.
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def tensor_without_storage(kind: type[T], like: Tensor, device: torch.device) -> T:
    """An instance of `kind` with the layout of `like`. Every operation on it goes to its `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A copy that shares the tensor's memory until either is written to. The one that is written then moves.

    It is `None` for a part of a larger buffer, and for memory that a file, NumPy or another process has too.
    """
    storage = tensor.untyped_storage()
    if tensor.device.type in ("cpu", "cuda") and storage.resizable() and storage.nbytes() == tensor.nbytes:
        with contextlib.suppress(RuntimeError):
            return torch._lazy_clone(tensor)
    return None


def call_past_torch_function(function: Any, args: Any, kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def mirror_layout_change(operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """After an operator such as `squeeze_` has run on a subclass's value, give the subclass the new layout too."""
    return return_and_correct_aliasing(operator, args, kwargs, result)


def is_python_node(node: object) -> bool:
    """Whether the `grad_fn` comes from an `autograd.Function`, whose backward may be anything."""
    return isinstance(node, BackwardCFunction)


def is_traced_or_transformed() -> bool:
    """Whether `torch.jit.trace` or a function of `torch.func` is running this code."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def retains_graph() -> bool:
    """The `retain_graph` of the backward pass that is running."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def hooks_after_accumulation(parameter: Tensor) -> dict[int, Any]:
    """The live table of `register_post_accumulate_grad_hook`."""
    return parameter._post_accumulate_grad_hooks or {}
