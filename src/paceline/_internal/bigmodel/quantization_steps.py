"""The steps of `load_and_quantize_model`, for code that loads the weights itself."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from paceline._internal.bigmodel.device_map.max_memory import MaxMemory
from paceline._internal.bigmodel.device_map.validate import DeviceMap
from paceline._internal.bigmodel.devices import Device
from paceline._internal.bigmodel.loading import is_in_module
from paceline._internal.bigmodel.quantization import (
    BnbQuantizationConfig,
    empty_twin,
    quantizable_layers,
    quantized_device_map,
)
from paceline._internal.bigmodel.tensors import ClassNames
from paceline._internal.core.packages import require


def replace_with_bnb_layers(
    model: nn.Module,
    bnb_quantization_config: BnbQuantizationConfig,
    modules_to_not_convert: Sequence[str] | None = None,
    current_key_name: Sequence[str] | None = None,
) -> nn.Module:
    """Swap a model's linear layers for those of bitsandbytes, in place. They quantise when they are moved to a device.

    Args:
        model: The model. Layers with tied weights stay as they are.
        bnb_quantization_config: How to quantise.
        modules_to_not_convert: Names, or parts of names, of modules that stay as they are.
        current_key_name: The parts of the model's own name, if those names are relative to a model that holds it.
    """
    bnb = require("bitsandbytes", "Quantisation")
    for name, layer in quantizable_layers(model, []).items():
        if not is_in_module(".".join([*(current_key_name or ()), name]), modules_to_not_convert or ()):
            twin, weight = empty_twin(bnb, layer, bnb_quantization_config), layer.get_parameter("weight").detach()
            empty = twin.get_parameter("weight")
            values = weight if isinstance(layer, nn.Linear) else weight.t().contiguous()
            twin.weight = type(empty)(values, requires_grad=False, **vars(empty))
            model.set_submodule(name, twin)
    return model


def get_quantized_model_device_map(
    model: nn.Module,
    bnb_quantization_config: BnbQuantizationConfig,
    device_map: DeviceMap | Device | None = None,
    max_memory: MaxMemory = None,
    no_split_module_classes: ClassNames = None,
) -> DeviceMap:
    """The device map that `load_and_quantize_model` would use.

    Args:
        model: The model, after `replace_with_bnb_layers`.
        bnb_quantization_config: How it is quantised.
        device_map: As for `load_checkpoint_and_dispatch`. Default: this rank's device.
        max_memory: The bytes that weights may take on each device. Default: what is free.
        no_split_module_classes: Names of classes that must stay whole on one device.
    """
    return quantized_device_map(model, bnb_quantization_config, device_map, max_memory, no_split_module_classes)


def get_parameter_device(parameter: nn.Module) -> torch.device:
    """The device of a module's first parameter.

    Args:
        parameter: The module.
    """
    return next(parameter.parameters()).device
