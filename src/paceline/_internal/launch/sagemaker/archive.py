"""Packing the script's folder together with Paceline, and without secrets."""

from __future__ import annotations

import fnmatch
import mmap
import os
import re
import tarfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO

from paceline._internal.core.errors import SettingError
from paceline._internal.core.paths import PACKAGE_FOLDER
from paceline._internal.launch.sagemaker import entry

ENTRY_POINT = "_paceline_entry.py"
_LEFT_OUT = (
    *(".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
    *(".env", ".env.*", "*.env", ".envrc", ".aws", ".ssh", ".netrc", ".git-credentials", ".pypirc", ".venv"),
    *(".boto", ".s3cfg", ".azure", ".kube", ".gnupg", ".huggingface"),
    *(ENTRY_POINT, entry.LIBRARY_FOLDER),
)
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_CREDENTIAL_FILES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CREDENTIAL_FILE"),
    *("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "BOTO_CONFIG", "GOOGLE_APPLICATION_CREDENTIALS", "HF_TOKEN_PATH"),
)


def choose_files(folder: Path, notes: list[str]) -> dict[str, Path]:
    """The user's files, by their names in the archive."""
    folder = folder.resolve()
    files = {path.relative_to(folder).as_posix(): path for path in _walk(folder, folder, (), notes)}
    requirements = files.get("requirements.txt")
    if requirements and re.search(rb"(?im)^\s*paceline\s*(\[.*\])?\s*([<>=~!;#].*)?$", requirements.read_bytes()):
        raise SettingError(
            f"{requirements} lists paceline, which is not on PyPI. Remove the line: the job carries Paceline with it."
        )
    return files


def pack(files: Mapping[str, Path], secrets: Collection[str], target: IO[bytes]) -> None:
    own = {
        f"{entry.LIBRARY_FOLDER}/paceline/{p.relative_to(PACKAGE_FOLDER).as_posix()}": p
        for p in PACKAGE_FOLDER.rglob("*")
        if p.suffix in (".py", ".txt")
    }
    try:
        for path in files.values():
            if _holds_any(path, secrets):
                raise SettingError(f"{path} holds the AWS secret that is in use. Move it out of the script's folder.")
        with tarfile.open(fileobj=target, mode="w:gz", dereference=True, compresslevel=6) as archive:
            for name, path in sorted({**files, **own, ENTRY_POINT: Path(entry.__file__)}.items()):
                archive.add(path, name, recursive=False)
    except OSError as error:
        raise SettingError(f"Cannot pack the script's folder: {error}.") from None


def _walk(folder: Path, root: Path, above: tuple[Path, ...], notes: list[str]) -> Iterator[Path]:
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise SettingError(f"Cannot pack {folder}: {error.strerror}. Move it out of the script's folder.") from None
    if os.path.realpath(folder) == os.path.realpath(os.path.expanduser("~")):
        # Tools keep their tokens there, and shells their history.
        children = [path for path in children if not path.name.startswith(".")]
        notes.append(f"{folder} is the home folder, so its hidden files and folders are not in the archive.")
    for path in children:
        real = Path(os.path.realpath(path))
        # A link is judged by its target too, as far as that lies apart from the script's own folder.
        names = [path.name, *(part for part in real.parts if part not in root.parts)]
        if any(fnmatch.fnmatch(name.lower(), pattern) for name in names for pattern in _LEFT_OUT):
            continue
        if any(os.path.realpath(os.path.expanduser(os.environ.get(v) or root)) == str(real) for v in _CREDENTIAL_FILES):
            continue
        if os.path.isfile(path):
            yield path
        elif not os.path.isdir(path) or any(os.path.exists(path / sign) for sign in _SIGNS_OF_AN_ENVIRONMENT):
            continue
        elif not real.is_relative_to(root):
            notes.append(f"{path} links to a folder outside {root}, so it is not in the archive.")
        elif real not in (*above, root):
            yield from _walk(path, root, (*above, real), notes)


def _holds_any(path: Path, secrets: Collection[str]) -> bool:
    if not secrets or not path.stat().st_size:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(secret.encode()) >= 0 for secret in secrets)
