"""Quantisation."""

from paceline._internal.bigmodel.quantization import (
    BnbQuantizationConfig,
    get_keys_to_not_convert,
    has_4bit_bnb_layers,
    load_and_quantize_model,
)

__all__ = ["BnbQuantizationConfig", "get_keys_to_not_convert", "has_4bit_bnb_layers", "load_and_quantize_model"]
