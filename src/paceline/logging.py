"""Logging from several processes."""

from paceline._internal.runtime.logging_and_tqdm import MultiProcessAdapter, get_logger

__all__ = ["MultiProcessAdapter", "get_logger"]
