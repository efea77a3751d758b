"""What a tracker is."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np
import torch

from paceline._internal.core.attributes import require_unchanged
from paceline._internal.core.errors import SettingError
from paceline._internal.core.packages import require
from paceline._internal.runtime import process

_Method = TypeVar("_Method", bound=Callable[..., Any])
Values = Mapping[str, Any]
_READ_AT_START = {
    *("run_name", "user_provided_run_name", "init_kwargs", "path", "logging_dir", "logging_dir_param", "aim_repo_path"),
    *("experiment_name", "run_id", "tags", "nested_run", "description"),
}


def alias(name: str) -> Any:
    """A second name for an attribute."""
    return property(operator.attrgetter(name), lambda self, value: setattr(self, name, value), doc=f"`{name}`.")


def _started_run(tracker: Any) -> Any:
    tracker.start()
    return tracker._run


# Each library has its own word for this. A subclass may define one of them by another.
THE_RUN: Any = property(_started_run, alias("_run").fset, doc="The library's own object, opened at first use.")


def runs_here(tracker: Any) -> bool:
    return not getattr(tracker, "main_process_only", True) or process.rank_info().rank == 0


def on_main_process(function: _Method) -> _Method:
    """Make a tracker's method do nothing except on rank 0, unless the tracker's `main_process_only` is false.

    Args:
        function: The method to decorate.
    """

    @functools.wraps(function)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs) if runs_here(self) else None

    return cast(_Method, guarded)


class GeneralTracker:
    """Derive from this for a tracker of your own, and override the methods that you need.

    Attributes:
        name: Its name in `log_with`, `get_tracker` and the dicts of keyword arguments.
        requires_logging_directory: Whether its constructor takes a folder after the project's name.
        tracker: The underlying library's object.
        main_process_only: False to have it called on every rank.
        run_id: The run's ID, which `start` may set. When a job resumes from a checkpoint, Paceline sets this to the
            earlier ID before it calls `start`, so that the tracker can continue that run.

    Example:
        ```python
        from paceline import Accelerator
        from paceline.tracking import GeneralTracker


        class Printer(GeneralTracker):
            name, requires_logging_directory, tracker = "printer", False, None

            def log(self, values, step=None, **kwargs):
                print(step, values)


        accelerator = Accelerator(log_with=Printer())
        accelerator.init_trackers("my-project")
        accelerator.log({"loss": 0.5}, step=1)
        ```
    """

    name: str
    requires_logging_directory: bool
    main_process_only = True
    run_id: str | None = None

    def __init__(self, _blank: bool = False) -> None:
        missing = [
            name
            for name in ("name", "requires_logging_directory", "tracker")
            if not hasattr(type(self), name) and name not in vars(self)
        ]
        if missing and not _blank:
            raise SettingError(f"The tracker {type(self).__name__} must define: {', '.join(missing)}.")

    def start(self) -> None:
        """Open the run."""

    def store_init_configuration(self, values: Values) -> None:
        """Record the run's hyperparameters.

        Args:
            values: The hyperparameters, by name.
        """

    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        """Record values, such as the loss.

        Args:
            values: Numbers, tensors or text, by name. Dicts may be nested.
            step: The training step that they belong to.
            **kwargs: Passed to the tracker's library.
        """

    def finish(self) -> None:
        """Close the run."""


class LibraryTracker(GeneralTracker):
    """An adapter. Its library is imported, and its run opened, by `start` or at first use."""

    requires_logging_directory = False
    module: str
    package: str
    _close_method = "finish"

    def __init__(self, run_name: str | None, **kwargs: Any) -> None:
        super().__init__()
        self.run_name = run_name
        self.init_kwargs = kwargs
        self._run: Any = None
        self._warnings = process.Warnings()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _READ_AT_START and vars(self).get("_run") is not None and hasattr(self, name):
            require_unchanged(self, name, value, "The run is open already. Pass it to init_trackers.")
        else:
            super().__setattr__(name, value)

    @property
    def library(self) -> Any:
        return require(self.module, f"The {self.name} tracker", self.package)

    tracker = run = THE_RUN

    @on_main_process
    def start(self) -> None:
        if self._run is None:
            self._run = self._open()

    @on_main_process
    def finish(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            self._close(run)

    def _open(self) -> Any:
        raise NotImplementedError

    def _close(self, run: Any) -> None:
        getattr(run, self._close_method)()

    def _flat(self, values: Values, *kinds: type) -> Iterator[tuple[str, Any]]:
        """The numbers, and values of other `kinds`, with nested names joined by slashes."""
        for name, value in flattened(values):
            if isinstance(value, (numbers.Real, *kinds)):
                yield name, value
            elif value is not None:
                self._warnings.once(name, f"The {self.name} tracker cannot log {name!r}, a {type(value).__name__}.")


def plain(value: Any) -> Any:
    """Tensors and arrays of one element become numbers, at any depth of dicts. Larger tensors move to the CPU."""
    if isinstance(value, Mapping):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else value.detach().cpu()
    return value.item() if isinstance(value, (np.generic, np.ndarray)) and value.size == 1 else value


def flattened(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in plain(values).items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def as_scalars(values: Values) -> dict[str, Any]:
    """Hyperparameters for libraries that take only numbers and text."""
    return {name: value if isinstance(value, (int, float)) else str(value) for name, value in flattened(values)}
