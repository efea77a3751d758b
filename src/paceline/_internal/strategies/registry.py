"""Choosing the strategy."""

from __future__ import annotations

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import conflict
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.base import Strategy, StrategyOptions
from paceline._internal.strategies.ddp.strategy import DDPStrategy


def select_strategy(process: DistributedContext, precision: Precision, options: StrategyOptions) -> Strategy:
    if options.shard_optimizer.value:
        _require_plain_ddp(process, options)
    if process.device.type == "xla":
        from paceline._internal.strategies.xla.strategy import XLAStrategy

        return XLAStrategy(process, precision, options)
    layout = options.parallelism_config
    if options.deepspeed_plugin is not None:
        from paceline._internal.strategies.deepspeed.strategy import DeepSpeedStrategy

        return DeepSpeedStrategy(process, precision, options)
    if layout is not None:
        if layout.sp_enabled:
            raise SettingError(f"sp_size={layout.sp_size} needs DeepSpeed. Use it, or use cp_size, which needs none.")
        layout.mesh(process)
    if options.fsdp_plugin is not None or (layout is not None and layout.tp_enabled):
        from paceline._internal.strategies.fsdp.strategy import FSDPStrategy

        return FSDPStrategy(process, precision, options)
    if options.shard_optimizer.value and process.place.size > 1:
        from paceline._internal.strategies.ddp.zero1_strategy import ZeRO1Strategy

        return ZeRO1Strategy(process, precision, options)
    return (DDPStrategy if process.place.size > 1 else Strategy)(process, precision, options)


def _require_plain_ddp(process: DistributedContext, options: StrategyOptions) -> None:
    layout = options.parallelism_config
    others = {
        "XLA": process.device.type == "xla",
        "DeepSpeed": options.deepspeed_plugin is not None,
        "FSDP": options.fsdp_plugin is not None,
        "tensor parallelism": layout is not None and layout.tp_enabled,
    }
    for name, is_used in others.items():
        if is_used:
            cure = "It is an option of DDP: remove it. FSDP and ZeRO divide the optimizer's state themselves."
            raise conflict(options.shard_optimizer, name, cure)
