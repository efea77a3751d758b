"""Log messages and progress bars that appear once, however many processes there are."""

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
    """A logger whose calls also take `main_process_only` (default true) and `in_order`."""

    def __init__(self, logger: logging.Logger, extra: dict[str, Any] | None = None) -> None:
        super().__init__(logger, extra or {})
        self._warned: set[str] = set()

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        main_process_only = kwargs.pop("main_process_only", True)
        in_order = kwargs.pop("in_order", False)
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        if in_order and not main_process_only:
            # Levels often differ between processes, so all take their turns, even with nothing to say.
            world = process.current().world
            for turn in range(world.size):
                if turn == world.rank:
                    self.logger.log(level, msg, *args, **kwargs)
                world.barrier()
        elif self.isEnabledFor(level) and (not main_process_only or process.place().rank == 0):
            self.logger.log(level, msg, *args, **kwargs)

    def warning_once(self, msg: object, *args: object, **kwargs: Any) -> None:
        """Like `warning`, but silent when the same message comes again."""
        key = repr((msg, args))
        if key not in self._warned:
            self._warned.add(key)
            self.log(logging.WARNING, msg, *args, **{"stacklevel": 2, **kwargs})


def get_logger(name: str, log_level: str | None = None) -> MultiProcessAdapter:
    """A logger that speaks on the main process only. The level defaults to `ACCELERATE_LOG_LEVEL`."""
    logger = logging.getLogger(name)
    level = LOG_LEVEL.resolve(log_level).value
    if level is not None:
        logger.setLevel(level)
    return MultiProcessAdapter(logger)


def tqdm(*args: Any, main_process_only: bool = True, **kwargs: Any) -> Any:
    """A `tqdm` progress bar, shown once per machine unless `main_process_only` is false."""
    if main_process_only and process.place().local_rank != 0:
        kwargs["disable"] = True
    return require("tqdm.auto", "A progress bar").tqdm(*args, **kwargs)
