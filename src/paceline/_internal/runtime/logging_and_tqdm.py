"""Log messages and progress bars that appear once, however many ranks there are."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from paceline._internal.core.packages import require
from paceline._internal.core.settings.training import LOG_LEVEL
from paceline._internal.runtime import process

if TYPE_CHECKING:
    _Adapter = logging.LoggerAdapter[logging.Logger]
else:
    _Adapter = logging.LoggerAdapter


class MultiProcessAdapter(_Adapter):
    """A logger whose calls also take `main_process_only` (default true) and `in_order`.

    Args:
        logger: The logger that emits the records.
        extra: Kept as the `extra` attribute of `logging.LoggerAdapter`.
    """

    def __init__(self, logger: logging.Logger, extra: dict[str, Any] | None = None) -> None:
        super().__init__(logger, extra or {})
        self._warned: set[str] = set()

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        """Log a message, by default on rank 0 only.

        Args:
            level: The level, such as `logging.INFO`.
            msg: The message, which may have `%` placeholders.
            *args: The values of those placeholders.
            **kwargs: Those of `logging.Logger.log`. With `main_process_only=False` every rank logs, and with
                `in_order=True` as well they take turns, so every rank must make the call.
        """
        main_process_only = kwargs.pop("main_process_only", True)
        in_order = kwargs.pop("in_order", False)
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        if in_order and not main_process_only:
            # Levels often differ between ranks, so all take their turns, even with nothing to say.
            world = process.current().world
            for turn in range(world.size):
                if turn == world.rank:
                    self.logger.log(level, msg, *args, **kwargs)
                world.barrier()
        elif self.isEnabledFor(level) and (not main_process_only or process.rank_info().rank == 0):
            self.logger.log(level, msg, *args, **kwargs)

    def warning_once(self, msg: object, *args: object, **kwargs: Any) -> None:
        """Like `warning`, but silent when the same message comes again.

        Args:
            msg: The message, which may have `%` placeholders.
            *args: The values of those placeholders.
            **kwargs: Those of `log`.
        """
        key = repr((msg, args))
        if key not in self._warned:
            self._warned.add(key)
            self.log(logging.WARNING, msg, *args, **{"stacklevel": 2, **kwargs})


def get_logger(name: str, log_level: str | None = None) -> MultiProcessAdapter:
    """A logger that logs on rank 0 only, unless a call says otherwise.

    Args:
        name: The logger's name, usually `__name__`.
        log_level: Such as `"INFO"`. The default is `ACCELERATE_LOG_LEVEL`.
    """
    logger = logging.getLogger(name)
    level = LOG_LEVEL.resolve(log_level).value
    if level is not None:
        logger.setLevel(level)
    return MultiProcessAdapter(logger)


def tqdm(*args: Any, main_process_only: bool = True, **kwargs: Any) -> Any:
    """A `tqdm` progress bar that is shown once per node.

    Args:
        *args: The positional arguments of `tqdm`.
        main_process_only: False shows a bar on every rank.
        **kwargs: The keyword arguments of `tqdm`.
    """
    if main_process_only and process.rank_info().local_rank != 0:
        kwargs["disable"] = True
    return require("tqdm.auto", "A progress bar").tqdm(*args, **kwargs)
