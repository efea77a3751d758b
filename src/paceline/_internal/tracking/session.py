"""One Accelerator's trackers, from `init_trackers` to `end_training`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline._internal.core.errors import SettingError, suggestion
from paceline._internal.core.full_disk import full_disk_explained
from paceline._internal.runtime import process
from paceline._internal.tracking.base import GeneralTracker, Values, plain, runs_here
from paceline._internal.tracking.registry import Choice, known_names

_RUNS_FILE = "tracker-runs.json"


class TrackerSession:
    """A script that calls `resume()` gets a file in its project folder, with the runs to continue.

    Where that file exists, opening the trackers waits for `resume()` or their first use, so that the two calls may
    come in either order.
    """

    _was_assigned = False

    def __init__(self, choices: list[Choice], project_dir: Callable[[], Any]) -> None:
        self.choices = choices
        self._project_dir = project_dir
        self._trackers: list[GeneralTracker] = []
        self._waiting: list[tuple[GeneralTracker, Values | None]] = []
        self._found_checkpoint: bool | None = None
        self._warnings = process.Warnings()

    @property
    def trackers(self) -> list[GeneralTracker]:
        self._open_waiting()
        return self._trackers

    @trackers.setter
    def trackers(self, trackers: list[GeneralTracker]) -> None:
        self._open_waiting()
        self._trackers, self._was_assigned = trackers, True

    def init(self, project: str, logging_dir: Any, config: Values | None, options: Mapping[str, Any]) -> None:
        self._check_names(options, "init_kwargs")
        for choice in filter(runs_here, self.choices):
            if isinstance(choice, GeneralTracker):
                tracker = choice
            else:
                folder = [logging_dir] if choice.requires_logging_directory else []
                build: Any = choice
                tracker = build(project, *folder, **options.get(choice.name, {}))
            self._waiting.append((tracker, config))
        file = self._runs_file()
        if self._found_checkpoint is not None or file is None or not file.exists():
            self._open_waiting()

    def note_resume(self, found_checkpoint: bool) -> None:
        self._found_checkpoint = found_checkpoint
        self._open_waiting()
        self._remember_runs()

    def log(self, values: Values, step: Any, options: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise SettingError(f"log takes a dict such as {{'loss': loss}}, but got a {type(values).__name__}.")
        self._check_names(options, "log_kwargs")
        if not self.trackers and not self._was_assigned and any(map(runs_here, self.choices)):
            self._warnings.once("not open", "Nothing is logged before init_trackers(), or after end_training().")
        values, step = (plain(values), plain(step)) if self._trackers else ({}, None)
        for tracker in self._trackers:
            with self._surviving(tracker):
                tracker.log(values, step=step, **options.get(tracker.name, {}))

    def log_beside_script(self, values: Values, step: int) -> None:
        """W&B drops values whose step is lower than the last, so these join the script's next ones instead."""
        for tracker in self.trackers:
            with self._surviving(tracker):
                tracker.log(values, **{"commit": False} if tracker.name == "wandb" else {"step": step})

    def finish(self) -> None:
        for tracker in self.trackers:
            with self._surviving(tracker):
                tracker.finish()
        self._trackers.clear()

    def _open_waiting(self) -> None:
        if not self._waiting:
            return
        earlier = self._earlier_runs() if self._found_checkpoint else {}
        while self._waiting:
            tracker, config = self._waiting.pop(0)
            if tracker.name in earlier and tracker.run_id is None:
                tracker.run_id = earlier[tracker.name]
            tracker.start()
            if tracker not in self._trackers:
                self._trackers.append(tracker)
            if config is not None:
                tracker.store_init_configuration(config)
        self._remember_runs()

    def _runs_file(self) -> Path | None:
        folder = self._project_dir()
        return None if folder is None or "://" in str(folder) else Path(folder, _RUNS_FILE)

    def _earlier_runs(self) -> dict[str, str]:
        file = self._runs_file()
        try:
            return dict(json.loads(file.read_text(encoding="utf-8"))) if file and file.exists() else {}
        except (OSError, ValueError, TypeError, RecursionError) as error:
            process.warn(f"The trackers start new runs, because {file} cannot be read: {error}")
            return {}

    def _remember_runs(self) -> None:
        runs = {each.name: each.run_id for each in self._trackers if isinstance(getattr(each, "run_id", None), str)}
        file = self._runs_file()
        if runs and file is not None and self._found_checkpoint is not None and process.rank_info().rank == 0:
            with full_disk_explained(file):
                file.parent.mkdir(parents=True, exist_ok=True)
                partial = file.with_suffix(".partial")
                partial.write_text(json.dumps(runs), encoding="utf-8")
                partial.replace(file)

    def _check_names(self, options: Mapping[str, Any], argument: str) -> None:
        names = [*known_names(), *(choice.name for choice in self.choices)] if options else []
        for name in options.keys() - names:
            self._warnings.once(name, f"{argument} has {name!r}, which is no tracker.{suggestion(name, names)}")

    @contextlib.contextmanager
    def _surviving(self, tracker: GeneralTracker) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warnings.once(
                f"{tracker.name} {type(error).__name__}",
                f"The {tracker.name} tracker failed with {type(error).__name__}: {error}. Training goes on.",
                every_process=True,
            )
