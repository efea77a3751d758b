"""Making bitsandbytes' weights from a checkpoint, whether that is quantised already or not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paceline._internal.bigmodel.errors import WeightsError
from paceline._internal.bigmodel.tensors import Slot, like, placed
from paceline._internal.runtime.transfers import copy_to

_FOUR_BIT_PARTS = (
    "absmax",
    "quant_map",
    "nested_absmax",
    "nested_quant_map",
    "quant_state.bitsandbytes__nf4",
    "quant_state.bitsandbytes__fp4",
)


def is_eight_bit(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "Int8Params" and not vars(tensor).get("has_fp16_weights")


def is_quantized(tensor: Tensor) -> bool:
    return is_eight_bit(tensor) or type(tensor).__name__ == "Params4bit"


def companions(slot: Slot, key: str, saved: Mapping[str, Any]) -> list[str]:
    """The keys that hold the scales of a weight that was saved quantised."""
    if not is_quantized(slot.tensor):
        return []
    if is_eight_bit(slot.tensor):
        keys = [key.removesuffix("weight") + part for part in ("SCB", "weight_format")]
    else:
        keys = [f"{key}.{part}" for part in _FOUR_BIT_PARTS]
    return [each for each in keys if each in saved]


def is_transposed(slot: Slot) -> bool:
    """Whether the layer took the place of a GPT-2 Conv1D, which keeps its weight the other way round."""
    return getattr(vars(slot.owner).get("source_cls"), "__name__", None) == "Conv1D"


def saved_shape(slot: Slot, key: str, saved: Mapping[str, Any]) -> tuple[int, ...]:
    """The shape that the checkpoint's tensor must have."""
    if not is_quantized(slot.tensor):
        return tuple(slot.tensor.shape)
    rows, columns = vars(slot.owner)["out_features"], vars(slot.owner)["in_features"]
    if not companions(slot, key, saved):
        if not saved[key].is_floating_point():
            raise WeightsError(f"{key} is quantised in another way than its layer. Use the same bits as when saving.")
        return (columns, rows) if is_transposed(slot) else (rows, columns)
    return (rows, columns) if is_eight_bit(slot.tensor) else (-(-rows * columns // (2 * saved[key].element_size())), 1)


def quantized_weight(
    slot: Slot, key: str, saved: Mapping[str, Any], dtype: torch.dtype, device: torch.device
) -> Tensor:
    old, scales = slot.tensor, companions(slot, key, saved)
    if not scales:
        data = saved[key].T if is_transposed(slot) else saved[key]
        template = like(old, data.to(dtype if dtype.is_floating_point else data.dtype))
        if not is_eight_bit(old):
            vars(template).update(bnb_quantized=False, module=slot.owner)
        return placed(template, template.data, device)
    data = copy_to(saved[key], device, saved[key].dtype)
    if is_eight_bit(old):
        weight = like(old, data)
        vars(weight).update(CB=weight.data, SCB=saved[scales[0]].to(device, copy=True))
        return weight
    kind: Any = type(old)
    statistics = {name: saved[name].clone() for name in scales}
    packed: Tensor = kind.from_prequantized(data, statistics, device=device, module=slot.owner)
    return packed
