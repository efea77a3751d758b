"""The files of a checkpoint, for code that saves without an `Accelerator`."""

from paceline._internal.checkpoint.export import load, save

__all__ = ["load", "save"]
