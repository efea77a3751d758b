"""Work on tensors inside nested lists, tuples and mappings.

torch's pytree treats unregistered mappings, such as a tokenizer's output, as leaves, so it does not serve here.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from paceline._internal.core.errors import SettingError


def is_torch_tensor(tensor: object) -> bool:
    """Whether an object is a tensor.

    Args:
        tensor: The object to test.
    """
    return isinstance(tensor, torch.Tensor)


def is_namedtuple(data: object) -> bool:
    """Whether an object is a named tuple.

    Args:
        data: The object to test.
    """
    return isinstance(data, tuple) and hasattr(data, "_fields")


def is_container(data: object) -> bool:
    return isinstance(data, (list, tuple, Mapping))


def children(container: Any) -> Iterable[Any]:
    values: Iterable[Any] = container.values() if isinstance(container, Mapping) else container
    return values


def rebuild(container: Any, values: Iterable[Any]) -> Any:
    """A container of the same type, and with the same keys, that holds `values`."""
    kind = type(container)
    if not isinstance(container, Mapping):
        return kind(*values) if is_namedtuple(container) else kind(values)
    items = dict(zip(container, values, strict=True))
    if kind is dict:
        return items
    if not isinstance(container, MutableMapping):
        return kind(items)
    # A copy keeps what the constructor would lose: a default factory, a tokenizer's encodings.
    result = copy.copy(container)
    for key, value in items.items():
        result[key] = value
    return result


def leaves(data: Any) -> Iterator[Any]:
    if is_container(data):
        for child in children(data):
            yield from leaves(child)
    else:
        yield data


def tensors_in(data: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(data) if isinstance(leaf, torch.Tensor)]


def recursively_apply(
    func: Callable[..., Any],
    data: Any,
    *args: Any,
    test_type: Callable[[Any], bool] = is_torch_tensor,
    error_on_other_type: bool = False,
    **kwargs: Any,
) -> Any:
    """Call a function on each leaf of a nested structure, and return the results in the same structure.

    Args:
        func: Called as `func(leaf, *args, **kwargs)`.
        data: A tensor, or nested lists, tuples and mappings of tensors.
        *args: Further positional arguments of `func`.
        test_type: Selects the leaves to call `func` on. The default selects tensors.
        error_on_other_type: Raise `TypeError` for any other leaf, instead of keeping it as it is.
        **kwargs: Keyword arguments of `func`.
    """

    def visit(node: Any) -> Any:
        if is_container(node):
            return rebuild(node, [visit(child) for child in children(node)])
        if test_type(node):
            return func(node, *args, **kwargs)
        if error_on_other_type:
            raise TypeError(
                f"Found a {type(node).__name__} where only tensors, or lists, tuples and dicts of them, can go. "
                "Convert it to a tensor, or use a function for objects, such as gather_for_metrics."
            )
        return node

    return visit(data)


def send_to_device(
    tensor: Any,
    device: torch.device | str | int,
    non_blocking: bool = False,
    skip_keys: str | Sequence[str] | None = None,
) -> Any:
    """Move every tensor, and every other object with a `to` method, to a device.

    Args:
        tensor: A tensor, or nested lists, tuples and mappings of tensors.
        device: The device to move them to.
        non_blocking: Start the copies without waiting for them to finish.
        skip_keys: Keys of mappings whose values stay where they are.
    """
    skipped = (skip_keys,) if isinstance(skip_keys, str) else skip_keys or ()

    def move(node: Any) -> Any:
        if isinstance(node, torch.Tensor):
            return node.to(device, non_blocking=non_blocking)
        if type(node) is list:  # The usual batch, which is spared the slow checks below.
            return [move(child) for child in node]
        if isinstance(node, Mapping) and (skipped or not hasattr(node, "to")):
            return rebuild(node, [value if key in skipped else move(value) for key, value in node.items()])
        if callable(getattr(node, "to", None)):
            try:
                return node.to(device, non_blocking=non_blocking)
            except TypeError:
                return node.to(device)
        if isinstance(node, (list, tuple)):
            return rebuild(node, [move(child) for child in node])
        return node

    return move(tensor)


def concatenate(data: Sequence[Any], dim: int = 0) -> Any:
    """Join structures of the same form, tensor by tensor.

    Args:
        data: The structures to join. All have the same keys and lengths.
        dim: The dimension along which tensors are joined.
    """
    first = data[0]
    if len(data) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return torch.cat(list(data), dim=dim)
    if not is_container(first):
        raise TypeError(f"concatenate joins tensors, but found a {type(first).__name__}. Leave it out of the data.")
    keys = first.keys() if isinstance(first, Mapping) else range(len(first))
    return rebuild(first, [concatenate([item[key] for item in data], dim) for key in keys])


def slice_tensors(
    data: Any, tensor_slice: slice, process_index: int | None = None, num_processes: int | None = None
) -> Any:
    """Slice every tensor along its first dimension.

    Args:
        data: A tensor, or nested lists, tuples and mappings of tensors.
        tensor_slice: The rows to keep.
        process_index: Not used. It gives this function the signature of a `slice_fn_for_dispatch`.
        num_processes: Not used, for the same reason.
    """
    return recursively_apply(lambda tensor: tensor[tensor_slice], data)


def listify(data: Any) -> Any:
    """Replace every tensor by Python numbers.

    Args:
        data: A tensor, or nested lists, tuples and mappings of tensors.
    """
    return recursively_apply(torch.Tensor.tolist, data)


def find_batch_size(data: Any) -> int:
    """The length of the first tensor that has a batch dimension.

    Args:
        data: A tensor, or nested lists, tuples and mappings of tensors.
    """
    for tensor in tensors_in(data):
        if tensor.ndim:
            return len(tensor)
    raise SettingError(f"This {type(data).__name__} holds no tensor with a batch dimension. Pass a batch of tensors.")


def find_device(data: Any) -> torch.device | None:
    """The device of the first tensor, or None if there is no tensor.

    Args:
        data: A tensor, or nested lists, tuples and mappings of tensors.
    """
    return next((leaf.device for leaf in leaves(data) if isinstance(leaf, torch.Tensor)), None)
