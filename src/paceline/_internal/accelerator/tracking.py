"""Reporting on a run: trackers and the profiler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.core.errors import SettingError
from paceline._internal.loop.callbacks.check_recorder import is_recording
from paceline._internal.runtime.profiling import ProfileKwargs, profiled
from paceline._internal.tracking.base import GeneralTracker
from paceline._internal.tracking.registry import choose_trackers, entry_for
from paceline._internal.tracking.session import TrackerSession


class Tracking(AcceleratorBase):
    def _set_up_tracking(self, log_with: Any) -> None:
        self._tracking = TrackerSession([], partial(getattr, self, "project_dir"))
        self.log_with = log_with

    @property
    def log_with(self) -> list[Any]:
        """What the next `init_trackers` opens: each tracker's name, or the tracker itself."""
        entries: list[Any] = vars(self)["log_with"]
        return entries

    @log_with.setter
    def log_with(self, log_with: Any) -> None:
        self._choose_trackers(log_with)
        vars(self)["log_with"] = [entry_for(each) for each in self._tracking.choices]

    @property
    def trackers(self) -> list[GeneralTracker]:
        """The trackers that are open in this rank."""
        return self._tracking.trackers

    @trackers.setter
    def trackers(self, trackers: Iterable[GeneralTracker]) -> None:
        self._tracking.trackers = trackers if isinstance(trackers, list) else list(trackers)

    def init_trackers(
        self, project_name: str, config: Mapping[str, Any] | None = None, init_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Open the trackers of `log_with`.

        Args:
            project_name: The name under which the trackers file this run.
            config: Hyperparameters to record.
            init_kwargs: For each tracker's name, arguments of its own, as in `{"wandb": {"tags": ["a"]}}`.
        """
        self._choose_trackers(self.log_with)  # The script may have changed the list in place.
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

    def _choose_trackers(self, log_with: Any) -> None:
        has_folder = self.project_configuration.logging_dir is not None
        self._tracking.choices = choose_trackers(None if is_recording() else log_with, has_folder)
