"""One configuration for transformers' Trainer and for a loop of your own.

Importing this module lets `TrainingArguments(accelerator_config=...)` set `mixed_precision`, `fp8_config` and
`kwargs_handlers`.
"""

from paceline._internal.core.packages import require

require("transformers", "paceline.integrations.transformers")

from paceline._internal.integrations.transformers.average_callback import WeightAverageCallback  # noqa: E402
from paceline._internal.integrations.transformers.config import AcceleratorConfig  # noqa: E402
from paceline._internal.integrations.transformers.from_training_args import create_accelerator  # noqa: E402

__all__ = ["AcceleratorConfig", "WeightAverageCallback", "create_accelerator"]
