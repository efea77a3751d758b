"""Writing a strategy of your own."""

from paceline._internal.strategies.custom import CustomStrategy

__all__ = ["CustomStrategy"]
__path__: list[str] = []  # This was a package once, and pickles name its submodules.
