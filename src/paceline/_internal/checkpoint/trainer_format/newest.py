"""Finding the newest whole checkpoint in a Trainer's folder, by one process or by all ranks together."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from paceline._internal.checkpoint import names
from paceline._internal.checkpoint.errors import CheckpointError, DamagedCheckpointError, run_on_all_ranks
from paceline._internal.checkpoint.manifest import Manifest
from paceline._internal.checkpoint.storage.temp_dirs import Scratch, new_id
from paceline._internal.checkpoint.trainer_format import folders
from paceline._internal.checkpoint.trainer_format.folders import TrainerFolder
from paceline._internal.checkpoint.verification import send_file
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group

TRAINER_STATE = "trainer_state.json"
UNFINISHED = "its save was cut short"
_MISSING = "it is missing"
_THREADS = 4
# Above this, the ranks of a job do not each read a whole checkpoint. They share the work when Trainer resumes.
_MOST_BYTES_FOR_EACH_RANK = 4 << 30
_OPERATION = "Trainer's resume"
_verified: set[tuple[Any, ...]] = set()


@dataclass
class Search:
    """The checkpoint that was found, if any, and the faults of the newer ones."""

    found: TrainerFolder | None = None
    faults: dict[TrainerFolder, str] = field(default_factory=dict)

    def report(self) -> None:
        """Warn of damage, or raise if nothing else is left: a fresh start would soon delete what might be mended."""
        damage = [describe_damage(folder, fault) for folder, fault in self.faults.items() if fault != UNFINISHED]
        if damage and self.found is None:
            raise DamagedCheckpointError(f"{damage[0]} No older one is whole. To start afresh, move them all away.")
        if damage:
            process.warn(f"{' '.join(damage)} Taking {self.found} instead.")


def describe_damage(folder: TrainerFolder, fault: str) -> str:
    hint = f" If you changed its files on purpose, delete its {names.MANIFEST}." * (folder.manifest_path() is not None)
    return f"The checkpoint {folder} is damaged: {fault}.{hint}"


def newest_seen_alone(run: Path, is_one_of_many: bool) -> Search:
    """Needs no other rank. The folders may be those of `save_state` too."""
    # A committed save's scratch folder tells the ranks, when they resume, that another node may not have committed.
    committed = (_look_at(each)[1] for each in folders.checkpoints_in(run) if is_one_of_many)
    folders.clear_leftovers(run, spared=filter(None, committed))
    present = folders.checkpoints_in(run)
    is_trainers = any((each.path / TRAINER_STATE).is_file() for each in present)

    def fault_of(folder: TrainerFolder) -> str | None:
        if folder.manifest_path() is None and not is_trainers and not folder.unfinished.root.exists():
            return None
        return _fault(folder, most_bytes=_MOST_BYTES_FOR_EACH_RANK if is_one_of_many else None)

    return _first_whole(reversed(present), fault_of)


def newest_of_all(run: Path, world: Group, accepts: Callable[[TrainerFolder], bool] = lambda _: True) -> Search:
    """All ranks call, and get the same checkpoint. Each looks at its own disk. `accepts` is asked on rank 0."""

    def listing() -> list[str]:
        return [each.name for each in folders.checkpoints_in(run)]

    listed = {name for each in run_on_all_ranks(world, _OPERATION, listing) for name in each}
    present = [TrainerFolder(run / name) for name in sorted(listed, key=lambda name: -(folders.step_of(name) or 0))]
    accepted = run_on_all_ranks(world, _OPERATION, lambda: [world.rank or accepts(each) for each in present])[0]
    wanted = [each for each, is_accepted in zip(present, accepted, strict=True) if is_accepted]
    return _first_whole(wanted, partial(fault_on_any_rank, world=world))


def fault_on_any_rank(folder: TrainerFolder, world: Group) -> str | None:
    """All ranks call. Those that see the very same files share the reading."""
    sights = run_on_all_ranks(world, _OPERATION, lambda: _look_at(folder))
    peers = [rank for rank, sight in enumerate(sights) if sight == sights[world.rank]]
    share = slice(peers.index(world.rank), None, len(peers))
    faults = run_on_all_ranks(world, _OPERATION, lambda: _fault(folder, share, needs_state=world.rank == 0))
    if UNFINISHED in faults:
        return UNFINISHED
    if _MISSING in faults and world.any(any(id and folder.scratch_of(id).root.exists() for _, id in sights)):
        return UNFINISHED  # A crash came between two nodes' commits, and the later node's files are gone.
    for rank, fault in enumerate(faults):
        if fault is not None:
            return fault if len(set(sights)) == 1 else f"on rank {rank}, {fault}"
    return "the nodes hold parts of different saves" if len({id for _, id in sights if id}) > 1 else None


def finish_commits(run: Path, world: Group) -> bool:
    """Where a crash came between the commits of two nodes, make up for the second. All ranks call.

    Returns:
        Whether a crash has cut a save short.
    """

    def look() -> tuple[bool, str]:
        folders.finish_replacing(run)
        return (run / folders.WORK).exists(), new_id()

    sights = run_on_all_ranks(world, _OPERATION, look)
    if not any(has_leftovers for has_leftovers, _ in sights):
        return False
    committed = run_on_all_ranks(world, _OPERATION, lambda: [_look_at(each)[1] for each in folders.checkpoints_in(run)])
    lock, ids = Scratch.within(run / folders.WORK, sights[0][1]), {id for each in committed for id in each}

    def commit() -> None:
        for staged in folders.staged_in(run):
            with suppress(CheckpointError, FileNotFoundError):  # It was not sealed, or a peer has just moved it.
                manifest = Manifest.from_bytes((staged / names.MANIFEST).read_bytes(), str(staged))
                if manifest.id in ids and lock.claim("commit"):
                    TrainerFolder(run / staged.name).commit(staged, manifest)

    run_on_all_ranks(world, _OPERATION, commit)
    return True


def copy_to_other_nodes(folder: TrainerFolder, world: Group) -> None:
    """Give nodes with a disk of their own the files that only rank 0 wrote, and that all ranks read. All call."""

    def listing() -> list[str] | None:
        manifest = folder.manifest()
        return None if manifest is None else list(manifest.files)

    listings = run_on_all_ranks(world, _OPERATION, listing)
    sights = world.all_gather_object(_OPERATION, _look_at(folder)[0])
    is_receiver = sights.index(sights[world.rank]) == world.rank
    for name in listings[0] or ():
        lacking = [rank for rank, listed in enumerate(listings) if listed is not None and name not in listed]
        if lacking and "/" not in name and not name.startswith("rng_state"):
            receives = is_receiver and world.rank in lacking
            run_on_all_ranks(world, _OPERATION, partial(folder.delete, name) if receives else lambda: None)
            path = folder.path / name
            send_file(world, 0, path if world.rank == 0 else None, path if receives else None)


def _first_whole(newest_first: Iterable[TrainerFolder], fault_of: Callable[[TrainerFolder], str | None]) -> Search:
    faults: dict[TrainerFolder, str] = {}
    for folder in newest_first:
        if (fault := fault_of(folder)) is None:
            return Search(folder, faults)
        faults[folder] = fault
    return Search(None, faults)


def _look_at(folder: TrainerFolder) -> tuple[str, str | None]:
    """Something that is equal for ranks that see the very same files, and the id of their save."""
    with suppress(CheckpointError, OSError):
        if (path := folder.manifest_path()) is not None and (manifest := folder.manifest()) is not None:
            return f"{path.stat().st_ino}:{path.stat().st_ctime_ns}", manifest.id
    return f"{socket.gethostname()}:{folder}", None


def _fault(
    folder: TrainerFolder, share: slice = slice(None), needs_state: bool = True, most_bytes: int | None = None
) -> str | None:
    if folder.unfinished.root.exists():
        return UNFINISHED
    if not folder.path.is_dir():
        return _MISSING
    try:
        manifest = folder.manifest()
    except DamagedCheckpointError:
        return f"{names.MANIFEST} cannot be read"
    if manifest is None:  # transformers writes this file last.
        return f"it has no {TRAINER_STATE}" if needs_state and not (folder.path / TRAINER_STATE).is_file() else None
    files = sorted(manifest.files, key=lambda name: -manifest.files[name].size)[share]
    reads = most_bytes is None or sum(manifest.files[name].size for name in files) <= most_bytes
    places = folder.places_of(manifest)

    def check(name: str) -> str | None:
        path, digest = next((each / name for each in places if (each / name).exists()), None), manifest.files[name]
        if path is None:
            return f"{name} is missing"
        status = path.stat()
        key = (path, status.st_ino, status.st_ctime_ns, digest)
        if status.st_size == digest.size and (key in _verified or not reads):
            return None
        if fault := digest.fault_of(path):
            return f"{name} {fault}"
        _verified.add(key)
        return None

    with ThreadPoolExecutor(_THREADS) as pool:
        return next(filter(None, pool.map(check, files)), None)
