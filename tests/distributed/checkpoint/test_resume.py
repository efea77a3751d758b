"""A resumed run against an unbroken one."""

import os
import shutil

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline import (
    Accelerator,
    DamagedCheckpointError,
    DataLoaderConfiguration,
    ProjectConfiguration,
    SettingError,
    UsageError,
)
from tests.support.checkpoints import Job, Net, Numbers, assert_same, draws, flip_a_byte, on_main
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__)
EPOCHS = 3


def noisy():
    return Net(dropout=0.3)


def loop(job, stop_after=None, between_epochs=None, work=Job.work):
    """The documented loop. It saves and stops once it has had `stop_after` batches."""
    job.start = job.accelerator.resume()
    for _ in range(job.start.epoch, EPOCHS):
        for batch in job.loader:
            work(job, batch)
            if len(job.seen) == stop_after:
                job.accelerator.save_state()
                return job
        if between_epochs:
            between_epochs(job)
    return job


def assert_resumes_exactly(folder, stops, build=Job, between_epochs=None, work=Job.work, **options):
    options = {"model": noisy} | options
    unbroken = loop(build(project_dir=folder / "unbroken", **options), None, between_epochs, work)
    expected = unbroken.state(), draws()
    for stop in stops:
        first = loop(build(project_dir=folder / str(stop), **options), stop, between_epochs, work)
        second = loop(build(seed=9, project_dir=folder / str(stop), **options), None, between_epochs, work)
        assert first.seen + second.seen == unbroken.seen, stop
        assert_same((second.state(), draws()), expected)


@cases.on(1, 2, 3)
def test_the_same_count_is_bit_identical_wherever_it_stopped(folder):
    per_epoch = 12 // Accelerator(cpu=True).num_processes
    assert_resumes_exactly(folder / "plain", [1, 2, per_epoch, per_epoch + per_epoch // 2])
    assert_resumes_exactly(folder / "exact", [per_epoch // 2, per_epoch, per_epoch * 3 // 2], global_batch_size=12)


@cases.on(3)
def test_ddp_sums_in_the_order_of_the_unbroken_run(folder):
    assert_resumes_exactly(folder, [1, 2, 5], model=lambda: Net(width=600))
    assert_resumes_exactly(folder / "accumulated", [2, 6], model=lambda: Net(width=50), gradient_accumulation_steps=2)


@cases.on(1, 2)
def test_accumulation_a_seedable_sampler_and_fp16(folder):
    config = DataLoaderConfiguration(use_seedable_sampler=True)
    assert_resumes_exactly(folder / "a", [4, 16], gradient_accumulation_steps=2, dataloader_config=config)
    assert_resumes_exactly(folder / "b", [7], mixed_precision="fp16")


@cases.on(2)
def test_weighted_losses(folder):
    def work(job, batch):
        job.accelerator.backward(job.model(batch), weight=batch.sum() + 1)
        job.optimizer.step()
        job.optimizer.zero_grad()
        job.seen.append(batch.tolist())

    assert_resumes_exactly(folder, [2, 8], work=work, global_batch_size=8)


class EvaluatingJob(Job):
    def __init__(self, **options):
        super().__init__(**options)
        self.evaluation = self.accelerator.prepare_data_loader(DataLoader(Numbers(8), 2), evaluation_mode=True)

    def evaluate(self):
        self.seen.append([batch.tolist() for batch in self.evaluation])
        self.scheduler.scheduler.step()
        draws()


@cases.on(1, 2)
def test_the_code_after_an_epoch_runs_once_when_the_save_was_on_its_last_batch(folder):
    last = 12 // Accelerator(cpu=True).num_processes
    for name, options in {"plain": {}, "exact": {"global_batch_size": 4}}.items():
        stops = [last, 2 * last + 1, 3 * last + 2]
        assert_resumes_exactly(folder / name, stops, EvaluatingJob, EvaluatingJob.evaluate, **options)


@cases.on(1)
def test_start_has_the_epoch_and_the_step(folder):
    assert loop(Job(project_dir=folder), 12).start == (0, 0)
    assert loop(Job(project_dir=folder), 5).start == (1, 12)
    start = Job(project_dir=folder).accelerator.resume()
    assert (start.epoch, start.step) == (1, 17)
    assert Job().accelerator.resume(input_dir=folder / "checkpoints/checkpoint_0") == (1, 12)
    with pytest.raises(ValueError, match="no checkpoint in"):
        Job().accelerator.resume(input_dir=folder / "misspelt")


@cases.on(1)
def test_a_save_during_evaluation_keeps_the_training_position_and_repeats_the_evaluation(folder):
    job = EvaluatingJob(project_dir=folder)
    batches = iter(job.loader)
    job.work(next(batches))
    for _ in zip(range(2), job.evaluation, strict=False):
        job.accelerator.save_state()
    other = EvaluatingJob(seed=1, project_dir=folder)
    other.accelerator.resume()
    assert len(list(other.evaluation)) == 4
    assert_same(list(other.loader), list(batches))


@cases.on(1, 2)
def test_skipped_samples_are_not_read(folder):
    loop(Job(project_dir=folder, samples=400), 90)
    job = Job(project_dir=folder, samples=400)
    job.accelerator.resume()
    samples = [sample for batch in job.loader for sample in batch.tolist()]
    assert samples == job.data.read
    assert len(job.data.read) == 400 // job.accelerator.num_processes - 180


@cases.on(1, 2)
def test_load_state_restores_the_order_and_leaves_skipping_to_the_script(folder):
    per_epoch = 12 // Accelerator(cpu=True).num_processes
    unbroken = loop(Job(project_dir=folder / "unbroken")).seen[per_epoch : 2 * per_epoch]
    loop(Job(project_dir=folder), per_epoch + 2)
    for restore, skip, expected in [("load_state", 0, 0), ("load_state", 2, 2), ("resume", 0, 2), ("resume", 2, 2)]:
        job = Job(seed=5, project_dir=folder)
        getattr(job.accelerator, restore)()
        loader = job.accelerator.skip_first_batches(job.loader, skip) if skip else job.loader
        assert [batch.tolist() for batch in loader] == unbroken[expected:], (restore, skip)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(24))


class StreamingJob(Job):
    def __init__(self, **options):
        super().__init__(**options)
        self.accelerator._dataloaders.clear()
        self.loader = self.accelerator.prepare(DataLoader(Stream(), batch_size=2))


@cases.on(1, 2)
def test_a_stream_resumes(folder):
    assert_resumes_exactly(folder, [3, 14], StreamingJob)


@cases.on(1)
def test_load_state_restores_the_position_of_a_stateful_loader(folder):
    options = {"project_dir": folder, "dataloader_config": DataLoaderConfiguration(use_stateful_dataloader=True)}
    first, job = loop(Job(**options), 5), Job(seed=1, **options)
    job.accelerator.load_state()
    assert sorted(sample for batch in [*first.seen, *job.loader] for sample in batch) == list(range(24))


@cases.on(1, 2)
def test_a_save_in_the_middle_of_accumulation(folder):
    with paceline_warnings() as warned:
        job = loop(Job(project_dir=folder / "counted", gradient_accumulation_steps=4), 2)
    assert ["middle of gradient accumulation" in text for text in warned] == [True] * job.accelerator.is_main_process
    options = {"model": noisy, "global_batch_size": 8 * job.accelerator.num_processes}
    with paceline_warnings() as warned:
        loop(Job(project_dir=folder / "exact", **options), 2)
        resumed = loop(Job(seed=1, project_dir=folder / "exact", **options))
    assert not warned
    assert_same(resumed.state(), loop(Job(project_dir=folder / "unbroken", **options)).state())


@cases.on(1)
def test_accumulating_by_hand_gets_the_warning_too(folder):
    job = Job()
    job.accelerator.backward(job.model(torch.arange(2)))
    with paceline_warnings() as warned:
        job.accelerator.save_state(folder)
    assert "middle of gradient accumulation" in warned[0]


@cases.on(1)
def test_another_batch_size_goes_on_at_the_same_sample(folder):
    first = loop(Job(project_dir=folder, global_batch_size=8), 4)
    job = Job(seed=1, project_dir=folder, global_batch_size=8, batch_size=4)
    job.accelerator.resume()
    assert sorted(sample for batch in [*first.seen, *job.loader] for sample in batch) == list(range(24))


@cases.on(1, 2)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(folder):
    older = loop(Job(project_dir=folder), 2).state()
    job = loop(Job(project_dir=folder), 2)
    on_main(job, lambda: flip_a_byte(folder / "checkpoints/checkpoint_1/optimizer.bin"))
    for restore in ("resume", "load_state"):
        job = Job(seed=1, project_dir=folder)
        with paceline_warnings() as warned:
            getattr(job.accelerator, restore)()
        assert_same(job.state(), older)
        assert len(warned) == job.accelerator.is_main_process
        assert all("checkpoint_1" in text and "optimizer.bin" in text and "checkpoint_0" in text for text in warned)
    on_main(job, lambda: (folder / "checkpoints/checkpoint_0/paceline_manifest.json").write_text("{"))
    with paceline_warnings(), pytest.raises(DamagedCheckpointError, match="To start afresh"):
        job.accelerator.resume()


@cases.on(1)
def test_numbering_continues_after_a_resume(folder):
    for step in range(1, 13):
        project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
        job = loop(Job(project_config=project), 1)
        assert (job.start.step, job.accelerator.save_iteration) == (step - 1, step)
    assert sorted(os.listdir(folder / "checkpoints")) == ["checkpoint_10", "checkpoint_11"]


@cases.on(1)
def test_resume_finds_folders_that_the_script_named(folder):
    job = Job(project_dir=folder)
    (folder / "log.txt").write_text("not a checkpoint")
    job.accelerator.save_model(job.model, folder / "exported")
    for step, place in enumerate([None, folder / "b", folder / "a", None, folder / "checkpoints/last", folder], 1):
        job.train(1).accelerator.save_state(place)
        assert Job(project_dir=folder).accelerator.resume().step == step


@cases.on(1)
def test_resume_says_what_it_needs(folder):
    with pytest.raises(SettingError, match="project_dir"):
        Job().accelerator.resume()
    loop(Job(project_dir=folder), 2)
    with pytest.raises(UsageError, match="after prepare"):
        Accelerator(cpu=True, project_dir=folder).resume()
    accelerator = Accelerator(cpu=True, project_dir=folder)
    accelerator.prepare(Net())
    with pytest.raises(UsageError, match="training loader"):
        accelerator.resume()


def test_resuming_before_everything_is_prepared_warns(tmp_path):
    Job(project_dir=tmp_path).train().accelerator.save_state()
    accelerator = Accelerator(cpu=True, project_dir=tmp_path)
    accelerator.prepare(Net())
    with paceline_warnings() as warned:
        accelerator.load_state()
        Job(project_dir=tmp_path).accelerator.resume()
        accelerator.resume()
    assert len(warned) == 1 and "optimizer.bin, scheduler.bin" in warned[0]


ELASTIC = {"model": noisy, "samples": 46, "global_batch_size": 8}
elastic = Cases(__file__)


@elastic.recorded(on=[2])
def killed_on_two():
    """Dies without warning in the second epoch, between two automatic saves."""
    folder = os.environ["RUN"]
    loop(Job(project_dir=f"{folder}/counted", samples=46), 3)

    def work(job, batch):
        job.work(batch)
        if len(job.seen) == 19:
            job.accelerator._checkpoints.finish()
            job.accelerator.wait_for_everyone()
            os.kill(os.getpid(), 9)

    loop(Job(project_dir=f"{folder}/exact", checkpoint_every=4, **ELASTIC), work=work)


@elastic.recorded(on=[3])
def resumed_on_three():
    with paceline_warnings() as silent:
        job = loop(Job(seed=7, project_dir=f"{os.environ['RUN']}/exact", **ELASTIC))
    with paceline_warnings() as warned:
        Job(project_dir=f"{os.environ['RUN']}/counted", samples=46).accelerator.resume()
    return tuple(job.start), job.weights(), silent, warned


def test_killed_on_two_processes_and_resumed_on_three_ends_like_an_unbroken_run_on_one(tmp_path):
    elastic.env["RUN"] = str(tmp_path)
    with pytest.raises(pytest.fail.Exception):
        elastic.results(killed_on_two, 2)
    shutil.copytree(tmp_path / "exact", tmp_path / "copy")
    unbroken = loop(Job(project_dir=tmp_path / "unbroken", **ELASTIC)).weights()
    results = elastic.results(resumed_on_three, 3)
    for start, weights, silent, _ in results:
        assert start == (1, 8) and not silent
        torch.testing.assert_close(weights, unbroken, atol=1e-5, rtol=0)
    (warning,) = results[0][3]
    assert "on 2 processes, and now there are 3" in warning and "global_batch_size" in warning
    on_one = loop(Job(seed=7, project_dir=tmp_path / "copy", **ELASTIC))
    torch.testing.assert_close(on_one.weights(), unbroken, atol=1e-5, rtol=0)
