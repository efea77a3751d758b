"""One object's saved state, which can be laid out for the run that loads it, whatever layout saved it."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file

from paceline._internal.checkpoint import dcp, names, serialization
from paceline._internal.checkpoint.errors import DamagedCheckpointError
from paceline._internal.checkpoint.verification import Opened
from paceline._internal.core.errors import PacelineError

# Gives the DTensor that a saved tensor goes into, or None if it stays whole.
Destination = Callable[[dcp.Address, torch.Tensor], Any]


class Stored:
    """Reading changes nothing in the run.

    Attributes:
        outline: The state. If it was saved sharded, its tensors are placeholders with a shape and no values.
    """

    def __init__(self, checkpoint: Opened, name: str, options: dict[str, Any], root: str = "state") -> None:
        self.source = f"{checkpoint.origin}/{name}"
        self._root = root
        self._reader: dcp.Reader | None = None
        path = checkpoint.path / name
        try:
            if path.is_dir():
                self._reader = dcp.Reader(path)
                has_structure = f"{name}/{names.STRUCTURE}" in checkpoint.files
                path = path / names.STRUCTURE
                self.outline = _read(path, options) if has_structure else self._reader.placeholders(root)
            else:
                self.outline = load_file(path) if name.endswith(".safetensors") else _read(path, options)
        except (PacelineError, MemoryError):
            raise
        except Exception as error:
            refusal = serialization.refusal(error, self.source) if isinstance(error, pickle.UnpicklingError) else None
            if refusal is not None:
                raise refusal from None
            if checkpoint.manifest is not None:
                raise  # The file is as it was saved, so an older checkpoint would fare no better.
            raise DamagedCheckpointError(
                f"{self.source} cannot be read: {type(error).__name__}: {error}. Load another checkpoint."
            ) from error

    def laid_out(self, destination: Destination | None) -> Any:
        """The state with its values, divided between the processes wherever `destination` says so."""
        if destination is None and self._reader is None:
            return self.outline
        wanted: dict[str, torch.Tensor] = {}

        def place(address: dcp.Address, saved: torch.Tensor) -> Any:
            target = destination(address, saved) if destination else None
            if self._reader is not None:
                target = torch.empty(saved.shape, dtype=saved.dtype, device="cpu") if target is None else target
                wanted[dcp.key_of(self._root, address)] = target
            elif target is None:
                return saved.clone()  # It would keep the file mapped.
            else:
                dcp.copy_own_part(saved, target)
            return target

        with torch.no_grad():
            state = dcp.map_tensors(place, self.outline)
            if self._reader is not None:
                self._reader.fill(wanted)
        return state


def _read(path: Any, options: dict[str, Any]) -> Any:
    return serialization.load_pickled(path, **{"map_location": "cpu"} | options)
