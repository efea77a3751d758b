"""Taking gradients out of FSDP2 and putting them back, on one rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from paceline._internal.core.torch_private.fsdp_gradients import reduce_gradients, take_unreduced_gradients


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_gradients_are_taken_and_reduced_later(dtype):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        policy = MixedPrecisionPolicy(dtype, torch.float32)
        model = fully_shard(nn.Linear(2, 1, bias=False), mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
        model.set_requires_gradient_sync(False)
        for _ in range(2):
            model(torch.ones(1, 2)).sum().backward()
        taken = take_unreduced_gradients(model)
        assert list(taken) == [model.weight] and not take_unreduced_gradients(model) and model.weight.grad is None
        model.set_requires_gradient_sync(True)
        reduce_gradients(model, {model.weight: taken[model.weight] * 3})
        assert model.weight.grad.to_local().tolist() == [[6, 6]]
    finally:
        dist.destroy_process_group()
