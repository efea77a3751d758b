"""Committing a checkpoint on a file system.

A new folder appears by one rename. Into a folder that exists, which may hold the user's files too, the checkpoint is
renamed as `JOURNAL`. From that moment it is the one that loads, while its files move up to their places.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from paceline._internal.checkpoint import names
from paceline._internal.checkpoint.errors import CheckpointWriteError
from paceline._internal.checkpoint.manifest import Manifest
from paceline._internal.checkpoint.storage import durable_io
from paceline._internal.checkpoint.storage.base import Folder
from paceline._internal.checkpoint.storage.temp_dirs import Scratch, new_id, scratches_in

JOURNAL = ".paceline-committed"


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        # A background save must not follow the script to another working directory.
        self.path = Path(os.path.abspath(path))
        self.name = self.path.name

    def __str__(self) -> str:
        return str(self.path)

    def child(self, name: str) -> LocalFolder:
        return LocalFolder(self.path / name)

    def entries(self) -> list[str]:
        return durable_io.names_in(self.path)

    def manifest_path(self) -> Path | None:
        places = (self.path / JOURNAL / names.MANIFEST, self.path / names.MANIFEST)
        return next((path for path in places if path.is_file()), None)

    def manifest(self) -> Manifest | None:
        path = self.manifest_path()
        return None if path is None else Manifest.from_bytes(path.read_bytes(), str(path))

    def modified(self) -> float:
        return (self.manifest_path() or self.path).stat().st_mtime

    def scratch_parent(self, exists: bool) -> Path:
        """Where a save is staged. A folder that exists may be a mount point, and no rename crosses one."""
        return self.path if exists else self.path.parent

    def places_of(self, manifest: Manifest) -> list[Path]:
        """Where a checkpoint's files may be. A node that stopped before its own commit has them in scratch."""
        staged = [Scratch.within(parent, manifest.id).root / self.name for parent in (self.path, self.path.parent)]
        return [path for path in (self.path / JOURNAL, *staged) if path.is_dir()] + [self.path / manifest.folder]

    def put(self, source: Path, file: str) -> None:
        os.replace(source, self.path / file)
        durable_io.sync(self.path)

    def delete(self, file: str) -> None:
        (self.path / file).unlink(missing_ok=True)

    def duplicate(self, file: str, name: str) -> None:
        try:
            os.link(self.path / file, self.path / name)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(self.path / file, self.path / name)
            durable_io.sync(self.path / name)
        durable_io.sync(self.path)

    def take(self, staged: Path, file: str, id: str) -> None:
        durable_io.sync(staged / file)

    def publish(self, staged: Path, file: str, id: str) -> None:
        self.put(staged / file, file)

    def seal(self, staged: Path, manifest: Manifest) -> None:
        self._finish_commit()
        manifest.replaces = self.checkpoint_files()
        for name in manifest.files:
            self._check_room_for(name, manifest.replaces)
        (staged / names.MANIFEST).write_bytes(manifest.to_bytes())
        durable_io.sync(staged / names.MANIFEST)
        durable_io.sync_folders(
            staged.parent.parent, [f"{staged.parent.name}/{staged.name}/{n}" for n in manifest.files]
        )

    def commit(self, staged: Path, manifest: Manifest) -> None:
        destination = self.path / JOURNAL if self.path.exists() else self.path
        os.rename(staged, destination)
        durable_io.sync(destination.parent)

    def tidy(self, current_id: str | None = None, keep_sealed: bool = False) -> None:
        self._finish_commit()
        is_numbered = names.number_of(self.name) is not None and self.path.parent.name == "checkpoints"
        for scratch in (*scratches_in(self.path), *scratches_in(self.path.parent)):
            if current_id is not None and scratch.root.name.endswith(current_id):
                continue
            if keep_sealed and scratch.folders_with(names.MANIFEST):
                continue
            purpose = scratch.owner().get("purpose")
            is_of_this_run = (
                purpose == self.name
                or (purpose is None and (is_numbered or scratch.root.parent == self.path))
                or (is_numbered and names.number_of(purpose or "") is not None)
            )
            if is_of_this_run or scratch.is_abandoned():
                with suppress(PermissionError):  # It is another user's.
                    scratch.remove()

    def remove(self) -> None:
        scratch = Scratch.within(self.path.parent, new_id())
        scratch.claim(self.name)
        os.rename(self.path, scratch.root / self.name)
        durable_io.sync(self.path.parent)
        scratch.remove()

    def _check_room_for(self, name: str, replaced: list[str]) -> None:
        """After the commit it would be too late to find that a file cannot move to its place."""
        is_folder = (self.path / name).is_dir() and not any(old.startswith(f"{name}/") for old in replaced)
        parents = [parent.as_posix() for parent in Path(name).parents if (self.path / parent).is_file()]
        for obstacle in [name] * is_folder + parents:
            if obstacle not in replaced:
                raise CheckpointWriteError(f"{self.path / obstacle} is in the way of the file {name}. Move it.")

    def _finish_commit(self) -> None:
        """May be cut short and repeated. The model leaves first and arrives last, so no other reader loads a mix."""
        journal = self.path / JOURNAL
        if (journal / names.MANIFEST).is_file():
            manifest = Manifest.from_bytes((journal / names.MANIFEST).read_bytes(), str(journal / names.MANIFEST))
            arriving = [name for name in durable_io.files_under(journal) if name != names.MANIFEST]
            if (self.path / names.MANIFEST).exists() or not self._has_begun_moving(manifest, arriving):
                self._remove_files(manifest.replaces)
            for name in sorted(arriving, key=names.is_model_file):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(journal / name, self.path / name)
            durable_io.sync_folders(self.path, manifest.files)
            os.replace(journal / names.MANIFEST, self.path / names.MANIFEST)
            durable_io.sync(self.path)
        if journal.exists():
            durable_io.remove_tree(journal)

    def _has_begun_moving(self, manifest: Manifest, arriving: list[str]) -> bool:
        return any((self.path / name).exists() for name in manifest.files.keys() - set(arriving))

    def _remove_files(self, files: list[str]) -> None:
        for name in sorted(files, key=names.is_model_file, reverse=True):
            (self.path / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self.path / parent).rmdir()
        durable_io.sync_folders(self.path, files)
        (self.path / names.MANIFEST).unlink(missing_ok=True)
        durable_io.sync(self.path)
