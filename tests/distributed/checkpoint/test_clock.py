"""`checkpoint_every` as a time. The tests set the clock, so none depends on the machine's speed."""

import json
import pickle
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest

from paceline._internal.checkpoint import schedule
from paceline._internal.core.config_file import load_config_from_file
from paceline._internal.core.settings.checkpointing import CHECKPOINT_EVERY, seconds_in
from paceline.errors import SettingError
from tests.support.checkpoints import Job, assert_same
from tests.support.harness import Cases

cases = Cases(__file__)


@contextmanager
def stopped_clock():
    clock = SimpleNamespace(now=0.0)
    with mock.patch.object(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now)):
        yield clock


def saved_steps(folder):
    return sorted(json.loads(path.read_text())["step"] for path in folder.glob("checkpoints/*/paceline_manifest.json"))


def train(job, clock):
    """Only the last rank's clock runs, by ten minutes a step."""
    accelerator = job.accelerator
    for _ in range(accelerator.resume().epoch, 2):
        for batch in job.loader:
            job.work(batch)
            clock.now += 600 * accelerator.is_last_process * accelerator.sync_gradients
    accelerator.end_training()
    return job


@cases.on(1, 2)
def test_all_ranks_save_at_one_step_and_resume_from_it(folder):
    options = {"project_dir": folder, "checkpoint_every": "45m", "global_batch_size": 4, "samples": 28}
    with stopped_clock() as clock:
        job = train(Job(**options), clock)
        # Several ranks hear of it one step later.
        assert saved_steps(folder) == ([5, 10] if job.accelerator.num_processes == 1 else [6, 12])
        assert_same(train(Job(seed=1, **options), clock).state(), job.state())


@cases.on(1, 2)
def test_a_loop_without_a_loader(folder):
    with stopped_clock() as clock:
        job = Job(project_dir=folder, checkpoint_every=timedelta(hours=1)).train(3)
        clock.now = 3600
        job.train(4).accelerator.end_training()
    assert saved_steps(folder) == [2 + job.accelerator.num_processes]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("30m", 1800), (" 1H 30M ", 5400), ("1.5 hours", 5400), ("90s", 90), ("1d", 86400), (timedelta(0, 2.5), 2.5)],
)
def test_times(given, seconds):
    setting = pickle.loads(pickle.dumps(CHECKPOINT_EVERY.resolve(given)))
    assert seconds_in(setting.value) == seconds


@pytest.mark.parametrize("given", ["0m", "-5m", "10k", "30ms", "1h30", "m", "00:30:00", 0, 1.5, timedelta(0, -1), True])
def test_what_is_neither_steps_nor_a_time(given):
    with pytest.raises(SettingError, match="counts steps, or a time with its unit"):
        CHECKPOINT_EVERY.resolve(given)


def test_a_clock_time_in_a_config_file_is_not_taken_for_steps(tmp_path):
    (tmp_path / "config.yaml").write_text("checkpoint_every: 30:00\n")
    with pytest.raises(SettingError, match=r"'30:00'.*a time with its unit"):
        load_config_from_file(tmp_path / "config.yaml")
