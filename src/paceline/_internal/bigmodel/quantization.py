"""Loading a model with its linear layers in 8 or 4 bits, on bitsandbytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.checkpoint_files import Checkpoint
from paceline._internal.bigmodel.device_map.max_memory import MaxMemory
from paceline._internal.bigmodel.device_map.validate import DeviceMap, lookup
from paceline._internal.bigmodel.devices import DISK, Device, as_device, is_host
from paceline._internal.bigmodel.dispatch import dispatch_model, no_split_or_own, resolve_device_map
from paceline._internal.bigmodel.hooks.align_devices import is_offloaded
from paceline._internal.bigmodel.loading import WeightsLoader, is_in_module
from paceline._internal.bigmodel.mmap_tensors import PathLike
from paceline._internal.bigmodel.quantized_weights import is_quantized, quantized_weight
from paceline._internal.bigmodel.sizes import Scale
from paceline._internal.bigmodel.tensors import (
    ClassNames,
    as_dtype,
    find_slot,
    find_tied_parameters,
    like,
    slots,
    tied_groups,
)
from paceline._internal.core.errors import SettingError, UsageError, suggestion
from paceline._internal.core.packages import require
from paceline._internal.runtime.devices import CPU, select_device
from paceline._internal.runtime.environments.detect import detect_rank
from paceline._internal.runtime.process import warn

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class BnbQuantizationConfig:
    """How `load_and_quantize_model` quantises.

    Args:
        load_in_8bit: Store the weights in 8 bits. Set either this or `load_in_4bit`.
        llm_int8_threshold: With 8 bits, input features beyond this size are multiplied in 16 bits.
        load_in_4bit: Store the weights in 4 bits.
        bnb_4bit_quant_type: fp4 or nf4.
        bnb_4bit_use_double_quant: Quantise the scales too, which saves 0.4 bits for each weight.
        bnb_4bit_compute_dtype: fp32, fp16, bf16 or a torch dtype.
        torch_dtype: Of the tensors that are not quantised. Default: fp16 with 8 bits, the compute dtype with 4.
        skip_modules: Names, or parts of names, of modules that are not quantised. Default: the head and tied layers.
        keep_in_fp32_modules: Modules that are not quantised, and stay in fp32.
    """

    load_in_8bit: bool = False
    llm_int8_threshold: float = 6.0
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_compute_dtype: Any = "fp16"
    torch_dtype: Any = None
    skip_modules: list[str] | None = None
    keep_in_fp32_modules: list[str] | None = None

    def __post_init__(self) -> None:
        for name in ("load_in_8bit", "load_in_4bit", "bnb_4bit_use_double_quant"):
            self._expect(name, isinstance(getattr(self, name), bool), "True or False")
        if self.load_in_8bit == self.load_in_4bit:
            raise SettingError("BnbQuantizationConfig needs exactly one of load_in_8bit=True and load_in_4bit=True.")
        threshold = self.llm_int8_threshold
        self._expect("llm_int8_threshold", type(threshold) in (int, float) and threshold >= 0, "a number from 0 up")
        self._expect("bnb_4bit_quant_type", self.bnb_4bit_quant_type in ("fp4", "nf4"), "fp4 or nf4")
        for name in ("skip_modules", "keep_in_fp32_modules"):
            self._expect(name, isinstance(getattr(self, name), (list, tuple, type(None))), "a list of module names")
        if self.torch_dtype is None:
            self.torch_dtype = torch.float16 if self.load_in_8bit else self.bnb_4bit_compute_dtype
        for name in ("bnb_4bit_compute_dtype", "torch_dtype"):
            value = getattr(self, name)
            self._expect(name, value in (*_DTYPES, *_DTYPES.values()), "fp32, fp16, bf16 or that torch dtype")
            setattr(self, name, _DTYPES.get(value, value))

    def _expect(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise SettingError(f"{name} is {getattr(self, name)!r}, but it must be {wanted}.")


def load_and_quantize_model(
    model: nn.Module,
    bnb_quantization_config: BnbQuantizationConfig,
    weights_location: PathLike | None = None,
    device_map: DeviceMap | Device | None = None,
    no_split_module_classes: ClassNames = None,
    max_memory: MaxMemory = None,
    offload_folder: PathLike | None = None,
    offload_state_dict: bool = False,
) -> nn.Module:
    """Quantise a model's linear layers in place, one at a time, and dispatch it.

    Args:
        model: The model with its weights, or on the meta device if `weights_location` is given.
        bnb_quantization_config: How to quantise.
        weights_location: A checkpoint, quantised already or not. See `load_checkpoint_in_model`.
        device_map: As for `load_checkpoint_and_dispatch`. Default: this rank's device.
        no_split_module_classes: Names of classes that must stay whole on one device, such as blocks with a residual
            connection.
        max_memory: The bytes that weights may take on each device, as numbers or as text such as "10GB". Default: what
            is free.
        offload_folder: For the quantised layers that go to "disk".
        offload_state_dict: Asks that no shard be held in RAM beside the model. Mapped files ensure that either way.
    """
    config, bnb = bnb_quantization_config, require("bitsandbytes", "Quantisation")
    if is_offloaded(model) or any(is_quantized(each) for each in model.parameters()):
        raise UsageError("This model is offloaded or quantised already. Pass a plain model, or one on the meta device.")
    if weights_location is None and any(each.is_meta for each in model.parameters()):
        raise SettingError("The model is on the meta device, so it has no weights to quantise. Pass weights_location.")
    if device_map is None and max_memory is not None:
        raise SettingError('max_memory has no effect without a device_map. Pass device_map="auto".')
    if weights_location is not None:
        Checkpoint(weights_location)  # A damaged file is found before the model changes.
    in_fp32 = config.keep_in_fp32_modules or []
    originals = quantizable_layers(model, config.skip_modules, in_fp32)
    if not originals:
        raise SettingError("The model has no linear layer to quantise besides its head. Pass skip_modules=[] for that.")
    for name in originals:
        model.set_submodule(name, empty_twin(bnb, originals[name], config))
    try:
        device_map = quantized_device_map(model, config, device_map, max_memory, no_split_module_classes)
        if offload_folder is None and any(lookup(device_map, name) == DISK for name in originals):
            raise SettingError("Quantised layers go to disk, and need a folder there. Pass offload_folder.")
        if weights_location is not None:
            loader = WeightsLoader(model, offload_folder, config.torch_dtype, keep_in_fp32=in_fp32, must_run=True)
            loader.load(weights_location, device_map)
    except Exception:
        for name, layer in originals.items():
            model.set_submodule(name, layer)
        raise
    if weights_location is None:
        _quantize_in_place(model, originals, config, device_map)
    # PEFT and TRL choose their quantised layers by these.
    vars(model).update(is_loaded_in_8bit=config.load_in_8bit, is_loaded_in_4bit=config.load_in_4bit)
    return dispatch_model(model, device_map, offload_dir=offload_folder)


def quantized_device_map(
    model: nn.Module,
    config: BnbQuantizationConfig,
    device_map: DeviceMap | Device | None,
    max_memory: MaxMemory,
    no_split: ClassNames,
) -> DeviceMap:
    in_fp32 = config.keep_in_fp32_modules or []
    exempt = {slot.name: torch.float32 for slot in slots(model) if is_in_module(slot.name, in_fp32)}
    return resolve_device_map(
        model,
        select_device(detect_rank(), cpu=False) if device_map is None else device_map,
        max_memory,
        no_split_or_own(model, no_split),
        Scale(config.torch_dtype, exempt),
    )


def has_4bit_bnb_layers(model: nn.Module) -> bool:
    """Whether the model has a 4-bit layer.

    Args:
        model: The model.
    """
    return any(type(each).__name__ == "Params4bit" for each in model.parameters())


def get_keys_to_not_convert(model: nn.Module) -> list[str]:
    """The modules that keep their precision by default: those with tied weights, and the output head.

    Args:
        model: The model.
    """
    names = [name.rpartition(".")[0] for group in find_tied_parameters(model) for name in group]
    is_headless = hasattr(model, "base_model_prefix") and not hasattr(model, str(model.base_model_prefix))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None and not is_headless:
        head = [None, *(child for child in model.children() if slots(child))][-1]
        head = None if isinstance(head, nn.ModuleList) or head is getattr(model, "base_model", None) else head
    return list(dict.fromkeys([*names, *(name for name, each in model.named_modules() if each is head)]))


def quantizable_layers(
    model: nn.Module, skip_modules: Sequence[str] | None = None, keep_in_fp32: Sequence[str] = ()
) -> dict[str, nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    named = [*(skip_modules or ()), *keep_in_fp32]
    for part in named:
        if not any(is_in_module(name, [part]) for name in modules):
            warn(f"The model has no module {part} to leave unquantised.{suggestion(part, modules)}")
    kept = get_keys_to_not_convert(model) if skip_modules is None else []
    tied = {name for group in find_tied_parameters(model) for name in group}  # Quantising would untie them.
    return {
        name: layer
        for name, layer in modules.items()
        # Subclasses of Linear have a forward of their own, or like MultiheadAttention's are read and never called.
        if (type(layer) is nn.Linear or (type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")))
        and name
        and f"{name}.weight" not in tied
        and not is_in_module(name, named)
        and not f"{name}.".startswith(tuple(f"{each}." for each in kept))
    }


def empty_twin(bnb: Any, layer: Any, config: BnbQuantizationConfig) -> nn.Module:
    rows, columns = layer.weight.shape if type(layer) is nn.Linear else reversed(layer.weight.shape)
    with torch.device("meta"):
        if config.load_in_8bit:
            twin = bnb.nn.Linear8bitLt(
                columns, rows, False, has_fp16_weights=False, threshold=config.llm_int8_threshold
            )
        else:
            twin = bnb.nn.Linear4bit(
                columns,
                rows,
                False,
                compute_dtype=config.bnb_4bit_compute_dtype,
                compress_statistics=config.bnb_4bit_use_double_quant,
                quant_type=config.bnb_4bit_quant_type,
            )
    if layer.bias is not None:
        twin.bias = nn.Parameter(layer.bias.detach(), requires_grad=False)
    twin.source_cls = type(layer)
    module: nn.Module = twin.train(layer.training)
    return module


def _quantize_in_place(
    model: nn.Module, originals: dict[str, nn.Module], config: BnbQuantizationConfig, device_map: DeviceMap
) -> None:
    dtype = as_dtype(config.torch_dtype)
    while originals:  # Popped, so that each full weight is freed before the next is quantised.
        name, layer = originals.popitem()
        slot = find_slot(model, f"{name}.weight")
        device = lookup(device_map, slot.name)
        target = CPU if device is None or is_host(device) else as_device(device)
        weight: dict[str, Tensor] = {slot.name: layer.get_parameter("weight").detach()}
        slot.put(quantized_weight(slot, slot.name, weight, dtype, target))
    for group in tied_groups(slots(model)):
        old = group[0].tensor
        if old.is_floating_point() and not is_quantized(old) and any(slot.is_persistent for slot in group):
            is_exempt = any(is_in_module(slot.name, config.keep_in_fp32_modules or ()) for slot in group)
            new = like(old, old.detach().to(torch.float32 if is_exempt else dtype))
            for slot in group:
                slot.put(new)
