"""The default config file's place, under the names that Accelerate gives its parts."""

from paceline._internal.core.config_file import default_config_file, default_config_path

cache_dir = str(default_config_path().parent)
hf_cache_home = str(default_config_path().parent.parent)
default_yaml_config_file = default_json_config_file = default_config_file
