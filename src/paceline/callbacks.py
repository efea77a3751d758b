"""Running your own code at the events of a training loop."""

from paceline._internal.core.callback import BatchEvent, Callback, StepEvent
from paceline._internal.loop.callbacks.registry import CallbackHandle
from paceline._internal.loop.callbacks.weight_average import WeightAverage

__all__ = ["BatchEvent", "Callback", "CallbackHandle", "StepEvent", "WeightAverage"]
