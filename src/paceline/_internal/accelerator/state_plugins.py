"""The part of `AcceleratorState` that shows the sharding plugins."""

from __future__ import annotations

from typing import Any

from paceline._internal.core.attributes import require_unchanged
from paceline._internal.core.errors import SettingError
from paceline._internal.precision.policy import AUTOCAST_DTYPES
from paceline._internal.runtime import process
from paceline._internal.strategies.base import StrategyOptions
from paceline._internal.strategies.deepspeed.plugin import DeepSpeedPlugin
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin
from paceline._internal.strategies.parallelism_config import ParallelismConfig, TorchTensorParallelPlugin

FIXED_PLUGINS = {
    name: f"Pass Accelerator({argument}=...), or change the fields of the one that is there."
    for name, argument in {
        "deepspeed_plugin": "deepspeed_plugin",
        "deepspeed_plugins": "deepspeed_plugins",
        "parallelism_config": "parallelism_config",
        "torch_tp_plugin": "parallelism_config",
        "megatron_lm_plugin": "parallelism_config",
    }.items()
} | {
    "device_mesh": (
        "Paceline builds the mesh itself. Give its sizes, as in Accelerator(parallelism_config=ParallelismConfig("
        "dp_shard_size=..., tp_size=...)), and read it from accelerator.torch_device_mesh."
    )
}


class PluginView:
    _options: StrategyOptions
    _mixed_precision: str
    megatron_lm_plugin = None

    @property
    def fsdp_plugin(self) -> FullyShardedDataParallelPlugin | None:
        return self._options.fsdp_plugin

    @fsdp_plugin.setter
    def fsdp_plugin(self, plugin: FullyShardedDataParallelPlugin | None) -> None:
        if self.fsdp_plugin is not None and isinstance(plugin, FullyShardedDataParallelPlugin):
            plugin.follow_precision(AUTOCAST_DTYPES.get(self._mixed_precision))
            self._options.fsdp_plugin = plugin
        else:
            require_unchanged(self, "fsdp_plugin", plugin, "Accelerator(fsdp_plugin=...) decides whether FSDP is used.")

    @property
    def torch_tp_plugin(self) -> TorchTensorParallelPlugin | None:
        """The plugin, if the Accelerator was given one. It stands for `parallelism_config`."""
        return self._options.torch_tp_plugin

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
