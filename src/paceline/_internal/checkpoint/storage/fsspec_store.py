"""Committing a checkpoint in an object store, through fsspec.

Each save uploads into a subfolder of its own. Writing the manifest, which names that subfolder, is the commit.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline._internal.checkpoint import names
from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.checkpoint.manifest import Manifest, stays_inside
from paceline._internal.checkpoint.storage.base import Folder
from paceline._internal.checkpoint.storage.local import LocalFolder
from paceline._internal.core.errors import MissingPackageError, SettingError
from paceline._internal.core.packages import require

_UPLOAD = re.compile(r"paceline-[0-9a-f]{16}")
_URL = re.compile(r"[A-Za-z][\w+.:-]+://")
_URL_THROUGH_PATHLIB = re.compile(r"(s3a?|gcs|gs|abfss?|az|hdfs|oss):/[^/]")
_BLOCK = 16 << 20


def folder_at(place: str | os.PathLike[str]) -> Folder:
    """The folder at a path or a URL."""
    if not isinstance(place, (str, os.PathLike)) or not os.fspath(place):
        raise SettingError(f"The folder is {place!r}, but it must be a path or a URL.")
    text = os.fspath(place).removeprefix("file://")
    if _URL_THROUGH_PATHLIB.match(text):
        raise SettingError(f"{text} looks like a URL that pathlib has taken a slash from. Pass the URL as a string.")
    if not _URL.match(text):
        return LocalFolder(Path(text))
    fsspec = require("fsspec", f"Storage at {text}")
    try:
        return RemoteFolder(text.rstrip("/"), *fsspec.core.url_to_fs(text.rstrip("/")))
    except ImportError as error:
        fix = f". Run: pip install {missing}" if (missing := getattr(error.__cause__, "name", None)) else ""
        raise MissingPackageError(f"Storage at {text} needs another package: {error}{fix}") from None
    except ValueError as error:
        raise SettingError(f"{text} is not a URL that fsspec knows: {error}") from None


class RemoteFolder(Folder):
    def __init__(self, url: str, store: Any, path: str) -> None:
        self._url, self._store, self._path = url, store, path
        self.name = path.rpartition("/")[2]

    def __str__(self) -> str:
        return self._url

    def child(self, name: str) -> RemoteFolder:
        return RemoteFolder(f"{self._url}/{name}", self._store, f"{self._path}/{name}")

    def entries(self) -> list[str]:
        self._store.invalidate_cache()
        try:
            paths = [path.rstrip("/") for path in self._store.ls(self._path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rpartition("/")[2] for path in paths if path != self._path)

    def files(self) -> list[str]:
        self._store.invalidate_cache()
        found = (path.removeprefix(f"{self._path}/") for path in self._store.find(self._path) if path != self._path)
        return [name for name in found if stays_inside(name) and not name.endswith("/")]

    def sizes(self) -> dict[str, int]:
        self._store.invalidate_cache()
        found = self._store.find(self._path, detail=True)
        return {path.removeprefix(f"{self._path}/"): details["size"] for path, details in found.items()}

    def manifest(self) -> Manifest | None:
        if names.MANIFEST not in self.entries():
            return None
        with self._store.open(f"{self._path}/{names.MANIFEST}", "rb") as file:
            return Manifest.from_bytes(file.read(), f"{self}/{names.MANIFEST}")

    def modified(self) -> float:
        with suppress(NotImplementedError, OSError):
            return float(self._store.modified(f"{self._path}/{names.MANIFEST}").timestamp())
        return 0.0

    def download(self, file: str, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with self._store.open(f"{self._path}/{file}", "rb") as source, open(destination, "wb") as copy:
            while block := source.read(_BLOCK):
                copy.write(block)

    def put(self, source: Path, file: str) -> None:
        path = f"{self._path}/{file}"
        if not hasattr(self._store, "split_path"):  # Stores of buckets have no folders to make.
            self._store.makedirs(path.rpartition("/")[0], exist_ok=True)
        self._store.put_file(str(source), path)

    def delete(self, file: str) -> None:
        self._store.rm(f"{self._path}/{file}")

    def duplicate(self, file: str, name: str) -> None:
        self._store.copy(f"{self._path}/{file}", f"{self._path}/{name}")

    def take(self, staged: Path, file: str, id: str) -> None:
        self.put(staged / file, f"paceline-{id}/{file}")

    def publish(self, staged: Path, file: str, id: str) -> None:
        self._store.mv(f"{self._path}/paceline-{id}/{file}", f"{self._path}/{file}")

    def seal(self, staged: Path, manifest: Manifest) -> None:
        manifest.folder, manifest.replaces = f"paceline-{manifest.id}", self.checkpoint_files()
        (staged / names.MANIFEST).write_bytes(manifest.to_bytes())

    def commit(self, staged: Path, manifest: Manifest) -> None:
        self.put(staged / names.MANIFEST, names.MANIFEST)

    def tidy(self, current_id: str | None = None, keep_sealed: bool = False) -> None:
        try:
            manifest = self.manifest()
        except CheckpointError:
            return  # Nothing says which upload is the checkpoint, so all stay until the next commit.
        kept = {f"paceline-{current_id}", manifest and manifest.folder}
        replaced = set(manifest.replaces if manifest else ())
        for file in self.files():
            top = file.partition("/")[0]
            if top not in kept and (_UPLOAD.fullmatch(top) or file in replaced):
                self.delete(file)

    def remove(self) -> None:
        for file in sorted(self.files(), key=lambda file: file != names.MANIFEST):
            self.delete(file)
