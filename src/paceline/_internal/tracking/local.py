"""Trackers that write to local files by default."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from paceline._internal.core.errors import SettingError
from paceline._internal.core.full_disk import full_disk_explained
from paceline._internal.core.settings.parsers import boolean
from paceline._internal.tracking.base import THE_RUN, LibraryTracker, Values, alias, as_scalars, on_main_process, plain
from paceline._internal.tracking.images import as_batch, portable

Folder = str | os.PathLike[str]


class JSONLinesTracker(LibraryTracker):
    """Appends one JSON object for each call to `logging_dir/run_name/metrics.jsonl`. It needs no package.

    Args:
        run_name: The name of the run's folder.
        logging_dir: The folder that holds the runs.
    """

    name = "jsonl"
    module = package = "json"
    requires_logging_directory = True
    _close_method = "close"

    def __init__(self, run_name: str, logging_dir: Folder) -> None:
        super().__init__(run_name)
        self.path = Path(logging_dir, run_name, "metrics.jsonl")

    def _open(self) -> Any:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        file = self.path.open("a+b", buffering=0)
        if file.tell() and file.seek(-1, os.SEEK_END) >= 0 and file.read(1) != b"\n":
            file.write(b"\n")  # A crash has torn the last line. It must not spoil the next.
        return file

    @on_main_process
    def store_init_configuration(self, values: Values) -> None:
        self._write({"config": values})

    @on_main_process
    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        self._write({"step": step, "values": values, **kwargs})

    def _write(self, record: dict[str, Any]) -> None:
        line = json.dumps(_as_json({"time": time.time(), **record}), ensure_ascii=False).encode() + b"\n"
        with full_disk_explained(self.path):
            while line:  # As the disk fills, an unbuffered write takes a part and reports no error.
                line = line[self.tracker.write(line) :]


def _as_json(value: Any) -> Any:
    """JSON has no NaN, so that becomes text, like everything else that JSON lacks."""
    value = plain(value)
    if isinstance(value, Mapping):
        return {str(name): _as_json(each) for name, each in value.items()}
    if isinstance(value, (list, tuple, torch.Tensor, np.ndarray)):
        return [_as_json(each) for each in (value if isinstance(value, (list, tuple)) else value.tolist())]
    is_native = value is None or isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value))
    return value if is_native else str(value)


class TensorBoardTracker(LibraryTracker):
    """Writes TensorBoard's event files to `logging_dir/run_name`.

    Args:
        run_name: The name of the run's folder.
        logging_dir: The folder that holds the runs.
        **kwargs: Passed to `SummaryWriter`.
    """

    name = module = package = "tensorboard"
    requires_logging_directory = True
    _close_method = "close"

    def __init__(self, run_name: str, logging_dir: Folder, **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self.logging_dir_param = logging_dir

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "logging_dir" in state:  # A pickle of version 0.1.
            self.logging_dir = vars(self).pop("logging_dir")

    writer = THE_RUN

    @property
    def logging_dir(self) -> str:
        """The folder of this run."""
        return os.path.join(self.logging_dir_param, self.run_name or "")

    @logging_dir.setter
    def logging_dir(self, folder: Folder) -> None:
        self.logging_dir_param, self.run_name = os.path.split(folder)

    def _open(self) -> Any:
        assert self.library
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(self.logging_dir, **self.init_kwargs)

    @on_main_process
    def store_init_configuration(self, values: Values) -> None:
        scalars = as_scalars(values)
        self.tracker.add_hparams(scalars, {}, run_name=".")
        self.tracker.flush()
        if "://" not in self.logging_dir:
            with full_disk_explained(file := Path(self.logging_dir, "hparams.yml")):
                file.write_text(yaml.safe_dump(scalars), encoding="utf-8")

    @on_main_process
    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        writer = self.tracker
        for name, value in self._flat(values, str, torch.Tensor, np.ndarray):
            is_array = isinstance(value, (torch.Tensor, np.ndarray))
            add = writer.add_text if isinstance(value, str) else writer.add_histogram if is_array else writer.add_scalar
            add(name, value, global_step=step, **kwargs)
        writer.flush()

    @on_main_process
    def log_images(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        """Log images.

        Args:
            values: For each name an image, or a list or a batch of images.
            step: The training step that they belong to.
            **kwargs: Passed to `add_images`. If they include `dataformats`, arrays and tensors are not converted.
        """
        for name, images in values.items():
            if "dataformats" in kwargs and isinstance(images, (torch.Tensor, np.ndarray)):
                self.tracker.add_images(name, images, global_step=step, **kwargs)
            else:
                self.tracker.add_images(name, as_batch(images), global_step=step, **kwargs | {"dataformats": "NHWC"})
        self.tracker.flush()


class MLflowTracker(LibraryTracker):
    """Logs to MLflow.

    Args:
        experiment_name: The experiment, which is created if it is new. `MLFLOW_EXPERIMENT_NAME` overrides it.
        logging_dir: Where a new experiment keeps its artifacts.
        run_id: The ID of a run to continue. `MLFLOW_RUN_ID` overrides it.
        tags: The run's tags, as a dict or as JSON. `MLFLOW_TAGS` overrides them.
        nested_run: Whether the run is a child of the active run. `MLFLOW_NESTED_RUN` overrides it.
        run_name: The name of a new run.
        description: The run's description.
    """

    name = module = package = "mlflow"
    _LONGEST_PARAMETER = 6000
    active_run = THE_RUN

    def __init__(
        self,
        experiment_name: str | None = None,
        logging_dir: Folder | None = None,
        run_id: str | None = None,
        tags: dict[str, Any] | str | None = None,
        nested_run: bool | None = False,
        run_name: str | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(run_name)
        self.experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", experiment_name)
        self.logging_dir = logging_dir
        self.run_id = os.environ.get("MLFLOW_RUN_ID", run_id)
        tags = os.environ.get("MLFLOW_TAGS", tags)
        try:
            self.tags = json.loads(tags) if isinstance(tags, str) else tags
        except (ValueError, RecursionError) as error:
            raise SettingError(f"MLflow's tags (or MLFLOW_TAGS) are not valid JSON: {error}. Pass a dict.") from None
        self.nested_run = boolean(os.environ.get("MLFLOW_NESTED_RUN", bool(nested_run)))
        self.description = description

    def _open(self) -> Any:
        mlflow, experiment = self.library, None
        if self.experiment_name:
            known = mlflow.get_experiment_by_name(self.experiment_name)
            artifacts = self.logging_dir and os.fspath(self.logging_dir)
            experiment = known.experiment_id if known else mlflow.create_experiment(self.experiment_name, artifacts)
        run = mlflow.start_run(
            self.run_id, experiment, self.run_name, nested=self.nested_run, tags=self.tags, description=self.description
        )
        self.run_id = run.info.run_id
        return run

    def _close(self, run: Any) -> None:
        self.library.end_run()

    @on_main_process
    def store_init_configuration(self, values: Values) -> None:
        # MLflow refuses to change a parameter, and a resumed run may well have another number of ranks.
        known = self.tracker.data.params
        new = {name: str(value)[: self._LONGEST_PARAMETER] for name, value in as_scalars(values).items()}
        self.library.log_params({name: value for name, value in new.items() if name not in known})

    @on_main_process
    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        self.library.log_metrics(dict(self._flat(values)), step, run_id=self.tracker.info.run_id, **kwargs)

    @on_main_process
    def log_figure(self, figure: Any, artifact_file: str, **save_kwargs: Any) -> None:
        """Store a figure as an artifact of the run.

        Args:
            figure: A Matplotlib or Plotly figure.
            artifact_file: Its path among the artifacts, such as `plots/loss.png`.
            **save_kwargs: Passed to the method that saves the figure. They may also come as one dict, `save_kwargs`.
        """
        options = save_kwargs.pop("save_kwargs", None) or {}
        client = self.library.MlflowClient()
        client.log_figure(self.tracker.info.run_id, figure, artifact_file, save_kwargs=options | save_kwargs)

    @on_main_process
    def log_artifact(self, local_path: str, artifact_path: str | None = None) -> None:
        """Store a file as an artifact of the run.

        Args:
            local_path: The file.
            artifact_path: The folder among the artifacts that gets it. The default is the top one.
        """
        self.library.log_artifact(local_path, artifact_path, self.tracker.info.run_id)

    @on_main_process
    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        """Store all the files of a folder as artifacts of the run.

        Args:
            local_dir: The folder.
            artifact_path: The folder among the artifacts that gets them. The default is the top one.
        """
        self.library.log_artifacts(local_dir, artifact_path, self.tracker.info.run_id)


class AimTracker(LibraryTracker):
    """Logs to Aim.

    Args:
        run_name: The name of the run.
        logging_dir: The folder of the Aim repository.
        **kwargs: Passed to `aim.Run`.
    """

    name = module = package = "aim"
    requires_logging_directory = True
    _close_method = "close"
    writer, aim_repo_path = THE_RUN, alias("logging_dir")

    def __init__(self, run_name: str, logging_dir: Folder | None = ".", **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self.logging_dir = logging_dir and os.fspath(logging_dir)

    def _open(self) -> Any:
        earlier = {"run_hash": self.run_id, "force_resume": True} if self.run_id else {}
        run = self.library.Run(**{"repo": self.logging_dir, **earlier, **self.init_kwargs})
        run.name, self.run_id = self.run_name, run.hash
        return run

    @on_main_process
    def store_init_configuration(self, values: Values) -> None:
        self.tracker["hparams"] = _as_json(values)

    @on_main_process
    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        for name, value in self._flat(values, object):
            self.tracker.track(self.library.Text(value) if isinstance(value, str) else value, name, step, **kwargs)

    @on_main_process
    def log_images(self, values: Values, step: int | None = None, kwargs: dict[str, Any] | None = None) -> None:
        """Log images.

        Args:
            values: For each name an image, or a pair `(image, caption)`.
            step: The training step that they belong to.
            kwargs: A dict with arguments for `aim.Image` under `aim_image`, and for `Run.track` under `track`.
        """
        options = kwargs or {}
        for name, value in values.items():
            image, caption = value if isinstance(value, tuple) else (value, "")
            picture = self.library.Image(portable(image), caption, **options.get("aim_image", {}))
            self.tracker.track(picture, name, step, **options.get("track", {}))


class DVCLiveTracker(LibraryTracker):
    """Logs to DVCLive.

    Args:
        run_name: Not used, because DVCLive's runs have no names.
        live: The `dvclive.Live` to log to. By default a new one is made.
        **kwargs: Passed to a new `dvclive.Live`.
    """

    name = module = package = "dvclive"
    _close_method = "end"

    def __init__(self, run_name: str | None = None, live: Any = None, **kwargs: Any) -> None:
        super().__init__(run_name, **kwargs)
        self._given = live

    live = THE_RUN

    def _open(self) -> Any:
        live = self._given or self.library.Live(**{"resume": self.run_id is not None, **self.init_kwargs})
        self.run_id = str(live.dir)
        return live

    @on_main_process
    def store_init_configuration(self, values: Values) -> None:
        self.tracker.log_params(_as_json(values))

    @on_main_process
    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        if step is not None:
            self.tracker.step = step
        for name, value in self._flat(values, str):
            self.tracker.log_metric(name, value, **kwargs)
        self.tracker.next_step()
