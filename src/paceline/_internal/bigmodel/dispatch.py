"""Making a model run across devices, RAM and disk."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.device_map import validate
from paceline._internal.bigmodel.device_map.apply import DeviceMapPlan
from paceline._internal.bigmodel.device_map.infer import plan
from paceline._internal.bigmodel.device_map.max_memory import MaxMemory, get_max_memory
from paceline._internal.bigmodel.device_map.validate import DeviceMap
from paceline._internal.bigmodel.devices import DISK, Device, SkipKeys, is_host
from paceline._internal.bigmodel.hooks.align_devices import AlignDevicesHook, is_offloaded
from paceline._internal.bigmodel.hooks.base import hooks_of
from paceline._internal.bigmodel.loading import WeightsLoader
from paceline._internal.bigmodel.mmap_tensors import PathLike
from paceline._internal.bigmodel.offload_folder import Index
from paceline._internal.bigmodel.sizes import Scale
from paceline._internal.bigmodel.tensors import ClassNames
from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.transformers_private.model import no_split_modules
from paceline._internal.runtime.process import warn
from paceline._internal.runtime.uncalled_methods import warn_of_uncalled_methods

_MOVING_METHODS = ("to", "cpu", "cuda", "xpu")


def dispatch_model(
    model: nn.Module,
    device_map: DeviceMap,
    main_device: Device | None = None,
    state_dict: Mapping[str, Tensor] | None = None,
    offload_dir: PathLike | None = None,
    offload_index: Index | None = None,
    offload_buffers: bool = False,
    skip_keys: SkipKeys = None,
    preload_module_classes: ClassNames = None,
    force_hooks: bool = False,
) -> nn.Module:
    """Spread a model over the devices of a map, in place, and make its forward follow the weights.

    Args:
        model: The model, with its weights or after `load_checkpoint_in_model`.
        device_map: From names of modules or tensors to a GPU's number, a device, "cpu" or "disk".
        main_device: Runs the offloaded modules. Default: the first accelerator in the map, or else the CPU.
        state_dict: Values for offloaded tensors. Default: the model's own.
        offload_dir: For tensors on "disk" that no file holds yet, or where such tensors were offloaded earlier.
        offload_index: Says in which file each meta tensor is. Default: the index in `offload_dir`.
        offload_buffers: Offload the buffers of offloaded modules too.
        skip_keys: Keys of inputs and outputs that are never moved.
        preload_module_classes: Names of classes whose submodules' weights are all loaded together, for the whole of
            their forward.
        force_hooks: Move inputs and outputs even if the whole model is on one device.

    Example:
        ```python
        import torch
        from paceline import dispatch_model

        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        model = dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir="offload")
        print(model(torch.ones(4)))
        ```
    """
    warn_of_uncalled_methods(AlignDevicesHook)
    # transformers replaces the public name for models that leave tensors out of their map on purpose.
    getattr(sys.modules.get("paceline.big_modeling"), "check_device_map", validate.check_device_map)(model, device_map)
    layout = _layout(model, device_map, main_device, offload_buffers, preload_module_classes)
    layout.place(state_dict, offload_dir, offload_index)
    _finish(layout, skip_keys, force_hooks, no_split_modules(model))
    return model


def load_checkpoint_and_dispatch(
    model: nn.Module,
    checkpoint: PathLike,
    device_map: DeviceMap | Device | None = None,
    max_memory: MaxMemory = None,
    no_split_module_classes: ClassNames = None,
    offload_folder: PathLike | None = None,
    offload_buffers: bool = False,
    dtype: str | torch.dtype | None = None,
    offload_state_dict: bool | None = None,
    skip_keys: SkipKeys = None,
    preload_module_classes: ClassNames = None,
    force_hooks: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> nn.Module:
    """Load a checkpoint into a model, spread the model over devices, RAM and disk, and make it ready to run.

    Args:
        model: The model, usually built under `init_empty_weights`. It is changed in place and returned.
        checkpoint: A safetensors or torch file, the index of a sharded checkpoint, or a folder with one of those.
        device_map: A map, one device, or "auto", "balanced", "balanced_low_0" or "sequential". With None the weights
            are only loaded.
        max_memory: The bytes that weights may take on each device, as numbers or as text such as "10GB". Default: what
            is free.
        no_split_module_classes: Names of classes that must stay whole on one device. Default: those that a transformers
            model lists.
        offload_folder: A folder for tensors on "disk" that cannot be used from the checkpoint as they are.
        offload_buffers: Offload the buffers too. By default they stay on the device.
        dtype: The dtype of floating-point tensors. Default: the dtypes that the model has.
        offload_state_dict: Asks that no shard be held in RAM beside the model. Mapped files ensure that either way.
        skip_keys: Keys of inputs and outputs that are never moved.
        preload_module_classes: Names of classes whose submodules' weights are all loaded together, for the whole of
            their forward.
        force_hooks: Move inputs and outputs even if the whole model is on one device.
        strict: Missing and unexpected keys are errors, not warnings.
        full_state_dict: For a model of DTensors, says that the checkpoint holds whole tensors and not this rank's
            shards.
        broadcast_from_rank0: Only rank 0 reads the checkpoint, and sends it to the others. It excludes `device_map`.

    Example:
        ```python
        import torch
        from paceline import init_empty_weights, load_checkpoint_and_dispatch

        torch.save(torch.nn.Linear(4, 2).state_dict(), "weights.bin")
        with init_empty_weights():
            model = torch.nn.Linear(4, 2)
        model = load_checkpoint_and_dispatch(model, "weights.bin", device_map={"": "disk"})
        print(model(torch.ones(4)))
        ```
    """
    loader = WeightsLoader(
        model, offload_folder, dtype, offload_buffers, strict=strict, must_run=device_map is not None
    )
    if device_map is None:
        if max_memory is not None:
            raise SettingError('max_memory has no effect without a device_map. Pass device_map="auto".')
        loader.load(checkpoint, None, full_state_dict, broadcast_from_rank0)
        return model
    if broadcast_from_rank0:
        raise SettingError("A device_map cannot place a broadcast model. Leave out one of the two.")
    no_split = no_split_or_own(model, no_split_module_classes)
    device_map = resolve_device_map(model, device_map, max_memory, no_split, Scale(dtype), offload_buffers)
    layout = _layout(model, device_map, None, offload_buffers, preload_module_classes)
    index = loader.load(checkpoint, device_map)
    layout.place(None, offload_folder, None)
    layout.index.update(index)
    budget = None if max_memory is None else get_max_memory(max_memory).get(layout.main_device)  # type: ignore[arg-type]
    _finish(layout, skip_keys, force_hooks, no_split, budget)
    return model


def no_split_or_own(model: nn.Module, no_split: ClassNames) -> ClassNames:
    return no_split_modules(model) if no_split is None else no_split


def resolve_device_map(
    model: nn.Module,
    device_map: DeviceMap | Device,
    max_memory: MaxMemory,
    no_split: ClassNames,
    scale: Scale,
    offload_buffers: bool = False,
) -> DeviceMap:
    """A checked map, from whatever `load_checkpoint_and_dispatch` accepts for one."""
    if isinstance(device_map, Mapping):
        validate.check_device_map(model, device_map)
        return device_map
    if isinstance(device_map, str) and not is_host(device_map):
        try:
            torch.device(device_map)
        except RuntimeError:
            return plan(model, device_map, max_memory, no_split, scale, offload_buffers)
    return {"": device_map}


def cpu_offload(
    model: nn.Module,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    state_dict: Mapping[str, Tensor] | None = None,
    preload_module_classes: ClassNames = None,
) -> nn.Module:
    """Keep the weights in RAM, and bring each module's to the device for its forward only.

    Args:
        model: The model, which is changed in place and returned.
        execution_device: The device on which the forward runs. Default: where the model is now.
        offload_buffers: Offload the buffers too. By default they stay on the device.
        state_dict: The weights. Default: the model's own.
        preload_module_classes: Names of classes whose submodules' weights are all loaded together, for the whole of
            their forward.

    Example:
        ```python
        import torch
        from paceline import Accelerator, cpu_offload

        model = cpu_offload(torch.nn.Linear(4, 2), execution_device=Accelerator().device)
        print(model(torch.ones(4)))
        ```
    """
    return _offload_all(model, "cpu", execution_device, offload_buffers, preload_module_classes, state_dict, None)


def disk_offload(
    model: nn.Module,
    offload_dir: PathLike,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    preload_module_classes: ClassNames = None,
) -> nn.Module:
    """Keep the weights in a folder, and bring each module's to the device for its forward only.

    Args:
        model: The model, which is changed in place. One on the meta device gets the weights that the folder holds.
        offload_dir: The folder. It is created if it does not exist.
        execution_device: The device on which the forward runs. Default: where the model is now.
        offload_buffers: Offload the buffers too. By default they stay on the device.
        preload_module_classes: Names of classes whose submodules' weights are all loaded together, for the whole of
            their forward.
    """
    return _offload_all(model, DISK, execution_device, offload_buffers, preload_module_classes, None, offload_dir)


def _offload_all(
    model: nn.Module,
    home: str,
    device: Device | None,
    offload_buffers: bool,
    preload: ClassNames,
    state_dict: Mapping[str, Tensor] | None,
    folder: PathLike | None,
) -> nn.Module:
    if device is None:
        device = next((each.device for each in model.parameters() if not each.is_meta), "cpu")
    layout = DeviceMapPlan(model, {"": home}, device, True, offload_buffers, preload)
    layout.place(state_dict, folder, None)
    layout.attach_hooks(None)
    layout.start_prefetching(None, layers=2)
    return model


def _layout(
    model: nn.Module, device_map: DeviceMap, main_device: Device | None, offload_buffers: bool, preload: ClassNames
) -> DeviceMapPlan:
    if main_device is None:
        main_device = next((device for device in device_map.values() if not is_host(device)), "cpu")
    return DeviceMapPlan(model, dict(device_map), main_device, not is_host(main_device), offload_buffers, preload)


def _finish(
    layout: DeviceMapPlan, skip_keys: SkipKeys, force_hooks: bool, no_split: ClassNames, budget: int | None = None
) -> None:
    state = vars(layout.model)
    state["hf_device_map"] = layout.device_map
    if force_hooks or layout.weights or len(layout.devices) > 1:
        layout.attach_hooks(skip_keys)
        layout.start_prefetching(no_split, budget)
        state["_guarded_methods"] = _MOVING_METHODS
        for name in _MOVING_METHODS:
            state[name] = functools.partial(_guarded_move, layout.model, name)


def _guarded_move(model: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    targets = [each for each in (*args[:1], kwargs.get("device")) if each is not None]
    if method != "to" or any(not isinstance(each, torch.dtype) for each in targets):
        fix = "Leave it where it is, or call remove_hook_from_submodules(model) first."
        if is_offloaded(model):
            raise UsageError(f"A model with offloaded weights cannot be moved. {fix}")
        if any(isinstance(hook, AlignDevicesHook) for module in model.modules() for hook in hooks_of(module)):
            warn(f"This model's hooks go on sending its inputs to the devices of its device_map. {fix}")
    return getattr(type(model), method)(model, *args, **kwargs)
