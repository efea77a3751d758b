"""Environment variables, and the cores that a process runs on."""

from paceline._internal.core.environment import clear_environment, patch_environment, purge_accelerate_environment
from paceline._internal.runtime.affinity import override_numa_affinity, set_numa_affinity

__all__ = [
    "clear_environment",
    "override_numa_affinity",
    "patch_environment",
    "purge_accelerate_environment",
    "set_numa_affinity",
]
