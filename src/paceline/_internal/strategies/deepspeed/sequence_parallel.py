"""DeepSpeed's sequence parallelism, Ulysses, for transformers models."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.transformers_private.model import attn_implementation
from paceline._internal.strategies.parallelism_config import ParallelismConfig
from paceline._internal.strategies.parallelism_handlers import DeepSpeedSequenceParallelConfig

_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv", "recurrent")


def _ulysses() -> Any:
    return importlib.import_module("deepspeed.runtime.sequence_parallel.ulysses_sp")


def split_attention(model: nn.Module, layout: ParallelismConfig, batch_size: int) -> Any:
    """Returns DeepSpeed's description of the process groups."""
    options = layout.sp_handler or DeepSpeedSequenceParallelConfig()
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        raise UnsupportedError(f"sp_size needs a transformers model, and this is a {type(model).__name__}.")
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ()).intersection(_RECURRENT_LAYERS)
    if kinds and not options.sp_allow_recurrent_layers:
        raise UnsupportedError(
            f"The model has {kinds.pop()} layers, whose state would start afresh on each process. "
            "Set sp_allow_recurrent_layers=True only if they pass it on."
        )
    groups: Any = importlib.import_module("deepspeed.runtime.sequence_parallel.parallel_state_sp")
    if groups._SEQUENCE_PARALLEL_GROUP is not None:
        raise UnsupportedError("DeepSpeed splits the sequences of one model per process, and it has done so already.")
    length = options.sp_seq_length
    if length is not None and length % layout.sp_size:
        raise SettingError(f"sp_size={layout.sp_size} does not divide sp_seq_length={length}. Pad the sequences.")
    return _ulysses().UlyssesSPAttentionHF.register_with_transformers(
        model_name_or_path=model,
        core_attn_implementation=options.sp_attn_implementation or attn_implementation(config),
        sequence_parallel_size=layout.sp_size,
        micro_batch_size=batch_size,
        seq_length=length,
        seq_length_is_variable=options.sp_seq_length_is_variable,
        **({"disable_in_eval": True} if options.sp_disable_in_eval else {}),
    )


class SequenceLoader:
    """Each batch that a rank of a group reads comes to all of them in turn, cut along the sequence."""

    def __init__(self, loader: Any, groups: Any, device: torch.device) -> None:
        self.loader, self._groups, self._device = loader, groups, device

    def __getattr__(self, name: str) -> Any:
        if name not in ("dataset", "set_epoch", "batch_size"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader) * int(self._groups.get_sequence_parallel_world_size())

    def __iter__(self) -> Iterator[Any]:
        groups = self._groups
        # The adapter gets an iterator: with a loader it would start the next iteration before anyone has set its epoch.
        parts = _ulysses().UlyssesSPDataLoaderAdapter(
            map(_with_positions, self.loader),
            sp_rank=groups.get_sequence_parallel_rank(),
            sp_group=groups.get_sequence_parallel_group(),
            sp_world_size=groups.get_sequence_parallel_world_size(),
            device=self._device,
        )
        for batch in parts:
            yield {name: each.to(self._device) if torch.is_tensor(each) else each for name, each in batch.items()}


def _with_positions(batch: Any) -> dict[str, Any]:
    tokens = batch["input_ids"]
    return {"position_ids": torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1), **batch}
