"""One save by all ranks: write aside, wait for everyone, commit, and only then remove the old."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from paceline._internal.checkpoint import names
from paceline._internal.checkpoint.errors import CheckpointError, CheckpointWriteError, explained, run_on_all_ranks
from paceline._internal.checkpoint.manifest import Digest, Manifest, Metric
from paceline._internal.checkpoint.storage import durable_io
from paceline._internal.checkpoint.storage.base import Folder
from paceline._internal.checkpoint.storage.local import LocalFolder
from paceline._internal.checkpoint.storage.temp_dirs import Scratch, clear_abandoned, new_id
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group

T = TypeVar("T")
_THREADS = 4


class Transaction:
    """The ranks that see one staging folder form a site, and one of them leads it.

    Attributes:
        staged: Where files are written. It has the target's own name, since save hooks may read that.
        writers: The ranks that commit a checkpoint: the main process, and with `on_each_node` every site's leader.
        is_scattered: The ranks write to several file systems.
    """

    def __init__(self, target: Folder, group: Group, on_each_node: bool, metric: Metric | None = None) -> None:
        self.target, self._metric = target, metric
        self._rank, self._processes = group.rank, group.size
        self._is_remote = not isinstance(target, LocalFolder)
        self._on_each_node = on_each_node and not self._is_remote
        self._is_leader = self._may_have_committed = False
        self._own_files: set[str] = set()
        is_inside = isinstance(target, LocalFolder) and target.path.is_dir()
        proposals = group.all_gather_object("save_state", (new_id(), time.time(), is_inside))
        self._id, self._created, is_inside = proposals[0]
        if isinstance(target, LocalFolder):
            self._scratch = Scratch.within(target.scratch_parent(is_inside), self._id)
        else:
            self._scratch = Scratch.temporary(self._id)
        self.staged = self._scratch.root / target.name
        with self.discarded_on_error():
            self.run(group, "begin", lambda: self._claim() if group.rank == 0 else None)
            self.run(group, "begin", lambda: self._claim() if group.rank != 0 else None)
            self._site = self.run(group, "begin", lambda: int((self._scratch.root / ".leader").read_text()))
        leaders = sorted(set(self._site))
        self.is_scattered = len(leaders) > 1 and not self._is_remote
        self.writers = leaders if self._on_each_node else [0]

    @property
    def is_writer(self) -> bool:
        return self._rank in self.writers

    def run(self, group: Group, phase: str, work: Callable[[], T]) -> list[T]:
        """Do file work on every rank. A failure on one raises on all."""
        return run_on_all_ranks(group, f"save_state ({phase})", lambda: explained(work, self._write_error))

    def path_for(self, file: str) -> Path:
        """Where this rank writes a file of its own."""
        self._own_files.add(file)
        return self.staged / file

    def deliver_files_beside(self) -> None:
        """What a hook wrote next to its folder, as in `folder + "-ema"`, must not go with the scratch folder."""
        for file in self._scratch.files() if self._is_leader else ():
            if file == ".leader" or file.startswith(f"{self.staged.name}/"):
                continue
            if not isinstance(self.target, LocalFolder):
                raise CheckpointError(f"A save hook wrote {file} beside the folder of {self.target}. Write inside it.")
            destination = self.target.path.parent / file
            durable_io.make_folder(destination.parent)
            shutil.move(self._scratch.root / file, destination)

    def require_room_for_shards(self) -> None:
        if self.is_scattered and not self._on_each_node:
            raise CheckpointError(
                f"Each process holds a part of this checkpoint, but not all see the same {self.target}. Save on a "
                "shared file system or to a URL, or pass ProjectConfiguration(save_on_each_node=True)."
            )

    def commit(self, group: Group, step: int, afterwards: Callable[[], None], lists_all_sites: bool = True) -> None:
        """Turn what is staged into the checkpoint. Writer ranks call `afterwards` once it is safe everywhere.

        Args:
            lists_all_sites: False for a manifest that lists only the files beside it.
        """
        listings = self.run(group, "list", self._list_files)
        digests = self.run(group, "sync", lambda: self._take(self._files_to_digest(listings)))
        manifest = Manifest(self._id, self._created, step, self._processes, metric=self._metric)
        # Copies on two nodes may differ, in batch-norm statistics for one. Each manifest describes the nearest.
        for rank in sorted(range(group.size), key=lambda rank: self._site[rank] == self._site[self._rank]):
            if lists_all_sites or self._site[rank] == self._site[self._rank]:
                manifest.files.update(digests[rank])
        self.run(group, "seal", lambda: self.target.seal(self.staged, manifest) if self.is_writer else None)
        self._may_have_committed = True
        self.run(group, "commit", lambda: self.target.commit(self.staged, manifest) if self.is_writer else None)
        self.run(group, "tidy", lambda: self._tidy(afterwards))

    @contextmanager
    def discarded_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # If another node has committed, the files staged here belong to its checkpoint.
            if self._is_leader and not (self._may_have_committed and len(self.writers) > 1):
                with suppress(Exception):
                    self._scratch.remove()
                    if self._is_remote and self._rank == 0:
                        self.target.tidy()
            raise

    def _write_error(self, error: Exception) -> CheckpointWriteError:
        outcome = "The old or the new one" if self._may_have_committed else "Whatever was saved before"
        return CheckpointWriteError(
            f"The checkpoint {self.target} could not be saved: {type(error).__name__}: {error}. "
            f"{outcome} is whole. Check the free space and the permissions, and save again."
        )

    def _claim(self) -> None:
        if isinstance(self.target, LocalFolder) and self.target.path.is_file():
            raise CheckpointWriteError(f"{self.target} is a file, but a checkpoint is a folder. Choose another name.")
        if self._rank == 0:
            self.target.tidy(keep_sealed=self._on_each_node)  # First, because leftovers may be what fills the disk.
        self._is_leader = self._rank == 0
        self._is_leader = self._scratch.claim(self.target.name, private=self._is_remote)
        if not self._is_leader:
            return
        if self._is_remote:
            clear_abandoned(self._scratch.root.parent)
        elif self._rank != 0 and self._on_each_node:
            self.target.tidy(self._id, keep_sealed=True)
        self.staged.mkdir()
        (self._scratch.root / ".leader").write_text(str(self._rank))

    def _list_files(self) -> tuple[list[str], list[str]]:
        """This rank's files, and those of unknown origin. All look, since NFS may hide a peer's new files."""
        present = durable_io.files_under(self.staged)
        if names.MANIFEST in present:
            raise CheckpointError(f"A save hook wrote {names.MANIFEST}, which is Paceline's. Choose another name.")
        shards = {file for file in present if file.endswith(".distcp") and names.rank_of(file) == self._rank}
        own = self._own_files | shards
        return sorted(own), [f for f in present if f not in own and (self._is_leader or names.rank_of(f) is None)]

    def _files_to_digest(self, listings: list[tuple[list[str], list[str]]]) -> list[str]:
        """The files that this rank syncs and checksums: its own, and the unclaimed ones that it is the first to see."""
        site, assigned = self._site[self._rank], listings[self._rank][0]
        has_writer = self._is_remote or site in self.writers
        peers = [rank for rank, other in enumerate(self._site) if self._is_remote or other in (site, site * has_writer)]
        taken = {file for rank in peers for file in listings[rank][0]}
        taken.update(file for rank in peers if rank < self._rank for file in listings[rank][1])
        assigned = assigned + [file for file in listings[self._rank][1] if file not in taken]
        if assigned and not has_writer:
            self.require_room_for_shards()
        return assigned

    def _take(self, files: Iterable[str]) -> dict[str, Digest]:
        stored, digests = [], {}
        with ThreadPoolExecutor(_THREADS) as pool:
            for file in files:  # Summing needs the processor and syncing the disk, so they overlap.
                stored.append(pool.submit(self.target.take, self.staged, file, self._id))
                digests[file] = pool.submit(Digest.of, self.staged / file)
        for job in stored:
            job.result()
        return {file: digest.result() for file, digest in digests.items()}

    def _tidy(self, afterwards: Callable[[], None]) -> None:
        if self._is_leader:
            self._scratch.remove()
        if not self.is_writer:
            return
        self.target.tidy()
        try:
            afterwards()
        except OSError as error:
            process.warn(f"{self.target} is saved, but an older checkpoint could not be removed: {error}", True)
