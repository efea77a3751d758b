"""FP8 layers from NVIDIA's Transformer Engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.forward_wrappers import ForwardWrapper, wrap_forward
from paceline._internal.core.packages import require
from paceline._internal.core.settings import fp8 as settings
from paceline._internal.core.settings.training import MIXED_PRECISION
from paceline._internal.core.torch_private.module import has_forward_hooks
from paceline._internal.precision.fp8.module_filter import fits_fp8_kernels, warn_of_no_layers
from paceline._internal.precision.fp8.recipes import TERecipeKwargs, settle_fp8

_PACKAGE = "transformer_engine"


def _engine(part: str = "pytorch") -> Any:
    try:
        return require(f"{_PACKAGE}.{part}", "The FP8 backend TE", f"'{_PACKAGE}[pytorch]'")
    except (OSError, RuntimeError) as error:
        raise UnsupportedError(f"Transformer Engine does not load here ({error}). Use the FP8 backend AO.") from error


class TransformerEngineLayers:
    def __init__(self, choice: settings.FP8Choice, device: torch.device) -> None:
        engine = _engine()
        if not hasattr(engine, "autocast"):
            raise UnsupportedError("This Transformer Engine has no `autocast`. Upgrade it, or use the FP8 backend AO.")
        check = engine.is_mxfp8_available if choice[settings.MXFP8] else engine.is_fp8_available
        is_available, reason = check(return_reason=True)
        if not is_available:
            raise UnsupportedError(
                f"Transformer Engine cannot compute in FP8 on {device}: {reason} Use the backend AO."
            )
        self.recipe = build_recipe(choice)
        self._during_eval = choice[settings.DURING_EVAL]

    def convert(self, model: nn.Module) -> None:
        convert_model(model)
        if not has_transformer_engine_layers(model):
            warn_of_no_layers(model)
        wrap_forward(model, FP8Forward, model, self.recipe, self._during_eval)


def build_recipe(choice: settings.FP8Choice) -> Any:
    recipes = _engine("common.recipe")
    common = {"margin": choice[settings.MARGIN], "fp8_format": recipes.Format[choice[settings.FORMAT]]}
    history = (settings.AMAX_HISTORY_LEN, settings.AMAX_COMPUTE_ALGO)
    if not choice[settings.MXFP8]:
        return recipes.DelayedScaling(**common, **{option.spellings[0]: choice[option] for option in history})
    for option in history:
        if choice[option] != option.default:
            raise SettingError(f"{choice.options[option]} has no meaning for MXFP8, which keeps no history. Remove it.")
    return recipes.MXFP8BlockScaling(**common)


def has_transformer_engine_layers(model: nn.Module) -> bool:
    """Whether any layer is one of Transformer Engine's.

    Args:
        model: The model to search.
    """
    return any(map(_is_engine_layer, model.modules()))


def _is_engine_layer(module: nn.Module) -> bool:
    return any(kind.__module__.startswith(f"{_PACKAGE}.") for kind in type(module).__mro__)


def convert_model(
    model: nn.Module, to_transformer_engine: bool = True, _convert_linear: bool = True, _convert_ln: bool = True
) -> None:
    """Replace linear and layer-norm submodules by Transformer Engine's, or the reverse.

    The new layers hold the very same parameters, so optimizers and tied weights stay valid.

    Args:
        model: The model, which is changed in place.
        to_transformer_engine: False to go back to torch's layers.
        _convert_linear: Whether to replace linear layers.
        _convert_ln: Whether to replace layer norms.
    """
    engine = _engine()
    replace = _to_engine if to_transformer_engine else _to_torch
    made: dict[nn.Module, nn.Module | None] = {}
    for name, old in list(model.named_modules(remove_duplicate=False))[1:]:
        is_norm = isinstance(old, (nn.LayerNorm, engine.LayerNorm))
        if old not in made:
            made[old] = replace(engine, old) if (_convert_ln if is_norm else _convert_linear) else None
        new = made[old]
        if new is not None:
            for kind, parameter in old.named_parameters(recurse=False):
                setattr(new, kind, parameter)
            model.set_submodule(name, new.train(old.training))


def _to_engine(engine: Any, old: Any) -> nn.Module | None:
    new: nn.Module | None = None
    # A new layer would lose the hooks, which tensor parallelism, for one, depends on.
    if has_forward_hooks(old):
        return None
    if fits_fp8_kernels(old):
        new = engine.Linear(
            old.in_features,
            old.out_features,
            bias=old.bias is not None,
            init_method=_leave_empty,
            params_dtype=old.weight.dtype,
            device=old.weight.device,
        )
    elif type(old) is nn.LayerNorm and old.bias is not None:
        new = engine.LayerNorm(old.normalized_shape, old.eps, params_dtype=old.weight.dtype, device=old.weight.device)
    return new


def _leave_empty(weight: torch.Tensor) -> None:
    """The weight is about to be replaced, and drawing one would move the random generator."""


def _to_torch(engine: Any, old: Any) -> nn.Module | None:
    if type(old) is engine.Linear:
        return nn.Linear(old.in_features, old.out_features, bias=old.use_bias, device="meta")
    if type(old) is engine.LayerNorm and not old.zero_centered_gamma:
        return nn.LayerNorm(old.weight.shape, old.eps, device="meta")
    return None


class FP8Forward(ForwardWrapper):
    """Calls a model's forward under Transformer Engine's autocast."""

    def __init__(self, function: Callable[..., Any], model: nn.Module, recipe: Any, during_eval: bool) -> None:
        super().__init__(function)
        self.model, self.recipe, self.during_eval = model, recipe, during_eval

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _autocast(self.model, self.recipe, self.during_eval):
            return self.__wrapped__(*args, **kwargs)


def _autocast(model: nn.Module, recipe: Any, during_eval: bool) -> Any:
    return _engine().autocast(enabled=during_eval or model.training, recipe=recipe)


def contextual_fp8_autocast(
    model_forward: Callable[..., Any], fp8_recipe: Any, use_during_eval: bool = False
) -> Callable[..., Any]:
    """A method, to be bound to the model, that calls `model_forward` in FP8 while the model is in training mode.

    Args:
        model_forward: The model's present `forward`.
        fp8_recipe: One of Transformer Engine's recipe objects.
        use_during_eval: Whether to compute in FP8 in evaluation mode too.
    """

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _autocast(self, fp8_recipe, use_during_eval):
            return model_forward(*args, **kwargs)

    vars(forward)["__wrapped__"] = model_forward
    return forward


def apply_fp8_autowrap(model: nn.Module, fp8_recipe_handler: TERecipeKwargs | None) -> nn.Module:
    """Make the model's forward pass run under Transformer Engine's autocast, and return the model.

    Args:
        model: The model, which is changed in place.
        fp8_recipe_handler: The recipe's options, or None for the launcher's settings.
    """
    choice = settle_fp8(MIXED_PRECISION.resolve("fp8"), [fp8_recipe_handler or TERecipeKwargs()])
    wrap_forward(model, FP8Forward, model, build_recipe(choice), choice[settings.DURING_EVAL])
    return model
