"""torchao's FP8 layer, made to work in two more settings. Importing this module imports torchao."""

from __future__ import annotations

from typing import Any

import torch
from torchao.float8 import float8_linear


class Float8Linear(float8_linear.Float8Linear):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> Any:
        device = input.device.type
        if torch.is_autocast_enabled(device):  # torchao does this for CUDA only.
            input = input.to(torch.get_autocast_dtype(device))
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return super().forward(input)
        # In inference mode, autocast reaches torchao's tensors through an operator that they lack.
        with torch.inference_mode(False), torch.no_grad():
            return super().forward(input)
