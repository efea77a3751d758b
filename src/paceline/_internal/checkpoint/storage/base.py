"""A place for a checkpoint, on a file system or in an object store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from paceline._internal.checkpoint import names
from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.checkpoint.manifest import Manifest, Metric


class Folder(ABC):
    """Printing one gives its path or URL."""

    name: str

    @abstractmethod
    def child(self, name: str) -> Folder: ...

    @abstractmethod
    def entries(self) -> list[str]:
        """The names in it. A folder that does not exist has none."""

    @abstractmethod
    def manifest(self) -> Manifest | None:
        """That of the checkpoint that was committed last."""

    @abstractmethod
    def modified(self) -> float:
        """When a checkpoint without a readable manifest was written."""

    @abstractmethod
    def put(self, source: Path, file: str) -> None:
        """Make a finished local file appear here, whole. It may be used up."""

    @abstractmethod
    def delete(self, file: str) -> None: ...

    @abstractmethod
    def duplicate(self, file: str, name: str) -> None:
        """Give a file here a second name, which must be free. A crash may leave a part under that name."""

    @abstractmethod
    def take(self, staged: Path, file: str, id: str) -> None:
        """Make one staged file durable, without making it part of a checkpoint."""

    @abstractmethod
    def publish(self, staged: Path, file: str, id: str) -> None:
        """Give one file that was taken its own name here, outside any checkpoint."""

    @abstractmethod
    def seal(self, staged: Path, manifest: Manifest) -> None:
        """Do everything that may fail for lack of room."""

    @abstractmethod
    def commit(self, staged: Path, manifest: Manifest) -> None:
        """Switch to the new checkpoint, in one atomic operation."""

    @abstractmethod
    def tidy(self, current_id: str | None = None, keep_sealed: bool = False) -> None:
        """Finish a commit, and clear what crashed saves left, except the files of the save `current_id`."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the folder, such that a crash leaves no half of a checkpoint."""

    def holds_checkpoint(self) -> bool:
        """Whether something was saved here, be it whole or damaged."""
        try:
            return self.manifest() is not None or names.rank_state_file(0) in self.entries()
        except CheckpointError:
            return True

    def created(self) -> float:
        with suppress(CheckpointError):
            if (manifest := self.manifest()) is not None:
                return manifest.created
        return self.modified()

    def metric(self) -> Metric | None:
        with suppress(CheckpointError):
            if (manifest := self.manifest()) is not None:
                return manifest.metric
        return None

    def checkpoint_files(self) -> list[str]:
        """The files that a new checkpoint replaces. All others are the user's."""
        with suppress(CheckpointError):
            if (manifest := self.manifest()) is not None:
                return manifest.paths()
        return list(filter(names.is_state_file, self.entries())) if self.holds_checkpoint() else []
