"""Comparing versions."""

from paceline._internal.core.packages import STR_OPERATION_TO_FUNC, compare_versions, is_torch_version

__all__ = ["STR_OPERATION_TO_FUNC", "compare_versions", "is_torch_version"]
