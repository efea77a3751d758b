"""Trackers that are made for a service, and have an offline mode."""

from __future__ import annotations

import os
from typing import Any

from paceline._internal.tracking.base import THE_RUN, LibraryTracker, Values, alias, on_main_process, plain
from paceline._internal.tracking.images import listed


class _RunTracker(LibraryTracker):
    """For libraries with `init(project=...)`, whose run has `config`, `log` and `finish`."""

    _identity = "id"

    def _open(self) -> Any:
        earlier = {self._identity: self.run_id, "resume": "allow"} if self.run_id else {}
        run = self.library.init(**{"project": self.run_name, **earlier, **self.init_kwargs})
        self.run_id = getattr(run, self._identity)
        return run

    @on_main_process
    def store_init_configuration(self, values: Values) -> None:
        self.tracker.config.update(plain(values))

    @on_main_process
    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        self.tracker.log(plain(values), step=step, **kwargs)


class _RunTrackerWithImages(_RunTracker):
    @on_main_process
    def log_images(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        """Log images.

        Args:
            values: For each name an image, or a list or a batch of images.
            step: The training step that they belong to.
            **kwargs: Passed to the run's `log`.
        """
        self.start()  # Where an image is kept depends on the run.
        wrapped = {name: [self.library.Image(each) for each in listed(images)] for name, images in values.items()}
        self.log(wrapped, step, **kwargs)


class WandBTracker(_RunTrackerWithImages):
    """Logs to Weights & Biases.

    Args:
        run_name: The name of the project.
        **kwargs: Passed to `wandb.init`.
    """

    name = module = package = "wandb"

    @on_main_process
    def store_init_configuration(self, values: Values) -> None:
        self.tracker.config.update(plain(values), allow_val_change=True)

    @on_main_process
    def log_table(
        self,
        table_name: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Log a table.

        Args:
            table_name: The name under which it is shown.
            columns: The names of the columns of `data`.
            data: The rows.
            dataframe: A pandas data frame, in place of `columns` and `data`.
            step: The training step that it belongs to.
            **kwargs: Passed to the run's `log`.
        """
        table = self.library.Table(columns=columns, data=_plain_rows(data), dataframe=dataframe)
        self.log({table_name: table}, step, **kwargs)


class SwanLabTracker(_RunTrackerWithImages):
    """Logs to SwanLab.

    Args:
        run_name: The name of the project.
        **kwargs: Passed to `swanlab.init`.
    """

    name = module = package = "swanlab"


class TrackioTracker(_RunTracker):
    """Logs to Trackio.

    Args:
        run_name: The name of the project.
        **kwargs: Passed to `trackio.init`.
    """

    name = module = package = "trackio"
    _identity = "name"


class CometMLTracker(LibraryTracker):
    """Logs to Comet.

    Args:
        run_name: The name of the project.
        **kwargs: Passed to `comet_ml.start`.
    """

    name = module = package = "comet_ml"
    _close_method = "end"
    writer = THE_RUN

    def _open(self) -> Any:
        earlier = {"experiment_key": self.run_id} if self.run_id else {}
        experiment = self.library.start(**{"project_name": self.run_name, **earlier, **self.init_kwargs})
        self.run_id = experiment.get_key()
        return experiment

    @on_main_process
    def store_init_configuration(self, values: Values) -> None:
        self.tracker.log_parameters(plain(values))

    @on_main_process
    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        for name, value in self._flat(values, str):
            if isinstance(value, str):
                self.tracker.log_other(name, value)
            else:
                self.tracker.log_metric(name, value, step=step, **kwargs)


class ClearMLTracker(LibraryTracker):
    """Logs to the current ClearML task, or to a new one.

    A value whose name starts with `train_`, `eval_` or `test_` goes to that series. Any other goes to `train`.

    Args:
        run_name: The name of a new task and of its project. `CLEARML_TASK` and `CLEARML_PROJECT` override it.
        **kwargs: Passed to `Task.init`.
    """

    name = module = package = "clearml"
    task, user_provided_run_name = THE_RUN, alias("run_name")

    def __init__(self, run_name: str | None = None, **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self._owns_task = False

    def _open(self) -> Any:
        task = self.library.Task.current_task()
        self._owns_task = task is None
        if task is None:
            arguments = {
                "project_name": os.environ.get("CLEARML_PROJECT", self.run_name),
                "task_name": os.environ.get("CLEARML_TASK", self.run_name),
                # An offset of 0 keeps the script's own step numbers.
                **({"reuse_last_task_id": self.run_id, "continue_last_task": 0} if self.run_id else {}),
            }
            task = self.library.Task.init(**arguments | self.init_kwargs)
        self.run_id = task.id
        return task

    def _close(self, run: Any) -> None:
        if self._owns_task:
            run.close()

    @on_main_process
    def store_init_configuration(self, values: Values) -> None:
        self.tracker.connect_configuration(plain(values))

    @on_main_process
    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        logger = self.tracker.get_logger()
        for name, value in self._flat(values):
            if step is None:
                logger.report_single_value(name, value, **kwargs)
            else:
                logger.report_scalar(*_title_and_series(name), value, step, **kwargs)

    @on_main_process
    def log_images(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        """Log images.

        Args:
            values: For each name an image, or a list or a batch of images.
            step: The training step that they belong to.
            **kwargs: Passed to ClearML's `report_image`.
        """
        for name, images in values.items():
            title, series = _title_and_series(name)
            for index, image in enumerate(listed(images)):
                # A series holds one image for each step.
                own_series = f"{series} {index}" if index else series
                self.tracker.get_logger().report_image(title, own_series, step, image=image, **kwargs)

    @on_main_process
    def log_table(
        self,
        table_name: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Log a table.

        Args:
            table_name: The name under which it is shown.
            columns: The names of the columns of `data`.
            data: The rows.
            dataframe: A pandas data frame, in place of `columns` and `data`.
            step: The training step that it belongs to.
            **kwargs: Passed to ClearML's `report_table`.
        """
        table = dataframe if dataframe is not None else [*([columns] if columns else []), *(_plain_rows(data) or [])]
        self.tracker.get_logger().report_table(*_title_and_series(table_name), step, table_plot=table, **kwargs)


def _plain_rows(rows: list[list[Any]] | None) -> list[list[Any]] | None:
    return None if rows is None else [[plain(cell) for cell in row] for row in rows]


def _title_and_series(name: str) -> tuple[str, str]:
    series, _, title = name.partition("_")
    return (title, series) if title and series in ("train", "eval", "test") else (name, "train")
