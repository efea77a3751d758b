"""Fake tensors, the fake process group, and the kernels of a GPU."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional_collectives
from torch.nn import functional

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.torch_private.fake_group import fake_group
from paceline._internal.core.torch_private.fake_tensors import fake_like, faking, is_fake
from paceline._internal.core.torch_private.gpu_kernels import gpu_kernels

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")


class Notes:
    def __init__(self):
        self.made, self.sent, self.sizes, self.flops = [], [], [], 0

    def note_operator(self, name, inputs, made, flops):
        self.made += [(name, each.dtype, each.untyped_storage().size()) for each in made]
        self.flops += flops

    def note_traffic(self, traffic):
        self.sent.append(traffic)

    def note_resize(self, storage, size):
        self.sizes.append(size)


def fake(*shape, dtype=torch.float32):
    return fake_like(torch.empty(shape, dtype=dtype, device="meta"))


def test_a_product_of_terabytes_runs_forward_and_backward():
    weight = torch.nn.Parameter(fake(2**20, 2**20))
    with faking(notes := Notes()):
        (torch.ones(8, 2**20) @ weight).sum().backward()
        weight.data.add_(weight.grad)
    assert type(weight.grad) is torch.Tensor and is_fake(weight.grad) and weight.grad.shape == weight.shape
    assert ("aten::mm", torch.float32, 2**42) in notes.made and notes.flops == 2 * 2 * 8 * 2**40


def test_indices_have_values_and_experts_get_equal_shares():
    with faking(Notes()):
        assert torch.arange(5).diff().tolist() == [1] * 4
        assert fake(6, 3)[torch.arange(6) > 3].shape == (2, 3)
        assert fake(12, 8).topk(2).indices.flatten().bincount().tolist() == [3] * 8
        with pytest.raises(UnsupportedError, match="only real values"):
            (fake(4) > 0).nonzero()


def test_views_and_writes_make_nothing_and_a_storage_can_be_freed():
    tensor = fake(64, 64)
    with faking(notes := Notes()):
        assert torch.mul(tensor.T, 2, out=tensor).zero_() is tensor and len(tensor.unbind()) == 64
        tensor.untyped_storage().resize_(0)
        assert tensor.untyped_storage().size() == 0
    assert not notes.made and notes.sizes == [0]


def test_collectives_count_what_a_ring_sends():
    with fake_group(0, 4), faking(notes := Notes()):
        dist.all_reduce(fake(1000), async_op=True).wait()
        dist.all_gather(list(fake(4, 250)), fake(250))
        functional_collectives.all_reduce(fake(1000), "sum", dist.new_group([0, 1])).sum()
        counts = torch.zeros(4, dtype=torch.int64)
        dist.all_to_all_single(counts, torch.full((4,), 7))
    assert notes.sent[:3] == [(6000, [0, 1, 2, 3]), (3000, [0, 1, 2, 3]), (4000, [0, 1])]
    assert counts.tolist() == [7] * 4 and not dist.is_initialized()


def made_by(function, *inputs, as_on_gpu):
    with gpu_kernels() if as_on_gpu else contextlib.nullcontext(), faking(notes := Notes()):
        with torch.autocast("cpu", torch.bfloat16):
            result = function(*(each.requires_grad_() for each in inputs))
        result.sum().backward()
    return notes.made, result


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_gpus_attention_builds_no_matrix_even_with_dropout(has_mask):
    def attend(query, key):
        mask = torch.ones(512, 512, dtype=torch.bool) if has_mask else None
        return functional.scaled_dot_product_attention(query, key, key, mask, dropout_p=0.1)

    for as_on_gpu in (True, False):
        made, _ = made_by(attend, fake(2, 8, 512, 16), fake(2, 8, 512, 16), as_on_gpu=as_on_gpu)
        assert (max(size for *_, size in made) < 2 * 8 * 512 * 512) == as_on_gpu


def test_a_gpu_keeps_a_mask_of_bytes_for_dropout_and_normalises_in_fp32():
    def layer(hidden):
        return functional.layer_norm(functional.dropout(hidden, 0.1), (64,))

    made, result = made_by(layer, fake(8, 64, dtype=torch.bfloat16), as_on_gpu=True)
    assert ("aten::native_dropout", torch.bool, 512) in made and result.dtype is torch.float32
    made, result = made_by(layer, fake(8, 64, dtype=torch.bfloat16), as_on_gpu=False)
    assert all(dtype is not torch.bool for _, dtype, _ in made) and result.dtype is torch.bfloat16
