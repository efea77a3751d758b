"""Experiment trackers."""

from paceline._internal.tracking.base import GeneralTracker, on_main_process
from paceline._internal.tracking.hosted import (
    ClearMLTracker,
    CometMLTracker,
    SwanLabTracker,
    TrackioTracker,
    WandBTracker,
)
from paceline._internal.tracking.local import (
    AimTracker,
    DVCLiveTracker,
    JSONLinesTracker,
    MLflowTracker,
    TensorBoardTracker,
)
from paceline._internal.tracking.registry import (
    LOGGER_TYPE_TO_CLASS,
    filter_trackers,
    get_available_trackers,
    register_tracker_class,
)

__all__ = [
    "LOGGER_TYPE_TO_CLASS",
    "AimTracker",
    "ClearMLTracker",
    "CometMLTracker",
    "DVCLiveTracker",
    "GeneralTracker",
    "JSONLinesTracker",
    "MLflowTracker",
    "SwanLabTracker",
    "TensorBoardTracker",
    "TrackioTracker",
    "WandBTracker",
    "filter_trackers",
    "get_available_trackers",
    "on_main_process",
    "register_tracker_class",
]
__path__: list[str] = []  # This was a package once, and pickles name its submodules.
