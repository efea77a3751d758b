"""The layout of a sharded model."""

from paceline._internal.strategies.parallelism_config import ParallelismConfig
from paceline._internal.strategies.parallelism_handlers import (
    DeepSpeedSequenceParallelConfig,
    TorchContextParallelConfig,
    TorchExpertParallelConfig,
    TorchPipelineParallelConfig,
    TorchTensorParallelConfig,
)

__all__ = [
    "DeepSpeedSequenceParallelConfig",
    "ParallelismConfig",
    "TorchContextParallelConfig",
    "TorchExpertParallelConfig",
    "TorchPipelineParallelConfig",
    "TorchTensorParallelConfig",
]
