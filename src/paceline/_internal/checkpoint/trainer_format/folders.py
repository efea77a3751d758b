"""Trainer's `checkpoint-N` folders, made to appear and disappear whole.

Work in progress lies in the subfolder `WORK` of the run's folder, which exists only while there is some.
"""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from paceline._internal.checkpoint import names
from paceline._internal.checkpoint.manifest import Digest, Manifest
from paceline._internal.checkpoint.storage import durable_io
from paceline._internal.checkpoint.storage.local import LocalFolder
from paceline._internal.checkpoint.storage.temp_dirs import Scratch, new_id, scratches_in

# Trainer uploads its whole folder to the Hub, except what begins with an underscore or `checkpoint-`.
WORK = "_paceline"
_DAMAGED = "_damaged-"
_REPLACED, _UNFINISHED = ".replaced", "unfinished-"
_NAME = re.compile(r"checkpoint-(\d+)")

Stamps = Mapping[str, tuple[int, int]]


def step_of(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def checkpoints_in(run: Path) -> list[TrainerFolder]:
    """Oldest first."""
    found = [name for name in durable_io.names_in(run) if step_of(name) is not None and (run / name).is_dir()]
    return [TrainerFolder(run / name) for name in sorted(found, key=lambda name: step_of(name) or 0)]


class TrainerFolder(LocalFolder):
    """transformers reads these folders too, and knows no journal. So a new one replaces an old one as a whole."""

    @property
    def work(self) -> Path:
        return self.path.parent / WORK

    def scratch_parent(self, exists: bool) -> Path:
        return self.work

    def seal(self, staged: Path, manifest: Manifest) -> None:
        super().seal(staged, manifest)
        kept = set(durable_io.files_under(self.path)) - {*manifest.replaces, *manifest.files, names.MANIFEST}
        for name in kept:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(self.path / name, staged / name)
            except OSError:
                shutil.copy2(self.path / name, staged / name)
        durable_io.sync_folders(staged, kept)

    def commit(self, staged: Path, manifest: Manifest) -> None:
        replaced = staged.parent / _REPLACED
        try:
            try:
                if self.path.exists():
                    os.rename(self.path, replaced)
                os.rename(staged, self.path)
            finally:
                if replaced.exists() and not self.path.exists():
                    os.rename(replaced, self.path)
        except OSError:
            if staged.exists():  # Or else a reader has finished the commit.
                self._copy_from(staged, manifest)
        durable_io.sync(self.path.parent)

    def tidy(self, current_id: str | None = None, keep_sealed: bool = False) -> None:
        with suppress(OSError):
            self.work.rmdir()

    def remove(self) -> None:
        """Several ranks may try at once."""
        scratch = Scratch.within(self.work, new_id())
        try:
            scratch.claim(self.name)
            os.rename(self.path, scratch.root / _REPLACED)
            durable_io.sync(self.path.parent)
        except OSError:
            shutil.rmtree(self.path, ignore_errors=True)
        scratch.remove()
        self.tidy()

    def set_aside(self) -> None:
        """Keep a damaged checkpoint from passing for the newest, when Trainer chooses which to delete."""
        aside = self.path.with_name(_DAMAGED + self.name)
        with suppress(OSError):
            os.rename(self.path, aside.with_name(f"{aside.name}-{new_id()}") if aside.exists() else aside)

    @property
    def unfinished(self) -> Scratch:
        """It exists while a subclass of Trainer may be writing into the folder itself."""
        return Scratch.within(self.work, _UNFINISHED + self.name)

    def scratch_of(self, save_id: str) -> Scratch:
        """Where that save was staged. It goes only after all nodes have committed."""
        return Scratch.within(self.work, save_id)

    def stamps(self) -> Stamps:
        """Something that changes when a file is written."""
        found = {}
        for name in durable_io.files_under(self.path):
            with suppress(FileNotFoundError):
                status = (self.path / name).stat()
                found[name] = status.st_size, status.st_mtime_ns
        return found

    def amend(self, before: Stamps, processes: int) -> Stamps:
        """Accept what the script has written since `before`. Files that it has added stay outside the manifest."""
        now = self.stamps()
        if now == before:
            return now
        changed = {name for name in {*now, *before} if now.get(name) != before.get(name)} - {names.MANIFEST}
        for name in changed & now.keys():
            with suppress(FileNotFoundError):
                durable_io.sync(self.path / name)
        if names.MANIFEST in now:
            manifest = self.manifest()
            assert manifest is not None
            changed &= manifest.files.keys()
        elif names.MANIFEST in before:  # The script has deleted it, or the whole folder.
            return now
        else:  # A subclass has saved in its own way.
            step = step_of(self.name) or 0
            manifest, changed = Manifest(self.name, time.time(), step, processes), set(now)
        if changed:
            manifest.files = {name: digest for name, digest in manifest.files.items() if name not in changed}
            manifest.files |= {name: Digest.of(self.path / name) for name in changed & now.keys()}
            with durable_io.replacing(self.path / names.MANIFEST) as partial:
                partial.write_bytes(manifest.to_bytes())
        return self.stamps()

    def _copy_from(self, staged: Path, manifest: Manifest) -> None:
        """For mounted buckets that cannot rename a folder. The manifest comes first, so half a copy shows as damage."""
        self.path.mkdir(exist_ok=True)
        for name in [names.MANIFEST, *(each for each in durable_io.files_under(staged) if each != names.MANIFEST)]:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(shutil.SameFileError):
                shutil.copyfile(staged / name, self.path / name)
            durable_io.sync(self.path / name)
        for name in set(manifest.replaces) - manifest.files.keys():
            self.delete(name)


def staged_in(run: Path) -> list[Path]:
    """The checkpoints that were written in full, and not committed."""
    sealed = (path for each in scratches_in(run / WORK) for path in each.folders_with(names.MANIFEST))
    return [path for path in sealed if step_of(path.name) is not None]


def finish_replacing(run: Path) -> None:
    """A crash between two renames leaves the old folder moved aside, and the new one not yet in its place."""
    for staged in staged_in(run):
        if (staged.parent / _REPLACED).exists() and not (run / staged.name).exists():
            with suppress(OSError):
                os.rename(staged, run / staged.name)


def clear_leftovers(run: Path, of_any_process: bool = False, spared: Iterable[str] = ()) -> None:
    """Remove what a crashed save has left. Several ranks may call at once.

    Args:
        of_any_process: The folder is this job's, so even a save whose process is not known to be dead is a leftover.
        spared: The ids of saves whose scratch folders stay.
    """
    finish_replacing(run)
    kept = {Scratch.within(run / WORK, save_id) for save_id in spared}
    for scratch in scratches_in(run / WORK):
        if scratch not in kept and (of_any_process or scratch.is_abandoned()):
            name = scratch.root.name.partition(_UNFINISHED)[2]
            if step_of(name) is not None:
                TrainerFolder(run / name).remove()
            scratch.remove()
    with suppress(OSError):
        (run / WORK).rmdir()
