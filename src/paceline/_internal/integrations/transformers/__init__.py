"""The bridge to transformers' Trainer.

Trainer is extended here, and not by the public module, so that unpickling an `AcceleratorConfig` does it too.
"""

from paceline._internal.integrations.transformers.trainer import extend_trainer

extend_trainer()
