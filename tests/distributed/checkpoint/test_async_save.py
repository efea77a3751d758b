"""Background saves, `checkpoint_every`, and saving on a signal."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future

import pytest
import torch

from paceline import CheckpointError, ProjectConfiguration
from paceline._internal.checkpoint.staging import Stager
from tests.support.checkpoints import Job, Net, assert_same, draws, leftovers
from tests.support.harness import Cases, paceline, paceline_warnings, run

cases = Cases(__file__)


class Gate:
    """Holds up the writer, which pickles it, until the test lets it go on or fail."""

    def __init__(self):
        self.is_open, self.fails = threading.Event(), False

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        assert self.is_open.wait(100)
        if self.fails:
            raise OSError("the disk is on fire")
        return set, ()


def gated(fails=False):
    job = Job(box=True).train()
    job.box.value = gate = Gate()
    gate.fails = fails
    return job, gate


@cases.on(1, 2)
def test_training_goes_on_while_the_copy_is_written(folder):
    job, gate = gated()
    expected = job.state()
    saving = job.accelerator.save_state(folder / "run", blocking=False)
    job.train(5).accelerator.gather(torch.ones(1))
    assert isinstance(saving, Future) and not saving.done() and not saving.cancel() and not (folder / "run").exists()
    job.accelerator.wait_for_everyone()
    gate.is_open.set()
    assert saving.result() == str(folder / "run")
    job.accelerator.load_state(folder / "run")
    assert_same(job.state(), expected)


@cases.on(1, 2)
def test_one_save_is_in_flight_at_a_time(folder):
    job, gate = gated()
    expected, first = job.state(), job.accelerator.save_state(folder / "first", blocking=False)
    threading.Timer(0.2, gate.is_open.set).start()
    job.train().accelerator.save_state(folder / "second", blocking=False)
    assert first.done()
    job.accelerator.load_state(folder / "first")
    assert_same(job.state(), expected)


@cases.on(1, 2)
def test_an_error_surfaces_once_and_on_every_process(folder):
    job, gate = gated(fails=True)
    gate.is_open.set()
    for occasion in (job.accelerator.end_training, lambda: job.accelerator.save_state(folder / "next")):
        job.accelerator.save_state(folder / "run", blocking=False)
        with pytest.raises(CheckpointError, match="on fire"):
            occasion()
    saving = job.accelerator.save_state(folder / "run", blocking=False)
    if job.accelerator.is_main_process:
        assert "on fire" in str(saving.exception())
    job.box.value = None
    job.accelerator.save_state(folder / "next")
    assert os.listdir(folder) == ["next"]


def test_copies_reuse_one_set_of_buffers_and_keep_ties():
    snapshots, weight = Stager(), torch.ones(3, 2)
    state = {"a": weight, "b": weight.detach(), "rest": [torch.zeros(2), {"count": [1]}]}
    first = snapshots.take(state)
    weight += 1
    state["rest"][1]["count"].append(2)
    assert first["a"] is first["b"] and (first["a"] == 1).all() and first["rest"][1] == {"count": [1]}
    second = snapshots.take(state)
    assert second["a"].data_ptr() == first["a"].data_ptr() and (second["a"] == 2).all()


def train(job, before_step=lambda step: None):
    start = job.accelerator.resume()
    for _ in range(start.epoch, 2):
        for batch in job.loader:
            before_step(len(job.seen))
            job.work(batch)
    job.accelerator.end_training()
    return job


def steps_of_checkpoints(folder):
    reader, steps = Job(), []
    for each in sorted((folder / "checkpoints").iterdir()):
        reader.accelerator.load_state(each)
        steps.append(int(next(iter(reader.optimizer.state.values()))["step"]))
    return steps


@cases.on(1, 2)
def test_checkpoint_every_saves_between_steps_and_keeps_the_newest(folder):
    options = {"model": lambda: Net(dropout=0.2), "global_batch_size": 4}
    expected = train(Job(project_dir=folder / "plain", **options)).state(), draws()
    with paceline_warnings() as warned:
        job = train(Job(project_dir=folder / "a", checkpoint_every=2, **options))
    assert_same((job.state(), draws()), expected)
    assert steps_of_checkpoints(folder / "a") == [8, 10, 12] and not warned and not leftovers(folder / "a")
    os.environ["PACELINE_CHECKPOINT_EVERY"] = "5"
    train(Job(project_config=ProjectConfiguration(folder / "b", total_limit=1), **options))
    again = train(Job(seed=1, project_dir=folder / "b", **options))
    del os.environ["PACELINE_CHECKPOINT_EVERY"]
    assert_same((again.state(), draws()), expected)
    assert steps_of_checkpoints(folder / "b") == [10]


@cases.on(1, 2)
def test_checkpoint_every_without_a_prepared_loader(folder):
    job = Job(project_dir=folder, checkpoint_every=2, gradient_accumulation_steps=2, scheduler_unit="step").train(10)
    job.accelerator.end_training()
    assert steps_of_checkpoints(folder) == [2, 4]
    other = Job(seed=1, project_dir=folder)
    assert other.accelerator.resume().step == 4 == other.scheduler.last_epoch


@cases.on(2)
def test_evaluation_on_one_process_inside_the_step_does_not_save(folder):
    job = Job(project_dir=folder, checkpoint_every=1)
    evaluation = job.accelerator.prepare(torch.utils.data.DataLoader(range(8)))
    for batch in job.loader:
        job.work(batch)
        if job.accelerator.is_main_process:
            assert len(list(evaluation)) == 4
    job.accelerator.end_training()
    assert steps_of_checkpoints(folder) == [4, 5, 6]


@cases.on(1, 2)
def test_a_signal_to_one_rank_makes_all_save_at_the_same_step(folder):
    options = {"model": lambda: Net(dropout=0.2), "global_batch_size": 8, "checkpoint_every": 100}
    expected = train(Job(project_dir=folder / "unbroken", **options)).state()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        job = Job(project_dir=folder / number.name, **options)

        def send(batches, job=job, number=number):
            if batches == job.accelerator.gradient_accumulation_steps and job.accelerator.is_last_process:
                os.kill(os.getpid(), number)

        with pytest.raises(SystemExit) as caught:
            train(job, send)
        job.accelerator.end_training()
        # The signal came in step 2. Other ranks hear of it a step later.
        last_step = 3 if job.accelerator.use_distributed else 2
        assert caught.value.code == 75 and steps_of_checkpoints(folder / number.name) == [last_step]
        assert_same(train(Job(seed=1, project_dir=folder / number.name, **options)).state(), expected)
        assert signal.getsignal(number) == signal.SIG_DFL


@cases.on(1)
def test_forked_children_can_still_be_terminated(folder):
    job, context = Job(project_dir=folder, checkpoint_every=1), multiprocessing.get_context("fork")
    is_up = context.Event()
    child = context.Process(target=lambda: (is_up.set(), [time.sleep(0.1) for _ in range(600)]))
    child.start()
    is_up.wait(60)
    child.terminate()
    child.join()
    job.accelerator.end_training()
    assert child.exitcode == -signal.SIGTERM


ENDS_DURING_A_SAVE = """
import os, sys, threading, time
from paceline import Accelerator
from tests.support.checkpoints import Box

class Slow:
    def __deepcopy__(self, memo):
        return self
    def __reduce__(self):
        time.sleep(0.5)
        if fails:
            raise OSError("the disk is on fire")
        return set, ()

child = os.fork()
fails = child == 0
if child:
    print("the failing one exited with", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
accelerator = Accelerator(cpu=True)
accelerator.register_for_checkpointing(Box(Slow()))
accelerator.save_state(f"{sys.argv[1]}/{fails}", blocking=False)
"""


def test_exit_waits_for_the_save_and_reports_its_error(tmp_path):
    result = run(sys.executable, "-c", ENDS_DURING_A_SAVE, tmp_path)
    assert "exited with 1" in result.stdout and "on fire" in result.stderr
    assert os.listdir(tmp_path) == ["False"] and (tmp_path / "False/paceline_manifest.json").exists()


SIGNALS_THE_LAUNCHER = """
import os, signal, sys, time, psutil, torch
from paceline import Accelerator

accelerator = Accelerator(project_dir=sys.argv[1], checkpoint_every=10_000)
model = torch.nn.Linear(1, 1)
loader = torch.utils.data.DataLoader(torch.ones(4000, 1), num_workers=1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
for step, batch in enumerate(loader):
    accelerator.backward(model(batch).sum())
    optimizer.step()
    time.sleep(0.02)
    if step == 2 and accelerator.is_main_process:
        launchers = [each for each in psutil.Process().parents()[:2] if "launch" in each.cmdline()]
        launchers[-1].send_signal(signal.SIGTERM)
"""


def test_a_signal_to_the_launcher(tmp_path):
    (tmp_path / "train.py").write_text(SIGNALS_THE_LAUNCHER)
    result = paceline("launch", "--cpu", "--num_processes", 2, tmp_path / "train.py", tmp_path, check=False)
    assert result.returncode == 75 and "is saved in" in result.stderr, result.stderr
    assert (tmp_path / "checkpoints/checkpoint_0/random_states_1.pkl").exists()
