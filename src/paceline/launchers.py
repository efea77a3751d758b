"""Starting processes from Python."""

from paceline._internal.launch.notebook import LaunchError, debug_launcher, notebook_launcher

__all__ = ["LaunchError", "debug_launcher", "notebook_launcher"]
