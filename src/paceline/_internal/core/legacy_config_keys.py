"""The keys that Accelerate has written since 0.11, and what has become of them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from paceline._internal.core.config_parser import Entry, error_at, note_repeat
from paceline._internal.core.settings.parsers import boolean

# Paths whose setting has another name here. Files keep Accelerate's.
SETTING_KEYS = {"use_cpu": "cpu"}

_RENAMED = {
    "cpu": "use_cpu",
    "tp_config.tp_size": "parallelism_config.parallelism_config_tp_size",
    "tpu_cluster": "tpu_use_cluster",
    "dynamo_backend": "dynamo_config.dynamo_backend",
    "fsdp_config.fsdp_backward_prefetch_policy": "fsdp_config.fsdp_backward_prefetch",
    **{
        f"fsdp_config.{name}": f"fsdp_config.fsdp_{name}"
        for name in ("min_num_params", "offload_params", "sharding_strategy", "transformer_layer_cls_to_wrap")
    },
}
_RENAMED_VALUES: dict[str, dict[str, str | None]] = {
    "distributed_type": {"TPU": "XLA", "MPS": "NO", "TP": "MULTI_GPU"},
    "dynamo_config.dynamo_backend": {"AOT_CUDAGRAPHS": "CUDAGRAPHS"},
    "fp8_config.override_linear_precision": {"FALSE": None},
    "num_processes": {"-1": None},
}

# Switches for Intel's extensions, which torch has absorbed. Accelerate has dropped them too.
RETIRED = frozenset(
    {"ipex_config.ipex", "ipex_config.ipex_enabled", "ipex_config.use_xpu", "xpu_config.xpu_enabled", "use_xpu"}
    | {"mpirun_config.mpirun_ccl"}
)
OLD_SECTIONS = frozenset(key.partition(".")[0] for key in [*_RENAMED, *RETIRED] if "." in key)
# Accelerate refuses an unknown key at the top level only, so files that work with it may have one in these.
UNCHECKED_SECTIONS = frozenset(
    {"deepspeed_config", "dynamo_config", "fp8_config", "fsdp_config", "mpirun_config", "parallelism_config"}
)
# Read whole and unchecked, since launching with it is refused.
MEGATRON_SECTION = "megatron_lm_config"


def modernise(path: Path, entries: dict[str, Entry], notes: list[str]) -> dict[str, Entry]:
    """Entries by dotted path, with today's names and values."""
    modern: dict[str, Entry] = {}
    for old, entry in entries.items():
        key = _RENAMED.get(old, old)
        renamed = replace(entry, value=_RENAMED_VALUES.get(key, {}).get(str(entry.value).upper(), entry.value))
        if modern.setdefault(key, renamed) is not renamed:
            note_repeat(path, old, modern[key], renamed, notes)
    if (half := modern.pop("fp16", None)) and half.value is not None:
        try:
            precision = "fp16" if boolean(half.value) else "no"
        except ValueError:
            raise error_at(path, half.line, "fp16 must be true or false. Better: mixed_precision: fp16") from None
        given = modern.setdefault("mixed_precision", replace(half, value=precision))
        if precision == "fp16" != given.value:
            raise error_at(path, half.line, f"fp16 contradicts mixed_precision on line {given.line}. Remove fp16.")
    return modern
