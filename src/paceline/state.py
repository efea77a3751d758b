"""The state classes."""

from paceline._internal.accelerator.state import AcceleratorState, GradientState, is_initialized
from paceline._internal.core.enums import DistributedType
from paceline._internal.core.objects import do_nothing
from paceline._internal.runtime.partial_state import PartialState

__all__ = ["AcceleratorState", "DistributedType", "GradientState", "PartialState", "do_nothing", "is_initialized"]
