"""File operations whose effect outlasts a power cut."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Some network and FUSE file systems have no way to sync a folder.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


def sync_folders(root: Path, files: Iterable[str]) -> None:
    """Sync `root`, and the folders between it and the files."""
    for folder in {root, *(root / parent for name in files for parent in Path(name).parents)}:
        if folder.is_dir():
            sync(folder)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def files_under(root: Path) -> list[str]:
    """Passes over a folder that another rank removes meanwhile, where `Path.rglob` would raise."""
    paths = (Path(folder, name) for folder, _, names in os.walk(root, onerror=_raise_unless_gone) for name in names)
    return sorted(path.relative_to(root).as_posix() for path in paths if path.is_file())


def _raise_unless_gone(error: OSError) -> None:
    # Another user's folder, such as lost+found, holds nothing of a checkpoint.
    if not isinstance(error, (FileNotFoundError, NotADirectoryError, PermissionError)):
        raise error


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_tree(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. The file takes the place of `path` only if the block succeeds."""
    if path.exists() and not path.is_file():
        yield path  # A device or a pipe.
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "Create the folder first. It does not exist", str(path.parent))
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        if path.exists():
            shutil.copymode(path, partial)
        sync(partial)
        os.replace(partial, path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)
