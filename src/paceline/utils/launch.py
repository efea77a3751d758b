"""Helpers of the launcher."""

from paceline._internal.core.variables import env_var_path_add
from paceline._internal.launch.basic_config import write_basic_config
from paceline._internal.launch.spawned import PrepareForLaunch

__all__ = ["PrepareForLaunch", "env_var_path_add", "write_basic_config"]
