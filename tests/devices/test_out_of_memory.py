"""`find_executable_batch_size` when the allocator really refuses one rank, while the other goes on to a collective."""

import contextlib
import gc
import resource

import psutil
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline.utils import find_executable_batch_size
from tests.support.devices import STRATEGIES, adamw, assert_close
from tests.support.harness import Cases
from tests.support.toys import Regression, mlp, regression_loss

cases = Cases(__file__, on_gpus=True)
UNIT = 2**29  # The bytes that the model takes, and each sample. Nothing is written to them.


@contextlib.contextmanager
def room_for(size, device):
    """A limit for this process alone, since other tests may be using the device."""
    if device.type == "cpu":
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        return
    memory = torch.get_device_module(device)
    memory.empty_cache()
    memory.set_per_process_memory_fraction((memory.memory_reserved() + size) / memory.mem_get_info()[1])
    try:
        yield
    finally:
        memory.set_per_process_memory_fraction(1.0)


def train(batch_size, accelerator, tried):
    def take(units):
        return torch.empty(units * UNIT * accelerator.is_last_process, dtype=torch.uint8, device=accelerator.device)

    accelerator.free_memory()
    tried.append(batch_size)
    model = mlp()
    model.ballast = take(1)  # If an attempt's model stayed alive, no later attempt would fit.
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(Regression(24), batch_size))
    for step, batch in enumerate(loader):
        loss = regression_loss(model, batch)
        take(batch_size * (step > 0))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return accelerator.get_state_dict(model)


def assert_recovers(strategy):
    gc.freeze()  # Each attempt collects garbage, which is slow with all of torch to look through.
    accelerator, tried = Accelerator(**STRATEGIES[strategy]()), []
    expected = train(2, accelerator, [])
    accelerator.free_memory()
    with room_for(int(3.9 * UNIT), accelerator.device):
        weights = find_executable_batch_size(train, starting_batch_size=4)(accelerator, tried)
    assert tried == [4, 3, 2]
    assert_close(weights, expected, 0, strategy)
    accelerator.free_memory()


@cases.on(1, 2)
def test_all_ranks_retry_with_a_smaller_batch():
    assert_recovers("DDP")


@cases.on(2)
def test_so_they_do_under_fsdp():
    assert_recovers("FSDP")
