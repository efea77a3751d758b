"""The checkpoints under a project folder: numbering them, finding the newest, and removing those that are not kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from paceline._internal.checkpoint import names
from paceline._internal.checkpoint.errors import run_on_all_ranks
from paceline._internal.checkpoint.storage.base import Folder
from paceline._internal.checkpoint.storage.local import LocalFolder
from paceline._internal.runtime.distributed.group import Group


class Retention:
    def __init__(self, project: Folder, group: Group) -> None:
        self._project, self._group = project, group
        self._root = project.child("checkpoints")
        # Any node's disk may hold something that the others lack. A store is the same for all.
        self._looks = group.rank == 0 or isinstance(project, LocalFolder)

    def folder(self, number: int) -> Folder:
        return self._root.child(names.numbered(number))

    def next_number(self, at_least: int) -> int:
        """One that is above all that exist, so that the highest is always the newest."""

        def highest() -> int:
            return max([at_least - 1, *(self._numbers() if self._looks else ())])

        return max(run_on_all_ranks(self._group, "save_state (number)", highest)) + 1

    def newest_first(self, also_named: bool) -> list[Folder]:
        """The numbered checkpoints, and with `also_named` those that the script saved under names of its own."""
        times: dict[tuple[str, ...], float] = {}
        for found in run_on_all_ranks(self._group, "load_state (list)", lambda: self._times(also_named)):
            times.update({path: max(time, times.get(path, time)) for path, time in found.items()})
        numbers = {path: _number_of(path) for path in times}
        latest = 0.0
        for path in sorted((path for path in times if numbers[path] >= 0), key=numbers.__getitem__):
            times[path] = latest = max(latest, times[path])  # Numbers outrank clocks.
        return [self._at(path) for path in sorted(times, key=lambda path: (times[path], numbers[path]), reverse=True)]

    def prune(self, limit: int | None, best_among: Callable[[Sequence[Folder]], set[str]] | None = None) -> None:
        """Keep the newest `limit` and the best. Without a limit, that is the newest one once there is a best."""
        if limit is None and best_among is None:
            return
        numbers = self._numbers()
        folders = [self.folder(number) for number in numbers]
        best = set() if best_among is None else best_among(folders)
        if limit is None and not any(each.metric() for each in folders if each.name in best):
            return
        for folder in folders[: -(limit or 1)]:
            if folder.name not in best:
                folder.remove()
        for number in set(self._listed()) - set(numbers):
            self.folder(number).tidy()

    def _listed(self) -> list[int]:
        found = {name: names.number_of(name) for name in self._root.entries()}
        return sorted(n for name, n in found.items() if n is not None and name == names.numbered(n))

    def _numbers(self) -> list[int]:
        return [number for number in self._listed() if _was_saved(self.folder(number))]

    def _times(self, also_named: bool) -> dict[tuple[str, ...], float]:
        if not self._looks:
            return {}
        paths: set[tuple[str, ...]] = {("checkpoints", names.numbered(number)) for number in self._numbers()}
        if also_named:
            inner = [(name,) for name in self._project.entries()], [("checkpoints", n) for n in self._root.entries()]
            for path in [(), *inner[0], *inner[1]]:
                with suppress(PermissionError):  # Such as lost+found.
                    if not any(name.startswith(".") for name in path) and self._at(path).holds_checkpoint():
                        paths.add(path)
        return {path: self._at(path).created() for path in paths}

    def _at(self, path: tuple[str, ...]) -> Folder:
        folder = self._project
        for name in path:
            folder = folder.child(name)
        return folder


def _was_saved(folder: Folder) -> bool:
    """Accelerate's half-written checkpoints count too. A crashed upload does not."""
    return folder.holds_checkpoint() or any(map(names.is_state_file, folder.entries()))


def _number_of(path: tuple[str, ...]) -> int:
    number = names.number_of(path[1]) if len(path) == 2 else None
    return -1 if number is None else number
