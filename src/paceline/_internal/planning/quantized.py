"""A linear layer that holds what one of bitsandbytes' does on a GPU. Theirs cannot be built without values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.quantization import quantizable_layers

_BLOCK = 64  # In 4 bits, so many weights share a scale.


def quantize(model: nn.Module, bits: int) -> None:
    for name, layer in quantizable_layers(model).items():
        weight: Any = layer.weight
        rows, columns = weight.shape if isinstance(layer, nn.Linear) else reversed(weight.shape)
        model.set_submodule(name, QuantizedLinear(columns, rows, layer.bias, weight.dtype, bits))


class QuantizedLinear(nn.Linear):
    def __init__(self, columns: int, rows: int, bias: Any, dtype: torch.dtype, bits: int) -> None:
        super().__init__(columns, rows, bias=False, device="meta")
        # PEFT gives its adapters this type.
        self.weight, self.bias = nn.Parameter(torch.empty(0, dtype=dtype, device="meta")), bias
        scales = rows * columns // _BLOCK if bits == 4 else rows
        self.packed = nn.Buffer(torch.empty(rows * columns * bits // 8 + 4 * scales, dtype=torch.uint8, device="meta"))

    def forward(self, input: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        product: Tensor = _Product.apply(input.to(dtype), self.out_features)  # type: ignore[no-untyped-call]
        return product if self.bias is None else product + self.bias.to(dtype)


class _Product(torch.autograd.Function):
    """Each pass unpacks the weight for a moment, and nothing is kept between them."""

    @staticmethod
    def forward(context: Any, input: Tensor, rows: int) -> Tensor:
        context.shape = rows, input.shape[-1]
        return input @ input.new_empty(context.shape).T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ gradient.new_empty(context.shape), None
