"""What every group of the Accelerator's methods can rely on."""

from __future__ import annotations

from typing import Any

from paceline._internal.accelerator.state import AcceleratorState, GradientState
from paceline._internal.core.kwargs_handlers import DataLoaderConfiguration, ProjectConfiguration
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.runtime.rank_helpers import RankHelpers
from paceline._internal.strategies.base import Strategy


class AcceleratorBase(RankHelpers):
    state: AcceleratorState
    gradient_state: GradientState
    dataloader_config: DataLoaderConfiguration
    project_configuration: ProjectConfiguration
    device_placement: bool
    step_scheduler_with_optimizer: bool
    scheduler_unit: str
    rng_types: list[Any]
    _strategy: Strategy
    _loop: StepCoordinator
