"""Config files."""

from paceline._internal.core.config_file import default_config_file, load_config_from_file

__all__ = ["default_config_file", "load_config_from_file"]
