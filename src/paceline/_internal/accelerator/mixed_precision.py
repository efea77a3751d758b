"""The Accelerator's precision, as attributes."""

from __future__ import annotations

from typing import Any

import torch

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.accelerator.handlers import handler_property, replace_handler
from paceline._internal.core.attributes import require_unchanged
from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.kwargs_handlers import AutocastKwargs, GradScalerKwargs
from paceline._internal.precision.fp8.recipes import AORecipeKwargs, RecipeKwargs, TERecipeKwargs


class MixedPrecision(AcceleratorBase):
    ao_recipe_handler: AORecipeKwargs | None = handler_property(AORecipeKwargs)
    te_recipe_handler: TERecipeKwargs | None = handler_property(TERecipeKwargs)
    delayed_fp8_autocast = False  # Transformer Engine's autocast goes on the model itself, under every strategy.

    @property
    def mixed_precision(self) -> str:
        return self._strategy.precision.mode

    @property
    def fp8_backend(self) -> Any:
        return self._strategy.precision.fp8_backend

    @property
    def fp8_enabled(self) -> bool:
        return self.mixed_precision == "fp8"

    @property
    def has_fp8_handler(self) -> bool:
        """Whether `kwargs_handlers` has an FP8 recipe."""
        return self._strategy.options.handler(RecipeKwargs) is not None

    @property
    def native_amp(self) -> bool:
        """Whether `autocast` blocks, and the models that are prepared from now on, run under autocast."""
        return self._strategy.precision.uses_autocast

    @native_amp.setter
    def native_amp(self, native_amp: bool) -> None:
        precision = self._strategy.precision
        if precision.dtype is None:
            require_unchanged(self, "native_amp", bool(native_amp), "Pass Accelerator(mixed_precision=...).")
        precision.autocasts = bool(native_amp)

    @property
    def autocast_handler(self) -> AutocastKwargs | None:
        """The options of `autocast` blocks, and of the models that are prepared from now on."""
        return self._strategy.precision.autocast_options

    @autocast_handler.setter
    def autocast_handler(self, handler: AutocastKwargs | None) -> None:
        replace_handler(self, AutocastKwargs, handler)
        self._strategy.precision.autocast_options = handler

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """The gradient scaler, under fp16. It can be replaced, or set to None, while there are no gradients."""
        scaling = self._strategy.precision.scaling
        return scaling.scaler if scaling else None

    @scaler.setter
    def scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        if scaler is self.scaler:
            return
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise SettingError(f"scaler is a {type(scaler).__name__}, but it must be a torch.amp.GradScaler, or None.")
        adapted = None if scaler is None else self._strategy.adapt_scaler(scaler)
        optimizers = self._loop.prepared.optimizers
        has_gradients = any(each.grad is not None for optimizer in optimizers for each in optimizer.parameters())
        if has_gradients or not self._loop.policy.sync_gradients:
            raise UsageError("The gradients have the old scaler's scale. Assign scaler after optimizer.zero_grad().")
        self._strategy.precision.use_scaler(adapted, optimizers)

    @property
    def scaler_handler(self) -> GradScalerKwargs | None:
        """The options of the gradient scaler. Assigning them makes a new one."""
        return self._strategy.options.handler(GradScalerKwargs)

    @scaler_handler.setter
    def scaler_handler(self, handler: GradScalerKwargs | None) -> None:
        if self.scaler is not None and (handler is None or isinstance(handler, GradScalerKwargs)):
            self.scaler = torch.amp.GradScaler(self.device.type, **(handler or GradScalerKwargs()).to_dict())
        replace_handler(self, GradScalerKwargs, handler)
