"""Memory."""

from paceline._internal.runtime.batch_size_finder.search import find_executable_batch_size
from paceline._internal.runtime.memory import (
    clear_device_cache,
    release_memory,
    should_reduce_batch_size,
)

__all__ = ["clear_device_cache", "find_executable_batch_size", "release_memory", "should_reduce_batch_size"]
