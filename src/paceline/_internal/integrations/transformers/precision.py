"""What training arguments and their `accelerator_config` together say about precision and handlers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from transformers import trainer_pt_utils

from paceline._internal.core.kwargs_handlers import KwargsHandler, find_handler
from paceline._internal.core.settings.training import MIXED_PRECISION
from paceline._internal.integrations.transformers.config import ADDED_KEYS, AcceleratorConfig
from paceline._internal.precision.fp8.recipes import RecipeKwargs, settle_fp8
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.ddp.strategy import DistributedDataParallelKwargs

_DDP_OPTIONS = ("find_unused_parameters", "bucket_cap_mb", "broadcast_buffers", "static_graph")


def config_of(args: Any) -> AcceleratorConfig:
    """The added options. transformers' own config has them only if they were assigned to it afterwards."""
    config = args.accelerator_config
    if isinstance(config, AcceleratorConfig):
        return config
    assigned = vars(config) if type(config) is trainer_pt_utils.AcceleratorConfig else {}
    return AcceleratorConfig(**{key: assigned.get(key) for key in ADDED_KEYS})


def precision_of(args: Any) -> str:
    """`fp16` or `bf16` in the arguments, then the config, then the launcher. `bf16` is no objection to FP8."""
    asked = _asked_of(args)
    return "fp16" if args.fp16 else "bf16" if args.bf16 and asked != "fp8" else asked


def _asked_of(args: Any) -> str:
    launched = settle_fp8(MIXED_PRECISION.resolve()).mode.value
    # transformers derives this attribute, and some tools write it.
    derived: str = getattr(args, "mixed_precision", launched)
    return config_of(args).precision() or (launched if launched == "fp8" else derived)


def precision_arguments(args: Any, trainers_handlers: Iterable[KwargsHandler] = ()) -> dict[str, Any]:
    """`mixed_precision`, `fp8_config` and `kwargs_handlers` for an Accelerator."""
    config, mode = config_of(args), precision_of(args)
    if mode == "fp16" and config.precision() == "fp8":
        warn("FP8 is off, because fp16=True in the training arguments wins over accelerator_config. Use bf16=True.")
    elif config.precision() not in (None, mode):
        warn(
            f"{mode}=True in the training arguments wins over mixed_precision={config.precision()!r} in "
            f"accelerator_config. Some subclasses set it by default: to follow the config, pass {mode}=False."
        )
    own = [each for each in config.kwargs_handlers or () if mode == "fp8" or not isinstance(each, RecipeKwargs)]
    ddp = ddp_handler_of(args, find_handler(trainers_handlers, DistributedDataParallelKwargs))
    return {
        "mixed_precision": mode,
        "fp8_config": config.fp8_config if mode == "fp8" else None,
        "kwargs_handlers": overlay(overlay(trainers_handlers, own), [ddp]),
    }


def ddp_handler_of(args: Any, trainers: DistributedDataParallelKwargs | None) -> DistributedDataParallelKwargs:
    """Trainer's own choices, then the config's handler, then the `ddp_*` arguments. The later ones win."""
    layers = trainers, find_handler(config_of(args).kwargs_handlers or (), DistributedDataParallelKwargs)
    ddp = {name: getattr(each, name) for each in layers if each for name in vars(each) if each.was_chosen(name)}
    ddp |= {name: value for name in _DDP_OPTIONS if (value := getattr(args, f"ddp_{name}", None)) is not None}
    return DistributedDataParallelKwargs(**ddp)


def overlay(handlers: Iterable[KwargsHandler], stronger: Iterable[KwargsHandler]) -> list[KwargsHandler]:
    """Both, with each of `stronger` replacing the one of its kind."""
    stronger = list(stronger)
    replaced = {type(each) for each in stronger}
    return [*(each for each in handlers if type(each) not in replaced), *stronger]
