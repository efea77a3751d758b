"""A progress bar for several processes."""

from paceline._internal.runtime.logging_and_tqdm import tqdm

__all__ = ["tqdm"]
