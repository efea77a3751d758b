"""Unwrapping models, and waiting."""

from paceline._internal.runtime.distributed.world import wait_for_everyone
from paceline._internal.strategies.unwrap import extract_model_from_parallel, is_compiled_module, is_peft_model

__all__ = ["extract_model_from_parallel", "is_compiled_module", "is_peft_model", "wait_for_everyone"]
