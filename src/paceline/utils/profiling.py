"""Profiling."""

from paceline._internal.runtime.profiling import ProfileKwargs

__all__ = ["ProfileKwargs"]
