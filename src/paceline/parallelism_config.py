"""The layout of a sharded model."""

from paceline._internal.strategies.parallelism_config import (
    DeepSpeedSequenceParallelConfig,
    ParallelismConfig,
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
