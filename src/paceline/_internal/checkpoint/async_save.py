"""Running one save at a time beside the training loop."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, so that it runs after.
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.new_groups import another_cpu_group

_background_groups: weakref.WeakKeyDictionary[Any, Group | None] = weakref.WeakKeyDictionary()
_unreported: dict[SaveFuture, int] = {}


class SaveFuture(Future):  # type: ignore[type-arg]
    """Gives the checkpoint's folder once it is committed."""

    was_seen = False

    @classmethod
    def finished(cls, folder: str) -> SaveFuture:
        save = cls()
        save.set_result(folder)
        return save

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_seen = True
        return error

    def wait(self) -> BaseException | None:
        """Like `exception`, but the script has not been told."""
        return super().exception()


class AsyncSaver:
    def __init__(self) -> None:
        self._save: SaveFuture | None = None

    def start(self, work: Callable[[], str]) -> SaveFuture:
        save = self._save = SaveFuture()
        save.set_running_or_notify_cancel()
        _unreported[save] = os.getpid()

        def run() -> None:
            try:
                result = work()
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                save.set_exception(error)
            else:
                _unreported.pop(save, None)
                save.set_result(result)

        threading.Thread(target=run, name="paceline-checkpoint").start()
        return save

    def finish(self, peers: Group | None = None) -> None:
        """Wait for the save in flight, and raise its error unless the script has seen it.

        Args:
            peers: Given if all ranks are calling. They then raise together or not at all.
        """
        save, error = self._save, None
        if save is not None:
            error = None if save.wait() is None or save.was_seen else save.wait()
            self._save = None
            _unreported.pop(save, None)
        is_news = (peers or Group()).all_gather_object("save_state or load_state", error is not None)
        if error is not None and all(is_news):
            raise error


def background_group(world: Group) -> Group | None:
    """The same ranks in a process group of their own, or None if gloo cannot connect them. Every rank calls this."""
    if world.cpu_group is None:
        return world
    if world.cpu_group not in _background_groups:
        _background_groups[world.cpu_group] = another_cpu_group(world)
    return _background_groups[world.cpu_group]


def _finish_at_exit() -> None:
    saves = [save for save, owner in list(_unreported.items()) if owner == os.getpid()]
    errors = [error for save in saves if (error := save.wait()) is not None and not save.was_seen]
    for error in errors:
        print("A background save failed:", file=sys.stderr)
        traceback.print_exception(error)
    if errors:
        # An exception from an exit hook would leave the exit code at 0.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


# Plain atexit comes too late: by then thread pools, which checksums and remote storage need, refuse new work.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
