"""Settings of DeepSpeed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paceline._internal.core.settings.fsdp import class_names
from paceline._internal.core.settings.parsers import boolean, choice, integer, number, text
from paceline._internal.core.settings.setting import Setting


def _or_auto(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def parse_or_auto(value: Any) -> Any:
        try:
            return "auto" if text(value).lower() == "auto" else parse(value)
        except ValueError as error:
            raise ValueError(f"auto, or {error}") from None

    return parse_or_auto


def _offload_device(value: Any) -> str:
    return choice("none", "cpu", "nvme")("none" if value is False else value)


def _no_remote_start(value: Any) -> None:
    raise ValueError(
        "left out: Paceline starts processes on this node only. Run it on each, with --num_machines and "
        "--machine_rank, and choose devices with --gpu_ids"
    )


def _deepspeed(name: str, parse: Any, help: str, env: str | None = None, flag: bool = True) -> Setting[Any]:
    env = env or f"ACCELERATE_DEEPSPEED_{name.removeprefix('deepspeed_').upper()}"
    return Setting(name, parse, None, help, "DeepSpeed", env, "deepspeed_config", flag=flag)


CONFIG_FILE = _deepspeed("deepspeed_config_file", text, "DeepSpeed's own JSON config.")
ZERO_STAGE = _deepspeed("zero_stage", integer(0, 3), "0, 1, 2 or 3. Default: 2.")
ACCUMULATION_STEPS = _deepspeed(
    "gradient_accumulation_steps", _or_auto(integer(1)), "Batches per optimizer step, or auto.", flag=False
)
GRADIENT_CLIPPING = _deepspeed(
    "gradient_clipping", _or_auto(number(0)), "The gradient norm to clip to.", env="ACCELERATE_GRADIENT_CLIPPING"
)
OFFLOAD_OPTIMIZER_DEVICE = _deepspeed("offload_optimizer_device", _offload_device, "none, cpu or nvme.")
OFFLOAD_PARAM_DEVICE = _deepspeed("offload_param_device", _offload_device, "none, cpu or nvme. For stage 3.")
OFFLOAD_OPTIMIZER_NVME_PATH = _deepspeed("offload_optimizer_nvme_path", text, "The folder for optimizer state.")
OFFLOAD_PARAM_NVME_PATH = _deepspeed("offload_param_nvme_path", text, "The folder for weights.")
ZERO3_INIT_FLAG = _deepspeed(
    "zero3_init_flag",
    boolean,
    "Let transformers shard a model while it loads. Default: at stage 3.",
    env="ACCELERATE_DEEPSPEED_ZERO3_INIT",
)
ZERO3_SAVE_16BIT_MODEL = _deepspeed("zero3_save_16bit_model", boolean, "Let the engine's save_16bit_model gather.")
MOE_LAYER_CLS_NAMES = _deepspeed(
    "deepspeed_moe_layer_cls_names", class_names, "Mixture-of-experts classes that stage 3 gathers whole."
)
MULTINODE_LAUNCHER = _deepspeed(
    "deepspeed_multinode_launcher",
    lambda value: text(value) if text(value) in ("standard", "nossh") else _no_remote_start(value),
    "standard or nossh: the launcher is run on each node.",
)
HOSTFILE = _deepspeed("deepspeed_hostfile", _no_remote_start, "Not supported: run the launcher on each node.")
INCLUSION_FILTER = _deepspeed("deepspeed_inclusion_filter", _no_remote_start, "Not supported: use --gpu_ids.")
EXCLUSION_FILTER = _deepspeed("deepspeed_exclusion_filter", _no_remote_start, "Not supported: use --gpu_ids.")
