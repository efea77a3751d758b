"""Reading a checkpoint into a model, one tensor at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.checkpoint_files import Checkpoint
from paceline._internal.bigmodel.device_map.apply import remove_device_hooks
from paceline._internal.bigmodel.device_map.validate import DeviceMap, check_device_map, lookup
from paceline._internal.bigmodel.devices import DISK, as_device
from paceline._internal.bigmodel.errors import WeightsError, listing
from paceline._internal.bigmodel.hooks.align_devices import is_offloaded, may_be_offloaded
from paceline._internal.bigmodel.hooks.lazy_tables import LazyTable, make_lazy
from paceline._internal.bigmodel.mmap_tensors import PathLike, is_mapped, is_safetensors
from paceline._internal.bigmodel.offload_folder import Index, describe, save_offload_index, store
from paceline._internal.bigmodel.placeholders import remember_values, remembered_values, vacate
from paceline._internal.bigmodel.progress import progress
from paceline._internal.bigmodel.quantized_weights import (
    companions,
    is_eight_bit,
    is_quantized,
    quantized_weight,
    saved_shape,
)
from paceline._internal.bigmodel.reloading import offloaded_tensors
from paceline._internal.bigmodel.tensors import META, Slot, as_dtype, join, like, placed, slots, tied_groups
from paceline._internal.core.errors import SettingError
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.core.torch_private.module import EXTRA_STATE_KEY
from paceline._internal.runtime import process
from paceline._internal.runtime.devices import CPU
from paceline._internal.runtime.transfers import copy_into, copy_to, wait_for_uploads


def load_checkpoint_in_model(
    model: nn.Module,
    checkpoint: PathLike,
    device_map: DeviceMap | None = None,
    offload_folder: PathLike | None = None,
    dtype: str | torch.dtype | None = None,
    offload_state_dict: bool = False,
    offload_buffers: bool = False,
    keep_in_fp32_modules: Sequence[str] | None = None,
    offload_8bit_bnb: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> None:
    """Load weights onto the devices of a map. A model that is spread out then needs `dispatch_model` to run.

    Files, names and shapes are checked before the model is touched.

    Args:
        model: The model, which may be on the meta device. One that is offloaded stays so, unless `device_map` differs
            from its own.
        checkpoint: A safetensors or torch file, the index of a sharded checkpoint, or a folder with one of those.
        device_map: Says where each tensor goes. Default: where it is, and the CPU for one on the meta device.
        offload_folder: A folder for tensors on "disk" that cannot be used from the checkpoint as they are.
        dtype: The dtype of floating-point tensors. Default: the dtypes that the model has.
        offload_state_dict: Asks that no shard be held in RAM beside the model. Mapped files ensure that either way.
        offload_buffers: Leave the buffers of modules on "disk" there too.
        keep_in_fp32_modules: Names, or parts of names, of modules that are exempt from `dtype`.
        offload_8bit_bnb: Allow 8-bit weights on "disk".
        strict: Missing and unexpected keys are errors, not warnings.
        full_state_dict: For a model of DTensors, says that the checkpoint holds whole tensors and not this rank's
            shards.
        broadcast_from_rank0: Only rank 0 reads the checkpoint, and sends it to the others.
    """
    loader = WeightsLoader(model, offload_folder, dtype, offload_buffers, keep_in_fp32_modules or (), strict)
    if not offload_8bit_bnb and device_map is not None:
        check_device_map(model, device_map)
        for slot in slots(model):
            if is_eight_bit(slot.tensor) and lookup(device_map, slot.name) == DISK:
                raise SettingError(f"device_map puts the 8-bit {slot.name} on disk. Pass offload_8bit_bnb=True.")
    index = loader.load(checkpoint, device_map, full_state_dict, broadcast_from_rank0)
    if offload_folder is not None:
        save_offload_index(index, offload_folder)


def is_in_module(name: str, module_names: Sequence[str]) -> bool:
    return any(f".{part}." in f".{name}." for part in module_names)


@dataclass
class WeightsLoader:
    """`must_run` says that the model is dispatched next, so that a tensor left without values is an error."""

    model: nn.Module
    folder: PathLike | None = None
    dtype: str | torch.dtype | None = None
    offload_buffers: bool = False
    keep_in_fp32: Sequence[str] = ()
    strict: bool = False
    must_run: bool = False

    def load(
        self, location: PathLike, device_map: DeviceMap | None, full_state_dict: bool = True, broadcast: bool = False
    ) -> Index:
        """Returns the offload index of what stays on disk."""
        stays = not self.must_run and device_map in (None, vars(self.model).get("hf_device_map"))
        offloaded = offloaded_tensors(self.model) if stays else {}
        if offloaded:
            device_map = None
        self.dtype = None if self.dtype is None else as_dtype(self.dtype)
        if broadcast or any(is_dtensor(slot.tensor) for slot in slots(self.model)):
            if offloaded:
                raise SettingError("An offloaded model reads the checkpoint on each rank. Remove broadcast_from_rank0.")
            if device_map is not None:
                raise SettingError("A device_map cannot place a sharded or a broadcast model. Leave it out.")
            if broadcast and not full_state_dict:
                raise SettingError("Only whole tensors can be broadcast. Leave out full_state_dict=False.")
            self._load_across_ranks(location, full_state_dict, broadcast)
            return {}
        checkpoint = Checkpoint(location)
        matches = self._match(checkpoint)
        for key, group in matches if device_map is not None else ():
            targets = {self._target(slot, device_map) for slot in group}
            needs_writing = is_quantized(group[0].tensor) or not is_mapped(checkpoint.outlines[key])
            if targets == {None} and needs_writing and self.folder is None:
                raise SettingError(
                    f"{key} goes to disk, but cannot stay in {checkpoint.files[key]} as it is. Pass offload_folder."
                )
        if not stays and is_offloaded(self.model):
            remove_device_hooks(self.model)
        index: Index = {}
        with progress("Loading weights", sum(checkpoint.outlines[key].nbytes for key, _ in matches)) as advance:
            for key, group in matches:
                if (tensor := offloaded.get(id(group[0].tensor))) is not None:
                    tensor.placeholder.data = tensor.placeholder.data.to(self._dtype_for(group))
                    tensor.replace(checkpoint[key], self.folder)
                elif entry := self._load_one(checkpoint, key, group, device_map):
                    index.update({slot.name: entry for slot in group})
                advance(checkpoint.outlines[key].nbytes)
        wait_for_uploads()
        for name, module in self.model.named_modules():
            if join(name, EXTRA_STATE_KEY) in checkpoint:
                module.set_extra_state(checkpoint[join(name, EXTRA_STATE_KEY)])
        return index

    def _match(self, checkpoint: Checkpoint) -> list[tuple[str, list[Slot]]]:
        """Each key that will be read, with the slots that get it, in the checkpoint's order."""
        saved = checkpoint.outlines
        groups = tied_groups(slots(self.model))
        # transformers saves some models without their head, and so without the base model's prefix.
        base = f"{getattr(self.model, 'base_model_prefix', '')}."
        prefix = "" if any(key.startswith(base) for key in saved) else base
        matches, missing = [], []
        used = {join(name, EXTRA_STATE_KEY) for name, _ in self.model.named_modules()}
        for group in groups:
            keys = [slot.name if slot.name in saved else slot.name.removeprefix(prefix) for slot in group]
            keys = [key for key, slot in zip(keys, group, strict=True) if key in saved and slot.is_persistent]
            for key in keys:
                used.update([key, *companions(group[0], key, saved)])
                if not isinstance(saved[key], Tensor):
                    raise WeightsError(f"{key} in {checkpoint.files[key]} is no tensor. Save model.state_dict().")
                if tuple(saved[key].shape) != (expected := saved_shape(group[0], key, saved)):
                    raise WeightsError(
                        f"{key} has the shape {tuple(saved[key].shape)} in {checkpoint.files[key]}, but {expected} in "
                        "the model. Build the model with the configuration of these weights."
                    )
            if keys:
                matches.append((keys[-1], group))
            elif any(slot.is_persistent for slot in group):
                missing.append(group[0])
        self._report(checkpoint, missing, [key for key in saved if key not in used])
        position = {key: number for number, key in enumerate(saved)}
        return sorted(matches, key=lambda match: position[match[0]])

    def _report(self, checkpoint: Checkpoint, missing: list[Slot], unexpected: list[str]) -> None:
        faults = []
        if missing:
            faults.append(f"lacks {listing(f'{slot.name} {tuple(slot.tensor.shape)}' for slot in missing)}")
        if unexpected:
            faults.append(f"has {listing(unexpected)}, which the model lacks")
        if not faults:
            return
        message = f"{checkpoint.path} {', and '.join(faults)}."
        empty = [slot for slot in missing if slot.tensor.is_meta and remembered_values(slot.tensor) is None]
        stays_empty = any(not isinstance(slot.table, LazyTable) for slot in empty)
        if self.strict or (self.must_run and stays_empty):
            raise WeightsError(
                f"{message} Use the checkpoint of this very model. If weights are tied, tie them before loading."
            )
        process.warn(f"{message} The rest is loaded. Pass strict=True to make this an error.")

    def _target(self, slot: Slot, device_map: DeviceMap | None) -> torch.device | None:
        """None is the disk."""
        device = None if device_map is None else lookup(device_map, slot.name)
        if device is None:
            return CPU if slot.tensor.is_meta else slot.tensor.device
        if device == DISK:
            return None if may_be_offloaded(slot, self.offload_buffers) else CPU
        return as_device(device)

    def _dtype_for(self, group: list[Slot]) -> torch.dtype:
        old = group[0].tensor
        if self.dtype is None or not old.is_floating_point():
            return old.dtype
        is_exempt = any(is_in_module(slot.name, self.keep_in_fp32) for slot in group)
        return torch.float32 if is_exempt else as_dtype(self.dtype)

    def _load_one(
        self, checkpoint: Checkpoint, key: str, group: list[Slot], device_map: DeviceMap | None
    ) -> dict[str, Any] | None:
        """Returns the tensor's entry for the offload index, if it stays on disk."""
        first, dtype = group[0], self._dtype_for(group)
        old, data = first.tensor, checkpoint[key].detach()
        targets = [self._target(slot, device_map) for slot in group]
        copies: dict[torch.device, Tensor] = {}
        for device in dict.fromkeys(filter(None, targets)):
            if is_quantized(old):
                copies[device] = quantized_weight(first, key, checkpoint, dtype, device)
            elif old.device == device and old.dtype == dtype and not is_mapped(old):
                copy_into(old.detach(), data)  # An optimizer may hold this very tensor.
                copies[device] = old
            else:
                # A copy, so that the stream of offloaded layers cannot push it out of RAM.
                copies[device] = placed(old, copy_to(data, device, dtype), device)
        if copies:
            for slot, target in zip(group, targets, strict=True):
                slot.put(copies[target or next(iter(copies))])
            return None
        entry = None
        if is_quantized(old):
            stand_in = quantized_weight(first, key, checkpoint, dtype, CPU)
            data = store(stand_in, first.name, _given(self.folder))
        else:
            stand_in = like(old, torch.empty(data.shape, dtype=dtype, device=META))
            if not is_mapped(data) or (data.dtype != dtype and self.folder is not None):
                data = store(data.to(dtype), first.name, _given(self.folder))
                entry = describe(data) | {"weight_name": first.name}
            else:
                file = checkpoint.files[key].absolute()
                kind = "safetensors_file" if is_safetensors(file) else "torch_file"
                entry = describe(stand_in) | {kind: str(file), "weight_name": key}
        for slot in group:
            slot.put(stand_in)
            vacate(slot)
            if not self.must_run:
                make_lazy(slot, _read_remembered)
        remember_values(first.tensor, data)
        return entry

    def _load_across_ranks(self, location: PathLike, full_state_dict: bool, broadcast: bool) -> None:
        here = process.current()
        saved: dict[str, Tensor] = {}
        failure = None
        try:
            if here.world.rank == 0 or not broadcast:
                checkpoint = Checkpoint(location)
                saved = {group[0].name: checkpoint[key] for key, group in self._match(checkpoint)}
            if full_state_dict and any(is_dtensor(each) for each in saved.values()):
                failure = f"{location} holds one rank's shards. Pass full_state_dict=False."
        except (WeightsError, OSError) as error:
            failure = str(error)
        outcomes = here.world.all_gather_object("load_checkpoint_in_model", (failure, list(saved)))
        for failure, _ in outcomes:
            if failure is not None:
                raise WeightsError(failure)
        groups = {group[0].name: group for group in tied_groups(slots(self.model))}
        for name in outcomes[0][1] if broadcast else saved:
            old, dtype, data = groups[name][0].tensor, self._dtype_for(groups[name]), saved.get(name)
            device = here.device if old.is_meta else old.device
            if data is None:
                data = torch.empty(old.shape, dtype=dtype, device=device)
            data = copy_to(data.detach(), device, dtype)
            if broadcast:
                here.world.broadcast(data := data.contiguous())
            if is_dtensor(old) and not is_dtensor(data):
                data = _shard_like(old, data)
            if old.is_meta or old.dtype != dtype:
                new = like(old, data)
                for slot in groups[name]:
                    slot.put(new)
            else:
                old.detach().copy_(data)
        wait_for_uploads()


def _read_remembered(name: str, placeholder: Tensor) -> Tensor:
    """For a model that is used before it is dispatched."""
    data = remembered_values(placeholder)
    return placeholder if data is None else placed(placeholder, data.to(placeholder.dtype), CPU)


def _shard_like(sharded: Any, whole: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None)


def _given(folder: PathLike | None) -> PathLike:
    assert folder is not None, "checked before the first tensor was loaded"
    return folder
