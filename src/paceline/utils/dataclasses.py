"""Option classes and named choices."""

from paceline._internal.core.enums import (
    BaseEnum,
    ComputeEnvironment,
    DDPCommunicationHookType,
    DistributedType,
    DynamoBackend,
    EnumWithContains,
    LoggerType,
    PrecisionType,
    RNGType,
    SageMakerDistributedType,
)
from paceline._internal.core.kwargs_handlers import (
    AutocastKwargs,
    DataLoaderConfiguration,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    KwargsHandler,
    ProjectConfiguration,
)
from paceline._internal.core.tensor_structure import TensorInformation
from paceline._internal.precision.fp8.recipes import (
    AORecipeKwargs,
    FP8BackendType,
    FP8RecipeKwargs,
    MSAMPRecipeKwargs,
    TERecipeKwargs,
)
from paceline._internal.runtime.profiling import ProfileKwargs
from paceline._internal.strategies.compilation import TorchDynamoPlugin
from paceline._internal.strategies.ddp.strategy import DistributedDataParallelKwargs
from paceline._internal.strategies.parallelism_config import TorchTensorParallelPlugin
from paceline.utils.bnb import BnbQuantizationConfig
from paceline.utils.deepspeed import DeepSpeedPlugin
from paceline.utils.fsdp_utils import FullyShardedDataParallelPlugin, get_module_class_from_name
from paceline.utils.modeling import CustomDtype

__all__ = [
    "AORecipeKwargs",
    "AutocastKwargs",
    "BaseEnum",
    "BnbQuantizationConfig",
    "ComputeEnvironment",
    "CustomDtype",
    "DDPCommunicationHookType",
    "DataLoaderConfiguration",
    "DeepSpeedPlugin",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "DynamoBackend",
    "EnumWithContains",
    "FP8BackendType",
    "FP8RecipeKwargs",
    "FullyShardedDataParallelPlugin",
    "GradScalerKwargs",
    "GradientAccumulationPlugin",
    "InitProcessGroupKwargs",
    "KwargsHandler",
    "LoggerType",
    "MSAMPRecipeKwargs",
    "PrecisionType",
    "ProfileKwargs",
    "ProjectConfiguration",
    "RNGType",
    "SageMakerDistributedType",
    "TERecipeKwargs",
    "TensorInformation",
    "TorchDynamoPlugin",
    "TorchTensorParallelPlugin",
    "get_module_class_from_name",
]
