"""Trainer clips gradients by itself if they lie on several meshes, as under `ep_size`.

It would then clip fp16's gradients while they are still scaled, and leave out the other stages of a pipeline.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers.trainer import Trainer

from paceline._internal.core.transformers_private.sharded_training import HAS_SEVERAL_MESHES
from paceline._internal.integrations.transformers.patches import Patch


def _leave_to_the_accelerator(has_several: Callable[..., bool], trainer: Any, model: Any) -> bool:
    is_ours = trainer.accelerator._strategy.state_layout == "dtensor"
    if is_ours and not getattr(trainer, "is_distributed_loading_by_transformers", False):
        return False
    return has_several(trainer, model)


PATCHES = [Patch(Trainer, HAS_SEVERAL_MESHES, _leave_to_the_accelerator, ("model",))] * hasattr(
    Trainer, HAS_SEVERAL_MESHES
)
