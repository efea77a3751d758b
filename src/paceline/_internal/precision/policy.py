"""One Accelerator's precision."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.forward_wrappers import unwrap_forward, wrap_forward
from paceline._internal.core.kwargs_handlers import AutocastKwargs, GradScalerKwargs, KwargsHandler, find_handler
from paceline._internal.core.settings import Resolved
from paceline._internal.core.settings.fp8 import OPT_LEVEL, FP8Choice
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.precision.autocast import AutocastForward
from paceline._internal.precision.fp8.adam import keep_first_moment_in_8_bits
from paceline._internal.precision.fp8.recipes import FP8BackendType, settle_fp8
from paceline._internal.precision.fp8.torchao_backend import TorchaoLayers, restore_linear_layers
from paceline._internal.precision.fp8.transformer_engine_backend import FP8Forward, TransformerEngineLayers
from paceline._internal.precision.grad_scaler import LossScaling
from paceline._internal.runtime.devices import supports_bf16
from paceline._internal.runtime.process import warn

# FP8 is for linear layers only. Everything else runs under bf16 autocast.
AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}


class Precision:
    """Applies the chosen precision to models and optimizers.

    Attributes:
        dtype: The type of autocast, if any.
        level: `O1` or `O2` with the FP8 backend MSAMP.
        autocasts: False leaves autocast out from now on, although there is a `dtype`.
    """

    autocasts = True

    def __init__(
        self,
        mode: Resolved[str],
        device: torch.device,
        handlers: Sequence[KwargsHandler] = (),
        fp8_config: Mapping[str, Any] | None = None,
    ) -> None:
        fp8 = settle_fp8(mode, handlers, fp8_config)
        self.mode = fp8.mode.value
        self.device = device
        self.dtype = AUTOCAST_DTYPES.get(self.mode)
        if self.dtype is torch.bfloat16 and not supports_bf16(device):
            raise UnsupportedError(f"{fp8.mode} needs a device with bfloat16, and {device} has none. Use fp16.")
        self.autocast_options = find_handler(handlers, AutocastKwargs)
        self.fp8_backend = FP8BackendType(fp8.backend) if self.mode == "fp8" else None
        self.level: str | None = fp8[OPT_LEVEL] if self.fp8_backend is FP8BackendType.MSAMP else None
        self._fp8_layers: TorchaoLayers | TransformerEngineLayers | None = None
        if self.fp8_backend is not None:
            layers = TransformerEngineLayers if self.fp8_backend is FP8BackendType.TE else TorchaoLayers
            self._fp8_layers = layers(fp8, device)
        _explain(fp8, self.level)
        self.scaling: LossScaling | None = None
        if self.mode == "fp16":
            options = (find_handler(handlers, GradScalerKwargs) or GradScalerKwargs()).to_dict()
            self.scaling = LossScaling(torch.amp.GradScaler(device.type, **options), device)

    @property
    def reduces_in_8_bits(self) -> bool:
        """Whether the strategy must send gradients as 8-bit floats."""
        return self.level is not None

    @property
    def uses_autocast(self) -> bool:
        return self.autocasts and self.dtype is not None

    def autocast(self, options: AutocastKwargs | None = None) -> AbstractContextManager[Any]:
        return torch.autocast(**self._autocast_arguments(options)) if self.uses_autocast else nullcontext()

    def prepare_model(self, model: nn.Module) -> None:
        """Change the model in place. Its parameters keep their identity."""
        restore_linear_layers(model)
        unwrap_forward(model, FP8Forward)
        if self._fp8_layers is not None:
            self._fp8_layers.convert(model)
        if not self.uses_autocast:
            unwrap_forward(model, AutocastForward)
        else:
            wrap_forward(model, AutocastForward, self._autocast_arguments(None))

    def before_sharding(self, model: nn.Module, modules: Iterable[nn.Module], shards: int) -> None:
        """FSDP is about to cut the weights of these modules of `model` into `shards` parts. Some may be replaced.

        They must have their values, type and device by now, since a replacement wraps them in another tensor type.
        """
        if isinstance(self._fp8_layers, TorchaoLayers):
            self._fp8_layers.gather_in_fp8(model, modules, shards)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, place: bool) -> AcceleratedOptimizer:
        prepared = AcceleratedOptimizer(optimizer, place, self.scaling.scaler if self.scaling else None)
        if self.scaling is not None:
            prepared.add_transform(self.scaling)
        if self.level == "O2":
            keep_first_moment_in_8_bits(optimizer)
        return prepared

    def use_scaler(self, scaler: torch.amp.GradScaler | None, optimizers: Iterable[AcceleratedOptimizer]) -> None:
        """Replace the scaler, also in the optimizers that are prepared already."""
        before, self.scaling = self.scaling, None if scaler is None else LossScaling(scaler, self.device)
        for optimizer in optimizers:
            vars(optimizer)["scaler"] = scaler
            optimizer.transforms[:] = [each for each in optimizer.transforms if each is not before]
            if self.scaling is not None:
                optimizer.add_transform(self.scaling)

    def _autocast_arguments(self, options: AutocastKwargs | None) -> dict[str, Any]:
        options = options or self.autocast_options
        return {"device_type": self.device.type, "dtype": self.dtype, **(options.to_dict() if options else {})}


def _explain(fp8: FP8Choice, level: str | None) -> None:
    if level is not None:
        moment = ", and Adam's first moment is kept in 8 bits" if level == "O2" else ""
        warn(
            f"MS-AMP does not work with a current torch, so Paceline provides its level {level} from other parts: "
            f"linear layers are torchao's, gradients are averaged in 8 bits{moment}."
        )
    launched = fp8.mode.setting.resolve()
    asked = fp8.overruled or (launched if launched.value == "fp8" != fp8.mode.value else None)
    if asked is not None:
        warn(f"FP8 is off, because {fp8.mode} overrules {asked}. To use it, set mixed_precision to fp8.")
