"""The `Accelerator`."""

from paceline._internal.accelerator.accelerator import Accelerator

__all__ = ["Accelerator"]
__path__: list[str] = []  # This was a package once, and pickles name its submodules.
