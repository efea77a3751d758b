"""Reporting on a run: trackers and the profiler."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.core.errors import SettingError
from paceline._internal.runtime.profiling import ProfileKwargs, profiled
from paceline._internal.tracking.base import GeneralTracker
from paceline._internal.tracking.registry import choose_trackers
from paceline._internal.tracking.session import TrackerSession


class Tracking(AcceleratorBase):
    def _set_up_tracking(self, log_with: Any) -> None:
        project = self.project_configuration
        self.log_with = choose_trackers(log_with, project.logging_dir is not None)
        self._tracking = TrackerSession(self.log_with, partial(getattr, project, "project_dir"))

    @property
    def trackers(self) -> list[GeneralTracker]:
        """The trackers that are open in this rank."""
        return self._tracking.trackers

    def init_trackers(
        self, project_name: str, config: Mapping[str, Any] | None = None, init_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Open the trackers of `log_with`.

        Args:
            project_name: The name under which the trackers file this run.
            config: Hyperparameters to record.
            init_kwargs: For each tracker's name, arguments of its own, as in `{"wandb": {"tags": ["a"]}}`.
        """
        self._tracking.init(project_name, self.project_configuration.logging_dir, config, init_kwargs or {})

    def log(
        self, values: Mapping[str, Any], step: int | None = None, log_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Send the main rank's values to every tracker. One that fails gives a warning, and training goes on.

        Args:
            values: Numbers or text, by name.
            step: The position on the x axis.
            log_kwargs: For each tracker's name, arguments of its own `log`.
        """
        self._tracking.log(values, step, log_kwargs or {})

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """An open tracker. Where none is open, one that does nothing.

        Args:
            name: The name of the tracker, such as `"wandb"`.
            unwrap: Whether to return the tracking library's own object instead.
        """
        for tracker in self.trackers:
            if tracker.name == str(name):
                return getattr(tracker, "tracker", None) if unwrap else tracker
        if self.trackers and self.is_main_process:
            raise SettingError(
                f"No tracker is called {name!r}. Open: {', '.join(each.name for each in self.trackers)}."
            )
        return GeneralTracker(_blank=True)

    @contextmanager
    def profile(self, profile_handler: ProfileKwargs | None = None) -> Iterator[torch.profiler.profile]:
        """Run a block under torch's profiler.

        Args:
            profile_handler: Its options. The default is those in `kwargs_handlers`.
        """
        options = profile_handler or self._strategy.options.handler(ProfileKwargs) or ProfileKwargs()
        with profiled(options, self.process_index) as profiler:
            yield profiler
