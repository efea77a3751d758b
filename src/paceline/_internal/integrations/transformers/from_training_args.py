"""An Accelerator for a loop of the user's own, from `TrainingArguments`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from transformers import TrainingArguments

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.core.enums import LoggerType
from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.kwargs_handlers import DataLoaderConfiguration, GradientAccumulationPlugin
from paceline._internal.core.settings import conflict
from paceline._internal.core.settings.training import GLOBAL_BATCH_SIZE, MIXED_PRECISION
from paceline._internal.integrations.transformers.precision import overlay, precision_arguments
from paceline._internal.precision.fp8.recipes import RecipeKwargs
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.compilation import TorchDynamoPlugin
from paceline._internal.strategies.deepspeed.plugin import DeepSpeedPlugin
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin

_LOADER_OPTIONS = ("split_batches", "dispatch_batches", "even_batches", "use_seedable_sampler", "non_blocking")
# An override of the first kind says the same thing as the second, and an Accelerator takes only one of them.
_REPLACES = {"dynamo_backend": "dynamo_plugin", "deepspeed_plugins": "deepspeed_plugin"}


def create_accelerator(args: TrainingArguments, **overrides: Any) -> Accelerator:
    """An Accelerator set up as Trainer would set up its own, except that `accumulate` does the accumulation.

    Args:
        args: The training arguments.
        **overrides: Arguments of `Accelerator`, which win over `args`. Each of `kwargs_handlers` replaces the handler
            of its kind.
    """
    config = args.accelerator_config
    precision = _precision(args, overrides)
    arguments = {
        "cpu": args.use_cpu,
        "project_dir": args.output_dir,
        "dataloader_config": DataLoaderConfiguration(
            data_seed=args.data_seed, **{name: getattr(config, name) for name in _LOADER_OPTIONS}
        ),
        "dynamo_plugin": TorchDynamoPlugin(backend=args.torch_compile_backend, mode=args.torch_compile_mode),
        "parallelism_config": getattr(args, "parallelism_config", None),
        "deepspeed_plugin": args.deepspeed_plugin,
    }
    for override, replaced in _REPLACES.items():
        if override in overrides:
            del arguments[replaced]
    builders: dict[str, Callable[[], Any]] = {
        "gradient_accumulation_plugin": lambda: _accumulation(args, overrides),
        "log_with": lambda: _trackers(args),
        "fsdp_plugin": lambda: _fsdp_plugin(args) if args.fsdp else None,
    }
    arguments |= {name: build() for name, build in builders.items() if name not in overrides}
    arguments |= overrides | precision
    arguments.pop("kwarg_handlers", None)
    _check_plugins_are_ours(arguments)
    if arguments.get("deepspeed_plugin") is args.deepspeed_plugin is not None:
        arguments["deepspeed_plugin"] = _filled_deepspeed_plugin(args, arguments)
    accelerator = Accelerator(**arguments)
    _check_activation_checkpointing(args, accelerator.state.fsdp_plugin)
    return accelerator


def _precision(args: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    found = precision_arguments(args)
    handlers = [*(overrides.get("kwargs_handlers") or ()), *(overrides.get("kwarg_handlers") or ())]
    brings_recipe = bool(overrides.get("fp8_config")) or any(isinstance(each, RecipeKwargs) for each in handlers)
    mode = overrides.get("mixed_precision") or ("fp8" if brings_recipe else found["mixed_precision"])
    mode = MIXED_PRECISION.resolve(mode).value
    if brings_recipe or mode != "fp8":
        found["fp8_config"] = overrides.get("fp8_config")
        found["kwargs_handlers"] = [each for each in found["kwargs_handlers"] if not isinstance(each, RecipeKwargs)]
    return found | {"mixed_precision": mode, "kwargs_handlers": overlay(found["kwargs_handlers"], handlers)}


def _accumulation(args: Any, overrides: dict[str, Any]) -> GradientAccumulationPlugin:
    options = dict(args.accelerator_config.gradient_accumulation_kwargs or {})
    in_arguments = args.gradient_accumulation_steps
    if "num_steps" in options and in_arguments > 1:
        raise conflict(
            f"num_steps={options['num_steps']} in accelerator_config",
            f"gradient_accumulation_steps={in_arguments} in the training arguments",
            "Keep one of them.",
        )
    valid = list(GradientAccumulationPlugin().to_dict())
    for key in options.keys() - set(valid):
        raise SettingError(f"gradient_accumulation_kwargs has no key {key!r}. Its keys are {', '.join(valid)}.")
    steps = overrides.get("gradient_accumulation_steps", options.get("num_steps", in_arguments))
    follows_batch_size = steps == 1 and GLOBAL_BATCH_SIZE.resolve(overrides.get("global_batch_size")).value
    options["num_steps"] = None if follows_batch_size else steps
    return GradientAccumulationPlugin(**options)


def _fsdp_plugin(args: Any) -> FullyShardedDataParallelPlugin:
    options = getattr(args, "fsdp_plugin_args", None)
    if options is None:  # transformers 4 passes all other options through the environment.
        options = {"activation_checkpointing": args.fsdp_config.get("activation_checkpointing")}
    return FullyShardedDataParallelPlugin(**options)


def _trackers(args: Any) -> list[str] | None:
    names = [name for name in args.report_to or () if name is not None]
    trainers_own = [name for name in names if name not in LoggerType.list()]
    if trainers_own:
        warn(f"report_to names {', '.join(trainers_own)}, which only Trainer's callbacks serve. Nothing is sent there.")
    return [name for name in names if name not in trainers_own] or None


def _check_plugins_are_ours(arguments: dict[str, Any]) -> None:
    for name in ("deepspeed_plugin", "parallelism_config"):
        if type(arguments.get(name)).__module__.startswith("accelerate."):
            raise UsageError(
                f"The {name} of these arguments is Accelerate's, not Paceline's. Start the script with "
                "`paceline launch`, or call paceline.install() before any other import."
            )


def _filled_deepspeed_plugin(args: Any, arguments: dict[str, Any]) -> Any:
    """Fill "auto" values afresh, since the config and the overrides may differ from the arguments' own fields."""
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    plugin, mode, effective = args.deepspeed_plugin, arguments["mixed_precision"], copy.copy(args)
    effective.fp16, effective.bf16 = mode == "fp16", mode in ("bf16", "fp8")
    effective.gradient_accumulation_steps = arguments["gradient_accumulation_plugin"].num_steps or 1
    config = HfTrainerDeepSpeedConfig(args.deepspeed or plugin.hf_ds_config.config)
    config.trainer_config_process(effective)
    if args.max_steps > 0:
        config.fill_match("scheduler.params.total_num_steps", args.max_steps, "max_steps")
    if args.max_steps > 0 or args.warmup_steps >= 1:
        warmup = max(1, args.get_warmup_steps(args.max_steps))
        config.fill_match("scheduler.params.warmup_num_steps", warmup, "warmup_steps")
    if config.mismatches:
        differences = "\n".join(config.mismatches)
        raise SettingError(f'The DeepSpeed config contradicts the training arguments. Write "auto" for:\n{differences}')
    return DeepSpeedPlugin(hf_ds_config=config)


def _check_activation_checkpointing(args: Any, fsdp_plugin: Any) -> None:
    names = [name for name in ("activation_checkpointing", "gradient_checkpointing") if getattr(args, name, False)]
    if names and fsdp_plugin is not None and fsdp_plugin.activation_checkpointing:
        raise conflict("activation_checkpointing in FSDP", f"{names[0]}=True in the training arguments", "Keep FSDP's.")
