"""Writing a config file without questions."""

from paceline._internal.launch.basic_config import write_basic_config

__all__ = ["write_basic_config"]
