"""Carrying state between DeepSpeed's files and the runs that cannot read them as they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from paceline._internal.checkpoint import names
from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.checkpoint.reading import open_state
from paceline._internal.checkpoint.training_state import TrainingState
from paceline._internal.checkpoint.verification import Opened
from paceline._internal.checkpoint.zero_files import ZeroFiles
from paceline._internal.core.torch_private.optimizer import SCHEDULER_CHAIN
from paceline._internal.strategies.state.access import ENGINE_TAG, ENGINE_WEIGHTS, SHARED_ENGINE
from paceline._internal.strategies.state.saved import SavedState


class EngineFolders:
    """A checkpoint's `engine` folders, as saved states of a run's models and optimizers."""

    def __init__(self, run: TrainingState, checkpoint: Opened, file_options: dict[str, Any]) -> None:
        self._run, self._checkpoint, self._options = run, checkpoint, file_options
        self._files: dict[int, ZeroFiles] = {}

    def holds(self, index: int) -> bool:
        return any(file.startswith(f"{names.engine(index)}/") for file in self._checkpoint.files)

    def is_native(self, index: int, model: nn.Module) -> bool:
        """Whether the model's engine can load its files itself."""
        folder = self._checkpoint.path / names.engine(self._members(index)[0])
        return self.holds(index) and self._run.access.can_load_engine(model, folder)

    def files(self, index: int) -> ZeroFiles | None:
        """Those that hold the model of this number, if it trained under DeepSpeed."""
        if not self.holds(index) or self._has(index, ENGINE_WEIGHTS):
            return None
        first = self._members(index)[0]
        if first not in self._files:
            folder, checkpoint = names.engine(first), self._checkpoint
            source = f"{checkpoint.origin}/{folder}"
            self._files[first] = ZeroFiles(checkpoint.path / folder / ENGINE_TAG, source, self._options)
        return self._files[first]

    def weights(self, index: int) -> SavedState:
        if (files := self.files(index)) is None:
            options = self._options | {"mmap": True, "map_location": "cpu"}
            return open_state(self._checkpoint, f"{names.engine(index)}/{ENGINE_WEIGHTS}", options)
        optimizer = next((each for each in self._run.loop.prepared.optimizers if index in self.models_of(each)), None)
        return files.weights(self._prefix(index), () if optimizer is None else self._names(optimizer))

    def optimizer(self, optimizer: Any) -> SavedState | None:
        """None if DeepSpeed did not train its models."""
        found = {self.files(index) for index in self.models_of(optimizer)}
        if len(found) > 1:
            raise CheckpointError(
                f"The models of one optimizer had different optimizers in {self._checkpoint.origin}. Nothing was "
                "loaded. Prepare the same objects, in the same order, as the run that saved it."
            )
        files, groups = next(iter(found), None), self._run.access.optimizer_as_built(optimizer).param_groups
        return None if files is None else files.optimizer(self._names(optimizer), groups)

    def models_of(self, optimizer: Any) -> set[int]:
        groups = self._run.access.parameter_names(optimizer, self._run.loop.prepared.models)
        return {each[0] for group in groups for each in group if each is not None}

    def _names(self, optimizer: Any) -> list[list[str]]:
        groups = self._run.access.parameter_names(optimizer, self._run.loop.prepared.models)
        if any(None in group for group in groups):
            raise CheckpointError(
                f"An optimizer has weights that are in no prepared model, so {self._checkpoint.origin}, which "
                "DeepSpeed saved, lacks them. Nothing was loaded. Build the optimizer as the run that saved it did."
            )
        return [[self._prefix(each[0]) + each[1] for each in group if each] for group in groups]

    def _prefix(self, index: int) -> str:
        members = self._members(index)
        return f"{members.index(index)}." if len(members) > 1 else ""

    def _members(self, index: int) -> list[int]:
        """The models that shared an optimizer with this one. The first has the files."""
        members = [index]
        while members[0] and self._has(members[0], SHARED_ENGINE):
            members.insert(0, members[0] - 1)
        while self._has(members[-1] + 1, SHARED_ENGINE):
            members.append(members[-1] + 1)
        return members

    def _has(self, index: int, file: str) -> bool:
        return f"{names.engine(index)}/{file}" in self._checkpoint.files


def fit_scheduler(saved: SavedState, scheduler: Any, optimizer: Any) -> None:
    """`optimizer` has the groups that the script gave it, and DeepSpeed drops the empty ones on one side or both."""
    is_empty = [not group["params"] for group in optimizer.param_groups]
    if any(is_empty):
        saved.outline = _with_groups_of(scheduler.state_dict(), saved.outline, is_empty)


def _with_groups_of(live: Mapping[str, Any], saved: Mapping[str, Any], is_empty: Sequence[bool]) -> dict[str, Any]:
    fitted, kept = dict(saved), len(is_empty) - sum(is_empty)
    for name, theirs in saved.items():
        if not isinstance(theirs, list) or not isinstance(own := live.get(name), list):
            continue
        if name in SCHEDULER_CHAIN:
            fitted[name] = [
                _with_groups_of(a, b, is_empty) if isinstance(b, Mapping) else b
                for a, b in zip(own, theirs, strict=True)
            ]
        elif (len(theirs), len(own)) == (len(is_empty), kept):
            fitted[name] = [each for each, drops in zip(theirs, is_empty, strict=True) if not drops]
        elif (len(theirs), len(own)) == (kept, len(is_empty)):
            rest = iter(theirs)
            fitted[name] = [
                each if was_dropped else next(rest) for each, was_dropped in zip(own, is_empty, strict=True)
            ]
    return fitted
