"""`save_model`: finding all of a model's weights, wherever they are."""

from __future__ import annotations

import os

from torch import nn

from paceline._internal.bigmodel.hooks.align_devices import get_state_dict_offloaded_model, is_offloaded
from paceline._internal.checkpoint import export
from paceline._internal.checkpoint.saving import require_materialised
from paceline._internal.core.errors import SettingError
from paceline._internal.core.sizes import convert_file_size_to_int
from paceline._internal.core.transformers_private.model import tied_weights_keys
from paceline._internal.strategies.base import Strategy
from paceline._internal.strategies.state.model_tensors import bare


def save_model(
    strategy: Strategy,
    model: nn.Module,
    folder: str | os.PathLike[str],
    max_shard_size: int | str,
    safe_serialization: bool,
    on_each_node: bool,
) -> None:
    try:
        shard_bytes = convert_file_size_to_int(max_shard_size)
    except SettingError as error:
        raise SettingError(f"max_shard_size: {error}") from None
    module = bare(model)
    state = get_state_dict_offloaded_model(module) if is_offloaded(module) else strategy.full_state_dict(model)
    # Of a sharded model, only the main process may have been given the weights.
    if export.is_writer(on_each_node) and (state or export.is_writer(False)):
        require_materialised(state)
        export.save_weights(state, folder, shard_bytes, safe_serialization, tied_weights_keys(module))
