"""Finding, replacing and tying the tensors of a module."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paceline._internal.bigmodel.devices import Device, as_device
from paceline._internal.bigmodel.errors import WeightsError
from paceline._internal.core.errors import SettingError, suggestion
from paceline._internal.core.torch_private import module as private
from paceline._internal.runtime.memory import clear_device_cache

META = torch.device("meta")
# Nobody calls these, so their tensors count as their parent's.
CONTAINERS = (nn.ParameterList, nn.ParameterDict)
ClassNames = Collection[str] | None
TiedCopies = dict[int, dict[Any, Tensor]]


class Slot(NamedTuple):
    """A place where a module keeps a parameter or a buffer."""

    name: str
    owner: nn.Module
    key: str
    is_buffer: bool

    @property
    def table(self) -> dict[str, Any]:
        parameters = private.parameter_table(self.owner)
        return parameters if self.key in parameters else private.buffer_table(self.owner)

    @property
    def tensor(self) -> Tensor:
        """What the module really holds, which for an offloaded tensor is the placeholder."""
        tensor: Tensor = dict.__getitem__(self.table, self.key)
        return tensor

    @property
    def is_persistent(self) -> bool:
        return self.key not in private.non_persistent_buffer_names(self.owner)

    def put(self, tensor: Tensor) -> None:
        """Unlike `setattr`, this runs no registration hook, such as that of `init_empty_weights`."""
        self.table[self.key] = tensor
        if isinstance(self.owner, nn.RNNBase):
            private.refresh_flat_weights(self.owner)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def is_named(module: object, class_names: ClassNames) -> bool:
    return type(module).__name__ in ([class_names] if isinstance(class_names, str) else class_names or ())


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The submodules that can be called, under every name that they have."""
    named = private.submodule_table(module).items()
    return [(name, child) for name, child in named if child is not None and not isinstance(child, CONTAINERS)]


def slots(module: nn.Module, recurse: bool = True, prefix: str = "") -> list[Slot]:
    """Every slot that holds a tensor. A tied tensor appears once for each of its names."""
    found = [
        Slot(prefix + key, module, key, is_buffer)
        for table, is_buffer in ((private.parameter_table(module), False), (private.buffer_table(module), True))
        for key, tensor in dict.items(table)
        if tensor is not None
    ]
    for key, child in private.submodule_table(module).items():
        if child is not None and (recurse or isinstance(child, CONTAINERS)):
            found += slots(child, True, f"{prefix}{key}.")
    return found


def tied_groups(found: Iterable[Slot]) -> list[list[Slot]]:
    """The slots, grouped by the tensor that they hold."""
    groups: dict[int, list[Slot]] = {}
    for slot in found:
        groups.setdefault(id(slot.tensor), []).append(slot)
    return list(groups.values())


def find_slot(module: nn.Module, name: str) -> Slot:
    path, _, key = name.rpartition(".")
    with suppress(AttributeError):
        for slot in slots(module.get_submodule(path), recurse=False):
            if slot.name == key:
                return slot._replace(name=name)
    hint = suggestion(name, (slot.name for slot in slots(module)))
    raise SettingError(f"{type(module).__name__} has no parameter or buffer named {name}.{hint}")


def is_parameter_subclass(tensor: Tensor) -> bool:
    """True of bitsandbytes' weights, which hold plain data. False of torchao's, which wrap other tensors."""
    return type(tensor) is not nn.Parameter and issubclass(type(tensor), nn.Parameter)


def bare(tensor: Tensor) -> Tensor:
    """The same memory, without gradient or parameter class."""
    return tensor.detach().as_subclass(Tensor) if is_parameter_subclass(tensor) else tensor.detach()


def like(old: Tensor, data: Tensor) -> Tensor:
    """`data` in the role of `old`: with its class, its attributes and its `requires_grad`."""
    if not isinstance(old, nn.Parameter):
        return data
    requires_grad = old.requires_grad and (data.is_floating_point() or data.is_complex())
    if is_parameter_subclass(old):
        new = data.detach().as_subclass(type(old)).requires_grad_(requires_grad)
    else:
        new = nn.Parameter(data.detach() if type(data) is nn.Parameter else data, requires_grad)
        if type(old) is not nn.Parameter:
            return new
    vars(new).update(vars(old))
    return new


def placed(old: Tensor, data: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
    """`like`, on a device."""
    if is_parameter_subclass(old) and device != META:
        # The class's own `to` quantises the data, or moves the scales along with it.
        moved = like(old, data).to(device, non_blocking=non_blocking)
        if is_parameter_subclass(moved):
            return moved
        return like(old, moved)
    return like(old, data.to(device, non_blocking=non_blocking))


class Replacements:
    """Replaces a tensor by the same object wherever it is met, which keeps ties."""

    def __init__(self) -> None:
        self._made = WeakIdKeyDictionary()

    def of(self, tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        known = self._made[tensor]() if tensor in self._made else None
        if known is None:
            known = make()
            self._made[tensor] = weakref.ref(known)
        return known


def named_module_tensors(
    module: nn.Module, include_buffers: bool = True, recurse: bool = False, remove_non_persistent: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """A module's parameters, then its buffers.

    Args:
        module: The module.
        include_buffers: With False, only the parameters are given.
        recurse: Include the submodules.
        remove_non_persistent: Leave out the buffers that no state dict holds.
    """
    yield from module.named_parameters(recurse=recurse)
    if include_buffers:
        left_out = get_non_persistent_buffers(module, recurse, fqns=True) if remove_non_persistent else set()
        yield from (pair for pair in module.named_buffers(recurse=recurse) if pair[0] not in left_out)


def get_non_persistent_buffers(module: nn.Module, recurse: bool = False, fqns: bool = False) -> set[str]:
    """The names of the buffers that no state dict holds.

    Args:
        module: The module.
        recurse: Include the submodules.
        fqns: Give each name with the path to its module.
    """
    return {slot.name if fqns else slot.key for slot in slots(module, recurse) if not slot.is_persistent}


def set_module_tensor_to_device(
    module: nn.Module,
    tensor_name: str,
    device: Device,
    value: Tensor | None = None,
    dtype: str | torch.dtype | None = None,
    fp16_statistics: Tensor | None = None,
    tied_params_map: TiedCopies | None = None,
    non_blocking: bool = False,
    clear_cache: bool = True,
) -> None:
    """Put a parameter or buffer on a device, with new values if `value` is given.

    Args:
        module: The module.
        tensor_name: The tensor's name in the module, such as `linear.weight`.
        device: Where it goes.
        value: Its new values. A tensor on the meta device needs them.
        dtype: For floating-point values. Default: the dtype of the tensor that is replaced.
        fp16_statistics: The row scales of an 8-bit weight.
        tied_params_map: Copies that exist already, by `data_ptr()` and device. One is reused if it fits, and a new one
            is entered.
        non_blocking: Passed on to torch's `to`.
        clear_cache: Give the accelerator's memory back, if this frees some.
    """
    slot, target = find_slot(module, tensor_name), as_device(device)
    old = slot.tensor
    if value is None and old.is_meta and target != META:
        raise WeightsError(f"{tensor_name} is on the meta device, so it has no values for {target}. Pass `value`.")
    data = torch.as_tensor(old if value is None else value)
    if data.shape != old.shape and not is_parameter_subclass(old):
        raise WeightsError(
            f"{tensor_name} has the shape {tuple(old.shape)} in the model, but its value has {tuple(data.shape)}. "
            "Build the model with the configuration of these weights."
        )
    copies = tied_params_map.get(data.data_ptr()) if tied_params_map and not data.is_meta else None
    if copies is not None and device in copies:
        slot.put(copies[device])
        return
    if dtype is not None:
        wanted = as_dtype(dtype) if data.is_floating_point() else data.dtype
    elif is_parameter_subclass(old) and data.is_floating_point() != old.is_floating_point():
        wanted = data.dtype  # One of the two is quantised.
    else:
        wanted = old.dtype
    if value is not None or old.device != target or wanted != old.dtype:
        template = old
        if is_parameter_subclass(data):  # It brings its own scales.
            template = data
        elif getattr(old, "bnb_quantized", False) and data.is_floating_point() and data.shape != old.shape:
            template = like(old, bare(old))
            vars(template)["bnb_quantized"] = False
        slot.put(placed(template, bare(data).to(wanted), target, non_blocking))
    if fp16_statistics is not None:
        vars(slot.tensor)["SCB"] = fp16_statistics.to(target)
    if copies is not None:
        copies[device] = slot.tensor
    frees_memory = old.device.type not in ("cpu", "meta") and slot.tensor is not old
    del old, data
    if clear_cache and frees_memory:
        clear_device_cache()


def as_dtype(dtype: str | torch.dtype) -> torch.dtype:
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise SettingError(f"{dtype!r} is no torch dtype. Use one such as torch.float16 or 'bfloat16'.")
    return found


def find_tied_parameters(model: nn.Module, **kwargs: Any) -> list[list[str]]:
    """The names of each parameter that has several.

    Args:
        model: The model.
        **kwargs: Older callers pass some. They have no effect.
    """
    groups = tied_groups(slot for slot in slots(model) if not slot.is_buffer)
    return [sorted(slot.name for slot in group) for group in groups if len(group) > 1]


def retie_parameters(model: nn.Module, tied_params: Iterable[Iterable[str]]) -> None:
    """Make each group of names hold one parameter again: the first of them that has values.

    Args:
        model: The model.
        tied_params: Groups of names, as `find_tied_parameters` returns them.
    """
    for names in tied_params:
        group = [find_slot(model, name) for name in names]
        for slot in group:
            slot.put(next((each.tensor for each in group if not each.tensor.is_meta), group[0].tensor))


def check_tied_parameters_in_config(model: nn.Module) -> bool:
    """Whether a transformers model's configuration asks for tied weights.

    Args:
        model: The model.
    """
    config = getattr(model, "config", None)
    has_head = getattr(model, "get_output_embeddings", lambda: None)() is not None
    return bool(
        (has_head and getattr(config, "tie_word_embeddings", False)) or getattr(config, "tie_encoder_decoder", False)
    )


def id_tensor_storage(tensor: Tensor) -> tuple[torch.device, int, int]:
    """A key that tensors have in common when they share their storage.

    Args:
        tensor: The tensor.
    """
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()
