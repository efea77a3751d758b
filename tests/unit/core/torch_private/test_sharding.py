"""The private interfaces of DDP, FSDP2, DTensor, context parallelism and distributed checkpoints, on one rank."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.parallel import DistributedDataParallel

from paceline._internal.checkpoint.dcp import read_metadata
from paceline._internal.core.torch_private import dcp, ddp, fsdp
from paceline._internal.core.torch_private.context_parallel import prepare_ring_attention
from paceline._internal.core.torch_private.dtensor import is_dtensor, local_slices, local_tensor
from paceline._internal.core.torch_private.grad_scaler import UnscalingGradScaler


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_dtensor(mesh):
    whole = torch.ones(3, 2)
    sharded = distribute_tensor(whole, mesh, [Shard(0)])
    assert is_dtensor(sharded) and not is_dtensor(whole) and local_tensor(whole) is whole
    assert type(local_tensor(sharded)) is torch.Tensor and local_slices(sharded) == (slice(0, 3), slice(0, 2))


def test_ddp(mesh):
    wrapper = DistributedDataParallel(nn.Linear(2, 2))
    parameters, is_sparse = ddp.reduced_parameters(wrapper)
    assert len(parameters) == 2 and not any(is_sparse) and ddp.arrival_times(wrapper) == [0, 0]
    ddp.note_forward(wrapper)
    ddp.expect_backward(wrapper)
    sum(each.sum() for each in parameters).backward()
    assert all(ddp.arrival_times(wrapper))
    assert ddp.settle_buckets(wrapper) and not ddp.settle_buckets(wrapper)


def test_fsdp(mesh):
    model = fully_shard(nn.Linear(2, 2), mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    shards = set(model.parameters())
    assert fsdp.offloaded_shards(model) == shards
    assert not fsdp.offloaded_shards(fully_shard(nn.Linear(2, 2), mesh=mesh))
    assert fsdp.own_shards(model) == shards and fsdp.holds_shards(model) and not fsdp.is_gathered(model)
    model.set_requires_gradient_sync(False)
    loss = model(torch.ones(1, 2)).sum()
    assert fsdp.is_gathered(model) and not fsdp.holds_shards(model)
    gathered = fsdp.gathered_weights([model])
    assert set(gathered) == set(model.parameters()) and set(gathered.values()) == shards
    loss.backward()
    assert fsdp.awaiting_reduction([model]) == shards


def test_context_parallel(mesh):
    prepare_ring_attention("allgather")
    query = torch.randn(1, 1, 4, 8)
    expected = nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
    with context_parallel(mesh, buffers=[torch.arange(4)], buffer_seq_dims=[0]):
        found = nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
    torch.testing.assert_close(found, expected)


def test_dcp(mesh, tmp_path):
    state = {"groups": [{"lr": 0.5, "weight": torch.ones(2)}]}
    torch.distributed.checkpoint.save(state, checkpoint_id=tmp_path)
    metadata, flat = read_metadata(tmp_path), {"groups.0.lr": None, "groups.0.weight": torch.zeros(2)}
    dcp.read_into(flat, tmp_path, metadata)
    torch.testing.assert_close(dcp.unflatten(flat, metadata.planner_data), state)


def test_a_scalers_subclass_chooses_the_gradients_and_the_overflow():
    class Scaler(UnscalingGradScaler):
        def gradients_of(self, optimizer):
            return [chosen]

        def agree(self, overflows):
            return overflows + 1

    chosen, weight, scaler = torch.full((2,), 8.0), nn.Parameter(torch.ones(1)), Scaler("cpu", init_scale=4)
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight], 1))
    assert chosen.tolist() == [2, 2] and weight.item() == 1
