"""The first messages of a pipeline's stage, in a fake group."""

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from paceline._internal.core.torch_private.pipelining import PipelineStage


def test_a_stage_sends_as_many_bytes_as_it_expects():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        stage = PipelineStage(torch.nn.Identity(), 0, 2, torch.device("cpu"))
        assert [each.tensor.nbytes for each in stage._get_init_p2p_neighbors_ops()] == [4, 4]
    finally:
        dist.destroy_process_group()
