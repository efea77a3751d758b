"""The part of `AcceleratorState` that shows the sharding plugins."""

from __future__ import annotations

from typing import Any

from paceline._internal.core.errors import SettingError
from paceline._internal.runtime import process
from paceline._internal.strategies.base import StrategyOptions
from paceline._internal.strategies.deepspeed.plugin import DeepSpeedPlugin
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin
from paceline._internal.strategies.parallelism_config import ParallelismConfig


class PluginView:
    _options: StrategyOptions

    @property
    def fsdp_plugin(self) -> FullyShardedDataParallelPlugin | None:
        return self._options.fsdp_plugin

    @property
    def deepspeed_plugin(self) -> DeepSpeedPlugin | None:
        """The plugin that `prepare` uses now."""
        return self._options.deepspeed_plugin

    @property
    def deepspeed_plugins(self) -> DeepSpeedPlugin | dict[str, DeepSpeedPlugin] | None:
        return self._options.deepspeed_plugins

    @property
    def parallelism_config(self) -> ParallelismConfig | None:
        return self._options.parallelism_config

    @property
    def device_mesh(self) -> Any:
        """The `DeviceMesh` of `parallelism_config`, if there is one."""
        layout = self.parallelism_config
        return None if layout is None else layout.mesh(process.current()).device_mesh

    @property
    def is_fsdp2(self) -> bool:
        return self.fsdp_plugin is not None

    def get_deepspeed_plugin(self, name: str) -> DeepSpeedPlugin:
        """One of the plugins that were passed as a dict.

        Args:
            name: Its key in that dict.
        """
        return self._options.named_deepspeed_plugin(name)

    def select_deepspeed_plugin(self, name: str | None = None) -> None:
        """Make `prepare` use another of the plugins from now on.

        Args:
            name: Its key in the dict of plugins.
        """
        self._options.select_deepspeed_plugin(self._options.named_deepspeed_plugin(name))


def get_active_deepspeed_plugin(state: PluginView) -> DeepSpeedPlugin:
    """The plugin that `prepare` uses now.

    Args:
        state: An Accelerator's `state`.
    """
    if state.deepspeed_plugin is None:
        raise SettingError("This run does not use DeepSpeed. Pass a deepspeed_plugin, or launch with --use_deepspeed.")
    return state.deepspeed_plugin
