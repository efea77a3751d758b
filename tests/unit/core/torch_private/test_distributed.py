"""The private interfaces of c10d, its flight recorder and the dispatcher, on a real group of one rank."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from paceline._internal.core.torch_private import dispatcher, distributed, flight_recorder


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2000")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.filterwarnings("error")
def test_the_store_the_timeout_and_the_counts(group):
    distributed.default_store().set("key", "value")
    distributed.set_timeout(group, timedelta(seconds=77))
    assert distributed.get_timeout(group) == timedelta(seconds=77)
    before = distributed.collective_counts()[group.group_name]
    dist.all_reduce(torch.ones(1))
    assert distributed.collective_counts()[group.group_name] == before + 1
    distributed.abort_process_groups()
    assert not dist.is_initialized()


def test_flattening_a_mesh(group):
    mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("a", "b"))
    assert distributed.flatten_mesh(mesh, "both").mesh_dim_names == ("both",)


def test_the_recorder_numbers_collectives(group):
    numbers = []
    for _ in range(2):
        dist.all_reduce(torch.ones(1))
        numbers.append(flight_recorder.latest_numbers(0)[f"gloo {group.group_name}"])
    assert numbers[1] == numbers[0] + 1
    assert flight_recorder.gloo_collective_counts()[group.group_name] == numbers[1]
    assert isinstance(flight_recorder.backlogs(), dict)
    assert flight_recorder.oldest_unfinished(2**63, threading.get_ident(), None) is None


def test_a_hook_sees_collectives_until_it_is_removed(group):
    seen = []

    def hook(name, of_group, start):
        seen.append((name, of_group.group_name))
        return start()

    dispatcher.add_collective_hook(hook)
    dist.all_reduce(torch.ones(1))
    dispatcher.remove_collective_hook(hook)
    dist.all_reduce(torch.ones(1))
    assert seen == [("allreduce_", group.group_name)] and not dispatcher.has_python_kernels()
