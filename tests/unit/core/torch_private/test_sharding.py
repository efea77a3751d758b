"""The private interfaces of DDP, FSDP2, DTensor, context parallelism and distributed checkpoints, on one rank."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.parallel import DistributedDataParallel

from paceline._internal.checkpoint.dcp import read_metadata
from paceline._internal.core.torch_private import dcp, ddp, fsdp
from paceline._internal.core.torch_private.context_parallel import (
    length_before_last_was_dropped,
    prepare_ring_attention,
    shapes_around,
)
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


def test_a_reducer_is_retired_and_rebuilt_for_what_is_trainable(mesh):
    def hook(state, bucket):
        reduced.append(bucket.buffer().numel())
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    def train():
        wrapper(torch.ones(1, 2)).sum().backward()

    model, reduced = nn.Linear(2, 2), []
    model.weight.requires_grad_(False)
    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=True)
    wrapper.register_comm_hook(None, hook)
    train()
    assert reduced == [2] and ddp.count_comm_hooks(wrapper) == 1
    ddp.retire_reducer(wrapper)
    model.weight.requires_grad_(True)
    for _ in range(2):  # A reducer that still expected gradients would fail the second forward pass.
        train()
    assert reduced == [2]
    held = model.weight.grad
    ddp.rebuild_reducer(wrapper)
    assert model.weight.grad is held and ddp.count_comm_hooks(wrapper) == 0
    wrapper.register_comm_hook(None, hook)
    train()
    assert reduced == [2, 6] and model.weight.grad.tolist() == [[3, 3], [3, 3]]


def test_the_modes_of_ddp(mesh):
    wrapper, model = DistributedDataParallel(nn.Linear(2, 2)), nn.Linear(2, 2)
    assert ddp.has_plain_reducer(wrapper) and not ddp.has_joined(wrapper)
    with Join([wrapper]):
        pass
    assert ddp.has_joined(wrapper)
    delayed = {"delay_all_reduce_named_params": [("bias", model.bias)], "param_to_hook_all_reduce": model.bias}
    assert not ddp.has_plain_reducer(DistributedDataParallel(model, **delayed))


def test_a_callback_runs_after_the_whole_backward_pass():
    weight, seen = torch.ones(1, requires_grad=True), []
    loss = 2 * weight
    loss.register_hook(lambda _: ddp.call_after_backward(lambda: seen.append(weight.grad.item())))
    loss.backward()
    assert seen == [2]


def test_fsdp_shows_what_stands_in_a_shards_place(mesh):
    model = fully_shard(nn.Linear(2, 2, bias=False), mesh=mesh)
    shard, slots = model.weight, fsdp.shard_slots(model)
    assert [(first is shard, second is shard) for first, second in fsdp.shards_and_shown(slots)] == [(True, True)]
    model.weight = other = nn.Parameter(torch.ones(2, 2))
    assert [(first is shard, second is other) for first, second in fsdp.shards_and_shown(slots)] == [(True, True)]


def test_fsdp_chooses_gradient_dtypes_again(mesh):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = fully_shard(nn.Linear(2, 2).requires_grad_(False), mesh=mesh, mp_policy=policy)
    model(torch.ones(1, 2))
    model.reshard()
    model.requires_grad_(True)
    fsdp.choose_gradient_dtypes(model)
    model(torch.ones(1, 2)).sum().backward()
    assert model.weight.grad.dtype == torch.float32 and local_tensor(model.weight.grad).eq(1).all()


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


def test_a_slice_in_the_graph():
    tensor = torch.ones(2, 5, 3, requires_grad=True)
    found = [tensor[:, :-1], tensor[:, 1:], tensor[:-1], tensor[..., :-1], tensor * 2]
    assert [length_before_last_was_dropped(each.grad_fn) for each in found] == [5, None, None, None, None]
    assert shapes_around(tensor.sum(1).grad_fn) == shapes_around((tensor * 2)[:, 0].grad_fn) == ((2, 5, 3), (2, 3))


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
