"""What the user asked of a strategy, in code or through the launcher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.kwargs_handlers import GradientAccumulationPlugin, KwargsHandler, find_handler
from paceline._internal.core.settings import Resolved, conflict
from paceline._internal.core.settings.sharding import SHARD_OPTIMIZER, USE_DEEPSPEED
from paceline._internal.strategies.deepspeed.plugin import CONFLICT_FIX, DeepSpeedPlugin
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin, announce_fsdp, fsdp_from_settings
from paceline._internal.strategies.parallelism_config import (
    ParallelismConfig,
    TorchTensorParallelPlugin,
    layout_from_settings,
)

_Handler = TypeVar("_Handler", bound=KwargsHandler)


@dataclass
class StrategyOptions:
    """What the user asked for. Callers change these objects after construction, so read them late.

    Attributes:
        deepspeed_plugins: One plugin, or several by name.
        deepspeed_plugin: The one of them that `prepare` uses now.
    """

    handlers: Sequence[KwargsHandler] = field(default_factory=list)
    fast_path: bool = True
    fsdp_plugin: FullyShardedDataParallelPlugin | None = None
    deepspeed_plugins: DeepSpeedPlugin | dict[str, DeepSpeedPlugin] | None = None
    deepspeed_plugin: DeepSpeedPlugin | None = None
    parallelism_config: ParallelismConfig | None = None
    shard_optimizer: Resolved[bool] = field(default_factory=SHARD_OPTIMIZER.resolve)
    torch_tp_plugin: TorchTensorParallelPlugin | None = None

    @classmethod
    def from_plugins(
        cls, deepspeed: Any, fsdp: Any, tensor_parallel: Any, megatron_lm: Any, parallelism_config: Any
    ) -> StrategyOptions:
        if megatron_lm is not None:
            raise UnsupportedError(
                "Megatron-LM (megatron_lm_plugin) is not supported. For the same layouts, pass "
                "parallelism_config=ParallelismConfig(tp_size=..., pp_size=..., ep_size=..., dp_shard_size=...)."
            )
        _check_kind("fsdp_plugin", fsdp, FullyShardedDataParallelPlugin)
        _check_kind("parallelism_config", parallelism_config, ParallelismConfig)
        _check_kind("torch_tp_plugin", tensor_parallel, TorchTensorParallelPlugin)
        if tensor_parallel is not None:
            parallelism_config = tensor_parallel._merged_with(parallelism_config)
        for each in deepspeed.values() if isinstance(deepspeed, Mapping) else [deepspeed]:
            _check_kind("deepspeed_plugin", each, DeepSpeedPlugin)
        options = cls(fsdp_plugin=fsdp, deepspeed_plugins=deepspeed, parallelism_config=parallelism_config)
        options.torch_tp_plugin = tensor_parallel
        if not (deepspeed or fsdp):
            options._follow_launcher()
        elif deepspeed and fsdp:
            raise conflict("deepspeed_plugin", "fsdp_plugin", "Both shard the model: pass one of them.")
        options.parallelism_config = parallelism_config or layout_from_settings()
        options._complete()
        return options

    def handler(self, kind: type[_Handler]) -> _Handler | None:
        return find_handler(self.handlers, kind)

    def named_deepspeed_plugin(self, name: str | None) -> DeepSpeedPlugin:
        plugins = self.deepspeed_plugins
        if not isinstance(plugins, Mapping):
            raise SettingError(f"There is no DeepSpeed plugin {name!r}. Pass a dict of them as deepspeed_plugins.")
        if name not in plugins:
            raise SettingError(f"There is no DeepSpeed plugin {name!r}. Use one of: {', '.join(map(str, plugins))}.")
        return plugins[str(name)]

    def select_deepspeed_plugin(self, plugin: DeepSpeedPlugin) -> None:
        if self.deepspeed_plugin is not None:
            self.deepspeed_plugin.unselect()
        self.deepspeed_plugin = plugin
        plugin.select(_from_accelerator_state=True)

    def agreed_precision(self, mode: Resolved[str]) -> Resolved[str]:
        """The Accelerator's precision, which a DeepSpeed config decides if nothing else does."""
        plugin = self.deepspeed_plugin
        if plugin is None:
            return mode
        theirs = plugin.configured_precision()
        if theirs is not None and (not mode.is_given or (plugin.is_from_trainer and mode.value == "no")):
            mode = replace(mode, value=theirs, source=plugin.source_of(f"{theirs}.enabled"), is_given=True)
        plugin.follow_precision(mode)
        return mode

    def agreed_accumulation(self, steps: Resolved[int], plugin: GradientAccumulationPlugin | None) -> Resolved[int]:
        """The Accelerator's accumulation, likewise. A `plugin` of one step says that the caller counts batches."""
        theirs = self.deepspeed_plugin and self.deepspeed_plugin.get_value("gradient_accumulation_steps", "auto")
        if self.deepspeed_plugin is None or theirs == "auto" or (plugin is not None and plugin.num_steps == 1):
            return steps
        source = self.deepspeed_plugin.source_of("gradient_accumulation_steps")
        configured = replace(steps.setting.resolve(theirs), source=source)
        if steps.is_given and steps.value != configured.value:
            raise conflict(steps, configured, CONFLICT_FIX)
        return configured

    def _follow_launcher(self) -> None:
        fsdp, deepspeed = fsdp_from_settings(), USE_DEEPSPEED.resolve()
        if fsdp.value and deepspeed.value:
            raise conflict(fsdp, deepspeed, "Both shard the model: keep one of them.")
        self.fsdp_plugin = FullyShardedDataParallelPlugin() if fsdp.value else None
        self.deepspeed_plugins = DeepSpeedPlugin() if deepspeed.value else None

    def _complete(self) -> None:
        plugins, layout = self.deepspeed_plugins, self.parallelism_config
        if plugins:
            self.deepspeed_plugin = next(iter(plugins.values())) if isinstance(plugins, Mapping) else plugins
        elif self.fsdp_plugin is not None:
            announce_fsdp()
        elif layout is not None and layout.needs_fsdp:
            self.fsdp_plugin = FullyShardedDataParallelPlugin()


def _check_kind(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise SettingError(f"{name} is a {type(value).__name__}, but it must be a {kind.__name__}.")
