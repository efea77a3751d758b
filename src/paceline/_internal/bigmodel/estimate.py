"""The memory that a published model needs, from its configuration alone."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline._internal.bigmodel.device_map.infer import layers_of
from paceline._internal.bigmodel.meta_init import init_empty_weights
from paceline._internal.bigmodel.quantization import quantizable_layers
from paceline._internal.bigmodel.sizes import CustomDtype, DtypeLike, Scale
from paceline._internal.bigmodel.tensors import slots, tied_groups
from paceline._internal.core.errors import SettingError
from paceline._internal.core.packages import require
from paceline._internal.core.transformers_private.model import no_split_modules

_QUANTIZED: dict[str, DtypeLike] = {"int8": torch.int8, "int4": CustomDtype.INT4}
# An fp32 weight, its gradient and Adam's two moments. Mixed precision keeps all four, and a 16-bit weight besides.
_TRAINING_BYTES = {"float32": 16, "float16": 18, "bfloat16": 18}


@dataclass(frozen=True)
class Estimate:
    """Bytes, without activations. `training` is None where the weights cannot be trained."""

    dtype: str
    largest_layer: int
    inference: int
    training: int | None


def estimate(model: nn.Module, dtype: str) -> Estimate:
    scale = Scale(dtype)
    if dtype in _QUANTIZED:
        scale = Scale(torch.float16, {f"{name}.weight": _QUANTIZED[dtype] for name in quantizable_layers(model)})

    def size(found: Any) -> int:
        return sum(scale(group[0].name, group[0].tensor) for group in tied_groups(found))

    training = None
    if dtype in _TRAINING_BYTES:
        training = _TRAINING_BYTES[dtype] * sum(each.numel() for each in model.parameters())
        training += sum(each.nbytes for each in model.buffers())
    largest = max(size(layer.slots) for layer in layers_of(model, no_split_modules(model)))
    return Estimate(dtype, largest, size(slots(model)), training)


def empty_model(name: str, library: str | None, trust_remote_code: bool) -> nn.Module:
    """The model of a hub name, a folder or a config.json, on the meta device. No weights are fetched."""
    with warnings.catch_warnings(), init_empty_weights(include_buffers=library != "timm"):
        warnings.simplefilter("ignore")
        try:
            return _timm_model(name) if library == "timm" else _transformers_model(name, trust_remote_code)
        except (OSError, ValueError, KeyError) as error:
            reason = " ".join(str(error).split())
            raise SettingError(
                f"No model can be built from {name}. Give a hub name, or a folder with a config.json; "
                f"for a gated model run `hf auth login` first.\nThe cause: {reason}"
            ) from None


def _timm_model(name: str) -> nn.Module:
    source = "local-dir" if Path(name).is_dir() else "hf-hub"
    model: nn.Module = require("timm", "A timm model").create_model(f"{source}:{name}", pretrained=False)
    return model


def _transformers_model(name: str, trust_remote_code: bool) -> nn.Module:
    transformers = require("transformers", "estimate-memory")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if config.model_type == "timm_wrapper":
        return _timm_model(name)
    # The named architecture has the head, which the plain AutoModel lacks.
    remote = [key for key in getattr(config, "auto_map", ()) if key.startswith("AutoModelFor") and trust_remote_code]
    named = next((each for each in config.architectures or () if hasattr(transformers, each)), None)
    auto = getattr(transformers, remote[0] if remote else "AutoModel")
    model: nn.Module = (
        auto.from_config(config, trust_remote_code=trust_remote_code)
        if remote or named is None
        else getattr(transformers, named)(config)
    )
    return model
