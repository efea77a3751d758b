"""Saves that are killed, or whose writes fail."""

import errno
import itertools
import os
import shutil
import sys
import traceback

import pytest

from paceline import CheckpointError, ProjectConfiguration
from paceline._internal.checkpoint.storage import durable_io
from paceline._internal.checkpoint.storage.local import LocalFolder
from tests.support.checkpoints import Job, Net, as_its_own_machine, assert_same, leftovers, no_room_beyond
from tests.support.harness import ROOT, Cases, paceline_warnings, run

cases = Cases(__file__)
CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.utime", "sync"}
STOPPED, FAILED = 70, 71


class NotedJob(Job):
    """Its hooks write a file that says which job saved."""

    def __init__(self, seed, **options):
        super().__init__(seed, box=True, **options)
        self.accelerator.register_save_state_pre_hook(self.write_note)
        self.accelerator.register_load_state_pre_hook(self.read_note)
        self.train()

    def write_note(self, models, weights, folder):
        os.makedirs(f"{folder}/notes", exist_ok=True)
        with open(f"{folder}/notes/{self.accelerator.process_index}", "w") as note:
            note.write(str(self.box.value))

    def read_note(self, models, folder):
        with open(f"{folder}/notes/{self.accelerator.process_index}") as note:
            self.note = int(note.read())

    def whose(self, place, *jobs):
        """Loads, and gives the job that every part comes from."""
        self.accelerator.load_state(place)
        (job,) = [each for each in jobs if each.box.value == self.box.value == self.note]
        assert_same(self.state(), job.state())
        return job


def interrupted(save, operation, fault):
    """Saves in a child that meets a fault at one file operation. False if the save has fewer operations than that."""
    child = os.fork()
    if child:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, STOPPED, FAILED)
        return code
    operations = itertools.count()

    def watch(event, arguments):
        is_reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in CHANGES and not is_reading and next(operations) == operation:
            if fault == "crash":
                os._exit(STOPPED)
            raise OSError(errno.ENOSPC, "No space left on device")

    os.fsync = lambda descriptor: sys.audit("sync")  # A process's death loses nothing that the kernel has.
    sys.addaudithook(watch)
    try:
        save()
        os._exit(0 if next(operations) <= operation else STOPPED)
    except OSError:
        os._exit(FAILED)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def stop_at_every_operation(folder, fault, place, prepare, **options):
    os.fsync, real_sync = lambda descriptor: None, os.fsync
    old, new, reader = (NotedJob(seed, **options) for seed in (1, 2, 3))
    old.accelerator.save_state(place)
    prepare()
    shutil.copytree(folder / "run", folder / "before")
    survivors = []
    for operation in itertools.count():
        code = interrupted(lambda: new.accelerator.save_state(place), operation, fault)
        survivors.append(reader.whose(place, old, new))
        if code == 0:
            break
        assert code != FAILED or fault == "error"
        if place is not None and (place / "model.safetensors").exists():
            # What another reader finds is never a mix.
            assert (place / "notes/0").read_text() == str(reader.note) or (place / ".paceline-committed").exists()
        new.accelerator.save_state(place)
        assert reader.whose(place, new) and not leftovers(folder / "run"), (operation, leftovers(folder / "run"))
        assert place is None or (place / "notes/mine.txt").read_text() == "the user's"
        shutil.rmtree(folder / "run")
        shutil.copytree(folder / "before", folder / "run")
    os.fsync = real_sync
    assert survivors[0] is old and survivors[-1] is new and len(survivors) > 25
    if fault == "crash":
        assert sum(a is not b for a, b in itertools.pairwise(survivors)) == 1


def over_a_checkpoint(folder, fault, has_manifest=True):
    def prepare():
        (folder / "run/notes/mine.txt").write_text("the user's")
        if not has_manifest:
            (folder / "run/paceline_manifest.json").unlink()

    with paceline_warnings():
        stop_at_every_operation(folder, fault, folder / "run", prepare)


def with_a_limit_of_one(folder, fault):
    project = ProjectConfiguration(folder / "run", automatic_checkpoint_naming=True, total_limit=1)
    with paceline_warnings():
        stop_at_every_operation(folder, fault, None, lambda: None, project_config=project)


@cases.on(1)
def test_a_crash_at_every_operation_of_a_save_over_a_checkpoint(folder):
    over_a_checkpoint(folder, "crash")


@cases.on(1)
def test_a_crash_at_every_operation_of_a_save_over_a_checkpoint_without_manifest(folder):
    over_a_checkpoint(folder, "crash", has_manifest=False)


@cases.on(1)
def test_an_error_at_every_operation_of_a_save_over_a_checkpoint(folder):
    over_a_checkpoint(folder, "error")


@cases.on(1)
def test_a_crash_at_every_operation_with_a_limit_of_one(folder):
    with_a_limit_of_one(folder, "crash")


@cases.on(1)
def test_an_error_at_every_operation_with_a_limit_of_one(folder):
    with_a_limit_of_one(folder, "error")


@cases.on(1)
def test_a_new_folder_appears_whole_or_not_at_all(folder):
    job, reader = NotedJob(1), NotedJob(2)
    for operation in itertools.count():
        code = interrupted(lambda: job.accelerator.save_state(folder / "new"), operation, "crash")
        if (folder / "new").exists():
            reader.whose(folder / "new", job)
            shutil.rmtree(folder / "new")
        if code == 0:
            break
    assert operation > 10


@cases.on(1)
def test_a_save_clears_what_a_dead_process_left_beside_it_but_not_a_live_ones_work(folder):
    job, other = NotedJob(1), NotedJob(2)
    interrupted(lambda: job.accelerator.save_state(folder / "crashed"), 8, "crash")
    assert leftovers(folder)
    job.accelerator.register_save_state_pre_hook(lambda *_: other.accelerator.save_state(folder / "b"))
    job.accelerator.save_state(folder / "a")
    assert sorted(os.listdir(folder)) == ["a", "b"]
    assert other.whose(folder / "a", job)


@cases.on(1)
def test_everything_is_synced_before_the_commit_and_the_commit_before_any_removal(folder):
    job, events = NotedJob(1), []
    job.accelerator.save_state(folder / "run")
    with pytest.MonkeyPatch.context() as patch:
        for name, describe in [("fsync", lambda d: os.fstat(d).st_ino), ("rename", str), ("unlink", str)]:

            def noted(first, *rest, name=name, describe=describe, real=getattr(os, name), **options):  # noqa: B008
                events.append((name, describe(first)))
                return real(first, *rest, **options)

            patch.setattr(os, name, noted)
        job.accelerator.save_state(folder / "run")
    commit = [name for name, _ in events].index("rename")
    files = [folder / "run" / name for name in durable_io.files_under(folder / "run")]
    assert {("fsync", file.stat().st_ino) for file in files} <= set(events[:commit])
    assert "unlink" not in dict(events[:commit])
    assert events[commit + 1] == ("fsync", (folder / "run").stat().st_ino)


@cases.on(2)
def test_a_write_that_fails_on_one_rank_raises_on_all_and_loses_nothing(folder):
    old, new, reader = (NotedJob(seed, model=lambda: Net(100)) for seed in (1, 2, 3))
    old.accelerator.save_state(folder / "run")
    # The sizes strike the staging folder's first file, a random state, the weights and the optimizer.
    for (rank, size), blocking in itertools.product([(0, 0), (1, 2000), (0, 30_000), (0, 60_000)], (True, False)):
        with (
            no_room_beyond(size, new.accelerator.process_index == rank),
            pytest.raises(CheckpointError, match=r"could not be saved.*File too large") as caught,
        ):
            new.accelerator.save_state(folder / "run", blocking=blocking).result()
        assert isinstance(caught.value, OSError)
        assert reader.whose(folder / "run", old) and not leftovers(folder)
    new.accelerator.save_state(folder / "run")
    assert reader.whose(folder / "run", new)


@cases.on(2)
def test_a_hook_or_an_object_that_fails_on_one_rank_raises_on_all(folder):
    old, new = NotedJob(1), NotedJob(2)
    old.accelerator.save_state(folder / "run")

    def fail(*_):
        if new.accelerator.is_last_process:
            raise KeyError("my mistake")

    expected = KeyError if new.accelerator.is_last_process else CheckpointError
    with new.accelerator.register_save_state_pre_hook(fail), pytest.raises(expected, match="my mistake"):
        new.accelerator.save_state(folder / "run")
    new.box.state_dict = fail
    with pytest.raises(expected, match="my mistake"):
        new.accelerator.save_state(folder / "run")
    assert NotedJob(3).whose(folder / "run", old) and not leftovers(folder)


@cases.on(2)
def test_a_hook_that_fails_before_its_barrier_gives_every_rank_the_cause(folder):
    job, reader = NotedJob(1), NotedJob(2)

    def hook(*_):
        if job.accelerator.is_main_process:
            raise OSError(errno.ENOSPC, "No space left on device")
        job.accelerator.wait_for_everyone()

    with job.accelerator.register_save_state_pre_hook(hook), pytest.raises((OSError, CheckpointError), match="space"):
        job.accelerator.save_state(folder / "run")
    job.accelerator.save_state(folder / "run")
    assert reader.whose(folder / "run", job)


@cases.on(2)
def test_machines_agree_on_one_checkpoint_when_only_one_of_them_committed(folder):
    old, new, reader = (NotedJob(s, project_config=ProjectConfiguration(save_on_each_node=True)) for s in (1, 2, 3))
    rank = old.accelerator.process_index
    for failing in (0, 1):
        with as_its_own_machine(folder / str(rank)):
            old.accelerator.save_state("run")
            old.accelerator.wait_for_everyone()
            assert not leftovers(folder)
            old.accelerator.wait_for_everyone()
            with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError):
                if rank == failing:
                    patch.setattr(LocalFolder, "commit", lambda *_: os.rename("/no/such/file", "x"))
                new.accelerator.save_state("run")
            assert reader.whose("run", new)


def test_kill_9_at_random_moments_on_one_and_two_processes():
    result = run(sys.executable, ROOT / "benchmarks/checkpoint_kills.py", "--kills", 24, timeout=400)
    assert "24 of 24 whole" in result.stdout
