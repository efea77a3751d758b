"""DeepSpeed."""

from paceline._internal.accelerator.engine_guards import deepspeed_required
from paceline._internal.accelerator.state_plugins import get_active_deepspeed_plugin
from paceline._internal.strategies.deepspeed.config import HfDeepSpeedConfig
from paceline._internal.strategies.deepspeed.engine import DeepSpeedEngineWrapper
from paceline._internal.strategies.deepspeed.plugin import DeepSpeedPlugin
from paceline._internal.strategies.deepspeed.wrappers import (
    DeepSpeedOptimizerWrapper,
    DeepSpeedSchedulerWrapper,
    DummyOptim,
    DummyScheduler,
)

__all__ = [
    "DeepSpeedEngineWrapper",
    "DeepSpeedOptimizerWrapper",
    "DeepSpeedPlugin",
    "DeepSpeedSchedulerWrapper",
    "DummyOptim",
    "DummyScheduler",
    "HfDeepSpeedConfig",
    "deepspeed_required",
    "get_active_deepspeed_plugin",
]
