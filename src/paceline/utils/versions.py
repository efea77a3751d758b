"""Comparing versions."""

from paceline._internal.core.packages import compare_versions, is_torch_version

__all__ = ["compare_versions", "is_torch_version"]
