"""Replicas are compared while the job runs: a difference is named, and a right script hears nothing."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline import Accelerator, DataLoaderConfiguration, LocalSGD
from paceline.utils import gather_object
from tests.support.harness import Cases, paceline_warnings
from tests.support.host_waits import no_waiting_for
from tests.support.toys import Regression, mlp, regression_loss

cases = Cases(__file__, on_gpus=True)


class Run:
    def __init__(self, model=None, **options):
        self.accelerator, self.bare = Accelerator(**options), model or mlp()
        optimizer = torch.optim.AdamW(self.bare.parameters(), 0.01)
        self.model, self.optimizer = self.accelerator.prepare(self.bare, optimizer)
        self.rank = self.accelerator.process_index

    def step(self, count=1, model=None):
        for _ in range(count):
            x = torch.full((2, 3), 1.0 + self.rank, device=self.accelerator.device)
            self.accelerator.backward((model or self.model)(x).square().mean())
            self.optimizer.step()
            self.optimizer.zero_grad()

    def spoil(self, value=1e-3):
        if self.rank == 1:
            self.bare[3].weight.data[0, 2] += value


@contextlib.contextmanager
def alarms(run):
    """Those of all ranks."""
    found = []
    with paceline_warnings() as warnings:
        yield found
        run.accelerator.end_training()
    found += gather_object([each for each in warnings if "replicas" in each])


@cases.on(2, 3)
def test_a_difference_is_named_once_with_its_parameter_and_ranks():
    for value in (1e-3, math.nan):
        run = Run(replica_check_every=5)
        with alarms(run) as found:
            run.step(4)
            run.accelerator.backward(run.model(torch.ones(3, device=run.accelerator.device)).sum())
            run.spoil(value)
            run.optimizer.step()
            run.step(6)
        (text,) = found
        assert "after step 5" in text and "parameter is 3.weight" in text and "faulty hardware" in text
        assert ("with sum " in text) and ("norm nan on rank 1" in text) == math.isnan(value)
        assert "on rank 1." in text and ("on ranks 0, 2;" in text) == (run.accelerator.num_processes == 3)


@cases.on(2)
def test_a_loop_that_bypasses_the_wrapper_hears_at_once_unless_the_check_is_off():
    for every, count in [(None, 1), (0, 0)]:
        run = Run(replica_check_every=every)
        with alarms(run) as found:
            run.step(2, run.bare)
        assert len(found) == count
    with pytest.raises(ValueError, match="replica_check_every"):
        Accelerator(replica_check_every=-1)


@cases.on(3)
def test_ranks_that_have_sent_unequally_often_are_still_compared():
    run = Run()
    message, world = torch.ones(1, device=run.accelerator.device), torch.distributed
    for peer in (1, 2) if run.rank == 0 else (0,):
        world.send(message, peer) if run.rank == 0 else world.recv(message, peer)
    with alarms(run) as found:
        run.step(2, run.bare)
    assert len(found) == 1


@cases.on(2)
def test_every_kind_of_save_is_checked(folder):
    for options, save in [
        ({}, lambda run: run.accelerator.save_state(folder / "state")),
        ({}, lambda run: run.accelerator.save_model(run.model, folder / "model")),
        ({"shard_optimizer": True}, lambda run: run.accelerator.save_state(folder / "later", blocking=False)),
    ]:
        run = Run(**options)
        with alarms(run) as found:
            run.step(3)
            save(run)
            run.step()
            run.spoil()
            save(run)
        assert ["in the save of step 4" in each for each in found] == [True]


@cases.on(2)
def test_a_checked_step_does_not_wait_for_the_device():
    run = Run(replica_check_every=1)
    run.step(3)
    check = run.accelerator._loop.callbacks.after_optimizer_step[0].__self__
    if run.accelerator.device.type == "cpu":  # There the sums are ready at once, and reading them is no wait.
        check._compare = lambda waits: None
    with no_waiting_for(run.accelerator.device, run.model):
        check.after_optimizer_step()


def local_sgd(run, folder):
    with LocalSGD(run.accelerator, run.model, 3) as local:
        for _ in range(4):
            run.step()
            local.step()
    run.step(2)


def no_sync(run, folder):
    with run.accelerator.no_sync(run.model):
        run.accelerator.backward(run.model(torch.full((3,), 1.0 + run.rank, device=run.accelerator.device)).sum())
    run.optimizer.step()
    run.accelerator.save_model(run.model, folder / "apart")


def uneven(run, folder):
    run.accelerator.dataloader_config = DataLoaderConfiguration(even_batches=False)
    loader = run.accelerator.prepare(DataLoader(Regression(6), 2))
    for _ in range(2):
        with run.accelerator.join_uneven_inputs([run.model]):
            for batch in loader:
                run.accelerator.backward(regression_loss(run.model, batch))
                run.optimizer.step()
                run.optimizer.zero_grad()
    run.step(2)


def diverged(run, folder):
    run.bare[0].weight.data.fill_(math.nan)
    run.step(2)


def main_rank_saves_other_weights_alone(run, folder):
    run.step()
    if run.rank == 0:
        kept = run.bare[0].weight.data.clone()
        run.bare[0].weight.data.zero_()
        run.accelerator.save_model(run.model, folder / "average")
        run.bare[0].weight.data.copy_(kept)
    run.accelerator.save_model(run.model, folder / "model")
    run.step()


def frozen_and_unprepared_models_that_differ(run, folder):
    frozen = run.accelerator.prepare(mlp(seed=run.rank).requires_grad_(False))
    own = mlp(seed=run.rank).to(run.accelerator.device)
    its_optimizer = run.accelerator.prepare(torch.optim.SGD([*own.parameters(), *frozen.parameters()], 0.1))
    for _ in range(2):
        run.step()
        for _ in range(run.rank + 1):
            own(torch.ones(3, device=run.accelerator.device)).sum().backward()
            its_optimizer.step()


@cases.on(2)
def test_right_scripts_get_no_alarm(folder):
    for script in (
        local_sgd,
        no_sync,
        uneven,
        diverged,
        main_rank_saves_other_weights_alone,
        frozen_and_unprepared_models_that_differ,
    ):
        run = Run(replica_check_every=1)
        with alarms(run) as found:
            script(run, folder)
        assert not found, script.__name__
    model = mlp()
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["3.weight"])
    run = Run(model, replica_check_every=1)
    with alarms(run) as found:
        run.spoil()
        run.step(2)
    assert not found
