"""Hidden folders for work in progress, and clearing those that a crash left behind."""

from __future__ import annotations

import json
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from paceline._internal.checkpoint.storage import durable_io

PREFIX = ".paceline-scratch-"
_OWNER = ".owner"


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Scratch:
    root: Path

    @classmethod
    def within(cls, folder: Path, id: str) -> Scratch:
        return cls(folder / f"{PREFIX}{id}")

    @classmethod
    def temporary(cls, id: str) -> Scratch:
        return cls.within(Path(tempfile.gettempdir()), id)

    def claim(self, purpose: str, private: bool = False) -> bool:
        """Make the folder. Of the ranks that share a file system exactly one succeeds, which tells them apart."""
        durable_io.make_folder(self.root.parent)
        try:
            self.root.mkdir(0o700 if private else 0o777)
        except FileExistsError:
            return False
        owner = {"purpose": purpose, "host": socket.gethostname(), "pid": os.getpid()}
        (self.root / _OWNER).write_text(json.dumps(owner))
        return True

    @contextmanager
    def held(self, private: bool) -> Iterator[Path]:
        """Use the folder in one process, and remove it afterwards."""
        try:
            self.claim("export", private)
            yield self.root
        finally:
            self.remove()

    def files(self) -> list[str]:
        return [file for file in durable_io.files_under(self.root) if file != _OWNER]

    def folders_with(self, file: str) -> list[Path]:
        """Not a glob, which raises if another rank removes the scratch folder meanwhile."""
        with suppress(PermissionError):  # It is another user's.
            return [self.root / name for name in durable_io.names_in(self.root) if (self.root / name / file).is_file()]
        return []

    def owner(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.root / _OWNER).read_text()))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}

    def is_abandoned(self) -> bool:
        """Whether its process is known to be dead. Another job may be at work in the same parent folder."""
        owner = self.owner()
        if not owner:
            return self._is_older_than_this_process()
        pid = owner.get("pid")
        return owner.get("host") == socket.gethostname() and isinstance(pid, int) and not psutil.pid_exists(pid)

    def remove(self) -> None:
        # The owner's name goes last, so that a crash in here leaves something that can be recognised.
        for name in durable_io.names_in(self.root):
            if (self.root / name).is_dir():
                durable_io.remove_tree(self.root / name)
        durable_io.remove_tree(self.root)

    def _is_older_than_this_process(self) -> bool:
        try:
            is_bare = set(durable_io.names_in(self.root)) <= {_OWNER}
            return is_bare and self.root.stat().st_mtime < psutil.Process().create_time()
        except OSError:
            return False


def scratches_in(folder: Path) -> list[Scratch]:
    try:
        paths = [folder / name for name in durable_io.names_in(folder) if name.startswith(PREFIX)]
        return [Scratch(path) for path in paths if not path.is_symlink()]
    except PermissionError:
        return []


def clear_abandoned(folder: Path) -> None:
    for scratch in scratches_in(folder):
        if scratch.is_abandoned():
            with suppress(PermissionError):  # It is another user's.
                scratch.remove()
