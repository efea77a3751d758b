"""Attaching device hooks to a whole tree of modules."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

from paceline._internal.bigmodel.devices import Device, SkipKeys
from paceline._internal.bigmodel.hooks.align_devices import AlignDevicesHook
from paceline._internal.bigmodel.hooks.base import add_hook_to_module, hooks_of
from paceline._internal.bigmodel.offload_folder import PrefixedDataset
from paceline._internal.bigmodel.tensors import ClassNames, TiedCopies, children, is_named, join, slots


def loads_as_a_whole(module: nn.Module, preload_module_classes: ClassNames) -> bool:
    """Whether the module reads its submodules' weights without calling them."""
    return is_named(module, preload_module_classes) or isinstance(module, nn.MultiheadAttention)


def attach_execution_device_hook(
    module: nn.Module,
    execution_device: Device,
    skip_keys: SkipKeys = None,
    preload_module_classes: ClassNames = None,
    tied_params_map: TiedCopies | None = None,
) -> None:
    """Give every module that has tensors in it, and no hook yet, one that moves its inputs to the device.

    Args:
        module: The module.
        execution_device: The device on which the forward runs.
        skip_keys: Keys of inputs and outputs that are never moved.
        preload_module_classes: Names of classes whose submodules' weights are all loaded together, for the whole of
            their forward.
        tied_params_map: Copies of tied tensors that exist already. See `set_module_tensor_to_device`.
    """
    whole = loads_as_a_whole(module, preload_module_classes)
    if not any(hooks_of(module)) and slots(module):
        hook = AlignDevicesHook(
            execution_device, place_submodules=whole, skip_keys=skip_keys, tied_params_map=tied_params_map
        )
        add_hook_to_module(module, hook)
    for _, child in [] if whole else children(module):
        attach_execution_device_hook(child, execution_device, skip_keys, preload_module_classes, tied_params_map)


def attach_align_device_hook(
    module: nn.Module,
    execution_device: Device | None = None,
    offload: bool = False,
    weights_map: Mapping[str, Tensor] | None = None,
    offload_buffers: bool = False,
    module_name: str = "",
    skip_keys: SkipKeys = None,
    preload_module_classes: ClassNames = None,
    tied_params_map: TiedCopies | None = None,
) -> None:
    """Give an `AlignDevicesHook` to every module that has tensors of its own.

    Args:
        module: The module.
        execution_device: The device on which the forward runs.
        offload: Keep the weights in `weights_map` between calls, and meta tensors in the modules.
        weights_map: The offloaded tensors by their full names, which start with `module_name`. Default: the modules'
            own.
        offload_buffers: Offload the buffers too. By default they stay on the device.
        module_name: The name of `module` in the whole model.
        skip_keys: Keys of inputs and outputs that are never moved.
        preload_module_classes: Names of classes whose submodules' weights are all loaded together, for the whole of
            their forward.
        tied_params_map: Copies of tied tensors that exist already. See `set_module_tensor_to_device`.
    """
    seen: set[nn.Module] = set()

    def visit(each: nn.Module, name: str) -> None:
        if each in seen:
            return
        seen.add(each)
        whole = offload and loads_as_a_whole(each, preload_module_classes)
        if slots(each, recurse=whole):
            weights = None if weights_map is None else PrefixedDataset(weights_map, f"{name}." if name else "")
            hook = AlignDevicesHook(
                execution_device, offload, False, weights, offload_buffers, whole, skip_keys, tied_params_map
            )
            add_hook_to_module(each, hook, append=True)
        for key, child in [] if whole else children(each):
            visit(child, join(name, key))

    visit(module, module_name)


def attach_align_device_hook_on_blocks(
    module: nn.Module,
    execution_device: Device | Mapping[str, Device] | None = None,
    offload: bool | Mapping[str, bool] = False,
    weights_map: Mapping[str, Tensor] | None = None,
    offload_buffers: bool = False,
    module_name: str = "",
    skip_keys: SkipKeys = None,
    preload_module_classes: ClassNames = None,
    tied_params_map: TiedCopies | None = None,
) -> None:
    """Attach device hooks to a model whose blocks run on different devices, or are offloaded.

    Args:
        module: The module.
        execution_device: One device for all of it, or a dict from the names of blocks to their devices.
        offload: Whether to offload all of it, or a dict that says so for each block.
        weights_map: The offloaded tensors by their full names. Default: the modules' own.
        offload_buffers: Offload the buffers too. By default they stay on the device.
        module_name: The name of `module` in the whole model.
        skip_keys: Keys of inputs and outputs that are never moved.
        preload_module_classes: Names of classes whose submodules' weights are all loaded together, for the whole of
            their forward.
        tied_params_map: Copies of tied tensors that exist already. See `set_module_tensor_to_device`.
    """
    named = [each for each in (execution_device, offload) if isinstance(each, Mapping)]
    blocks = {name for each in named for name in each} if named else {module_name}

    def visit(each: nn.Module, name: str) -> None:
        # Inner blocks come first, so that an outer one finds their hooks in place.
        for key, child in children(each):
            visit(child, join(name, key))
        if name not in blocks:
            return
        device = execution_device.get(name) if isinstance(execution_device, Mapping) else execution_device
        if offload.get(name, False) if isinstance(offload, Mapping) else offload:
            attach_align_device_hook(
                each,
                device,
                True,
                weights_map,
                offload_buffers,
                name,
                skip_keys,
                preload_module_classes,
                tied_params_map,
            )
        else:
            is_innermost = not any(other.startswith(f"{name}." if name else "") for other in blocks - {name})
            hook = AlignDevicesHook(
                device, place_submodules=is_innermost, skip_keys=skip_keys, tied_params_map=tied_params_map
            )
            add_hook_to_module(each, hook)
        if device is not None:
            attach_execution_device_hook(each, device, skip_keys, preload_module_classes, tied_params_map)

    visit(module, module_name)
    if module_name == "":
        hook = next((each for each in hooks_of(module) if isinstance(each, AlignDevicesHook)), None)
        if hook is None:
            hook = AlignDevicesHook(skip_keys=skip_keys)
            add_hook_to_module(module, hook, append=True)
        hook.io_same_device = True
