"""Where the default config file is."""

from paceline._internal.core.config_file import default_config_file, load_config_from_file
from paceline._internal.core.config_paths import (
    cache_dir,
    default_json_config_file,
    default_yaml_config_file,
    hf_cache_home,
)

__all__ = [
    "cache_dir",
    "default_config_file",
    "default_json_config_file",
    "default_yaml_config_file",
    "hf_cache_home",
    "load_config_from_file",
]
