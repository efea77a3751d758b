"""The `Accelerator`."""

from paceline._internal.accelerator.accelerator import Accelerator

__all__ = ["Accelerator"]
