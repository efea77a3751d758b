"""The options of DeepSpeed, merged into its config."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.packages import is_installed, require
from paceline._internal.core.settings import Resolved, conflict
from paceline._internal.core.settings import deepspeed as settings
from paceline._internal.core.settings.training import MIXED_PRECISION
from paceline._internal.runtime import process
from paceline._internal.strategies.deepspeed.config import AUTO, HfDeepSpeedConfig, leaves, put
from paceline._internal.strategies.deepspeed.imports import load_deepspeed
from paceline._internal.strategies.fsdp.wrap_policy import get_module_class_from_name

CONFLICT_FIX = 'Make them equal, or write "auto" in DeepSpeed\'s config.'
GATHERS_ON_SAVE = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
# For each field: its setting, its key in the config, and its value if nothing gives one.
_FIELDS = {
    "gradient_accumulation_steps": (settings.ACCUMULATION_STEPS, "gradient_accumulation_steps", AUTO),
    "gradient_clipping": (settings.GRADIENT_CLIPPING, "gradient_clipping", AUTO),
    "zero_stage": (settings.ZERO_STAGE, "zero_optimization.stage", 2),
    "offload_optimizer_device": (
        settings.OFFLOAD_OPTIMIZER_DEVICE,
        "zero_optimization.offload_optimizer.device",
        "none",
    ),
    "offload_param_device": (settings.OFFLOAD_PARAM_DEVICE, "zero_optimization.offload_param.device", "none"),
    "offload_optimizer_nvme_path": (
        settings.OFFLOAD_OPTIMIZER_NVME_PATH,
        "zero_optimization.offload_optimizer.nvme_path",
        None,
    ),
    "offload_param_nvme_path": (settings.OFFLOAD_PARAM_NVME_PATH, "zero_optimization.offload_param.nvme_path", None),
    "zero3_save_16bit_model": (settings.ZERO3_SAVE_16BIT_MODEL, GATHERS_ON_SAVE, True),
}


@dataclass
class DeepSpeedPlugin:
    """Trains with DeepSpeed's ZeRO. Options left out come from the launcher.

    Args:
        hf_ds_config: DeepSpeed's own config: a path, a dict or an `HfDeepSpeedConfig`. The other options fill its
            `"auto"` values, and must agree with the rest.
        gradient_accumulation_steps: Batches per optimizer step, on each rank. Default: the Accelerator's.
        gradient_clipping: The norm that gradients are clipped to at each step. 0 turns clipping off.
        zero_stage: What is sharded: nothing (0), the optimizer's state (1), also gradients (2), also weights (3).
        is_train_batch_min: Of several loaders' batch sizes, give DeepSpeed the smallest instead of the largest.
        offload_optimizer_device: Where the optimizer's state lives: `"none"`, `"cpu"` or `"nvme"`.
        offload_param_device: The same for the weights, at stage 3.
        offload_optimizer_nvme_path: The folder for optimizer state that is offloaded to `"nvme"`.
        offload_param_nvme_path: The folder for weights that are offloaded to `"nvme"`.
        zero3_init_flag: At stage 3, let transformers shard a model while it loads it. This is the default.
        zero3_save_16bit_model: At stage 3, allow gathering the whole weights for `get_state_dict` and `save_model`.
        transformer_moe_cls_names: Mixture-of-experts classes, separated by commas, that stage 3 gathers as a whole.

    Attributes:
        deepspeed_config: The config as a dict. It is read at `prepare`.

    Example:
        ```python
        from paceline import DeepSpeedPlugin

        plugin = DeepSpeedPlugin(zero_stage=2, offload_optimizer_device="cpu")
        # Then: Accelerator(deepspeed_plugin=plugin)
        ```
    """

    hf_ds_config: Any = None
    gradient_accumulation_steps: int | str | None = None
    gradient_clipping: float | str | None = None
    zero_stage: int | None = None
    is_train_batch_min: bool = True
    offload_optimizer_device: str | None = None
    offload_param_device: str | None = None
    offload_optimizer_nvme_path: str | None = None
    offload_param_nvme_path: str | None = None
    zero3_init_flag: bool | None = None
    zero3_save_16bit_model: bool | None = None
    transformer_moe_cls_names: str | None = None

    def __post_init__(self) -> None:
        given = settings.CONFIG_FILE.resolve().value if self.hf_ds_config is None else self.hf_ds_config
        is_own = given is None or (isinstance(given, str) and given == "none")
        if is_own:
            given = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), AUTO)
            given |= dict.fromkeys(("gradient_clipping", "gradient_accumulation_steps"), AUTO)
            given["zero_optimization"] = {"stage": AUTO, "stage3_gather_16bit_weights_on_model_save": AUTO}
        self.hf_ds_config = given if isinstance(given, HfDeepSpeedConfig) else HfDeepSpeedConfig(given)
        self.deepspeed_config: dict[str, Any] = self.hf_ds_config.config
        self.deepspeed_config.setdefault("steps_per_print", math.inf)
        self.deepspeed_config.setdefault("zero_optimization", {}).setdefault("stage", AUTO if self.zero_stage else 0)
        self._sources: dict[str, str] = {}
        self._implied: dict[str, bool] = {}
        self._selected = False
        for name in _FIELDS:
            self._merge(name)
        self.hf_ds_config.set_stage_and_offload()
        self.transformer_moe_cls_names = settings.MOE_LAYER_CLS_NAMES.resolve(self.transformer_moe_cls_names).value
        self.zero3_init_flag = settings.ZERO3_INIT_FLAG.resolve(self.zero3_init_flag).value is not False
        self.zero3_init_flag &= self.zero_stage == 3
        if self.is_from_trainer and self.zero_stage == 3:
            # From now on transformers shards the models that it loads, and DeepSpeed must know the ranks for that.
            load_deepspeed(process.current())

    def _merge(self, name: str) -> None:
        setting, key, default = _FIELDS[name]
        ours, theirs = setting.resolve(getattr(self, name)), self.get_value(key)
        is_silent = ours.value in (None, AUTO) or (ours.value == "none" and theirs is None)
        if not is_silent and theirs in (None, AUTO):
            put(self.deepspeed_config, key, ours.value)
            self._sources[key] = ours.source
        elif not is_silent and ours.value != theirs:
            raise conflict(ours, self.describe(key), CONFLICT_FIX)
        elif theirs == AUTO:
            put(self.deepspeed_config, key, default)
        setattr(self, name, self.get_value(key, default))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loading_config": None}

    @property
    def is_from_trainer(self) -> bool:
        """Whether transformers fills and checks the config against its `TrainingArguments`."""
        return hasattr(self.hf_ds_config, "trainer_config_process")

    @property
    def selected(self) -> bool:
        """Whether `prepare` uses this plugin now."""
        return self._selected

    @selected.setter
    def selected(self, value: bool) -> None:
        self.select()

    def select(self, _from_accelerator_state: bool = False) -> None:
        """Only an Accelerator's state can select a plugin, since it must unselect the others."""
        if not _from_accelerator_state:
            raise SettingError("Select a DeepSpeed plugin with accelerator.state.select_deepspeed_plugin(name).")
        self._selected = True
        self.set_deepspeed_weakref()

    def unselect(self) -> None:
        self._selected = False

    def view(self) -> HfDeepSpeedConfig:
        """`deepspeed_config` itself, which callers may have replaced, behind the methods that read dotted keys."""
        view = HfDeepSpeedConfig({})
        view.config = self.deepspeed_config
        return view

    def get_value(self, ds_key_long: str, default: Any = None) -> Any:
        """A value of the config.

        Args:
            ds_key_long: A dotted key, such as `"zero_optimization.stage"`.
            default: What to return if the key is absent.
        """
        return self.view().get_value(ds_key_long, default)

    def is_auto(self, ds_key_long: str) -> bool:
        """Whether a value of the config is `"auto"`.

        Args:
            ds_key_long: A dotted key, such as `"zero_optimization.stage"`.
        """
        return bool(self.get_value(ds_key_long) == AUTO)

    def source_of(self, key: str) -> str:
        """Where a value of the config came from, for messages.

        Args:
            key: A dotted key, such as `"zero_optimization.stage"`.
        """
        return self._sources.get(key) or str(self.hf_ds_config.source)

    def describe(self, key: str) -> str:
        """A key with its value and its source, for messages.

        Args:
            key: A dotted key, such as `"zero_optimization.stage"`.
        """
        return f"{key}={self.get_value(key)!r} ({self.source_of(key)})"

    def fill_match(
        self, ds_key_long: str, mismatches: list[str] | None = None, must_match: bool = True, **kwargs: Any
    ) -> None:
        """Replace one `"auto"` in the config, or note that a given value differs from the config's.

        Args:
            ds_key_long: A dotted key, such as `"zero_optimization.stage"`.
            mismatches: A list that each difference is added to.
            must_match: False to accept a given value that differs from the config's.
            **kwargs: Values, by their dotted keys.
        """
        value = self.get_value(ds_key_long)
        if value == AUTO:
            if ds_key_long not in kwargs:
                raise SettingError(f'{ds_key_long} is "auto" in DeepSpeed\'s config, and no value is given for it.')
            put(self.deepspeed_config, ds_key_long, kwargs[ds_key_long])
        elif must_match and mismatches is not None and value is not None and kwargs.get(ds_key_long, value) != value:
            mismatches.append(f"{self.describe(ds_key_long)} contradicts the given {kwargs[ds_key_long]!r}")

    def deepspeed_config_process(
        self,
        prefix: str = "",
        mismatches: list[str] | None = None,
        config: dict[str, Any] | None = None,
        must_match: bool = True,
        **kwargs: Any,
    ) -> None:
        """Call `fill_match` for every key, and raise if any values differ.

        Args:
            prefix: The dotted key that `config` stands under, with a final dot.
            mismatches: A list that each difference is added to.
            config: A part of the config. Default: all of it.
            must_match: False to accept a given value that differs from the config's.
            **kwargs: Values, by their dotted keys.
        """
        found = [] if mismatches is None else mismatches
        for key, _ in list(leaves(self.deepspeed_config if config is None else config, prefix)):
            self.fill_match(key, found, must_match, **kwargs)
        if found and not prefix:
            raise SettingError(f"{'; '.join(found)}. {CONFLICT_FIX}")

    def configured_precision(self) -> str | None:
        """The 16-bit precision that the user's config turns on."""
        keys = {name: f"{name}.enabled" for name in ("fp16", "bf16")}
        return next(
            (name for name, key in keys.items() if self.get_value(key) is True and key not in self._implied), None
        )

    def set_mixed_precision(self, mixed_precision: str | None) -> None:
        """Turn a 16-bit precision on in the config.

        Args:
            mixed_precision: `"no"`, `"fp16"` or `"bf16"`. `"fp8"` counts as `"bf16"`.
        """
        if mixed_precision not in (None, "no") or self.configured_precision() is None:
            self.follow_precision(MIXED_PRECISION.resolve(mixed_precision or "no"))

    def follow_precision(self, mode: Resolved[str]) -> None:
        """Write an Accelerator's precision into the config, or raise if the config contradicts it.

        Args:
            mode: The precision, with the place where it was set.
        """
        for name in ("fp16", "bf16"):
            key, wanted = f"{name}.enabled", mode.value == name or (mode.value, name) == ("fp8", "bf16")
            value = self.get_value(key)
            if value in (None, AUTO) or self._implied.get(key) == value:
                # Trainer checks the values that it finds, and fills in its own.
                if value is not None or wanted:
                    put(self.deepspeed_config, key, wanted)
                    self._implied[key] = wanted
            elif value != wanted:
                raise conflict(mode, self.describe(key), 'Make them agree, or write "auto" in DeepSpeed\'s config.')

    def is_zero3_init_enabled(self) -> bool:
        return bool(self.zero3_init_flag)

    def set_deepspeed_weakref(self) -> None:
        """Tell transformers whether to shard models while it loads them."""
        if not is_installed("transformers"):
            return
        integration = importlib.import_module("transformers.integrations.deepspeed")
        if self.zero_stage == 3 and not self.zero3_init_flag:
            integration.unset_hf_deepspeed_config()
            return
        load_deepspeed(process.current())
        loading = self.hf_ds_config
        if not self.is_from_trainer:
            # DeepSpeed checks the batch sizes even there, and they may not be known yet.
            config = _without_auto(self.deepspeed_config)
            config.pop("train_batch_size", None)
            config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
            loading = HfDeepSpeedConfig(config)
        self._loading_config = loading  # transformers holds it weakly.
        integration.set_hf_deepspeed_config(loading)

    @contextmanager
    def zero3_init_context_manager(self, enable: bool = False) -> Iterator[None]:
        """Choose how transformers loads models inside a block.

        Args:
            enable: True to shard them while they load, False to load them whole.
        """
        if enable and self.zero_stage != 3:
            raise UsageError(f"Models can be sharded while they load at stage 3 only, and this is {self.zero_stage}.")
        before, self.zero3_init_flag = self.zero3_init_flag, enable
        try:
            self.set_deepspeed_weakref()
            yield
        finally:
            self.zero3_init_flag = before
            self.set_deepspeed_weakref()

    def set_moe_leaf_modules(self, model: nn.Module) -> None:
        """Make stage 3 gather the mixture-of-experts classes whole, since ranks use different experts.

        Args:
            model: The model that has those classes.
        """
        names = self.transformer_moe_cls_names.split(",") if self.transformer_moe_cls_names else []
        classes = {name: get_module_class_from_name(model, name) for name in names}
        for name in (name for name, kind in classes.items() if kind is None):
            raise SettingError(f"transformer_moe_cls_names has {name}, but the model has no module of that class.")
        if classes:
            require("deepspeed.utils", "Training with DeepSpeed").set_z3_leaf_modules(model, list(classes.values()))


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != AUTO
    }
