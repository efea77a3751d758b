"""`AcceleratorState` and `GradientState`: views of an Accelerator, for callers that expect them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, cast

from paceline._internal.accelerator.state_plugins import FIXED_PLUGINS, PluginView
from paceline._internal.core.attributes import FixedAttributes
from paceline._internal.core.errors import UsageError
from paceline._internal.core.kwargs_handlers import GradientAccumulationPlugin
from paceline._internal.core.settings.training import MIXED_PRECISION
from paceline._internal.data.iteration import LoaderListener, active_iterations
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.loop.accumulation import Accumulation
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime import process
from paceline._internal.runtime.partial_state import PartialState
from paceline._internal.strategies.base import Strategy, StrategyOptions
from paceline._internal.strategies.compilation import TorchDynamoPlugin
from paceline._internal.strategies.registry import select_strategy


class AcceleratorState(PartialState, PluginView):
    """This rank, with an Accelerator's precision and plugins. Without arguments, it shows the latest Accelerator.

    Args:
        mixed_precision: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`.
        cpu: Whether to use the CPU even where there is an accelerator.
        dynamo_plugin: Options of `torch.compile`.
        deepspeed_plugin: A `DeepSpeedPlugin`, or a dict of them by name.
        fsdp_plugin: A `FullyShardedDataParallelPlugin`.
        torch_tp_plugin: An older way to give `ParallelismConfig(tp_size=...)`.
        megatron_lm_plugin: Not supported. Use `parallelism_config`.
        parallelism_config: A `ParallelismConfig`.
        _from_accelerator: Has no effect.
        **kwargs: Arguments of `PartialState`.
    """

    _shared_state: ClassVar[dict[str, Any]] = {}
    _latest: ClassVar[AcceleratorState | None] = None
    _fixed: ClassVar[Mapping[str, str]] = {**PartialState._fixed, **FIXED_PLUGINS}

    def __init__(
        self,
        mixed_precision: str | None = None,
        cpu: bool = False,
        dynamo_plugin: TorchDynamoPlugin | None = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
        torch_tp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        parallelism_config: Any = None,
        _from_accelerator: bool = False,
        **kwargs: Any,
    ) -> None:
        plugins = (deepspeed_plugin, fsdp_plugin, torch_tp_plugin, megatron_lm_plugin, parallelism_config)
        latest = AcceleratorState._latest if AcceleratorState._shared_state else None
        if latest is not None and not any((mixed_precision, cpu, dynamo_plugin, kwargs, *plugins)):
            self.__dict__ = vars(latest)  # So that an assignment reaches the Accelerator.
            return
        super().__init__(cpu, **kwargs)
        options = StrategyOptions.from_plugins(*plugins)
        precision = Precision(options.agreed_precision(MIXED_PRECISION.resolve(mixed_precision)), self.device)
        self._describe(select_strategy(process.current(), precision, options), dynamo_plugin or TorchDynamoPlugin())

    @classmethod
    def of(cls, strategy: Strategy, dynamo_plugin: TorchDynamoPlugin) -> AcceleratorState:
        state = cls.__new__(cls)
        PartialState.__init__(state)
        state._describe(strategy, dynamo_plugin)
        return state

    def _describe(self, strategy: Strategy, dynamo_plugin: TorchDynamoPlugin) -> None:
        self._options = strategy.options
        self._mixed_precision = strategy.precision.mode
        vars(self)["distributed_type"] = strategy.distributed_type
        self.dynamo_plugin = dynamo_plugin
        AcceleratorState._shared_state.clear()
        AcceleratorState._shared_state.update(vars(self))
        AcceleratorState._latest = self

    def __repr__(self) -> str:
        return f"{super().__repr__()}, mixed precision {self.mixed_precision}"

    @property
    def mixed_precision(self) -> str:
        return self._mixed_precision

    @staticmethod
    def _reset_state(reset_partial_state: bool = False) -> None:
        """Forget which Accelerator was the latest. Existing objects are untouched."""
        AcceleratorState._shared_state.clear()
        AcceleratorState._latest = None
        if reset_partial_state:
            PartialState._reset_state()


def is_initialized() -> bool:
    """Whether an `Accelerator` or an `AcceleratorState` has been created in this process."""
    return bool(AcceleratorState._shared_state)


class GradientState(FixedAttributes):
    """Where gradient accumulation stands. Without arguments, it shows the latest Accelerator.

    Args:
        gradient_accumulation_plugin: Options for a state that belongs to no Accelerator.
    """

    _latest: ClassVar[weakref.ref[Accumulation] | None] = None
    _fixed: ClassVar[Mapping[str, str]] = {
        "dataloader_references": "It follows from the loaders that are being iterated.",
        "is_xla_gradients_synced": "optimizer.step() averages the gradients itself. Remove your own all_reduce.",
        **dict.fromkeys(("num_steps", "sync_with_dataloader"), "Set it in plugin_kwargs."),
    }
    is_xla_gradients_synced = False

    def __init__(self, gradient_accumulation_plugin: GradientAccumulationPlugin | None = None) -> None:
        latest = GradientState._latest() if GradientState._latest and not gradient_accumulation_plugin else None
        plugin = gradient_accumulation_plugin or GradientAccumulationPlugin()
        self._accumulation = latest or Accumulation(plugin, LoaderListener())

    @classmethod
    def of(cls, accumulation: Accumulation) -> GradientState:
        GradientState._latest = weakref.ref(accumulation)
        return cls()

    @staticmethod
    def _reset_state() -> None:
        GradientState._latest = None

    def __repr__(self) -> str:
        return f"GradientState(num_steps={self.num_steps}, sync_gradients={self.sync_gradients})"

    @property
    def initialized(self) -> bool:
        return True

    @property
    def sync_gradients(self) -> bool:
        return self._accumulation.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, sync_gradients: bool) -> None:
        self._accumulation.sync_gradients = sync_gradients

    def _set_sync_gradients(self, sync_gradients: bool) -> None:
        self._accumulation.sync_gradients = sync_gradients

    @property
    def plugin_kwargs(self) -> dict[str, Any]:
        """The accumulation options that differ from their defaults. Changes to it take effect."""
        return _PluginKwargs(self._accumulation)

    @plugin_kwargs.setter
    def plugin_kwargs(self, options: Mapping[str, Any]) -> None:
        current = self.plugin_kwargs
        current.update({name: getattr(GradientAccumulationPlugin, name) for name in current} | dict(options))

    @property
    def num_steps(self) -> int:
        return self._accumulation.num_steps

    @property
    def adjust_scheduler(self) -> bool:
        """False, as in Accelerate: a scheduler stands still while gradients accumulate, and needs no adjusting."""
        return False

    @property
    def sync_with_dataloader(self) -> bool:
        return self._accumulation.plugin.sync_with_dataloader

    @property
    def dataloader_references(self) -> list[PreparedLoader | None]:
        """`None`, and then every loader that is being iterated."""
        return [None, *(cast(PreparedLoader, each.loader) for each in active_iterations.of(self._accumulation.owner))]

    @property
    def active_dataloader(self) -> PreparedLoader | None:
        return self.dataloader_references[-1]

    @property
    def in_dataloader(self) -> bool:
        return self.active_dataloader is not None

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the latest batch is its loader's last."""
        current = self._accumulation.latest_iteration()
        return current is not None and current.is_last

    @property
    def remainder(self) -> int:
        """On a loader's last batch, the real samples in it over all processes, if it is short. Otherwise -1."""
        current = self._accumulation.latest_iteration()
        if current is None or not current.is_last or current.info.round_real == current.loader.total_batch_size:
            return -1
        return current.info.round_real


class _PluginKwargs(dict[str, Any]):
    def __init__(self, accumulation: Accumulation) -> None:
        plugin = accumulation.plugin
        super().__init__(num_steps=accumulation.num_steps)
        for name in ("adjust_scheduler", "sync_with_dataloader", "sync_each_batch"):
            if getattr(plugin, name) != getattr(GradientAccumulationPlugin, name):
                super().__setitem__(name, getattr(plugin, name))
        self._accumulation = accumulation

    def __setitem__(self, name: str, value: Any) -> None:
        if not hasattr(self._accumulation.plugin, name):
            raise UsageError(f"GradientAccumulationPlugin has no option {name!r}.")
        setattr(self._accumulation if name == "num_steps" else self._accumulation.plugin, name, value)
        super().__setitem__(name, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value
