"""Settings of sharded training."""

from __future__ import annotations

from paceline._internal.core.settings.parsers import boolean
from paceline._internal.core.settings.setting import Setting

USE_FSDP = Setting(
    "use_fsdp", boolean, False, "Shard the model with FSDP.", "Sharding", env="ACCELERATE_USE_FSDP", switch=True
)
USE_DEEPSPEED = Setting(
    "use_deepspeed", boolean, False, "Train with DeepSpeed.", "Sharding", env="ACCELERATE_USE_DEEPSPEED", switch=True
)
SHARD_OPTIMIZER = Setting(
    "shard_optimizer",
    boolean,
    False,
    "Under DDP, let each rank keep and update only its shard of the optimizer's state.",
    "Sharding",
    env="PACELINE_SHARD_OPTIMIZER",
    switch=True,
)
