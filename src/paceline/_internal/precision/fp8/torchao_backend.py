"""FP8 linear layers from torchao."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.packages import require
from paceline._internal.core.settings import fp8 as settings
from paceline._internal.core.torch_private.dtensor import is_dtensor, local_tensor
from paceline._internal.precision.fp8.module_filter import choose_linear_layers
from paceline._internal.runtime.process import warn

_ADDED = "_paceline_fp8_attributes"


def has_fp8_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip:  # The MI300 and MI350 series, and RDNA 4.
        return capability in ((9, 4), (9, 5)) or capability >= (12, 0)
    return capability >= (8, 9)


def check_cuda_fp8_capability() -> bool:
    """Whether the current GPU has FP8 kernels. Asking initialises CUDA."""
    return torch.cuda.is_available() and has_fp8_kernels(torch.device("cuda"))


class TorchaoLayers:
    def __init__(self, choice: settings.FP8Choice, device: torch.device) -> None:
        if device.type == "mps":
            raise UnsupportedError(f"{choice.mode} needs 8-bit float types, and MPS has none. Use bf16.")
        self.config = _linear_config(choice)
        self._filter = choice.module_filter
        if not has_fp8_kernels(device):
            self.config = dataclasses.replace(self.config, emulate=True)
            warn(
                f"{device} has no FP8 kernels, so FP8 is emulated. That is for checking numerics, and is not faster "
                "than bf16."
            )

    def convert(self, model: nn.Module) -> None:
        for layer in choose_linear_layers(model, self._filter, has_ao_layers).values():
            _convert(layer, self.config)

    def gather_in_fp8(self, model: nn.Module, modules: Iterable[nn.Module], shards: int) -> None:
        if shards == 1 or not self.config.enable_fsdp_float8_all_gather:
            return
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        for layer in modules:
            if not isinstance(layer, nn.Linear) or _ADDED not in vars(layer) or type(layer.weight) is not nn.Parameter:
                continue
            # FSDP cannot pad a weight that it gathers through an extension, and a tied one has other users.
            if layer.out_features % shards == 0 and uses[id(layer.weight)] == 1:
                layer.weight = _torchaos_twin(layer, self.config).weight
                layer.register_state_dict_post_hook(_save_plain_weight)
                del vars(layer)[_ADDED]  # A plain layer could not use this weight.


def has_ao_layers(model: nn.Module) -> bool:
    """Whether any layer is one of torchao's FP8 layers.

    Args:
        model: The model to search.
    """
    return any(kind.__name__ == "Float8Linear" for module in model.modules() for kind in type(module).__mro__)


def convert_model_to_fp8_ao(
    model: nn.Module, config: Any = None, module_filter_func: Callable[..., bool] | None = None
) -> None:
    """Turn linear layers into torchao's FP8 layers.

    Args:
        model: The model, which is changed in place.
        config: A `Float8LinearConfig`. By default it is torchao's default one.
        module_filter_func: Given a linear layer and its name, says whether to convert it. By default the first and the
            last stay as they are.
    """
    config = config or require("torchao.float8", "FP8").Float8LinearConfig()
    for layer in choose_linear_layers(model, module_filter_func, has_ao_layers).values():
        _convert(layer, config)


def restore_linear_layers(model: nn.Module) -> None:
    """Undo Paceline's conversion, for a model that is prepared again in another precision."""
    for layer in model.modules():
        # FSDP may have derived a class from the layer's.
        if _ADDED in vars(layer) and type(layer).__name__ == "Float8Linear":
            for name in vars(layer).pop(_ADDED):
                delattr(layer, name)
            # A layer that was compiled as a region would go on calling the old class's method.
            if getattr(vars(layer).get("forward"), "__func__", None) is type(layer).forward:
                del layer.forward
            layer.__class__ = nn.Linear


def _linear_config(choice: settings.FP8Choice) -> Any:
    float8 = require("torchao.float8.config", "FP8")
    given = choice[settings.CONFIG]
    overrides = {option.spellings[0]: choice[option] for option in (settings.PAD_INNER_DIM, settings.ALL_GATHER)}
    try:
        if given is None:
            recipe = choice[settings.RECIPE_NAME] or "tensorwise"
            config = float8.Float8LinearConfig.from_recipe_name(recipe)
            config = dataclasses.replace(
                config, pad_inner_dim=True, enable_fsdp_float8_all_gather=recipe == "tensorwise"
            )
        elif isinstance(given, Mapping):
            config = float8.Float8LinearConfig(**{name: _field(float8, name, value) for name, value in given.items()})
        elif isinstance(given, float8.Float8LinearConfig):
            config = given
        else:
            raise SettingError(f"The FP8 config is a {type(given).__name__}. Pass a Float8LinearConfig or a mapping.")
        return dataclasses.replace(config, **{name: value for name, value in overrides.items() if value is not None})
    except AssertionError as error:  # torchao's way of refusing a combination.
        raise SettingError(f"torchao refuses {choice.options[settings.CONFIG]}: {error}.") from None


def _field(float8: Any, name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if name.startswith("gemm_"):
        return float8.Float8GemmConfig(**value)
    readers = {
        "scaling_type": float8.ScalingType,
        "scaling_granularity": float8.ScalingGranularity,
        "target_dtype": lambda dtype: getattr(torch, dtype),
    }
    return float8.CastConfig(**{key: readers[key](each) for key, each in value.items()})


def _torchaos_twin(layer: nn.Linear, config: Any) -> Any:
    stand_in = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    stand_in.weight = nn.Parameter(layer.weight.detach(), layer.weight.requires_grad)
    return require("torchao.float8", "FP8").convert_to_float8_training(stand_in, config=config)


def _convert(layer: nn.Linear, config: Any) -> None:
    """torchao builds a new layer. Changing the old one instead keeps its hooks, and all references to it, valid."""
    from paceline._internal.precision.fp8.float8_linear import Float8Linear

    twin = _torchaos_twin(layer, dataclasses.replace(config, enable_fsdp_float8_all_gather=False))
    added = {name: value for name, value in vars(twin).items() if name not in vars(layer)} | {"config": config}
    layer.__class__ = Float8Linear
    vars(layer).update(added | {_ADDED: list(added)})


def _save_plain_weight(layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Files must not hold torchao's tensor type. The plain tensor shares memory, so loading in place works."""
    weight = state[f"{prefix}weight"]
    local = local_tensor(weight.detach())
    plain = getattr(local, "_tensor", local)
    if is_dtensor(weight):
        plain = weight.from_local(
            plain, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )
    state[f"{prefix}weight"] = plain
