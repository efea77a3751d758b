"""Opening one object's saved state in a checkpoint. Reading changes nothing in the run."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from paceline._internal.checkpoint import dcp, names, serialization
from paceline._internal.checkpoint.errors import DamagedCheckpointError
from paceline._internal.checkpoint.verification import Opened
from paceline._internal.core.errors import PacelineError
from paceline._internal.strategies.state.saved import Address, Destination, SavedState, fill, map_tensors


class SavedFile(SavedState):
    """A state that one file holds whole."""

    def __init__(self, state: Any, source: str) -> None:
        self.outline, self.source = state, source

    def read(self, destination: Destination | None = None) -> Any:
        if destination is None:
            return self.outline

        def place(address: Address, saved: torch.Tensor) -> torch.Tensor:
            target = destination(address, saved)
            return saved.detach().clone() if target is None else fill(target, saved)  # A view would keep it mapped.

        return map_tensors(place, self.outline)


def open_state(checkpoint: Opened, name: str, options: dict[str, Any], root: str = "state") -> SavedState:
    """The file or the folder of shards of that name. `options` are those of `torch.load`."""
    source, path = f"{checkpoint.origin}/{name}", checkpoint.path / name

    def unpickled(file: Path) -> Any:
        return serialization.load_pickled(file, **{"map_location": "cpu"} | options)

    try:
        if not path.is_dir():
            return SavedFile(load_file(path) if name.endswith(".safetensors") else unpickled(path), source)
        has_structure = f"{name}/{names.STRUCTURE}" in checkpoint.files
        return dcp.Reader(path, source, root, unpickled(path / names.STRUCTURE) if has_structure else None)
    except (PacelineError, MemoryError):
        raise
    except Exception as error:
        refusal = serialization.refusal(error, source) if isinstance(error, pickle.UnpicklingError) else None
        if refusal is not None:
            raise refusal from None
        if checkpoint.manifest is not None:
            raise  # The file is as it was saved, so an older checkpoint would fare no better.
        raise DamagedCheckpointError(
            f"{source} cannot be read: {type(error).__name__}: {error}. Load another checkpoint."
        ) from error
