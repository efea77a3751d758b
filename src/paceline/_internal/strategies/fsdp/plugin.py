"""The options of FSDP. Those of version 1 are translated here, so that everything else sees FSDP2's."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.settings import Resolved, Setting, conflict
from paceline._internal.core.settings import fsdp as settings
from paceline._internal.core.settings.sharding import USE_FSDP
from paceline._internal.strategies.fsdp.wrap_policy import wrap_policy

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp32": torch.float32}
_POLICY_KEYS = {"param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs"}
_V1_POLICY_KEYS = {"buffer_dtype", "keep_low_precision_grads", "cast_root_forward_inputs"}
# The launcher writes "true".
_ANNOUNCEMENT = "True"
_announced = False


@dataclass
class FullyShardedDataParallelPlugin:
    """Shards a model's weights, gradients and optimizer state over the ranks, with FSDP2.

    Options left out come from the launcher's `--fsdp_*` settings. The fields are read at `prepare`. Values of FSDP's
    version 1 are translated, so after construction the fields hold FSDP2's values, and `fsdp_version` is 2.

    Args:
        fsdp_version: 1 or 2. Both run on FSDP2. With 2, `state_dict_type` is `SHARDED_STATE_DICT` by default.
        sharding_strategy: Version 1's choice, such as `FULL_SHARD`, `SHARD_GRAD_OP` or `HYBRID_SHARD`.
        reshard_after_forward: Free a unit's whole weights after its forward pass, and gather them again for backward.
        backward_prefetch: Version 1's option. FSDP2 always prefetches in the backward pass.
        mixed_precision_policy: A precision's name, a dict or torch's policy. Default: the Accelerator's precision.
        auto_wrap_policy: Chooses the FSDP units: `TRANSFORMER_BASED_WRAP`, `SIZE_BASED_WRAP`, `NO_WRAP` or a function.
        cpu_offload: Keep the shards, their gradients and the optimizer's state on the CPU.
        ignored_modules: Modules whose weights stay whole on every rank, or a regular expression for their names.
        state_dict_type: What `save_fsdp_model` and Trainer write: `FULL_STATE_DICT` or `SHARDED_STATE_DICT`.
        state_dict_config: torch's config for that type. With `rank0_only=False`, `get_state_dict` gives every rank
            the whole weights.
        optim_state_dict_config: torch's config for the optimizer's state dict of that type.
        limit_all_gathers: Version 1's option. FSDP2 always limits them.
        use_orig_params: Version 1's option. FSDP2 always keeps each parameter separate.
        param_init_fn: Gives values to a module that is on the meta device.
        sync_module_states: False lets each rank shard its own weights instead of rank 0's.
        forward_prefetch: Gather the next unit's weights while the current unit computes.
        activation_checkpointing: Recompute each unit's activations in the backward pass.
        activation_checkpointing_offload: Also keep the units' saved inputs on the CPU.
        cpu_ram_efficient_loading: Let transformers load the weights on one rank only.
        transformer_cls_names_to_wrap: The classes whose instances become units. Default: those that the model names.
        min_num_params: The smallest number of weights in a unit, under `SIZE_BASED_WRAP`.

    Example:
        ```python
        from paceline import FullyShardedDataParallelPlugin

        plugin = FullyShardedDataParallelPlugin(auto_wrap_policy="SIZE_BASED_WRAP", min_num_params=1_000_000)
        # Then: Accelerator(fsdp_plugin=plugin)
        ```
    """

    fsdp_version: int | None = None
    sharding_strategy: Any = None
    reshard_after_forward: Any = None
    backward_prefetch: Any = None
    mixed_precision_policy: Any = None
    auto_wrap_policy: Any = None
    cpu_offload: Any = None
    ignored_modules: Iterable[nn.Module] | str | None = None
    state_dict_type: Any = None
    state_dict_config: Any = None
    optim_state_dict_config: Any = None
    limit_all_gathers: bool = True
    use_orig_params: bool | None = None
    param_init_fn: Callable[[nn.Module], None] | None = None
    sync_module_states: bool | None = None
    forward_prefetch: bool | None = None
    activation_checkpointing: bool | None = None
    activation_checkpointing_offload: bool | None = None
    cpu_ram_efficient_loading: bool | None = None
    transformer_cls_names_to_wrap: list[str] | None = None
    min_num_params: int | None = None

    def __post_init__(self) -> None:
        is_second_version = settings.VERSION.resolve(self.fsdp_version).value == 2
        self.fsdp_version = 2
        self._implied_policy: Any = None
        self.translate()
        self.cpu_offload = settings.OFFLOAD_PARAMS.resolve().value if self.cpu_offload is None else self.cpu_offload
        self.set_cpu_offload()
        for name in (
            "backward_prefetch",
            "use_orig_params",
            "sync_module_states",
            "forward_prefetch",
            "activation_checkpointing",
            "activation_checkpointing_offload",
            "cpu_ram_efficient_loading",
            "min_num_params",
        ):
            setattr(self, name, getattr(settings, name.upper()).resolve(getattr(self, name)).value)
        if self.activation_checkpointing_offload and not self.activation_checkpointing:
            raise SettingError("activation_checkpointing_offload needs activation_checkpointing. Turn that on too.")
        if self.auto_wrap_policy is None or isinstance(self.auto_wrap_policy, str):
            self.auto_wrap_policy = settings.AUTO_WRAP_POLICY.resolve(self.auto_wrap_policy).value
        names = settings.TRANSFORMER_LAYER_CLS_TO_WRAP.resolve(self.transformer_cls_names_to_wrap).value
        self.transformer_cls_names_to_wrap = names.split(",") if names else None
        if self.ignored_modules is None or isinstance(self.ignored_modules, str):
            self.ignored_modules = settings.IGNORED_MODULES.resolve(self.ignored_modules).value
        else:
            self.ignored_modules = list(self.ignored_modules)
        kind = settings.STATE_DICT_TYPE.resolve(self.state_dict_type).value
        self.set_state_dict_type(kind or ("SHARDED_STATE_DICT" if is_second_version else "FULL_STATE_DICT"))
        if self.cpu_ram_efficient_loading:
            self.sync_module_states = True
            enable_fsdp_ram_efficient_loading()

    def translate(self) -> None:
        """Turn version 1's values into FSDP2's."""
        from torch.distributed.fsdp import ShardingStrategy

        strategy = settings.SHARDING_STRATEGY.resolve(self.sharding_strategy)
        reshard = settings.RESHARD_AFTER_FORWARD.resolve(self.reshard_after_forward)
        if strategy.value is not None and reshard.value is not None:
            agreeing = (strategy.value, strategy.value in settings.RESHARDING_STRATEGIES)
            if reshard.value not in agreeing:
                if (self.sharding_strategy is None) == (self.reshard_after_forward is None):
                    raise conflict(strategy, reshard, "Both say when weights are dropped: keep one of them.")
                if self.sharding_strategy is None:
                    strategy = _silent(strategy)
        name = strategy.value or (reshard.value if isinstance(reshard.value, str) else None)
        self.reshard_after_forward = name in settings.RESHARDING_STRATEGIES if name else reshard.value is not False
        members = {member.name.removeprefix("_"): member for member in ShardingStrategy}
        self.sharding_strategy = members[name] if name else None
        self.validate_mixed_precision_policy()

    def set_auto_wrap_policy(self, model: nn.Module) -> None:
        """Replace the name of a wrap policy by a function.

        Args:
            model: The model whose units the function is to choose.
        """
        self.auto_wrap_policy = self.policy_for(model)

    def policy_for(self, model: nn.Module) -> Any:
        """The wrap policy as a function, or None if the whole model is one unit.

        Args:
            model: The model whose units the function is to choose.
        """
        return wrap_policy(model, self.auto_wrap_policy, self.transformer_cls_names_to_wrap, self.min_num_params)

    def set_cpu_offload(self) -> None:
        """Turn `cpu_offload` into FSDP2's policy."""
        from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, OffloadPolicy

        value = self.cpu_offload.offload_params if isinstance(self.cpu_offload, CPUOffload) else self.cpu_offload
        if not isinstance(value, OffloadPolicy):
            offloads = settings.OFFLOAD_PARAMS.resolve(value).value
            value = CPUOffloadPolicy(pin_memory=torch.accelerator.is_available()) if offloads else OffloadPolicy()
        self.cpu_offload = value

    def validate_cpu_offload(self) -> None:
        """Raise unless `cpu_offload` is a value that FSDP2 has a policy for."""
        self.set_cpu_offload()

    def set_mixed_precision(self, mixed_precision: Any, buffer_autocast: bool = False, override: bool = False) -> None:
        """Gather weights in a lower precision. Gradients are still averaged in fp32.

        Args:
            mixed_precision: A name such as `"bf16"`, or a dtype.
            buffer_autocast: Version 1's option. FSDP2 leaves buffers as they are.
            override: Replace a policy that is already there.
        """
        from torch.distributed.fsdp import MixedPrecisionPolicy

        dtype = _DTYPES.get(str(mixed_precision), mixed_precision)
        if dtype not in _DTYPES.values():
            raise SettingError(f"FSDP's precision is {mixed_precision!r}, but it must be one of {', '.join(_DTYPES)}.")
        if override or self.mixed_precision_policy is None:
            self.mixed_precision_policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)

    def follow_precision(self, dtype: torch.dtype | None) -> None:
        """Take an Accelerator's precision, unless the user gave a policy.

        Args:
            dtype: The dtype that the Accelerator computes in, or None for full precision.
        """
        if self.mixed_precision_policy is self._implied_policy:
            self.mixed_precision_policy = None
        if self.mixed_precision_policy is None and dtype is not None:
            self.set_mixed_precision(dtype)
            self._implied_policy = self.mixed_precision_policy

    def validate_mixed_precision_policy(self) -> None:
        """Turn `mixed_precision_policy` into FSDP2's, or say why it cannot be."""
        from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

        policy = self.mixed_precision_policy
        if isinstance(policy, str):
            self.set_mixed_precision(policy, override=True)
        elif isinstance(policy, MixedPrecision):
            names = (_POLICY_KEYS | _V1_POLICY_KEYS) - {"output_dtype", "cast_forward_inputs"}
            self.mixed_precision_policy = _policy_from({name: getattr(policy, name) for name in names})
        elif isinstance(policy, Mapping):
            self.mixed_precision_policy = _policy_from(policy)
        elif policy is not None and not isinstance(policy, MixedPrecisionPolicy):
            raise SettingError(f"mixed_precision_policy is {policy!r}. Pass a name, a dict or a MixedPrecisionPolicy.")

    def set_state_dict_type(self, state_dict_type: Any = None) -> None:
        """Choose what `save_fsdp_model` and Trainer write: one whole file, or a shard per rank.

        Args:
            state_dict_type: `FULL_STATE_DICT` or `SHARDED_STATE_DICT`. Default: the plugin's field.
        """
        from torch.distributed import fsdp

        name = settings.STATE_DICT_TYPE.resolve(state_dict_type or self.state_dict_type).value or "FULL_STATE_DICT"
        # Version 1's local files could be read at one world size only. Sharded ones serve the same end.
        is_full = name == "FULL_STATE_DICT"
        self.state_dict_type = fsdp.StateDictType["FULL_STATE_DICT" if is_full else "SHARDED_STATE_DICT"]
        for field, full, sharded in (
            ("state_dict_config", fsdp.FullStateDictConfig, fsdp.ShardedStateDictConfig),
            ("optim_state_dict_config", fsdp.FullOptimStateDictConfig, fsdp.ShardedOptimStateDictConfig),
        ):
            if not isinstance(getattr(self, field), full if is_full else sharded):
                setattr(self, field, full(True, True) if is_full else sharded(True))


def _silent(resolved: Resolved[Any]) -> Resolved[Any]:
    return replace(resolved, value=resolved.setting.default, is_given=False)


def _policy_from(fields: Mapping[str, Any]) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    unknown = fields.keys() - _POLICY_KEYS - _V1_POLICY_KEYS
    if unknown:
        raise SettingError(f"mixed_precision_policy has {sorted(unknown)}, but it takes {sorted(_POLICY_KEYS)}.")
    fields = {name: _DTYPES.get(value, value) for name, value in fields.items()}
    if fields.get("keep_low_precision_grads"):
        raise UnsupportedError(
            "keep_low_precision_grads=True has no equivalent in FSDP2, whose gradients have their weights' dtype. "
            "Remove it, or cast the model to that precision."
        )
    if fields.get("buffer_dtype") not in (None, torch.float32):
        raise UnsupportedError(
            f"buffer_dtype={fields['buffer_dtype']} has no equivalent in FSDP2, which leaves buffers as they are. "
            "Remove it, and cast the buffers yourself if you need to."
        )
    chosen = {name: value for name, value in fields.items() if name in _POLICY_KEYS}
    return MixedPrecisionPolicy(**{"cast_forward_inputs": fields.get("cast_root_forward_inputs", True)} | chosen)


def _export(setting: Setting[Any], value: str) -> None:
    assert setting.env is not None
    os.environ[setting.env] = value


def announce_fsdp() -> None:
    """Tell transformers that FSDP is in use. Later Accelerators do not take this for a request."""
    global _announced
    if not USE_FSDP.resolve().value:
        _export(USE_FSDP, _ANNOUNCEMENT)
        _announced = True


def fsdp_from_settings() -> Resolved[bool]:
    asked = USE_FSDP.resolve()
    return _silent(asked) if _announced and os.environ.get(str(USE_FSDP.env)) == _ANNOUNCEMENT else asked


def enable_fsdp_ram_efficient_loading() -> None:
    """From now on, transformers may load a model on one rank only. `prepare` sends the rest their shards."""
    announce_fsdp()
    _export(settings.CPU_RAM_EFFICIENT_LOADING, "True")


def disable_fsdp_ram_efficient_loading() -> None:
    """From now on, transformers loads models on every rank."""
    _export(settings.CPU_RAM_EFFICIENT_LOADING, "False")
