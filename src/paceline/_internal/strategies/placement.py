"""Models that arrive with their own idea of where they live: spread over devices, offloaded or quantised."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from paceline._internal.bigmodel.devices import DISK, as_device
from paceline._internal.bigmodel.errors import listing
from paceline._internal.bigmodel.hooks.align_devices import AlignDevicesHook, is_offloaded
from paceline._internal.bigmodel.hooks.base import hooks_of
from paceline._internal.bigmodel.quantized_weights import is_quantized
from paceline._internal.core.errors import SettingError
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.base import Strategy


def has_device_map(model: nn.Module) -> bool:
    return any(len(_device_map_of(module)) > 1 for module in model.modules())


def check_placement(model: nn.Module, strategy: Strategy, evaluation_mode: bool) -> bool:
    """Whether `prepare` may move the model. Raises if it cannot be trained where it is."""
    offloaded = is_offloaded(model)
    places = {
        device if device == DISK else as_device(device)
        for module in model.modules()
        for device in _device_map_of(module).values()
    }
    quantized = [each for each in model.parameters() if is_quantized(each)]
    if not evaluation_mode:
        _check_trainable(model, strategy, offloaded, is_spread=len(places) > 1)
    if strategy.state_layout == "replicated" and strategy.process.world.size > 1 and not evaluation_mode:
        elsewhere = {str(each.device) for each in quantized if each.device != as_device(strategy.process.device)}
        if elsewhere and any(each.requires_grad for each in model.parameters()):
            raise SettingError(
                f"This process trains on {strategy.process.device}, but its quantised model is on "
                f'{listing(elsewhere)}. Load it with device_map={{"": accelerator.device}}.'
            )
    is_pinned = any(
        isinstance(hook, AlignDevicesHook) and hook.execution_device is not None
        for module in model.modules()
        for hook in hooks_of(module)
    )
    # bitsandbytes quantises a layer when it is first moved, so one that still has its full weights must move.
    is_placed = bool(quantized) and all(getattr(w, "bnb_quantized", not w.is_floating_point()) for w in quantized)
    return not (offloaded or len(places) > 1 or is_pinned or is_placed)


def check_optimizer(optimizer: Optimizer, models: Iterable[nn.Module]) -> None:
    """Raises if the optimizer is meant to train a quantised model as a whole, of which only scraps would change."""
    held = {id(each) for group in getattr(optimizer, "param_groups", ()) for each in group["params"]}
    for model in models:
        quantized = [name for name, each in model.named_parameters() if is_quantized(each) and id(each) in held]
        if not quantized or any(hasattr(module, "peft_config") for module in model.modules()):
            continue
        layers = {name.rpartition(".")[0] for name in quantized}
        others = [each for name, each in model.named_parameters() if name.rpartition(".")[0] not in layers]
        # Whoever froze some of the rest has chosen what to train.
        if all(each.requires_grad for each in others) or not any(each.requires_grad for each in others):
            raise _quantized_training_error(quantized)


def _check_trainable(model: nn.Module, strategy: Strategy, offloaded: bool, is_spread: bool) -> None:
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    quantized = [name for name, each in trainable.items() if is_quantized(each)]
    if quantized:
        raise _quantized_training_error(quantized)
    is_sharded = strategy.state_layout != "replicated"
    if (offloaded or is_spread) and (is_sharded or (trainable and strategy.process.world.size > 1)):
        raise SettingError(
            f"This model is {'offloaded' if offloaded else 'spread over devices by a device_map'}, so it cannot take "
            "part in distributed training. Load it without a device_map, and use FSDP if it is too big for one device. "
            "To only run it, use prepare_model(model, evaluation_mode=True)."
        )
    absent = [name for name, each in trainable.items() if each.is_meta]
    if offloaded and absent:
        warn(
            f"Offloaded weights do not train, but {listing(absent, 3)} ask for gradients. "
            "Freeze them with requires_grad_(False), or load the model without offloading."
        )


def _quantized_training_error(names: list[str]) -> SettingError:
    return SettingError(
        f"Quantised weights cannot be trained: {listing(names, 3)}. Add adapters with PEFT, as in "
        "get_peft_model(model, LoraConfig(...)), or give the optimizer only the parameters that require gradients."
    )


def _device_map_of(module: nn.Module) -> dict[str, str | int]:
    return vars(module).get("hf_device_map") or {}
