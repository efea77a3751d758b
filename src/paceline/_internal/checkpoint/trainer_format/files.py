"""The three forms in which Trainer keeps one object's state: a whole file, a folder of shards, or a file per rank."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from paceline._internal.checkpoint import dcp
from paceline._internal.checkpoint.errors import CheckpointError, all_ranks_succeed, explained
from paceline._internal.checkpoint.serialization import load_pickled, save_pickled
from paceline._internal.checkpoint.storage.durable_io import remove_tree, sync
from paceline._internal.checkpoint.trainer_format.deferred import DeferredWrites, deferring
from paceline._internal.core.errors import SettingError
from paceline._internal.core.torch_private.dcp import unflatten
from paceline._internal.core.torch_private.dtensor import is_dtensor, local_tensor
from paceline._internal.runtime import process
from paceline._internal.strategies.state.saved import Address, Destination, SavedState, map_tensors
from paceline._internal.strategies.state.whole import BroadcastState, gather_state

T = TypeVar("T")


class TrainerFiles:
    """One object's place in a folder. Every rank makes the same calls.

    Args:
        root: The key under which a folder of shards holds the state.
    """

    def __init__(self, directory: str | os.PathLike[str], stem: str, index: int, root: str) -> None:
        self._file = Path(directory) / (f"{stem}_{index}.bin" if index else f"{stem}.bin")
        self._folder = Path(directory) / f"{stem}_{index}"
        self._root, self._world = root, process.current().world
        self._rank_file = f"{root}_rank{self._world.rank}.bin"

    def save(self, state: Mapping[str, Any], is_whole: bool, use_dcp: bool) -> None:
        """Writes aside, so that a failure leaves an earlier save as it was."""
        target = self._file if is_whole else self._folder
        writes = deferring.get()
        if writes is not None and writes.covers(target) and (is_whole or use_dcp):
            self._defer(writes, state, is_whole)
            return
        staged = target.with_name(f"unfinished-{self._root[0]}.tmp")  # Trainer looks for the real names inside others.
        writing = f"write {target}"

        def begin() -> None:
            _remove(staged)
            (staged.parent if is_whole else staged).mkdir(exist_ok=True, parents=True)

        on_main(writing, begin)
        if is_whole:
            on_main(writing, partial(save_pickled, gather_state(state, self._world), staged))
        elif use_dcp:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
                on_all(writing, lambda: dcp.write(staged, *dcp.plan_flattened(self._root, state), self._world, True))
        else:
            on_all(writing, partial(_RankFile.write, state, staged / self._rank_file))
        on_main(writing, partial(self._commit, staged, target))

    def open(self, otherwise: Path | None = None) -> SavedState:
        """Whichever form is there, or else the whole file `otherwise`. Only rank 0 needs to see a whole file."""
        file, folder, world = self._file, self._folder, self._world
        has_file, has_shards, has_folder = world.broadcast_object(
            (file.is_file(), (folder / ".metadata").is_file(), folder.is_dir())
        )
        if otherwise is not None and not (has_file or has_folder) and world.broadcast_object(otherwise.is_file()):
            file, has_file = otherwise, True
        if has_file:
            state = on_main(f"read {file}", lambda: load_pickled(file, "cpu", mmap=True))
            return BroadcastState(state, str(file), world)
        if has_shards:
            return on_all(f"read {folder}", lambda: dcp.Reader(folder, str(folder), self._root))
        if has_folder:
            return on_all(f"read {folder}", lambda: _RankFile(folder / self._rank_file))
        raise SettingError(f"There is neither {file} nor {folder}. Pass the folder that was saved to.")

    def _defer(self, writes: DeferredWrites, state: Mapping[str, Any], is_whole: bool) -> None:
        """The folder is committed as a whole, so nothing need be written aside."""
        if not is_whole:
            plan, parts = dcp.plan_flattened(self._root, state)
            writes.add(parts, lambda copy, group: dcp.write(self._folder, plan, copy, group), is_collective=True)
        elif gathered := gather_state(state, self._world):
            writes.add(gathered, lambda copy, _: save_pickled(copy, self._file), is_copy=True)

    def _commit(self, staged: Path, target: Path) -> None:
        sync(staged)
        earlier = staged.with_name(f"replaced-{self._root[0]}.tmp")
        moves_aside = target.is_dir()  # A folder cannot be replaced in one step.
        if moves_aside:
            _remove(earlier)
            target.replace(earlier)
        try:
            staged.replace(target)
        except OSError:
            if moves_aside:
                earlier.replace(target)
            raise
        sync(target.parent)
        for stale in {earlier, self._file, self._folder} - {target}:
            _remove(stale)


class _RankFile(SavedState):
    """One rank's shards, with their layouts and whole shapes, by paths such as `("state", "fc.weight", "exp_avg")`."""

    def __init__(self, path: Path) -> None:
        self.source = str(path.parent)
        self._layouts, shapes, self._shards = load_pickled(path, "cpu")
        outline = {
            str(key): torch.empty(shapes[key], dtype=each.dtype, device="meta") if torch.is_tensor(each) else each
            for key, each in self._shards.items()
        }
        self.outline = unflatten(outline, {str(key): key for key in self._shards})

    @staticmethod
    def write(state: Mapping[str, Any], path: Path) -> None:
        flat: dict[Address, Any] = {(name,): value for name, value in state.items()}
        if "param_groups" in state:
            parts = ("state", state["state"].items()), ("param_groups", enumerate(state["param_groups"]))
            flat = {(top, at, name): value for top, part in parts for at, each in part for name, value in each.items()}
        layouts = {key: _layout_of(each) for key, each in flat.items()}
        shapes = {key: getattr(each, "shape", None) for key, each in flat.items()}
        save_pickled((layouts, shapes, map_tensors(lambda _, each: local_tensor(each).detach().clone(), flat)), path)
        sync(path)

    def read(self, destination: Destination | None = None) -> Any:
        def place(address: Address, saved: torch.Tensor) -> torch.Tensor:
            if address not in self._shards:  # It is inside a value, and so was saved as it is.
                return saved
            target = destination(address, saved) if destination else None
            if _layout_of(target) != self._layouts[address]:
                raise SettingError(f"{self.source} was saved with use_dcp=False, so it needs the layout that saved it.")
            if target is not None:
                local_tensor(target).detach().copy_(self._shards[address])
            return self._shards[address] if target is None else target

        return map_tensors(place, self.outline)


def _layout_of(value: object) -> str:
    return f"{value.device_mesh.shape} {value.placements}" if is_dtensor(value) else "whole"


def _remove(path: Path) -> None:
    remove_tree(path) if path.is_dir() else path.unlink(missing_ok=True)


def on_all(task: str, work: Callable[[], T]) -> T:
    """Raises on every rank if it fails on any, so that none is left waiting."""
    world = process.current().world

    def explain(error: Exception) -> CheckpointError:
        return CheckpointError(f"Rank {world.rank} cannot {task}: {error}.")

    return all_ranks_succeed(world, "a file of Trainer's", lambda: explained(work, explain))


def on_main(task: str, work: Callable[[], T]) -> T | None:
    return on_all(task, lambda: work() if process.current().world.rank == 0 else None)
