"""A step queues its work and goes on. If the host waited for the device, the device would then wait for the host."""

import itertools

import pytest
import torch
import torch.distributed as dist

from paceline import Accelerator
from tests.support.devices import MAX_NORM, STRATEGIES, Run
from tests.support.harness import Cases
from tests.support.host_waits import no_waiting_for
from tests.support.toys import regression_loss

cases = Cases(__file__, on_gpus=True)


def assert_never_waits(weighted=False, **options):
    run = Run(0.1, samples=96, **options)
    accelerator, model, optimizer = run.accelerator, run.model, run.optimizer
    if accelerator.device.type == "cuda" and dist.is_initialized() and dist.get_backend() == "gloo":
        pytest.skip("gloo itself waits for the device")
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))

    def train(batches):
        for batch in batches:
            with accelerator.accumulate(model):
                loss = regression_loss(model, batch)
                accelerator.backward(loss, weight=(loss.detach() >= 0).sum() if weighted else None)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    batches = iter(run.loader)
    train(itertools.islice(batches, 12))  # The first steps make buckets, and the optimizer's state.
    before = run.weights()
    with no_waiting_for(accelerator.device, model):
        train(itertools.islice(batches, 8))
    assert not torch.equal(run.weights(), before)
    train(batches)
    accelerator.free_memory()


@cases.on(1)
def test_a_wait_is_noticed():
    run = Run()
    loss = regression_loss(run.model, next(iter(run.loader)))
    for wait in (loss.item, loss.tolist, loss.cpu, lambda: bool(loss > 0), lambda: loss[None].nonzero()):
        with pytest.raises(RuntimeError, match="synchronizing"), no_waiting_for(Accelerator().device, run.model, loss):
            wait()


@cases.on(1, 2)
def test_a_plain_step():
    assert_never_waits(global_batch_size=None)
    assert_never_waits(global_batch_size=None, gradient_accumulation_steps=2, mixed_precision="bf16")


@cases.on(1, 2)
def test_a_step_of_a_global_batch_under_each_strategy():
    for options in STRATEGIES.values():
        assert_never_waits(**options())


@cases.on(1, 2, needs_gpus=True)
def test_a_step_whose_losses_are_weighted_by_a_count_on_the_device():
    """A count on the CPU is checked at once, which costs nothing there."""
    assert_never_waits(weighted=True)
    assert_never_waits(weighted=True, global_batch_size=None, gradient_accumulation_steps=2)


@cases.on(1, 2)
def test_a_step_between_periodic_checkpoints(folder):
    assert_never_waits(project_dir=folder, checkpoint_every=1000)
