"""What code outside a forward gets when it reads an offloaded weight."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.core.errors import UsageError
from paceline._internal.core.in_place import written_tensors
from paceline._internal.core.torch_private.module import PARAMETER_MARK
from paceline._internal.core.torch_private.pytree import tree_leaves, tree_map_only

_CHANGE_NO_VALUES = ("__set__", "__delete__", "requires_grad_", "detach_", "share_memory_")


class OffloadedWeight(Tensor):
    """A meta tensor that fetches the weight's values for any computation.

    Libraries recognise an offloaded weight by its meta device. But given a plain meta tensor, several of torch's
    kernels return uninitialised memory. Views, such as `weight.T` and `weight.data`, are of this class too.
    """

    __slots__ = ("placeholder", "read", PARAMETER_MARK)
    placeholder: Tensor
    read: Callable[[], Tensor]

    @staticmethod
    def of(placeholder: Tensor, read: Callable[[], Tensor]) -> OffloadedWeight:
        with torch.inference_mode(False):
            shape, dtype = placeholder.shape, placeholder.dtype
            weight = torch.empty(shape, dtype=dtype, device="meta").as_subclass(OffloadedWeight)
        weight.__dict__ = vars(placeholder)  # Libraries leave marks on parameters.
        weight.placeholder, weight.read = placeholder, read
        setattr(weight, PARAMETER_MARK, isinstance(placeholder, nn.Parameter))
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = (args, kwargs or {})

        def run(replace: Callable[[OffloadedWeight], Tensor]) -> Any:
            arguments, options = tree_map_only(cls, replace, call)
            return function(*arguments, **options)

        name = getattr(function, "__name__", "")
        tensors = [each for each in tree_leaves(call) if isinstance(each, Tensor)]
        lazy = [each for each in tensors if isinstance(each, cls)]
        others = [each for each in tensors if not isinstance(each, cls)]
        if name == "__set__" and function.__self__.__name__ == "data":
            return _assign_data(*args)
        if name in _CHANGE_NO_VALUES:
            result = run(lambda each: each.placeholder)
            return next((each for each in lazy if each.placeholder is result), result)
        if any(isinstance(each, cls) for each in written_tensors(function, *call)):
            raise _would_be_lost(name)
        if all(each.is_meta for each in others):
            with suppress(RuntimeError, TypeError):  # As from `item` or `numpy`, which need the values.
                result = run(lambda each: each.placeholder)
                outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
                # With another meta tensor, such as a new adapter's, there are no values to compute.
                if others or not outputs:
                    return result
                if all(any(_is_view(output, each.placeholder) for each in lazy) for output in outputs):
                    return _as_views(result, outputs, lazy, lambda: run(lambda each: each.read()))
        return run(lambda each: each.read())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A copy or a pickle has the values, on the CPU: a whole state dict would not fit the device."""
        return copy.deepcopy(self.read().detach().cpu().requires_grad_(self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().cpu().__reduce_ex__(protocol)


def _would_be_lost(action: str) -> UsageError:
    return UsageError(
        f"{action} would change an offloaded weight, and the change would be lost. Call "
        "remove_hook_from_submodules(model) first and dispatch_model afterwards, or load the new values with "
        "load_checkpoint_in_model."
    )


def _assign_data(weight: OffloadedWeight, data: Tensor) -> None:
    """PEFT casts by `weight.data = weight.data.to(dtype)`. The hook converts to whatever dtype the placeholder has."""
    if isinstance(data, OffloadedWeight) or not data.is_meta:
        cast = weight.read().to(data.dtype)
        if not torch.equal(cast, data.to(cast.device)):
            raise _would_be_lost("Assigning to .data")
        data = weight.placeholder.data.to(data.dtype)
    weight.placeholder.data = data


def _is_view(output: Tensor, placeholder: Tensor) -> bool:
    return (
        output.is_meta and output.layout == torch.strided and output.untyped_storage() is placeholder.untyped_storage()
    )


def _as_views(result: Any, outputs: list[Tensor], lazy: list[OffloadedWeight], compute: Callable[[], Any]) -> Any:
    def lazily(output: Tensor) -> Tensor:
        position = next(number for number, each in enumerate(outputs) if each is output)
        same = [each for each in lazy if each.placeholder is output]
        return same[0] if same else OffloadedWeight.of(output, lambda: tree_leaves(compute())[position])

    return tree_map_only(Tensor, lazily, result)
