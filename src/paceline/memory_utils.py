"""An older path of `utils.memory`."""

from paceline._internal.runtime.batch_size_finder.search import find_executable_batch_size

__all__ = ["find_executable_batch_size"]
