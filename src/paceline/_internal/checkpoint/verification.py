"""Giving every rank a verified folder to read a checkpoint from."""

from __future__ import annotations

import itertools
import os
import shutil
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import xxhash

from paceline._internal.checkpoint import names
from paceline._internal.checkpoint.errors import (
    DamagedCheckpointError,
    MissingCheckpointError,
    all_ranks_succeed,
    run_on_all_ranks,
)
from paceline._internal.checkpoint.manifest import Manifest
from paceline._internal.checkpoint.storage import durable_io
from paceline._internal.checkpoint.storage.base import Folder
from paceline._internal.checkpoint.storage.fsspec_store import RemoteFolder
from paceline._internal.checkpoint.storage.local import LocalFolder
from paceline._internal.checkpoint.storage.temp_dirs import Scratch, clear_abandoned, new_id
from paceline._internal.core.full_disk import full_disk_explained
from paceline._internal.runtime.distributed.group import Group

_THREADS = 4
_BLOCK = 64 << 20


@dataclass
class Opened:
    """A checkpoint that is ready to be read.

    Attributes:
        path: Holds all the files. It is the checkpoint's own folder, unless files had to be brought together.
        manifest: None for a checkpoint of Accelerate's.
        group: The ranks that read it.
    """

    origin: Folder
    path: Path
    files: set[str]
    manifest: Manifest | None
    group: Group


@contextmanager
def opened(folder: Folder, group: Group) -> Iterator[Opened]:
    """All ranks call. Nothing is written to the checkpoint, so it may be read-only."""
    id = group.all_gather_object("load_state", new_id())[0]
    claimed: list[Scratch] = []
    try:
        if isinstance(folder, RemoteFolder):
            yield _download(folder, group, Scratch.temporary(id), claimed)
        else:
            assert isinstance(folder, LocalFolder)
            yield _gather(folder, group, id, claimed)
    finally:
        for scratch in claimed:
            scratch.remove()


def _claim(scratch: Scratch, claimed: list[Scratch]) -> bool:
    """One rank of each node fills the temporary folder."""
    if scratch.claim("loading", private=True):
        claimed.append(scratch)
        clear_abandoned(scratch.root.parent)
    return bool(claimed)


def _download(folder: RemoteFolder, group: Group, scratch: Scratch, claimed: list[Scratch]) -> Opened:
    def look() -> tuple[Manifest | None, list[str]]:
        manifest = folder.manifest()
        if manifest is None and not folder.holds_checkpoint():
            raise _missing(folder)
        return manifest, list(manifest.files) if manifest else folder.files()

    manifest, files = run_on_all_ranks(group, "load_state (find)", lambda: look() if group.rank == 0 else (None, []))[0]
    source = folder.child(manifest.folder) if manifest and manifest.folder else folder
    view = scratch.root / folder.name

    def fetch(file: str) -> str | None:
        try:
            with full_disk_explained(view / file):
                source.download(file, view / file)
        except FileNotFoundError:
            return "is missing"
        return manifest.files[file].fault_of(view / file) if manifest else None

    def fill() -> None:
        if _claim(scratch, claimed):
            with ThreadPoolExecutor(_THREADS) as pool:
                faults = dict(zip(files, pool.map(fetch, files), strict=True))
            _require_no_faults(folder, {file: fault for file, fault in faults.items() if fault})

    run_on_all_ranks(group, "load_state (download)", fill)
    return Opened(folder, view, set(files), manifest, group)


def _gather(folder: LocalFolder, group: Group, id: str, claimed: list[Scratch]) -> Opened:
    """Verify the copy that each site sees, and fill its gaps from the other sites."""
    sights = run_on_all_ranks(group, "load_state (find)", lambda: _look_at(folder))
    sites = [site for site, _ in sights]
    times = [created for _, created in sights]
    if all(created is None for created in times):
        return _unverified(folder, group)
    newest = max(range(group.size), key=lambda rank: times[rank] or 0)
    manifests = run_on_all_ranks(
        group, "load_state (find)", lambda: folder.manifest() if group.rank == newest else None
    )
    manifest = manifests[newest]
    assert manifest is not None
    peers = [rank for rank, site in enumerate(sites) if site == sites[group.rank]]
    by_size = sorted(manifest.files, key=lambda file: -manifest.files[file].size)
    assigned = by_size[peers.index(group.rank) :: len(peers)]
    reports = run_on_all_ranks(group, "load_state (verify)", lambda: _verify(folder, manifest, assigned))

    holders = {file: rank for rank, (found, _) in enumerate(reports) for file in found}
    faults = {file: fault for _, each in reversed(reports) for file, fault in each.items() if file not in holders}
    _require_no_faults(folder, faults)
    here = {file: path for rank in peers for file, path in reports[rank][0].items()}
    home = folder.path / manifest.folder
    is_in_place = all(file in here and here[file] == 0 for file in manifest.files)
    places = folder.places_of(manifest)[::-1]
    scratch = Scratch.temporary(f"{id}-{xxhash.xxh3_64_hexdigest(sites[group.rank].encode())}")
    view = home if is_in_place else scratch.root / folder.name

    def link() -> None:
        if not is_in_place and _claim(scratch, claimed):
            for file, place in here.items():
                _link(places[place] / file, view / file)

    run_on_all_ranks(group, "load_state (link)", link)
    for file in sorted({file for _, each in reports for file in each}):
        source = places[here[file]] / file if group.rank == holders[file] else None
        send_file(group, holders[file], source, view / file if claimed and file not in here else None)
    return Opened(folder, view, set(manifest.files), manifest, group)


def _look_at(folder: LocalFolder) -> tuple[str, float | None]:
    """Something that is equal for ranks that see the very same files, and when those were saved."""
    path, manifest = folder.manifest_path(), folder.manifest()
    if path is None or manifest is None:
        return f"{socket.gethostname()}:{folder}", None
    status = path.stat()
    return f"{status.st_ino}:{status.st_ctime_ns}", manifest.created


def _verify(folder: LocalFolder, manifest: Manifest, files: list[str]) -> tuple[dict[str, int], dict[str, str]]:
    """For each good file, the number of the place that has it, where 0 is its final one. For the others, the fault."""
    places = folder.places_of(manifest)[::-1]
    for path in (place / names.MANIFEST for place in (*places, folder.path)):
        own = Manifest.from_bytes(path.read_bytes(), str(path)) if path.is_file() else None
        if own is not None and own.id == manifest.id:
            manifest = own  # It has the checksums of this node's copies.
            break

    def find(file: str) -> int | str:
        number = next((n for n in range(len(places) - 1, 0, -1) if (places[n] / file).exists()), 0)
        return manifest.files[file].fault_of(places[number] / file) or number

    with ThreadPoolExecutor(_THREADS) as pool:
        results = dict(zip(files, pool.map(find, files), strict=True))
    found = {file: result for file, result in results.items() if isinstance(result, int)}
    return found, {file: result for file, result in results.items() if isinstance(result, str)}


def _unverified(folder: LocalFolder, group: Group) -> Opened:
    def look() -> set[str]:
        if not any(map(names.is_state_file, folder.entries())):
            raise _missing(folder)
        return set(durable_io.files_under(folder.path))

    return Opened(folder, folder.path, all_ranks_succeed(group, "load_state (find)", look), None, group)


def _link(source: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.symlink(source, link)
    except OSError:
        shutil.copyfile(source, link)  # Windows reserves links for administrators.


def send_file(group: Group, holder: int, source: Path | None, destination: Path | None) -> None:
    """Copy a file from one rank to those that give a destination."""

    def read(offset: int) -> bytes:
        if source is None:
            return b""
        with open(source, "rb") as file:
            file.seek(offset)
            return file.read(_BLOCK)

    def append(block: bytes) -> None:
        if destination is not None:
            destination.parent.mkdir(parents=True, exist_ok=True)
            with full_disk_explained(destination), open(destination, "ab") as file:
                file.write(block)

    for offset in itertools.count(0, _BLOCK):
        block = group.broadcast_object(all_ranks_succeed(group, "load_state (send)", partial(read, offset)), holder)
        all_ranks_succeed(group, "load_state (receive)", partial(append, block))
        if len(block) < _BLOCK:
            return


def _require_no_faults(folder: Folder, faults: dict[str, str]) -> None:
    if faults:
        listed = "; ".join(f"{file} {fault}" for file, fault in sorted(faults.items())[:5])
        raise DamagedCheckpointError(
            f"The checkpoint {folder} is damaged: {listed}{'; ...' * (len(faults) > 5)}. Nothing was loaded. Load "
            f"another one or, if you changed its files on purpose, delete its {names.MANIFEST}."
        )


def _missing(folder: Folder) -> MissingCheckpointError:
    inner = [name for name in folder.entries() if name == "checkpoints" or names.number_of(name) is not None]
    fix = f"Look in {folder.child(inner[-1])}." if inner else "Pass a folder that save_state wrote."
    return MissingCheckpointError(f"There is no checkpoint in {folder}. {fix}")
