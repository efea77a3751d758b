"""`save_state(metric=...)`, `keep_best` and `best_checkpoint`."""

import itertools
import json
import math
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from paceline import CheckpointError, DamagedCheckpointError, ProjectConfiguration
from paceline.errors import SettingError
from tests.distributed.checkpoint.test_crashes import interrupted
from tests.support.checkpoints import Job, as_its_own_machine, assert_same, flip_a_byte, on_main
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__)


def job_in(folder, seed=0, checkpoint_every=None, **project):
    return Job(seed, project_config=ProjectConfiguration(folder, **project), checkpoint_every=checkpoint_every)


def save(job, *metrics, **options):
    for metric in metrics:
        job.train(1).accelerator.save_state(metric=metric, **options)
    job.accelerator.end_training()
    job.accelerator.wait_for_everyone()
    return job


def kept(folder):
    return sorted(int(path.name.partition("_")[2]) for path in Path(folder).glob("checkpoints/checkpoint_*"))


def best(job):
    return int(job.accelerator.best_checkpoint().rpartition("_")[2])


@cases.on(1, 2)
def test_the_best_stay_beside_the_newest_also_after_a_restart(folder):
    for blocking in (True, False):
        run = folder / str(blocking)
        job = save(job_in(run, keep_best=2), 5, torch.tensor([1.0], requires_grad=True), blocking=blocking)
        expected = job.state()
        save(job, np.float32(2), 2, None, 3, blocking=blocking)
        assert kept(run) == [1, 2, 5]
        job = job_in(run, seed=1, keep_best=2, total_limit=2)
        assert job.accelerator.resume().step == 6
        save(job, 1.5, 7, 8, 9, blocking=blocking)
        assert kept(run) == [1, 6, 8, 9]
        job.accelerator.load_state(job.accelerator.best_checkpoint())
        assert_same(job.state(), expected)


@cases.on(1)
def test_a_run_that_did_not_resume_is_told_of_its_rivals(folder):
    save(job_in(folder, keep_best=1), 1)
    with paceline_warnings() as warned:
        assert best(save(job_in(folder, keep_best=1), 2, 3)) == 0
    assert "in place of this run's best" in warned[0]


@cases.on(1)
def test_the_mode_is_a_setting_and_is_remembered(folder):
    with mock.patch.dict(os.environ, PACELINE_KEEP_BEST="1", PACELINE_BEST_MODE="max"):
        save(job_in(folder), 0.5, 0.9, 0.7, 0.6)
    assert kept(folder) == [1, 3] and best(job_in(folder)) == 1 and best(job_in(folder, best_mode="min")) == 3
    job = job_in(folder, keep_best=1)  # The restart has forgotten the mode.
    job.accelerator.resume()
    save(job, 0.1, 0.2)
    assert kept(folder) == [1, 4, 5]


@cases.on(1, 2)
def test_periodic_saves_in_between(folder):
    job, metrics = job_in(folder, checkpoint_every=1, keep_best=1), iter([2, 1, 3])
    for number, batch in enumerate(job.loader):
        job.work(batch)
        if number < 3:
            job.accelerator.save_state(metric=next(metrics))
    save(job)
    assert kept(folder)[:-3] == [2] == [best(job)]


@cases.on(2)
def test_odd_metrics(folder):
    job = job_in(folder, keep_best=1)
    rank = job.accelerator.process_index
    with pytest.raises(CheckpointError, match="has a metric"):
        job.accelerator.best_checkpoint()
    for bad in (torch.ones(2), "0.5", True, {"loss": 1}):
        with pytest.raises(SettingError, match="must be one number"):
            job.accelerator.save_state(metric=bad if rank else 1)
    with paceline_warnings() as warned:
        save(job, math.nan, [3, 0][rank], [None, 2][rank], -math.inf, math.nan)
    assert kept(folder) == [2, 4] and best(job) == 2
    assert rank or (len(warned) == 2 and "is nan" in warned[0] and "3.0 on rank 0; 0.0 on rank 1" in warned[1])
    assert "metric" not in json.loads((folder / "checkpoints/checkpoint_4/paceline_manifest.json").read_text())


@cases.on(1)
def test_options_that_would_do_nothing(folder):
    with paceline_warnings() as warned:
        save(job_in(folder / "a", keep_best=1), None, None)
        save(job_in(folder / "b", total_limit=1), 1, 2)
        job = job_in(folder / "c", keep_best=1)
        for metric in (2, 1, 3):
            job.accelerator.save_state(folder / f"c/step_{metric}", metric=metric)
    assert kept(folder / "a") == [0, 1] and best(job) == 1
    for text, warning in zip(("save_state(metric=...) none", "keep_best=1)", "numbered"), warned, strict=True):
        assert text in warning
    for options in ({"keep_best": 0}, {"best_mode": "lowest"}):
        with pytest.raises(SettingError, match=next(iter(options))):
            job_in(folder, **options)


@cases.on(1, 2)
def test_a_damaged_best_one_takes_no_whole_ones_place(folder):
    for file in ("model.safetensors", "paceline_manifest.json"):
        run = folder / file
        job = save(job_in(run, keep_best=1), 1, 2)
        on_main(job, lambda: flip_a_byte(run / "checkpoints/checkpoint_0" / file))  # noqa: B023
        with paceline_warnings() as warned:
            save(job, 3, 4)
            assert kept(run) == [0, 1, 3] and best(job) == 1
        assert not job.accelerator.is_main_process or "keep_best does not count it" in warned[0]
    for number in (1, 3):
        on_main(job, (run / f"checkpoints/checkpoint_{number}/optimizer.bin").unlink)
    with pytest.raises(DamagedCheckpointError, match="No checkpoint with a metric is whole"):
        best(job)


@cases.on(2)
def test_nodes_with_disks_of_their_own(folder):
    with as_its_own_machine(folder / os.environ["RANK"]):
        project = ProjectConfiguration("run", keep_best=1, save_on_each_node=True)
        save(Job(project_config=project, shard_optimizer=True), 2, 1, 3)
        job = Job(project_config=project, shard_optimizer=True)
        job.accelerator.resume()
        save(job, 4)
        assert kept("run") == [1, 3] and best(job) == 1


@pytest.mark.slow
@cases.on(1)
def test_a_crash_at_any_file_operation_loses_neither_the_best_nor_the_newest(folder):
    save(job_in(folder / "start", keep_best=1), 2, 3)
    for metric in (1, 4):
        for operation in itertools.count():
            run = shutil.copytree(folder / "start", folder / f"{metric}-{operation}")
            job = job_in(run, keep_best=1)
            job.accelerator.resume()
            code = interrupted(lambda: job.train(1).accelerator.save_state(metric=metric), operation, "crash")  # noqa: B023
            job = job_in(run, keep_best=1)
            step = job.accelerator.resume().step
            expected = 2 if step == 3 and metric == 1 else 0
            assert step in (2, 3) and best(job) == expected
            assert kept(save(job, 5) and run) == [expected, step]
            if not code:
                break
        assert operation > 10 and step == 3
