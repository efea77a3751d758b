"""Quantisation."""

from paceline._internal.bigmodel.quantization import (
    BnbQuantizationConfig,
    get_keys_to_not_convert,
    has_4bit_bnb_layers,
    load_and_quantize_model,
)
from paceline._internal.bigmodel.quantization_steps import (
    get_parameter_device,
    get_quantized_model_device_map,
    replace_with_bnb_layers,
)

__all__ = [
    "BnbQuantizationConfig",
    "get_keys_to_not_convert",
    "get_parameter_device",
    "get_quantized_model_device_map",
    "has_4bit_bnb_layers",
    "load_and_quantize_model",
    "replace_with_bnb_layers",
]
