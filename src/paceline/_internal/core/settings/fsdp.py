"""Settings of FSDP. The variables have the names that transformers and PEFT read."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from paceline._internal.core.constants import FSDP_AUTO_WRAP_POLICY, FSDP_SHARDING_STRATEGY
from paceline._internal.core.settings.parsers import boolean, choice, integer, text
from paceline._internal.core.settings.setting import Setting

STRATEGIES = tuple(FSDP_SHARDING_STRATEGY)
RESHARDING_STRATEGIES = ("FULL_SHARD", "HYBRID_SHARD")


def _member(*names: str) -> Callable[[Any], str]:
    """One of torch's enum members, or its name."""
    by_name = choice(*names)
    return lambda value: by_name(value.name if isinstance(value, enum.Enum) else value)


def _strategy(value: Any) -> str:
    word = value.name if isinstance(value, enum.Enum) else text(value)
    if word.isdigit() and 1 <= int(word) <= len(STRATEGIES):  # Old config files number them.
        return STRATEGIES[int(word) - 1]
    return choice(*STRATEGIES)(word.upper().removeprefix("_"))


def _resharding(value: Any) -> bool | str:
    try:
        return boolean(value.name if isinstance(value, enum.Enum) else value)
    except ValueError:
        pass
    try:
        return False if text(value).upper() == "NO_RESHARD" else _strategy(value)
    except ValueError as error:
        raise ValueError(f"true, false, or {error}") from None


def class_names(value: Any) -> str:
    """Class names, as a list or joined by commas."""
    items = value if isinstance(value, (list, tuple, set, frozenset)) else text(value).split(",")
    return ",".join(filter(None, map(text, items)))


def _fsdp(name: str, parse: Any, default: Any, help: str, env: str | None = None, flag: bool = True) -> Setting[Any]:
    key = f"fsdp_{name}"
    return Setting(key, parse, default, help, "FSDP", env or key.upper(), "fsdp_config", flag=flag)


VERSION = _fsdp("version", integer(1, 2), None, "1 or 2: whose defaults to use. Both run on FSDP2.")
SHARDING_STRATEGY = _fsdp("sharding_strategy", _strategy, None, f"Version 1: one of {', '.join(STRATEGIES)}.")
RESHARD_AFTER_FORWARD = _fsdp(
    "reshard_after_forward", _resharding, None, "false keeps gathered weights for the backward pass. Default: true."
)
OFFLOAD_PARAMS = _fsdp("offload_params", boolean, False, "Keep weights, gradients and optimizer state on the CPU.")
AUTO_WRAP_POLICY = _fsdp(
    "auto_wrap_policy",
    choice(*FSDP_AUTO_WRAP_POLICY),
    None,
    "What is gathered at one time: TRANSFORMER_BASED_WRAP, SIZE_BASED_WRAP or NO_WRAP.",
)
TRANSFORMER_LAYER_CLS_TO_WRAP = _fsdp(
    "transformer_layer_cls_to_wrap",
    class_names,
    None,
    "Class names for TRANSFORMER_BASED_WRAP, joined by commas. Default: the model's _no_split_modules.",
    env="FSDP_TRANSFORMER_CLS_TO_WRAP",
)
MIN_NUM_PARAMS = _fsdp("min_num_params", integer(0), None, "The size for SIZE_BASED_WRAP. Default: 100000000.")
IGNORED_MODULES = _fsdp("ignored_modules", text, None, "A regular expression for the modules that stay whole.")
STATE_DICT_TYPE = _fsdp(
    "state_dict_type",
    _member("FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT"),
    None,
    "What save_fsdp_model and Trainer write: FULL_STATE_DICT or SHARDED_STATE_DICT.",
)
ACTIVATION_CHECKPOINTING = _fsdp(
    "activation_checkpointing", boolean, False, "Compute each wrapped layer's activations again in the backward pass."
)
ACTIVATION_CHECKPOINTING_OFFLOAD = _fsdp(
    "activation_checkpointing_offload", boolean, False, "Keep the inputs of checkpointed layers on the CPU."
)
CPU_RAM_EFFICIENT_LOADING = _fsdp(
    "cpu_ram_efficient_loading", boolean, False, "Let transformers read the weights on one process per node."
)
SYNC_MODULE_STATES = _fsdp(
    "sync_module_states", boolean, None, "false skips sending the first process's weights to the others."
)
FORWARD_PREFETCH = _fsdp("forward_prefetch", boolean, False, "Gather the next layer's weights one layer early.")
BACKWARD_PREFETCH = _fsdp(
    "backward_prefetch",
    _member("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"),
    None,
    "Version 1. FSDP2 always prefetches as BACKWARD_PRE does, with the same results.",
)
BACKWARD_PREFETCH_POLICY = _fsdp(
    "backward_prefetch_policy",
    BACKWARD_PREFETCH.parse,
    None,
    "An older name of fsdp_backward_prefetch.",
    env="PACELINE_FSDP_BACKWARD_PREFETCH_POLICY",
    flag=False,
)
USE_ORIG_PARAMS = _fsdp("use_orig_params", boolean, None, "Version 1. FSDP2 always keeps parameters apart.")
