"""Checkpoints under `shard_optimizer`, to and from other layouts and numbers of processes."""

import os
from unittest import mock

import pytest
import torch

from paceline import (
    Accelerator,
    CheckpointError,
    DamagedCheckpointError,
    FullyShardedDataParallelPlugin,
    ProjectConfiguration,
)
from paceline._internal.checkpoint import dcp, participation
from paceline._internal.core.errors import UsageError
from tests.support.checkpoints import Job, as_its_own_machine, assert_same, flip_a_byte, no_room_beyond, on_main
from tests.support.harness import Cases
from tests.support.toys import scalar

cases, legs = Cases(__file__), Cases(__file__)


class SharedJob(Job):
    def __init__(self, seed=0, **options):
        super().__init__(seed, shard_optimizer=True, **options)

    def state(self):
        self.optimizer.consolidate_state_dict(to=None)
        return super().state()


def fsdp_job(seed=0):
    return Job(seed, fsdp_plugin=FullyShardedDataParallelPlugin())


@cases.on(2)
def test_a_run_goes_on_exactly_and_no_process_handles_more_than_its_share(folder):
    for blocking in (True, False):
        job, other = SharedJob().train(), SharedJob(seed=1)
        with mock.patch.object(dcp, "write", wraps=dcp.write) as write:
            saving = job.accelerator.save_state(folder / "run", blocking=blocking)
            expected = job.train().state()
            if not blocking:
                saving.result()
        fill = dcp.Reader.fill
        with mock.patch.object(dcp.Reader, "fill", autospec=True, side_effect=fill) as read:
            other.accelerator.load_state(folder / "run")
        own = sum(2 * each.numel() + 1 for each in job.optimizer.state)
        assert 0 < own < 2 * sum(each.numel() for each in job.model.parameters())
        assert sum(each.numel() for each in write.call_args.args[2]) == own
        assert sum(each.numel() for each in read.call_args.args[1].values()) == own
        assert_same(other.train().state(), expected)


@cases.on(2)
def test_it_exchanges_checkpoints_with_ddp_and_fsdp(folder):
    for saver, loader in [(SharedJob, Job), (Job, SharedJob), (SharedJob, fsdp_job), (fsdp_job, SharedJob)]:
        with mock.patch.dict(os.environ):
            job = saver().train()
        with mock.patch.dict(os.environ):
            other = loader(seed=1)
        job.accelerator.save_state(folder / "run")
        other.accelerator.load_state(folder / "run")
        assert (len(other.optimizer.state) < 3) == (loader is SharedJob)
        assert_same(other.state(), job.state())
        torch.testing.assert_close(other.train().weights(), job.train().weights())


@cases.on(2)
def test_an_optimizer_without_state_and_a_process_without_a_share(folder):
    def build():
        accelerator, model = Accelerator(shard_optimizer=True), scalar(1.0)
        return accelerator, *accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1)))

    def step(accelerator, model, optimizer):
        accelerator.backward(model(torch.ones(1)).pow(2).sum())
        optimizer.step()
        optimizer.zero_grad()
        return model.module.weight.item()

    run, other = build(), build()
    for _ in range(3):
        run[0].save_state(folder / "run")
        step(*other)
        other[0].load_state(folder / "run")
        assert step(*other) == step(*run)


@cases.on(2)
def test_a_failed_save_keeps_the_last_one_and_damage_is_named(folder):
    job, other = SharedJob().train(), SharedJob(seed=1)
    job.accelerator.save_state(folder / "run")
    saved = job.state()
    with no_room_beyond(1000, job.train().accelerator.process_index == 1), pytest.raises(CheckpointError):
        job.accelerator.save_state(folder / "run")
    other.accelerator.load_state(folder / "run")
    assert_same(other.state(), saved)
    on_main(job, lambda: flip_a_byte(folder / "run/optimizer_sharded/__1_0.distcp"))
    with pytest.raises(DamagedCheckpointError, match=r"optimizer_sharded/__1_0.distcp"):
        other.accelerator.load_state(folder / "run")


@cases.on(2)
def test_machines_without_a_shared_disk(folder):
    job = SharedJob(project_config=ProjectConfiguration(save_on_each_node=True)).train()
    other = SharedJob(seed=1)
    with as_its_own_machine(folder / str(job.accelerator.process_index)):
        with pytest.raises(CheckpointError, match="save_on_each_node"):
            other.accelerator.save_state("run")
        job.accelerator.save_state("run")
        other.accelerator.load_state("run")
    assert_same(other.state(), job.state())


@cases.on(2)
def test_saving_on_the_main_process_alone_is_an_error(folder):
    job = SharedJob().train()
    if job.accelerator.is_main_process:
        with mock.patch.object(participation, "LATER_WAIT", 0.1), pytest.raises(UsageError, match="on every process"):
            job.accelerator.save_state(folder / "alone")
    job.accelerator.wait_for_everyone()
    assert not list(folder.iterdir())


def resume_and_train(project, last, **options):
    job = Job(samples=72, global_batch_size=12, project_dir=project, checkpoint_every=1, **options)
    step = first = job.accelerator.resume().step
    for batch in job.loader:
        if step == last:
            break
        job.work(batch)
        step += job.accelerator.sync_gradients
    job.accelerator.end_training()
    return first, len(job.optimizer.state), job.weights()


@legs.recorded
def leg():
    return resume_and_train(os.environ["PACELINE_TEST_PROJECT"], int(os.environ["PACELINE_TEST_LAST"]))


def test_a_run_moves_between_process_counts_with_and_without_it(tmp_path):
    resume_and_train(tmp_path / "moving", 1)
    for processes, first, last in [(3, 1, 3), (2, 3, 4)]:
        env = {"TEST_PROJECT": tmp_path / "moving", "TEST_LAST": last, "SHARD_OPTIMIZER": True}
        launcher = Cases(__file__, env={f"PACELINE_{name}": str(value) for name, value in env.items()})
        results = launcher.results(launcher.recorded(leg), processes)
        assert {step for step, _, _ in results} == {first}
        assert sum(held for _, held, _ in results) == 3
    first, held, weights = resume_and_train(tmp_path / "moving", 6, shard_optimizer=True)
    assert (first, held) == (4, 3)
    torch.testing.assert_close(weights, resume_and_train(tmp_path / "unbroken", 6)[2])
