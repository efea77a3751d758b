"""FP8, mixed precision and compilation."""

from paceline._internal.accelerator.engine_guards import torchao_required
from paceline._internal.accelerator.state_precision import get_grad_scaler, get_mixed_precision_context_manager
from paceline._internal.precision.fp8.module_filter import (
    filter_first_and_last_linear_layers,
    filter_linear_layers,
    find_first_last_linear_layers,
)
from paceline._internal.precision.fp8.recipes import (
    AORecipeKwargs,
    FP8BackendType,
    FP8RecipeKwargs,
    MSAMPRecipeKwargs,
    TERecipeKwargs,
)
from paceline._internal.precision.fp8.torchao_backend import convert_model_to_fp8_ao, has_ao_layers
from paceline._internal.precision.fp8.transformer_engine_backend import (
    apply_fp8_autowrap,
    contextual_fp8_autocast,
    convert_model,
    has_transformer_engine_layers,
)
from paceline._internal.strategies.regional_compilation import (
    compile_regions,
    get_module_children_bottom_up,
    has_compiled_regions,
)

__all__ = [
    "AORecipeKwargs",
    "FP8BackendType",
    "FP8RecipeKwargs",
    "MSAMPRecipeKwargs",
    "TERecipeKwargs",
    "apply_fp8_autowrap",
    "compile_regions",
    "contextual_fp8_autocast",
    "convert_model",
    "convert_model_to_fp8_ao",
    "filter_first_and_last_linear_layers",
    "filter_linear_layers",
    "find_first_last_linear_layers",
    "get_grad_scaler",
    "get_mixed_precision_context_manager",
    "get_module_children_bottom_up",
    "has_ao_layers",
    "has_compiled_regions",
    "has_transformer_engine_layers",
    "torchao_required",
]
