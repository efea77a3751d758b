"""A Trainer job that is killed resumes, and ends with the unbroken run's weights.

One real run has its folder copied before every file operation of a save, and a run is resumed from each distinct copy.
In most cases, copies that differ only inside the staged folder count as one.
Jobs that are really killed, at some of those operations and at random moments, show that the copies are true to life.
"""

import contextlib
import gc
import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from paceline import PartialState
from paceline.utils import gather_object, wait_for_everyone
from tests.support.environment import rank_variables
from tests.support.harness import Cases, paceline_warnings
from tests.support.sharding import rank
from tests.support.trainer_runs import (
    MANIFEST,
    NO_PROCESS,
    assert_same,
    assert_whole,
    build,
    launched_with,
    listed,
    on,
    preload,
    train,
)

cases = Cases(__file__, timeout=1500)
CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "sync"}
# The save of step 2 deletes that of step 1, and one step is left to take.
SHORT = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1}
WAYS = ("True", "asked", "by itself", "own glob")
_watchers = []


class WithExtras(Trainer):
    """Its checkpoints are of no use without the file that it adds."""

    def _save_checkpoint(self, model, trial, **kwargs):
        super()._save_checkpoint(model, trial, **kwargs)
        Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", f"extra-{rank()}").write_text("whole")

    def _load_rng_state(self, checkpoint):
        assert Path(checkpoint, f"extra-{rank()}").read_text() == "whole"
        super()._load_rng_state(checkpoint)


@contextlib.contextmanager
def before_each_file_operation(action):
    """A process's death loses nothing that the kernel has, so a sync only counts as an operation."""
    busy = threading.local()

    def watch(event, arguments):
        is_reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in CHANGES and not is_reading and not getattr(busy, "now", False):
            busy.now = True
            try:
                action()
            finally:
                busy.now = False

    if not _watchers:
        _watchers.append(None)
        sys.addaudithook(lambda *event: _watchers[0] and _watchers[0](*event))
        os.fsync = lambda descriptor: sys.audit("sync")
    _watchers[0] = watch
    try:
        yield
    finally:
        _watchers[0] = None


def content_of(run):
    """Folders and files at one moment, although other ranks and threads go on writing."""

    def read():
        with contextlib.suppress(OSError):
            return {str(path.relative_to(run)): None if path.is_dir() else path.read_bytes() for path in run.rglob("*")}

    while (content := read()) is None or content != read():
        pass
    return content


def shape_of(content):
    return frozenset((re.sub("[0-9a-f]{8,}", "", name), data and len(data)) for name, data in content.items())


def outline_of(content):
    """Without the files inside a staged folder, which no resume reads. Its manifest counts."""
    hidden = re.compile(rf"_paceline/[^/]+/[^/]+/(?!{MANIFEST})")
    return shape_of({name: data for name, data in content.items() if not hidden.match(name)})


def lay_out(content, run):
    run.mkdir()
    for name, data in sorted(content.items()):
        if name.endswith(".owner") and data:
            data = json.dumps(json.loads(data) | {"pid": NO_PROCESS}).encode()
        (run / name).mkdir() if data is None else (run / name).write_bytes(data)
    for path in run.glob("_paceline/*"):
        os.utime(path, (0, 0))  # The crash came before this process started.


def resume_as_scripts_do(trainer, way):
    run = trainer.args.output_dir
    if way == "by itself":
        with launched_with(max_restarts=1):
            return train(trainer)
    if way == "own glob":
        found = max(Path(run).glob("checkpoint-*"), default=None)
        wait_for_everyone()
        return train(trainer, found and str(found))
    found = get_last_checkpoint(run) if way == "asked" else any(Path(run).iterdir())
    wait_for_everyone()
    assert found or not listed(run)
    return train(trainer, found)


def crash_at_every_operation(
    folder, kind, strategy, every=None, step=2, stride=1, key=outline_of, ways=WAYS, **options
):
    """The save of `step` is watched, in the background if `every` is given."""
    options, states, is_watching = SHORT | options, {}, []

    def note():
        if is_watching:
            states.setdefault(shape_of(content := content_of(folder / "unbroken")), content)

    def switch(state):
        get_last_checkpoint(folder / "unbroken")  # It waits for the save in the background.
        note()
        is_watching[:] = [True] * (state.global_step == step)
        wait_for_everyone()

    with launched_with(every), before_each_file_operation(note):
        reference = train(build(folder / "unbroken", kind, strategy, [on("on_step_end", switch)], **options))
    states = list({shape_of(each): each for each in gather_object(list(states.values()))}.values())
    assert len(states) > 12
    states = list({key(each): each for each in states}.values())
    for number, (content, way) in enumerate(zip(states[::stride], itertools.cycle(ways), strict=False)):
        run, steps = folder / str(number), []
        if rank() == 0:
            lay_out(content, run)
            for checkpoint in run.glob("checkpoint-*"):
                assert_whole(checkpoint)
        wait_for_everyone()
        callbacks = [on("on_step_end", lambda state, steps=steps: steps.append(state.global_step))]
        with paceline_warnings() as texts:
            trainer = build(run, kind, strategy, callbacks, **options | {"save_strategy": "no"})
            assert_same(resume_as_scripts_do(trainer, way), reference)
        assert steps[0] >= step and "_paceline" not in listed(run), (way, sorted(content))
        assert not [each for each in texts if "damaged" in each]
    return len(states)


@cases.on(2)
def test_a_sample_of_crashes(folder):
    crash_at_every_operation(folder, Trainer, "DDP", stride=2)


MATRIX = {
    f"{name} {strategy}{' background' * bool(every)}": (kind, strategy, every)
    for name, kind, strategy, every in [
        ("Trainer", Trainer, "DDP", None),
        ("Trainer", Trainer, "DDP", 100),
        ("Trainer", Trainer, "FSDP", None),
        ("Trainer", Trainer, "FSDP in shards", 100),
        ("Trainer", Trainer, "ZeRO 2", 100),
        ("Trainer", Trainer, "ZeRO 3", None),
        ("subclass", WithExtras, "DDP", None),
        ("SFT", "SFT", "DDP", None),
        ("SFT", "SFT", "FSDP", 100),
        ("SFT", "SFT", "ZeRO 3", None),
        ("DPO", "DPO", "DDP", 100),
        ("DPO", "DPO", "FSDP", None),
        ("DPO", "DPO", "ZeRO 2", None),
    ]
}


def add_case(name, processes, function):
    function.__name__ = re.sub(r"\W", "_", name)
    globals()[function.__name__] = pytest.mark.slow(cases.on(processes)(function))


@pytest.mark.slow
@cases.on(2)
def test_every_operation_of_the_first_save(folder):
    crash_at_every_operation(folder, Trainer, "DDP", step=1)


class SavesTwice(Trainer):
    def _maybe_log_save_evaluate(self, *args, **kwargs):
        for _ in range(2 if self.state.global_step == 2 else 1):
            self.control.should_save = self.args.save_strategy != "no"
            super()._maybe_log_save_evaluate(*args, **kwargs)


@pytest.mark.slow
@cases.on(2)
def test_every_operation_of_saving_a_step_twice(folder):
    """Between the two renames, a script's own glob finds neither folder."""
    crash_at_every_operation(folder, SavesTwice, "DDP", ways=WAYS[:3])


for name, cell in MATRIX.items():
    add_case(f"test every operation {name}", 2, lambda folder, cell=cell: crash_at_every_operation(folder, *cell))


@pytest.mark.slow
@cases.on(2)
def test_every_operation_with_each_state_of_the_staged_folder(folder):
    crash_at_every_operation(folder, Trainer, "DDP", key=shape_of)


def launch(script, kill_after=None, as_nodes=False):
    """Fork a job of two ranks from this process, which has no process group. Gives their exit codes."""
    ranks, (began, begin) = [], os.pipe()
    for variables in rank_variables(2, as_nodes):
        if (pid := os.fork()) == 0:
            os.environ.update(variables)
            try:
                PartialState(cpu=True)
                script(lambda: os.write(begin, b"."))
                wait_for_everyone()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        ranks.append(pid)
    os.close(begin)
    if kill_after is not None and os.read(began, 1):
        time.sleep(kill_after)
        os.kill(ranks[0], signal.SIGKILL)
    codes = []
    while ranks:
        pid, status = os.wait()
        ranks.remove(pid)
        codes.append(os.waitstatus_to_exitcode(status))
        for other in ranks * bool(status):
            os.kill(other, signal.SIGKILL)
    os.close(began)
    return codes


def really_killed(folder, kind, strategy, every, kills=2, as_nodes=False):
    """The one run is killed again and again: at a file operation of the main process, then at random moments."""
    if isinstance(kind, str):  # The imports and the datasets are then ready in each job.
        preload(kind)
    if "ZeRO" in strategy:
        import deepspeed  # noqa: F401
    gc.freeze()
    chance, options = random.Random(0), SHORT | {"max_steps": 8, "save_on_each_node": as_nodes}

    def script(name, begin, operation=None):
        run, operations, times = folder / name / str(rank() * as_nodes), itertools.count(), []

        def die():
            if times and rank() == 0 and next(operations) == operation:
                os.kill(os.getpid(), signal.SIGKILL)

        note = on("on_step_end", lambda _: times.append(time.monotonic()) or (len(times) == 1 and begin()))
        with launched_with(every, max_restarts=1), before_each_file_operation(die):
            weights = train(build(run, kind, strategy, [note], **options))
        torch.save((weights, times), folder / f"{name}-{rank()}.pt")

    assert launch(lambda begin: script("unbroken", begin)) == [0, 0]
    times = torch.load(folder / "unbroken-0.pt")[1]
    assert -signal.SIGKILL in launch(lambda begin: script("killed", begin, chance.randrange(20, 70)), None, as_nodes)
    for _ in range(kills - 1):
        delay = chance.uniform(0, 2 * (times[-1] - times[0]) / len(times))
        assert launch(lambda begin: script("killed", begin), delay, as_nodes)[0] in (-signal.SIGKILL, 0)
        for checkpoint in folder.glob("killed/*/checkpoint-*"):
            assert_whole(checkpoint)
    assert launch(lambda begin: script("killed", begin), None, as_nodes) == [0, 0]
    for each in range(2):
        assert_same(*(torch.load(folder / f"{name}-{each}.pt")[0] for name in ("killed", "unbroken")))
    shutil.rmtree(folder / "killed")


for name, cell in MATRIX.items():
    add_case(f"test real kills {name}", 1, lambda folder, cell=cell: really_killed(folder, *cell))


@pytest.mark.slow
@cases.on(1)
def test_real_kills_with_a_disk_in_each_node(folder):
    really_killed(folder, Trainer, "DDP", None, kills=4, as_nodes=True)


@pytest.mark.slow
@cases.on(1)
def test_a_stuck_job_gets_its_report(folder):
    os.environ.update(PACELINE_STALL_TIMEOUT="3", PACELINE_END_ON_STALL="1")

    def script(_):
        os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)

        def never_returns(state):
            while rank() == 1 and state.global_step == 2:
                time.sleep(1)

        with launched_with(checkpoint_every=1):
            train(build(folder / "run", callbacks=[on("on_step_begin", never_returns)]))

    assert launch(script)[0] == 1
    report = (folder / "stderr").read_text()
    assert re.search(
        r"has stalled.*Rank 1: busy.*in never_returns.*Rank 0: waiting in .*transformers/trainer", report, re.S
    )
