"""Choosing the strategy."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import conflict
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.base import Strategy, StrategyOptions
from paceline._internal.strategies.custom import CustomStrategy, CustomStrategyAdapter, check_custom_strategy
from paceline._internal.strategies.ddp.strategy import DistributedDataParallelKwargs


class _Entry(NamedTuple):
    """`path` leads to the class from this package. It is imported only when chosen, since some take seconds."""

    name: str
    path: str
    is_chosen: Callable[[DistributedContext, StrategyOptions], bool]


# The first that is chosen runs.
_OTHER_THAN_DDP = (
    _Entry("XLA", "xla.strategy:XLAStrategy", lambda process, _: process.device.type == "xla"),
    _Entry("DeepSpeed", "deepspeed.strategy:DeepSpeedStrategy", lambda _, asked: asked.deepspeed_plugin is not None),
    _Entry(
        "pipeline parallelism",
        "pipeline.strategy:PipelineStrategy",
        lambda _, asked: asked.parallelism_config is not None and asked.parallelism_config.pp_enabled,
    ),
    _Entry("FSDP", "fsdp.strategy:FSDPStrategy", lambda _, asked: asked.fsdp_plugin is not None),
    _Entry(
        "tensor parallelism",
        "fsdp.strategy:FSDPStrategy",
        lambda _, asked: asked.parallelism_config is not None and asked.parallelism_config.tp_enabled,
    ),
)
_STRATEGIES = (
    *_OTHER_THAN_DDP,
    _Entry("one process", "base:Strategy", lambda process, _: process.rank_info.size == 1),
    _Entry("ZeRO-1", "ddp.zero1_strategy:ZeRO1Strategy", lambda _, asked: asked.shard_optimizer.value),
    _Entry("DDP", "ddp.strategy:DDPStrategy", lambda *_: True),
)


def select_strategy(
    process: DistributedContext, precision: Precision, options: StrategyOptions, custom: CustomStrategy | None = None
) -> Strategy:
    entry = next(each for each in _STRATEGIES if each.is_chosen(process, options))
    if custom is not None:
        check_custom_strategy(custom)
        _refuse_beside(custom, entry, precision, options)
        return CustomStrategyAdapter(process, precision, options, custom)
    if options.shard_optimizer.value and entry in _OTHER_THAN_DDP:
        fix = "It is an option of DDP: remove it. FSDP and ZeRO shard the optimizer's state themselves."
        raise conflict(options.shard_optimizer, entry.name, fix)
    layout = options.parallelism_config
    if layout is not None and entry.name not in ("XLA", "DeepSpeed"):
        if layout.sp_enabled:
            raise SettingError(f"sp_size={layout.sp_size} needs DeepSpeed. Use it, or use cp_size, which needs none.")
        layout.mesh(process)
    strategy: Strategy = pkgutil.resolve_name(f"{__package__}.{entry.path}")(process, precision, options)
    return strategy


def _refuse_beside(custom: CustomStrategy, entry: _Entry, precision: Precision, options: StrategyOptions) -> None:
    """Whatever else decides how gradients are reduced would be ignored."""
    others = {
        entry.name: entry in _OTHER_THAN_DDP,
        "parallelism_config": options.parallelism_config is not None,
        str(options.shard_optimizer): options.shard_optimizer.value,
        "DistributedDataParallelKwargs": options.handler(DistributedDataParallelKwargs) is not None,
        "an FP8 level that sends gradients in 8 bits": precision.reduces_in_8_bits,
    }
    for name, is_used in others.items():
        if is_used:
            fix = "Both decide how the ranks work together: remove one, from the code, the flags or the config file."
            raise conflict(f"strategy={type(custom).__name__}", name, fix)
