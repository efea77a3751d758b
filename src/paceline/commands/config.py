"""Config files."""

from paceline._internal.core.config_file import default_config_path, load_config_from_file

default_config_file = str(default_config_path())

__all__ = ["default_config_file", "load_config_from_file"]
