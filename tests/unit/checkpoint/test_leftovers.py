"""All ranks clear a crash's leftovers at once, so a folder may go at any moment while one of them looks at it."""

import contextlib
import itertools
import os
import shutil
from unittest import mock

import pytest

from paceline._internal.checkpoint.manifest import Digest, Manifest
from paceline._internal.checkpoint.names import MANIFEST
from paceline._internal.checkpoint.storage import durable_io
from paceline._internal.checkpoint.storage.local import LocalFolder
from paceline._internal.checkpoint.storage.temp_dirs import Scratch
from paceline._internal.checkpoint.trainer_format import folders, newest

OPERATIONS = ("scandir", "listdir", "stat", "lstat", "open", "mkdir", "rename", "rmdir", "unlink")


@contextlib.contextmanager
def peer_acts_before(operation, action):
    """Stands in for a second rank, at one chosen file operation. Gives a list that says whether it has acted."""
    count, acted = itertools.count(), []

    def preceded(function):
        def call(*args, **kwargs):
            if next(count) == operation:
                acted.append(True)
                action()
            return function(*args, **kwargs)

        return call

    with mock.patch.multiple(os, **{name: preceded(getattr(os, name)) for name in OPERATIONS}):
        yield acted


def write_checkpoint(path):
    (path / "shards").mkdir(parents=True)
    manifest = Manifest(path.name, 0.0, 1, 2)
    for name in (newest.TRAINER_STATE, "shards/0.bin"):
        (path / name).write_text("{}")
        manifest.files[name] = Digest.of(path / name)
    (path / MANIFEST).write_bytes(manifest.to_bytes())


def crashed_scratch(parent, name):
    scratch = Scratch.within(parent, name)
    scratch.root.mkdir(parents=True)
    (scratch.root / ".owner").write_text(f'{{"host": "{os.uname().nodename}", "pid": {2**22 + 1}}}')
    return scratch.root


def before_the_commit(run):
    write_checkpoint(crashed_scratch(run / folders.WORK, "a") / "checkpoint-2")
    return "checkpoint-1"


def between_two_renames(run):
    root = crashed_scratch(run / folders.WORK, "a")
    write_checkpoint(root / ".replaced")
    write_checkpoint(root / "checkpoint-2")
    return "checkpoint-2"


def while_a_subclass_writes(run):
    crashed_scratch(run / folders.WORK, "unfinished-checkpoint-2")
    write_checkpoint(run / "checkpoint-2")
    return "checkpoint-1"


@pytest.mark.parametrize("crash", [before_the_commit, between_two_renames, while_a_subclass_writes])
@pytest.mark.parametrize("is_own", [False, True])
def test_two_ranks_find_the_same_checkpoint_however_they_interleave(tmp_path, monkeypatch, crash, is_own):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for operation in itertools.count():
        run, found = tmp_path / str(operation), []
        write_checkpoint(run / "checkpoint-1")
        expected = crash(run)

        def look(run=run, found=found):
            folders.clear_leftovers(run, of_any_process=is_own)
            search = newest.newest_seen_alone(run, is_one_of_many=True)
            assert set(search.faults.values()) <= {newest.UNFINISHED}
            found.append(search.found.name)

        with peer_acts_before(operation, look) as acted:
            look()
        if not acted:
            break
        assert found == [expected, expected], operation
        assert sorted(os.listdir(run)) == sorted({"checkpoint-1", expected}), operation
    assert operation > 20


@pytest.mark.parametrize(
    "look", [lambda parent: LocalFolder(parent / "saved").tidy(keep_sealed=True), durable_io.files_under]
)
def test_a_scratch_folder_may_go_while_it_is_listed(tmp_path, look):
    for operation in itertools.count():
        root = crashed_scratch(tmp_path / str(operation), "a")
        write_checkpoint(root / "saved")
        with peer_acts_before(operation, lambda root=root: shutil.rmtree(root)) as acted:
            look(root.parent)
        if not acted:
            break
    assert operation > 3 and (root / "saved" / MANIFEST).exists()
