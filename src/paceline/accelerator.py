"""The `Accelerator`."""

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.runtime.verbosity import logger

__all__ = ["Accelerator", "logger"]
__path__: list[str] = []  # This was a package once, and pickles name its submodules.
