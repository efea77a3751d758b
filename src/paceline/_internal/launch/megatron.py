"""Turning a config file's `megatron_lm_config` into the `parallelism_config` with the same layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import yaml

from paceline._internal.core.settings.parsers import boolean, integer

T = TypeVar("T")
_PREFIX = "megatron_lm_"
_SIZES = {
    "pp_size": "pp_degree",
    "tp_size": "tp_degree",
    "cp_size": "context_parallel_size",
    "ep_size": "expert_model_parallel_size",
}


def matching_layout(section: Any, processes: int | None) -> str:
    """Sentences, and lines to paste into the file. `processes` is the job's count, if it is known."""
    if not isinstance(section, Mapping):
        return "Its megatron_lm_config must be a section, with its keys indented below it."
    left = {str(key).removeprefix(_PREFIX): value for key, value in section.items() if value is not None}
    try:
        sizes = {ours: _take(left, theirs, integer(1), 1) for ours, theirs in _SIZES.items()}
        microbatches = _take(left, "num_micro_batches", integer(1), None)
        is_sharded = _take(left, "use_distributed_optimizer", boolean, False)
        is_sharded |= _take(left, "use_custom_fsdp", boolean, False)
        recomputes = _take(left, "recompute_activations", boolean, False)
    except ValueError as error:
        return f"No layout can be made from this one: {error}."
    per_copy = sizes["pp_size"] * sizes["tp_size"] * sizes["cp_size"]
    copies, rest = divmod(processes or per_copy * sizes["ep_size"], per_copy)
    if rest or (copies * sizes["cp_size"]) % sizes["ep_size"]:
        degrees = ", ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
        return f"It asks for {degrees}, and {processes} processes cannot be divided that way."
    sizes["dp_shard_size" if is_sharded or sizes["ep_size"] > 1 else "dp_replicate_size"] = copies
    layout = {name: size for name, size in sizes.items() if size > 1} or {"dp_replicate_size": 1}
    if microbatches and sizes["pp_size"] > 1:
        layout["pp_num_microbatches"] = microbatches
    uses_fsdp = recomputes or "dp_shard_size" in layout or "cp_size" in layout
    content: dict[str, Any] = {"distributed_type": "FSDP" if uses_fsdp else "MULTI_GPU"}
    content |= {} if processes else {"num_processes": copies * per_copy}
    content["parallelism_config"] = {f"parallelism_config_{name}": value for name, value in layout.items()}
    content |= {"fsdp_config": {"fsdp_activation_checkpointing": True}} if recomputes else {}
    lines = yaml.safe_dump(content, sort_keys=False)
    notes = []
    if (norm := left.pop("gradient_clipping", None)) is not None:
        notes.append(f"Clip in the script, with accelerator.clip_grad_norm_(model.parameters(), {norm}).")
    if left:
        notes.append(f"These have no key here: {', '.join(_PREFIX + key for key in left)}.")
    advice = "For the same layout, write these lines in place of distributed_type and megatron_lm_config:"
    return f"{advice}\n\n{lines}\n{' '.join(notes)}".rstrip()


def _take(left: dict[str, Any], key: str, parse: Callable[[Any], T], default: T) -> T:
    if key not in left:
        return default
    value = left.pop(key)
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{_PREFIX}{key} is {value!r}, but it must be {error}") from None
